"""The LLVM instruction for each operation of a graph, on one lane or on a vector of them."""

from collections.abc import Mapping
from typing import Any

from llvmlite import ir

from downslope.backends.cpu.control import declare
from downslope.ir.graph import Node, bits_of

TYPES = {
    "bool": ir.IntType(1),
    "f16": ir.HalfType(),
    "f32": ir.FloatType(),
    "f64": ir.DoubleType(),
    "u4": ir.IntType(8),  # The unit of its memory.
    "i8": ir.IntType(8),
    "u8": ir.IntType(8),
    "i16": ir.IntType(16),
    "i32": ir.IntType(32),
    "i64": ir.IntType(64),
}
_FLOAT = {"add": "fadd", "sub": "fsub", "mul": "fmul", "div": "fdiv"}
_INTEGER = {"and": "and_", "or": "or_", "shr": "lshr"}
_COMPARE = {"lt": "<", "le": "<=", "eq": "=="}


def emit_prefetch(builder: Any, address: Any, offset: Any) -> Any:
    """Start the line at `address + offset` on its way to the cache. Returns `address`."""
    byte, word = TYPES["i8"].as_pointer(), TYPES["i32"]
    hint = declare(builder.module, "llvm.prefetch.p0", ir.VoidType(), [byte, word, word, word])
    target = builder.inttoptr(builder.add(address, offset), byte)
    builder.call(hint, [target, word(0), word(3), word(1)])
    return address


