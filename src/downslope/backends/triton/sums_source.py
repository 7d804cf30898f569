"""Prints the Triton kernel that fills one row or column buffer.

One instance takes some of the buffer's sums, and one segment of their terms. A short sum has a
lane to itself, so that tiny matrices keep every lane busy. A long one has `WAYS` lanes.
"""

from collections.abc import Iterator
from typing import ClassVar

from downslope.backends.triton.accumulators import summation
from downslope.backends.triton.printer import TYPES, Printer, indented
from downslope.ir.graph import Level, Program

WARPS, LANES, WAYS = 4, 512, 16
SHORT = 32
"""The most terms of a short sum."""
SEGMENT = 2048
"""A sum with more terms is taken in segments, which go to a float64 table (segments, sums)."""


def source(program: Program) -> str:
    """The text of a function called `kernel`, for a program whose only result is that buffer."""
    return _SumPrinter(program).function()


class _SumPrinter(Printer):
    """In place of its rows and columns, a tensor has its offset in `partial` and its sums."""

    indices: ClassVar = {Level.ELEMENT: "element", Level.ROW: "row", Level.COLUMN: "column"}

    def __init__(self, program: Program) -> None:
        super().__init__(program)
        ((self._target, self._index),) = program.sums.items()
        self._by_row = program.buffers[self._target].level is Level.ROW

    def body(self) -> Iterator[str]:
        by_row, few = self._by_row, LANES // WAYS
        total = summation("total", self.program.nodes, self._index, LANES, across=False)
        yield from self.prologue()
        yield "sums = tl.load(piece + 3)"
        yield "height = tl.load(piece + 4)"
        yield "width = tl.load(piece + 5)"
        yield f"length = {'width' if by_row else 'height'}"
        yield f"short = length <= {SHORT}"
        yield f"ways = tl.where(short, 1, {WAYS})"
        yield f"groups = (sums - 1) // ({LANES} // ways) + 1"
        yield "segment = place // groups"
        yield f"first = (place - segment * groups) * ({LANES} // ways)"
        yield f"size = tl.minimum(length - segment * {SEGMENT}, {SEGMENT}).to(tl.int32)"
        # Neighbouring lanes read neighbouring elements.
        own, way = (f"// {WAYS}", f"% {WAYS}") if by_row else (f"% {few}", f"// {few}")
        yield f"lane = tl.arange(0, {LANES})"
        yield f"own = first + tl.where(short, lane, lane {own})"
        yield f"way = tl.where(short, 0, lane {way})"
        yield f"matrix = own // tl.maximum({'height' if by_row else 'width'}, 1)"
        yield f"origin = {'own * width' if by_row else 'own + matrix * (height - 1) * width'}"
        yield from self.pointers("")
        yield from total.start()
        yield "done = 0"
        yield "while done < size:"
        yield from indented(self._terms())
        yield from indented(total.add())
        yield "    done += ways"
        yield f"totals = {total.result()}"
        yield "if short:"
        yield from indented(self._write("own", "totals"))
        yield "else:"
        shape, axis = ([few, WAYS], 1) if by_row else ([WAYS, few], 0)
        yield f"    folded = tl.sum(tl.reshape(totals, {shape}), {axis})"
        yield f"    places = first + tl.arange(0, {few})"
        yield f"    if length > {SEGMENT}:"
        cells = "partial + tl.load(piece + 2) + segment * sums + places"
        yield f"        tl.store({cells}, folded, places < sums)"
        yield "    else:"
        yield from indented(indented(self._write("places", "folded")))

    def _terms(self) -> Iterator[str]:
        yield "inside = (done + way < size) & (own < sums)"
        yield f"along = segment * {SEGMENT} + (done + way)"
        yield f"element = origin + along{'' if self._by_row else ' * width'}"
        yield f"row = {'own' if self._by_row else 'matrix * height + along'}"
        yield f"column = {'matrix * width + along' if self._by_row else 'own'}"
        yield from self.values(varying=True)

    def _write(self, places: str, totals: str) -> Iterator[str]:
        dtype = TYPES[self.program.buffers[self._target].dtype]
        cells = f"base{self.numbers[self._target]} + {places}"
        yield f"tl.store({cells}, {totals}.to({dtype}), {places} < sums)"
