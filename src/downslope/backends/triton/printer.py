"""Prints what all Triton kernels of a program share: their parameters, and the program's values.

Buffers and arguments are numbered, and constants are bit patterns, so no name reaches the source.
"""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from typing import ClassVar

import numpy as np

from downslope.ir.graph import Level, Program

HEAD = 6
"""Each instance works on a piece of one tensor. A piece's row in the table has that tensor, its
first instance, its rows and columns, its matrices' rows and columns, and each buffer's address."""

TYPES = {
    "f16": "tl.float16",
    "f32": "tl.float32",
    "f64": "tl.float64",
    "u4": "tl.uint8",
    "i8": "tl.int8",
    "u8": "tl.uint8",
    "i16": "tl.int16",
    "i32": "tl.int32",
}
_BITS = {"f32": "int32", "f64": "int64", "i32": "int32"}
_OPS = {
    "add": "{0} + {1}",
    "sub": "{0} - {1}",
    "mul": "{0} * {1}",
    "div": "{0} / {1}",
    "abs": "tl.abs({0})",
    "sqrt": "tl.sqrt({0})",
    "max": "tl.maximum({0}, {1}, tl.PropagateNan.ALL)",
    "min": "tl.minimum({0}, {1}, tl.PropagateNan.ALL)",
    "lt": "{0} < {1}",
    "le": "{0} <= {1}",
    "eq": "{0} == {1}",
    "and": "{0} & {1}",
    "or": "{0} | {1}",
    "xor": "{0} ^ {1}",
    "shl": "{0} << {1}",
    "shr": "({0}.to(tl.uint32) >> {1}.to(tl.uint32)).to(tl.int32)",
    "where": "tl.where({0}, {1}, {2})",
    "cast": "{0}.to({type})",
    "bitcast": "{0}.to({type}, bitcast=True)",
    "round_f16": "{0}.to(tl.float16).to(tl.float32)",
    "position": "({element}).to(tl.int32)",
    "block_max": "tl.max(tl.where(inside, {0}, -2147483648))",
    "block_min": "tl.min(tl.where(inside, {0}, 2147483647))",
}
_EXACT = {"div": "tl.div_rn({0}, {1})", "sqrt": "tl.sqrt_rn({0})"}
"""In float32, Triton's plain forms are approximate."""


def indented(lines: Iterator[str]) -> Iterator[str]:
    """The lines, as the body of a statement."""
    return (f"    {line}" for line in lines)


class Printer(ABC):
    """Prints a function called `kernel`.

    Each argument of the program comes as two integers: the bits of a float64, and the address of
    a table with one for each tensor, which is 0 if there is none.
    """

    indices: ClassVar[dict[Level, str]]
    """Expressions for each lane's index in each kind of buffer."""

    def __init__(self, program: Program) -> None:
        self.program = program
        self.numbers = {name: at for at, name in enumerate(program.buffers)}

    @abstractmethod
    def body(self) -> Iterator[str]:
        """The function's lines."""

    def function(self) -> str:
        """The whole text."""
        count = len(self.program.arguments)
        pairs = (f"number{at}: tl.int64, table{at}: tl.int64" for at in range(count))
        head = ", ".join(["owners", "pieces", "partial", "first_chunk: tl.int32", *pairs])
        return "\n".join([f"def kernel({head}):", *indented(self.body()), ""])

    def prologue(self) -> Iterator[str]:
        """Finds the instance's `place` in its tensor, and works out the per-tensor values."""
        yield "chunk = first_chunk + tl.program_id(0)"
        yield f"piece = pieces + tl.load(owners + chunk).to(tl.int64) * {HEAD + len(self.numbers)}"
        yield "tensor = tl.load(piece)"
        yield "place = chunk - tl.load(piece + 1)"
        for at in self.numbers.values():
            yield f"address{at} = tl.load(piece + {HEAD + at})"
        yield from self.values(varying=False)

    def pointers(self, way: str, *, aligned: bool = False) -> Iterator[str]:
        """A pointer to each buffer, under a name that starts with `way`."""
        for at, (dtype, level) in enumerate(self.program.buffers.values()):
            pointer = f"address{at}.to(tl.pointer_type({TYPES[dtype]}))"
            if aligned and level is Level.ELEMENT:
                pointer = f"tl.multiple_of({pointer}, 16)"
            yield f"{way}base{at} = {pointer}"

    def place(self, name: str, way: str) -> tuple[str, str]:
        """The pointers to a tile's part of a buffer, and their mask."""
        dtype, level = self.program.buffers[name]
        if dtype == "u4":
            return f"{way}base{self.numbers[name]} + first_pair + pair", "pair_inside"
        mask = "None" if level is Level.BLOCK else "inside"
        return f"{way}base{self.numbers[name]} + {self.indices[level]}", mask

    def values(self, *, varying: bool, way: str = "") -> Iterator[str]:
        """The nodes that vary along a tensor, or those that do not."""
        for index, node in self.program.nodes.items():
            if (node.level is not Level.TENSOR) == varying:
                yield f"v{index} = {self._expression(index, way)}"

    def _expression(self, index: int, way: str) -> str:
        node = self.program.nodes[index]
        dtype = TYPES.get(node.dtype)
        if node.op == "argument":
            at = self.program.arguments.index(node.attr)
            pointer = f"table{at}.to(tl.int64).to(tl.pointer_type(tl.float64)) + tensor"
            number = f"number{at}.to(tl.int64).to(tl.float64, bitcast=True)"
            return f"tl.load({pointer}, table{at} != 0, {number})"
        if node.op == "constant":
            with np.errstate(over="ignore"):
                value = np.array(float(node.attr)).astype(str(dtype).removeprefix("tl."))
            bits = _BITS[node.dtype]
            return f"tl.full([], {value.view(bits)}, tl.{bits}).to({dtype}, bitcast=True)"
        if node.op == "load":
            loaded = "tl.load({}, {}).to({})".format(*self.place(node.attr, way), dtype)
            if self.program.buffers[node.attr].dtype == "u4":
                return f"tl.interleave({loaded} & 15, {loaded} >> 4)"
            return loaded
        form = _EXACT.get(node.op) if node.dtype == "f32" else None
        args = (f"v{arg}" for arg in node.args)
        return (form or _OPS[node.op]).format(
            *args, type=dtype, element=self.indices[Level.ELEMENT]
        )
