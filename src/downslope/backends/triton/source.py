"""Prints a program's stores and reductions as a Triton kernel, with one instance for each chunk."""

import os
from collections.abc import Iterator
from typing import ClassVar

from downslope.backends.triton.accumulators import Accumulator, Peak, summation
from downslope.backends.triton.printer import TYPES, Printer, indented
from downslope.errors import ConfigError
from downslope.ir.graph import BLOCK, Level, Program

CHUNK_BLOCKS = 16
CHUNK = CHUNK_BLOCKS * BLOCK
_TILE = 1024
"""The most elements that an instance works on at a time."""


def _max_registers() -> int:
    name = "DOWNSLOPE_MAX_REGISTERS"
    text = os.environ.get(name) or "96"
    if not (text.isdecimal() and 24 <= int(text) <= 255):
        raise ConfigError.at(
            name, f"{text!r} is not a whole number from 24 to 255; fix or unset it"
        )
    return int(text)


MAX_REGISTERS = _max_registers()
"""For each thread on NVIDIA's GPUs. With 96, a multiprocessor has room for 20 warps.
Kernels on float64 buffers need more, and are not held to it."""


def _is_double(program: Program) -> bool:
    return any(buffer.dtype == "f64" for buffer in program.buffers.values())


def tile(program: Program) -> tuple[int, int]:
    """The warps of an instance, and the elements that they work on at a time.

    A block goes to a single warp if it can. Its scales are then plain scalars, which need no shared
    memory and no barrier. So does a sum over one buffer, such as a norm. A program that holds many
    values for each element takes more warps, so that each thread stays within its registers.
    """
    if _is_double(program):
        return (2, BLOCK) if program.blocked else (4, _TILE // 2)
    held = sum(buffer.level is not Level.BLOCK for buffer in program.buffers.values())
    held += len(program.reductions)
    if program.blocked:
        return 2 if held > 4 else 1, BLOCK
    if len(program.buffers) == 1 and not program.stores:
        return 1, _TILE
    return 8 if held > 7 else 4, _TILE


def options(program: Program, *, nvidia: bool) -> dict[str, int]:
    """For Triton's compiler. Without fused multiply-adds, all back ends give the same bits."""
    shared = {"num_warps": tile(program)[0], "enable_fp_fusion": False, "sanitize_overflow": False}
    # Without any cap, NVIDIA's assembler spills a few registers to fit in one more warp.
    return shared | {"maxnreg": 255 if _is_double(program) else MAX_REGISTERS} if nvidia else shared


def source(program: Program) -> str:
    """The text of a function called `kernel`."""
    return _ChunkPrinter(program).function()


def _wraps(steps: str, place: str, size: str) -> str:
    """`(place + steps) // size` for `place < size` and `steps < _TILE`. No lane divides."""
    near = f"tl.minimum({size}, {_TILE}).to(tl.int32)"
    left = f"tl.minimum({size} - {place}, {_TILE}).to(tl.int32)"
    return f"({steps} + ({near} - {left})) * ({2 * _TILE**2 - 1} // {near} + 1) >> 21"


class _ChunkPrinter(Printer):
    indices: ClassVar = {
        Level.ELEMENT: "start + offset",
        Level.BLOCK: "block",
        Level.ROW: "top + down",
        Level.COLUMN: "(matrix * width + left) + offset + (down - deeper).to(tl.uint32) * -width",
    }

    def __init__(self, program: Program) -> None:
        super().__init__(program)
        self._levels = {buffer.level for buffer in program.buffers.values()}

    def body(self) -> Iterator[str]:
        """Two loops: one of wide loads and stores, and one for whatever does not allow them."""
        program = self.program
        yield from self.prologue()
        yield "columns = tl.load(piece + 3)"
        if self._levels & {Level.ROW, Level.COLUMN}:
            yield "height = tl.load(piece + 4)"
            yield "width = tl.load(piece + 5)"
        if program.blocked:
            yield f"per_row = ((columns + {BLOCK - 1}) // {BLOCK}).to(tl.int32)"
            yield f"first = (place * {CHUNK_BLOCKS}).to(tl.int32)"
            yield f"size = tl.minimum(tl.load(piece + 2) * per_row - first, {CHUNK_BLOCKS})"
        else:
            yield f"size = tl.minimum(columns - place * {CHUNK}, {CHUNK})"
        yield "size = size.to(tl.int32)"
        misaligned = [
            f"(address{self.numbers[name]} & 15)"
            for name, buffer in program.buffers.items()
            if buffer.level is Level.ELEMENT
        ]
        misaligned.append("(columns & 7)" if program.blocked else "(size & 7)")
        yield f"if ({' | '.join(misaligned)}) == 0:"
        yield from indented(self._loop(wide=True))
        yield "else:"
        yield from indented(self._loop(wide=False))

    def _loop(self, *, wide: bool) -> Iterator[str]:
        """Names carry the way, since Triton joins any that both branches define."""
        program, way = self.program, "wide_" if wide else "narrow_"
        width = tile(program)[1] // (1 if wide or program.blocked else 2)
        totals: list[Accumulator] = [
            summation(f"{way}total{at}", program.nodes, index, width, across=True)
            if kind == "sum"
            else Peak(f"{way}total{at}", index, width, program.nodes[index].dtype)
            for at, (kind, index) in enumerate(program.reductions.values())
        ]
        yield from self.pointers(way, aligned=wide)
        for total in totals:
            yield from total.start()
        yield f"{way}tile = 0"
        yield f"while {way}tile * {1 if program.blocked else width} < size:"
        yield from indented(self._indices(way, width, wide))
        yield from indented(self.values(varying=True, way=way))
        if program.blocked and tile(program)[0] > 1:
            # Every warp reads a block's scales, and one writes them.
            yield "    tl.debug_barrier()"
        for name, index in program.stores.items():
            yield from indented(self._store(name, f"v{index}", way))
        for total in totals:
            yield from indented(total.add())
        yield f"    {way}tile += 1"
        for at, total in enumerate(totals):
            yield f"tl.store(partial + chunk.to(tl.int64) * {len(totals)} + {at}, {total.result()})"

    def _store(self, name: str, value: str, way: str) -> Iterator[str]:
        (pointer, mask), dtype = self.place(name, way), self.program.buffers[name].dtype
        if dtype == "u4":
            yield f"even, odd = tl.split(tl.reshape({value}, [{BLOCK // 2}, 2]))"
            value = "((even & 15) | (odd << 4))"
        yield f"tl.store({pointer}, {value}.to({TYPES[dtype]}), {mask})"

    def _indices(self, way: str, width: int, wide: bool) -> Iterator[str]:
        # Shifting down and up changes nothing here, but shows the compiler a multiple of 8.
        proof = " >> 3 << 3" * wide
        if self.program.blocked:
            yield f"block = first + {way}tile"
            yield "row = block // per_row"
            yield f"column = (block - row * per_row).to(tl.int64) * {BLOCK}"
            yield f"start = row.to(tl.int64) * (columns{proof}) + column"
            yield f"length = tl.minimum(columns - column, {BLOCK}).to(tl.int32)"
        else:
            yield f"start = place * {CHUNK} + {way}tile * {width}"
            yield f"length = size - {way}tile * {width}"
        # This adds 0. It keeps the compiler from holding a part of each lane's addresses in
        # registers throughout the loop.
        yield f"offset = tl.arange(0, {width}) + (start >> 62).to(tl.int32) * {_TILE}"
        yield f"inside = offset < (length{proof})"
        if any(buffer.dtype == "u4" for buffer in self.program.buffers.values()):
            halved = " >> 3 << 2" if wide else " >> 1"
            yield f"first_pair = start{halved}"
            yield f"pair = tl.arange(0, {width // 2}) + (start >> 62).to(tl.int32) * {_TILE}"
            yield f"pair_inside = pair < (length{halved})"
        if self._levels & {Level.ROW, Level.COLUMN}:
            yield "top = start // width"
            yield "left = start - top * width"
            yield f"down = {_wraps('offset', 'left', 'width')}"
        if Level.COLUMN in self._levels:
            yield "matrix = top // height"
            yield f"deeper = {_wraps('down', '(top - matrix * height)', 'height')}"
