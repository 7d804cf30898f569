"""Integer and address arithmetic in Python's notation, which emits LLVM instructions."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from llvmlite import ir

from downslope.backends.cpu import control
from downslope.backends.cpu.control import I64


def _value(operand: Word | int) -> Any:
    return operand.value if isinstance(operand, Word) else I64(int(operand))


def _operator(instruction: str, *relation: str) -> Callable[[Word, Word | int], Word]:
    def emit(a: Word, b: Word | int) -> Word:
        return Word(a.builder, getattr(a.builder, instruction)(*relation, a.value, _value(b)))

    return emit


class Word:
    """An int64, or the truth of a comparison. As an address, it is indexed like an int64 array."""

    def __init__(self, builder: Any, value: Any) -> None:
        self.builder, self._value = builder, value

    @property
    def value(self) -> Any:
        """The IR value."""
        return self._value

    __add__, __sub__, __mul__ = _operator("add"), _operator("sub"), _operator("mul")
    __floordiv__, __mod__ = _operator("udiv"), _operator("urem")
    __and__, __or__, __rshift__ = _operator("and_"), _operator("or_"), _operator("lshr")
    __xor__ = _operator("xor")
    __lt__, __le__ = _operator("icmp_signed", "<"), _operator("icmp_signed", "<=")
    __gt__, __ge__ = _operator("icmp_signed", ">"), _operator("icmp_signed", ">=")
    equals = _operator("icmp_signed", "==")

    def __bool__(self) -> bool:
        raise TypeError("a word is only known when the code runs; use Function.when or pick")

    def pick(self, if_true: Word | int, if_false: Word | int) -> Word:
        """One of two words, by this truth."""
        chosen = self.builder.select(self.value, _value(if_true), _value(if_false))
        return Word(self.builder, chosen)

    def min(self, other: Word | int) -> Word:
        """The smaller."""
        return (self < other).pick(self, other)

    def max(self, other: Word | int) -> Word:
        """The larger."""
        return (self > other).pick(self, other)

    def skip(self, count: Word | int) -> Word:
        """The address `count` words further on."""
        return self + count * 8

    def pointer(self, kind: Any = I64) -> Any:
        """This address as an IR pointer."""
        return control.pointer(self.builder, self.value, kind)

    def __getitem__(self, at: Word | int) -> Word:
        return Word(self.builder, control.item(self.builder, self.pointer(), _value(at)))

    def __setitem__(self, at: Word | int, value: Word | int) -> None:
        control.set_item(self.builder, self.pointer(), _value(at), _value(value))

    def __call__(self, *arguments: Word | int) -> Word:
        """Call the `Function` at this address."""
        result = control.call_address(self.builder, self.value, I64, *map(_value, arguments))
        return Word(self.builder, result)


class Variable(Word):
    """A word that can be set. It is read anew wherever it is used."""

    @property
    def value(self) -> Any:
        return self.builder.load(self._value)

    def set(self, value: Word | int) -> None:
        """Assign to it."""
        self.builder.store(_value(value), self._value)

    def address(self) -> Word:
        """Where it lies, for a C function to write to."""
        return Word(self.builder, self.builder.ptrtoint(self._value, I64))

    def get(self) -> Word:
        """What it holds at this point."""
        return Word(self.builder, self.value)


class Function:
    """A new module's entry function, from some words to one."""

    def __init__(self, arguments: int) -> None:
        signature = ir.FunctionType(I64, arguments * [I64])
        function = ir.Function(ir.Module(), signature, control.ENTRY)
        self.builder = ir.IRBuilder(function.append_basic_block())
        self.arguments = [Word(self.builder, argument) for argument in function.args]

    def word(self, value: Word | int) -> Word:
        """A constant as a word."""
        return Word(self.builder, _value(value))

    def variable(self, value: Word | int) -> Variable:
        """A new variable that holds `value`."""
        return Variable(self.builder, control.variable(self.builder, _value(value)))

    def stack(self, size: Word | int) -> Word:
        """The address of `size` bytes, from a cache line's start, that last until the return."""
        memory = self.builder.alloca(ir.IntType(8), _value(size))
        memory.align = 64
        return Word(self.builder, self.builder.ptrtoint(memory, I64))

    @contextmanager
    def range(self, start: Word | int, stop: Word | int, step: Word | int = 1) -> Iterator[Word]:
        """`for at in range(start, stop, step)`, with a positive step."""
        with control.counted(self.builder, *map(_value, (start, stop, step))) as at:
            yield Word(self.builder, at)

    @contextmanager
    def loop(self) -> Iterator[Callable[[Word], None]]:
        """`while True`. It gives a function that leaves the loop unless a condition holds."""
        with control.loop(self.builder) as only_while:
            yield lambda condition: only_while(condition.value)

    @contextmanager
    def when(self, condition: Word) -> Iterator[None]:
        """`if`."""
        taken, after = self.builder.append_basic_block(), self.builder.append_basic_block()
        self.builder.cbranch(condition.value, taken, after)
        self.builder.position_at_end(taken)
        yield
        if not self.builder.block.is_terminated:
            self.builder.branch(after)
        self.builder.position_at_end(after)

    @contextmanager
    def cases(self) -> Iterator[Callable[[Word], Any]]:
        """`if` and `elif`: it gives a `when` that then skips the rest, which is thus the `else`."""
        after = self.builder.append_basic_block()

        @contextmanager
        def case(condition: Word) -> Iterator[None]:
            with self.when(condition):
                yield
                self.builder.branch(after)

        yield case
        self.builder.branch(after)
        self.builder.position_at_end(after)

    @contextmanager
    def attempt(self) -> Iterator[Callable[[Word], None]]:
        """It gives a function that skips the rest of the block unless a condition holds."""
        with self.loop() as require:
            yield require
            require(self.word(0) > 0)

    def leave(self, result: Word | int = 0) -> None:
        """`return`."""
        self.builder.ret(_value(result))

    def finish(self, result: Word | int = 0) -> str:
        """End with a return, and give the module's text."""
        self.leave(result)
        return str(self.builder.module)
