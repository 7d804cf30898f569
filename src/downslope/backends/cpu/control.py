"""Functions, loops and variables for llvmlite's IR builder, which knows only basic blocks."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from llvmlite import ir

ENTRY = "downslope_kernel"
"""The name of the function that a module is made for."""
I64 = ir.IntType(64)


def word(value: Any) -> Any:
    """A Python integer as an i64 constant. An IR value stays as it is."""
    return I64(value) if isinstance(value, int) else value


def declare(module: Any, name: str, result: Any, arguments: Sequence[Any]) -> Any:
    """The module's declaration of an intrinsic, which is added on first use."""
    if name in module.globals:
        return module.globals[name]
    return ir.Function(module, ir.FunctionType(result, arguments), name)


def call_address(builder: Any, address: Any, result: Any, *arguments: Any) -> Any:
    """Call the C function whose address is the i64 `address`."""
    signature = ir.FunctionType(result, [argument.type for argument in arguments])
    return builder.call(builder.inttoptr(address, signature.as_pointer()), arguments)


def pointer(builder: Any, address: Any, kind: Any = I64) -> Any:
    """The i64 `address` as a pointer to values of type `kind`."""
    return builder.inttoptr(address, kind.as_pointer())


def item(builder: Any, array: Any, at: Any) -> Any:
    """`array[at]`, for a pointer and an integer or i64."""
    return builder.load(builder.gep(array, [word(at)]))


def set_item(builder: Any, array: Any, at: Any, value: Any) -> None:
    """`array[at] = value`."""
    builder.store(value, builder.gep(array, [word(at)]))


def stack_array(builder: Any, kind: Any, count: int) -> Any:
    """A pointer to `count` values in the function's frame, however deep in loops it is made."""
    entry = builder.function.entry_basic_block
    first = ir.AllocaInstr(entry, kind, I64(count) if count > 1 else None, "")
    entry.instructions.insert(0, first)
    builder.position_at_end(builder.block)
    return first


def variable(builder: Any, value: Any) -> Any:
    """A pointer to a stack variable that now holds `value`. LLVM keeps it in a register."""
    cell = stack_array(builder, word(value).type, 1)
    builder.store(word(value), cell)
    return cell


@contextmanager
def loop(builder: Any) -> Iterator[Any]:
    """`while True`. It gives a function that leaves the loop unless a condition holds."""
    top, after = builder.append_basic_block(), builder.append_basic_block()

    def only_while(condition: Any) -> None:
        rest = builder.append_basic_block()
        builder.cbranch(condition, rest, after)
        builder.position_at_end(rest)

    builder.branch(top)
    builder.position_at_end(top)
    yield only_while
    builder.branch(top)
    builder.position_at_end(after)


@contextmanager
def counted(builder: Any, start: Any, stop: Any, step: Any = 1) -> Iterator[Any]:
    """`for at in range(start, stop, step)`, on integers or i64 values, with a positive step."""
    cell = variable(builder, start)
    with loop(builder) as only_while:
        at = builder.load(cell)
        only_while(builder.icmp_signed("<", at, word(stop)))
        yield at
        builder.store(builder.add(at, word(step)), cell)
