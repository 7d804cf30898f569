"""What `spreading` and `summing` share: the walk over the slabs of a tile. See `tiles`.

Both pick their loop by the slabs' size as they run, so that small slabs fill vectors too.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

from downslope.backends.cpu.instructions import TYPES, Lanes
from downslope.backends.cpu.words import Function, Word

LANES = 8
SHALLOW = 2, 3, 4
"""A loop down so few rows costs more than its work, so each of these depths is written out."""


class Piece(NamedTuple):
    """Part of a row of a slab, or whole rows of one, or whole slabs."""

    offset: Word
    """Its first element in the tile."""
    first: Word
    """Its first value in the buffer."""
    slab: Word
    row: Word
    column: Word
    slabs: Word
    rows: Word
    columns: Word


class SlabFunction(Function):
    """A function whose first arguments are `buffer, tile, start, stop, depth, width`."""

    def __init__(self, dtype: str, arguments: int) -> None:
        super().__init__(arguments)
        self.buffer, self.tile, self.start, self.stop, self.depth, self.width = self.arguments[:6]
        self.dtype = dtype

    def lanes(self, count: int) -> Lanes:
        """Instructions on so many values."""
        return Lanes(self.builder, count)

    def load(self, count: int, array: Word, at: Word, dtype: str, mask: Any = None) -> Any:
        """`count` values of the buffer or the tile, as `dtype`."""
        base = array.pointer(TYPES[self.dtype])
        return self.lanes(count).load(base, at.value, self.dtype, dtype, mask)

    def store(self, array: Word, at: Word, dtype: str, values: Any, mask: Any = None) -> None:
        """The reverse of `load`."""
        lanes = self.lanes(getattr(values.type, "count", 1))
        lanes.store(array.pointer(TYPES[self.dtype]), at.value, self.dtype, dtype, values, mask)

    def shuffle(self, values: Any, places: list[int]) -> Any:
        """The vector of these lanes of `values`."""
        order = self.lanes(len(places)).type("i32")(places)
        return self.builder.shuffle_vector(values, values, order)

    @contextmanager
    def pieces(self) -> Iterator[Piece]:
        """Loop over the tile, in at most five pieces."""
        depth, width = self.depth, self.width
        at, size = self.variable(self.start), depth * width
        with self.loop() as only_while:
            only_while(at < self.stop)
            left, slab, within = self.stop - at, at // size, at % size
            row, column = within // width, within % width
            slabs = ((within > 0) | (left < size)).pick(1, left // size)
            rows = ((column > 0) | (left < width)).pick(1, (depth - row).min(left // width))
            columns = (width - column).min(left)
            first = slab * width + column
            yield Piece(at - self.start, first, slab, row, column, slabs, rows, columns)
            at.set(at + slabs * rows * columns)

    @contextmanager
    def each_slab(self, piece: Piece) -> Iterator[tuple[Word, Word]]:
        """Loop over a piece's slabs, for the places of each in the tile and in the buffer."""
        with self.range(0, piece.slabs) as slab:
            yield piece.offset + slab * self.depth * self.width, piece.first + slab * self.width

    @contextmanager
    def each_vector(self, piece: Piece) -> Iterator[tuple[Word, Word]]:
        """The same for `LANES` slabs of width 1 at a time. The last ones may come twice."""
        with self.range(0, piece.slabs, LANES) as group:
            slab = group.min(piece.slabs - LANES)
            yield piece.offset + slab * self.depth, piece.first + slab
