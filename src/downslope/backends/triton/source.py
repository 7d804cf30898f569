"""Prints a program as the source of a Triton kernel, in which one instance works on one chunk.

Buffers and arguments are numbered, and constants are bit patterns, so no name reaches the source.
"""

from collections.abc import Iterator

import numpy as np

from downslope.ir.graph import BLOCK, Level, Program

CHUNK_BLOCKS = 16
CHUNK = CHUNK_BLOCKS * BLOCK
HEAD = 4
"""A piece's row starts with its tensor, that tensor's first chunk, its rows and its columns.
The address of each buffer follows."""

_TYPES = {
    "f16": "tl.float16",
    "f32": "tl.float32",
    "f64": "tl.float64",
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
    "position": "(start + offset).to(tl.int32)",
    "block_max": "tl.max(tl.where(inside, {0}, -2147483648))",
    "block_min": "tl.min(tl.where(inside, {0}, 2147483647))",
}
_EXACT = {"div": "tl.div_rn({0}, {1})", "sqrt": "tl.sqrt_rn({0})"}
"""In float32, Triton's plain forms are approximate."""


def _indented(lines: Iterator[str]) -> Iterator[str]:
    return (f"    {line}" for line in lines)


def tile(program: Program) -> tuple[int, int]:
    """The warps of an instance, and the elements that they work on at a time.

    A block goes to a single warp. Its scales are then plain scalars, which need no shared memory
    and no barrier. In float64 it takes two, since one may run out of registers.
    """
    double = any(buffer.dtype == "f64" for buffer in program.buffers.values())
    return (1 + double, BLOCK) if program.blocked else (4, 512 if double else 1024)


def options(program: Program, *, nvidia: bool) -> dict[str, int]:
    """For Triton's compiler. Without fused multiply-adds, all back ends give the same bits."""
    shared = {"num_warps": tile(program)[0], "enable_fp_fusion": False, "sanitize_overflow": False}
    # Left to itself, NVIDIA's assembler spills a few registers to fit in one more warp.
    return shared | {"maxnreg": 255} if nvidia else shared


def source(program: Program) -> str:
    """The text of a function called `kernel`.

    Each argument of the program comes as two integers: the bits of a float64, and the address of
    a table with one for each tensor, which is 0 if there is none.
    """
    pairs = (f"number{at}: tl.int64, table{at}: tl.int64" for at in range(len(program.arguments)))
    head = ", ".join(["owners", "pieces", "partial", "first_chunk: tl.int32", *pairs])
    return "\n".join([f"def kernel({head}):", *_indented(_Printer(program).body()), ""])