class Lanes:
    """Emits instructions that work on `width` elements at once.

    No instruction carries a fast-math flag, so each rounds as IEEE 754 says on every CPU.
    """

    def __init__(self, builder: Any, width: int) -> None:
        self.builder = builder
        self.width = width

    def type(self, dtype: str) -> Any:
        """The LLVM type of `width` values."""
        return TYPES[dtype] if self.width == 1 else ir.VectorType(TYPES[dtype], self.width)

    def spread(self, scalar: Any) -> Any:
        """The same value in every lane."""
        if self.width == 1:
            return scalar
        empty = ir.Constant(ir.VectorType(scalar.type, self.width), ir.Undefined)
        first = self.builder.insert_element(empty, scalar, TYPES["i32"](0))
        return self.builder.shuffle_vector(first, empty, ir.Constant(self.type("i32"), None))

    def positions(self, first: Any) -> Any:
        """The index of each lane, as i32, given the first one's."""
        start = self.spread(self.builder.trunc(first, TYPES["i32"]))
        if self.width == 1:
            return start
        return self.builder.add(start, ir.Constant(self.type("i32"), list(range(self.width))))

    def below(self, count: Any) -> Any:
        """A mask of the first `count` lanes."""
        limit = self.spread(self.builder.trunc(count, TYPES["i32"]))
        return self.builder.icmp_signed("<", self.positions(TYPES["i64"](0)), limit)

    def all(self, flags: Any) -> Any:
        """Whether every lane is true."""
        bits = ir.IntType(self.width)
        return self.builder.icmp_signed("==", self.builder.bitcast(flags, bits), bits(-1))

    def load(self, base: Any, offset: Any, stored: str, dtype: str, mask: Any = None) -> Any:
        """Read values of type `stored` at any alignment, and widen them to `dtype`.

        A `mask` is one from `below`. The memory of other lanes is not touched, and they are zero.
        """
        if stored == "u4":
            return self._load_nibbles(base, offset, mask)
        pointer = self._pointer(base, offset, stored)
        if mask is None:
            return self.cast(self.builder.load(pointer, align=1), stored, dtype)
        return self.cast(self.masked_load(pointer, stored, mask), stored, dtype)

    def store(
        self, base: Any, offset: Any, stored: str, dtype: str, value: Any, mask: Any = None
    ) -> None:
        """The reverse of `load`."""
        if stored == "u4":
            self._store_nibbles(base, offset, self.cast(value, dtype, "u8"), mask)
            return
        narrow, pointer = self.cast(value, dtype, stored), self._pointer(base, offset, stored)
        if mask is None:
            self.builder.store(narrow, pointer, align=1)
        else:
            self.masked_store(pointer, stored, narrow, mask)

    def masked_load(self, pointer: Any, dtype: str, mask: Any) -> Any:
        """The instruction of a `load` with a mask."""
        kind = self.type(dtype)
        return self._call("masked.load", dtype, kind, pointer, TYPES["i32"](1), mask, kind(None))

    def masked_store(self, pointer: Any, dtype: str, value: Any, mask: Any) -> None:
        """That of a `store` with a mask."""
        self._call("masked.store", dtype, ir.VoidType(), value, pointer, TYPES["i32"](1), mask)

    def narrowed(self, nodes: Mapping[int, Node], values: Mapping[int, Any], index: int) -> Any:
        """The low byte of each lane of a node."""
        return self.cast(values[index], nodes[index].dtype, "u8")

    def _in_pairs(self, offset: Any, mask: Any) -> tuple["Lanes", Any, Any]:
        """The lanes, the offset and the mask of the bytes that hold 4-bit elements."""
        pairs = type(self)(self.builder, self.width // 2)
        if mask is not None:
            even = pairs.type("i32")(list(range(0, self.width, 2)))
            mask = self.builder.shuffle_vector(mask, mask, even)
        return pairs, self.builder.lshr(offset, offset.type(1)), mask

    def _load_nibbles(self, base: Any, offset: Any, mask: Any) -> Any:
        builder, (pairs, offset, mask) = self.builder, self._in_pairs(offset, mask)
        words = Lanes(builder, self.width // 8).type("i32")
        packed = builder.bitcast(pairs.load(base, offset, "u8", "u8", mask), words)
        kind, lanes = self.type("i32"), range(self.width)
        repeated = builder.shuffle_vector(packed, packed, kind([at // 8 for at in lanes]))
        on_top = builder.shl(repeated, kind([28 - at % 8 * 4 for at in lanes]))
        return builder.lshr(on_top, kind(28))  # LLVM can fold an extension of the sign into this.

    def _store_nibbles(self, base: Any, offset: Any, value: Any, mask: Any) -> None:
        builder, (pairs, offset, mask) = self.builder, self._in_pairs(offset, mask)
        word = pairs.type("i16")
        apart = builder.and_(builder.bitcast(value, word), word(0x0F0F))
        packed = builder.or_(apart, builder.lshr(apart, word(4)))
        pairs.store(base, offset, "u8", "i16", packed, mask)

    def _pointer(self, base: Any, offset: Any, dtype: str) -> Any:
        element = self.builder.gep(base, [offset])
        return self.builder.bitcast(element, self.type(dtype).as_pointer())

    def cast(self, value: Any, source: str, target: str) -> Any:
        """Convert by value."""
        if source == target:
            return value
        if source == "bool":
            return self.cast(self.builder.zext(value, self.type("i32")), "i32", target)
        if target == "bool":
            return self.builder.icmp_signed("!=", value, value.type(None))
        grows = bits_of(target) > bits_of(source)
        if source[0] == target[0] == "f":
            name = "fpext" if grows else "fptrunc"
        elif "f" in (source[0], target[0]):
            name = "fptosi" if source[0] == "f" else "sitofp"
        else:
            name = ("zext" if source[0] == "u" else "sext") if grows else "trunc"
        return getattr(self.builder, name)(value, self.type(target))

    def compute(self, node: Node, args: list[Any], dtype: str) -> Any:
        """The result of `node`, whose last operand is of type `dtype`."""
        builder, op, is_float = self.builder, node.op, dtype[0] == "f"
        if op == "cast":
            return self.cast(args[0], dtype, node.dtype)
        if op == "bitcast":
            return builder.bitcast(args[0], self.type(node.dtype))
        if op == "round_f16":
            return self.cast(self.cast(args[0], "f32", "f16"), "f16", "f32")
        if op == "where":
            return builder.select(*args)
        if op in _COMPARE:
            return (builder.fcmp_ordered if is_float else builder.icmp_signed)(_COMPARE[op], *args)
        if op in ("max", "min"):
            return self.combine(op, dtype, *args)
        if op == "abs" and not is_float:
            return self.combine("max", dtype, args[0], builder.sub(args[0].type(None), args[0]))
        if op in ("abs", "sqrt"):
            return self._call("fabs" if op == "abs" else op, dtype, args[0].type, args[0])
        return getattr(builder, _FLOAT[op] if is_float else _INTEGER.get(op, op))(*args)

    def combine(self, op: str, dtype: str, a: Any, b: Any) -> Any:
        """The `sum`, `max` or `min` of two values. NaN wins."""
        builder, relation = self.builder, ">" if op == "max" else "<"
        if op == "sum":
            return builder.fadd(a, b)
        if dtype[0] != "f":
            return builder.select(builder.icmp_signed(relation, a, b), a, b)
        chosen = builder.select(builder.fcmp_ordered(relation, a, b), a, b)
        return builder.select(builder.fcmp_unordered("uno", a, a), a, chosen)

    def add_square(self, total: Any, widened: Any) -> Any:
        """`total` plus the square of a float32 value in float64.

        That square is exact, so the bits are the same whether or not the CPU fuses the two.
        """
        return self._call("fmuladd", "f64", total.type, widened, widened, total)

    def fold(self, op: str, dtype: str, vector: Any) -> Any:
        """Combine all lanes into one, in a fixed order."""
        return self.builder.extract_element(self.narrow(op, dtype, vector, 1), TYPES["i32"](0))

    def narrow(self, op: str, dtype: str, vector: Any, lanes: int, runs: int = 1) -> Any:
        """Combine the halves of a vector, or of its equal `runs`, until it has so many lanes."""
        width = self.width
        while width > lanes:
            width //= 2
            mask, half = ir.VectorType(TYPES["i32"], width), width // runs
            places = [at + at // half * half for at in range(width)]
            low, high = (
                self.builder.shuffle_vector(vector, vector, mask([at + shift for at in places]))
                for shift in (0, half)
            )
            vector = self.combine(op, dtype, low, high)
        return vector

    def _call(self, name: str, dtype: str, result: Any, *args: Any) -> Any:
        suffix = f"v{self.width}" * (self.width > 1) + dtype.replace("u", "i")
        name = f"llvm.{name}.{suffix}" + ".p0" * name.startswith("masked")
        function = declare(self.builder.module, name, result, [arg.type for arg in args])
        return self.builder.call(function, args)
