"""Better code than LLVM's for narrow values, on CPUs that have AVX2 but not AVX-512."""

from collections.abc import Mapping
from typing import Any

from llvmlite import ir

from downslope.backends.cpu import control
from downslope.backends.cpu.instructions import TYPES, Lanes
from downslope.ir.graph import Node, bits_of

_ZERO = control.word(0)


class Avx2Lanes(Lanes):
    """AVX2 masks whole 32-bit words only, so LLVM would branch on each narrower lane.

    Here the words are masked, and the up to three bytes after them are copied through the stack.
    """

    def masked_load(self, pointer: Any, dtype: str, mask: Any) -> Any:
        if bits_of(dtype) >= 32:
            return super().masked_load(pointer, dtype, mask)
        words, room, size = self._staging(dtype, mask)
        whole = words.below(self.builder.lshr(size, size.type(2)))
        source = self.builder.bitcast(pointer, room.type)
        words.store(room, _ZERO, "i32", "i32", words.load(source, _ZERO, "i32", "i32", whole))
        self._copy_rest(pointer, room, size)
        return self.builder.load(self.builder.bitcast(room, pointer.type), align=1)

    def masked_store(self, pointer: Any, dtype: str, value: Any, mask: Any) -> None:
        if bits_of(dtype) >= 32:
            super().masked_store(pointer, dtype, value, mask)
            return
        words, room, size = self._staging(dtype, mask)
        whole = words.below(self.builder.lshr(size, size.type(2)))
        value = self.builder.bitcast(value, words.type("i32"))
        words.store(self.builder.bitcast(pointer, room.type), _ZERO, "i32", "i32", value, whole)
        words.store(room, _ZERO, "i32", "i32", value)
        self._copy_rest(room, pointer, size)

    def _staging(self, dtype: str, mask: Any) -> tuple[Lanes, Any, Any]:
        """A vector as words, room for it on the stack, and the bytes that the mask covers."""
        builder, words = self.builder, Lanes(self.builder, self.width * bits_of(dtype) // 32)
        flags = builder.bitcast(mask, ir.IntType(self.width))
        count = builder.ctpop(builder.zext(flags, TYPES["i64"]))
        size = builder.mul(count, count.type(bits_of(dtype) // 8))
        return words, control.stack_array(builder, TYPES["i32"], words.width), size

    def _copy_rest(self, source: Any, target: Any, size: Any) -> None:
        """Copy the bytes after the last whole word. A loop would become a call to `memcpy`."""
        builder = self.builder
        source, target = (builder.bitcast(it, TYPES["i8"].as_pointer()) for it in (source, target))
        with builder.if_then(builder.icmp_signed("!=", builder.and_(size, size.type(3)), _ZERO)):
            first, last = builder.and_(size, size.type(-4)), builder.sub(size, size.type(1))
            for at in (first, builder.lshr(builder.add(first, last), size.type(1)), last):
                control.set_item(builder, target, at, control.item(builder, source, at))

    def narrowed(self, nodes: Mapping[int, Node], values: Mapping[int, Any], index: int) -> Any:
        if self.width != 32:
            return super().narrowed(nodes, values, index)
        builder, words = self.builder, Lanes(self.builder, 8).type("i32")
        mixed = builder.bitcast(_Packer(self, nodes, values).low_bytes(index), words)
        ordered = builder.shuffle_vector(mixed, mixed, words([0, 4, 1, 5, 2, 6, 3, 7]))
        return builder.bitcast(ordered, self.type("u8"))


class _Packer:
    """Narrows 32 lanes to bytes, in the mixed order that AVX2's packing leaves.

    LLVM would restore the order after every step. It would also do a code's last operations on
    four registers of words, where one of bytes will do.
    """

    def __init__(self, lanes: Lanes, nodes: Mapping[int, Node], values: Mapping[int, Any]) -> None:
        self._builder, self._bytes = lanes.builder, lanes.type("u8")
        self._nodes, self._values = nodes, values

    def low_bytes(self, index: int) -> Any:
        builder, kind, values = self._builder, self._bytes, self._values
        match self._operation(index):
            case ("cast", x) if self._nodes[x].dtype == "i32":
                return self.low_bytes(x)
            case ("add", x, y) if (step := self._constant(y)) is not None:
                return builder.add(self.low_bytes(x), kind(step % 256))
            case ("min", x, y) if self._constant(y) in range(256) and self._is_shifted(x):
                codes, limit = self._pack(values[x], "packuswb"), kind(self._constant(y))
                return builder.select(builder.icmp_unsigned("<", codes, limit), codes, limit)
            case ("where", test, minus, x) if (signed := self._sign(test, minus, x)) is not None:
                signs = builder.or_(self._pack(values[signed], "packsswb"), kind(1))
                return self._call("psign.b", kind, self.low_bytes(x), signs)
        return self._pack(builder.and_(values[index], values[index].type(255)), "packuswb")

    def _operation(self, index: int) -> tuple[Any, ...]:
        """A node's operation and operands, unless an earlier loop has computed it."""
        node = self._nodes[index]
        return (node.op, *node.args) if all(arg in self._values for arg in node.args) else ()

    def _constant(self, index: int) -> int | None:
        node = self._nodes[index]
        return int(node.attr) if (node.op, node.dtype) == ("constant", "i32") else None

    def _is_shifted(self, index: int) -> bool:
        """Whether a shift keeps a node from being negative."""
        node = self._nodes[index]
        return node.op == "shr" and bool(self._constant(node.args[1]))

    def _sign(self, test: int, minus: int, x: int) -> int | None:
        """The `signed` of `where(signed < 0, 0 - x, x)`, if these are such operands."""
        match self._operation(test), self._operation(minus):
            case ("lt", signed, a), ("sub", b, y) if y == x:
                return signed if self._constant(a) == self._constant(b) == 0 else None
        return None

    def _pack(self, value: Any, last_step: str) -> Any:
        """Both steps saturate."""
        builder, words = self._builder, Lanes(self._builder, 8).type("i32")
        a, b, c, d = (
            builder.shuffle_vector(value, value, words([*range(at, at + 8)]))
            for at in range(0, 32, 8)
        )
        halves = Lanes(builder, 16).type("i16")
        low, high = self._call("packssdw", halves, a, b), self._call("packssdw", halves, c, d)
        return self._call(last_step, self._bytes, low, high)

    def _call(self, name: str, result: Any, *args: Any) -> Any:
        types = [arg.type for arg in args]
        function = control.declare(self._builder.module, f"llvm.x86.avx2.{name}", result, types)
        return self._builder.call(function, args)