class _Printer:
    def __init__(self, program: Program) -> None:
        self._program, self._nodes = program, program.nodes
        self._numbers = {name: at for at, name in enumerate(program.buffers)}

    def body(self) -> Iterator[str]:
        """Two loops: one of wide loads and stores, and one for whatever does not allow them."""
        program = self._program
        yield "chunk = first_chunk + tl.program_id(0)"
        yield f"piece = pieces + tl.load(owners + chunk).to(tl.int64) * {HEAD + len(self._numbers)}"
        yield "tensor = tl.load(piece)"
        yield "place = chunk - tl.load(piece + 1)"
        yield "columns = tl.load(piece + 3)"
        for at in self._numbers.values():
            yield f"address{at} = tl.load(piece + {HEAD + at})"
        if program.blocked:
            yield f"per_row = ((columns + {BLOCK - 1}) // {BLOCK}).to(tl.int32)"
            yield f"first = (place * {CHUNK_BLOCKS}).to(tl.int32)"
            yield f"size = tl.minimum(tl.load(piece + 2) * per_row - first, {CHUNK_BLOCKS})"
        else:
            yield f"size = tl.minimum(columns - place * {CHUNK}, {CHUNK})"
        yield "size = size.to(tl.int32)"
        yield from self._values(varying=False)
        spoilers = [
            f"(address{self._numbers[name]} & 15)"
            for name, buffer in program.buffers.items()
            if buffer.level is Level.ELEMENT
        ]
        spoilers.append("(columns & 7)" if program.blocked else "(size & 7)")
        yield f"if ({' | '.join(spoilers)}) == 0:"
        yield from _indented(self._loop("wide"))
        yield "else:"
        yield from _indented(self._loop("narrow"))

    def _loop(self, way: str) -> Iterator[str]:
        """Names carry the way, since Triton joins any that both branches define."""
        program, wide = self._program, way == "wide"
        width = tile(program)[1] // (1 if wide or program.blocked else 2)
        for name, (dtype, level) in program.buffers.items():
            at = self._numbers[name]
            pointer = f"address{at}.to(tl.pointer_type({_TYPES[dtype]}))"
            if wide and level is Level.ELEMENT:
                pointer = f"tl.multiple_of({pointer}, 16)"
            yield f"{way}_base{at} = {pointer}"
        for at, (kind, index) in enumerate(program.reductions.values()):
            dtype = "float64" if kind == "sum" else _BITS[self._nodes[index].dtype]
            yield f"{way}_total{at} = tl.zeros([{width}], tl.{dtype})"
        yield f"{way}_tile = 0"
        yield f"while {way}_tile * {1 if program.blocked else width} < size:"
        # Shifting down and up changes nothing here, but shows the compiler a multiple of 8.
        yield from _indented(self._tile(way, width, " >> 3 << 3" * wide))
        for at, (kind, index) in enumerate(program.reductions.values()):
            total, dtype = f"tl.sum({way}_total{at})", _TYPES[self._nodes[index].dtype]
            if kind == "peak":
                total = f"tl.max({way}_total{at}).to({dtype}, bitcast=True).to(tl.float64)"
            cell = f"partial + chunk.to(tl.int64) * {len(program.reductions)} + {at}"
            yield f"tl.store({cell}, {total})"

    def _tile(self, way: str, width: int, proof: str) -> Iterator[str]:
        program = self._program
        if program.blocked:
            yield f"block = first + {way}_tile"
            yield "row = block // per_row"
            yield f"column = (block - row * per_row).to(tl.int64) * {BLOCK}"
            yield f"start = row.to(tl.int64) * (columns{proof}) + column"
            yield f"length = tl.minimum(columns - column, {BLOCK}).to(tl.int32)"
        else:
            yield f"start = place * {CHUNK} + {way}_tile * {width}"
            yield f"length = size - {way}_tile * {width}"
        yield f"offset = tl.arange(0, {width})"
        yield f"inside = offset < (length{proof})"
        yield from self._values(varying=True, way=way)
        for at, (kind, index) in enumerate(program.reductions.values()):
            total, bits = f"{way}_total{at}", _BITS[self._nodes[index].dtype]
            if kind == "sum":
                yield f"{total} += tl.where(inside, v{index}, 0.0)"
            else:  # As integers, so that NaN wins.
                pattern = f"v{index}.to(tl.{bits}, bitcast=True)"
                yield f"{total} = tl.maximum({total}, tl.where(inside, {pattern}, 0))"
        for name, index in program.stores.items():
            pointer, mask = self._place(name, way)
            yield f"tl.store({pointer}, v{index}.to({_TYPES[program.buffers[name].dtype]}), {mask})"
        yield f"{way}_tile += 1"

    def _place(self, name: str, way: str) -> tuple[str, str]:
        by_block = self._program.buffers[name].level is Level.BLOCK
        offset, mask = ("block", "None") if by_block else ("start + offset", "inside")
        return f"{way}_base{self._numbers[name]} + {offset}", mask

    def _values(self, *, varying: bool, way: str = "") -> Iterator[str]:
        for index, node in self._nodes.items():
            if (node.level is not Level.TENSOR) == varying:
                yield f"v{index} = {self._expression(index, way)}"

    def _expression(self, index: int, way: str) -> str:
        node = self._nodes[index]
        dtype = _TYPES.get(node.dtype)
        if node.op == "argument":
            at = self._program.arguments.index(node.attr)
            pointer = f"table{at}.to(tl.int64).to(tl.pointer_type(tl.float64)) + tensor"
            number = f"number{at}.to(tl.int64).to(tl.float64, bitcast=True)"
            return f"tl.load({pointer}, table{at} != 0, {number})"
        if node.op == "constant":
            with np.errstate(over="ignore"):
                value = np.array(float(node.attr)).astype(str(dtype).removeprefix("tl."))
            bits = _BITS[node.dtype]
            return f"tl.full([], {value.view(bits)}, tl.{bits}).to({dtype}, bitcast=True)"
        if node.op == "load":
            return "tl.load({}, {}).to({})".format(*self._place(node.attr, way), dtype)
        form = _EXACT.get(node.op) if node.dtype == "f32" else None
        return (form or _OPS[node.op]).format(*(f"v{arg}" for arg in node.args), type=dtype)
