"""Spreads row or column values over a tile, and adds a tile up into them. See `tiles`.

Each routine picks its loop by the slabs' size as it runs, so that small ones fill vectors too.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

from downslope.backends.cpu import control
from downslope.backends.cpu.instructions import TYPES, Lanes
from downslope.backends.cpu.records import MARGIN
from downslope.backends.cpu.words import Function, Word

_LANES = 8
_SHORT = 16
"""Runs below this length are added side by side, one in each lane."""


class _Piece(NamedTuple):
    """Part of a row of a slab, or whole rows of one, or whole slabs."""

    offset: Word
    """In the tile."""
    slab: Word
    row: Word
    column: Word
    slabs: Word
    rows: Word
    columns: Word


class _Routine:
    """A function whose first arguments are `buffer, tile, start, stop, depth, width`."""

    def __init__(self, dtype: str, arguments: int) -> None:
        self.f = f = Function(arguments)
        self.buffer, self.tile, self.start, self.stop, self.depth, self.width = f.arguments[:6]
        self.dtype, self.builder = dtype, f.builder
        self.one, self.many = Lanes(f.builder, 1), Lanes(f.builder, _LANES)

    def load(self, lanes: Lanes, array: Word, at: Word, dtype: str, mask: Any = None) -> Any:
        return lanes.load(array.pointer(TYPES[self.dtype]), at.value, self.dtype, dtype, mask)

    def store(
        self, lanes: Lanes, array: Word, at: Word, dtype: str, value: Any, mask: Any = None
    ) -> None:
        lanes.store(array.pointer(TYPES[self.dtype]), at.value, self.dtype, dtype, value, mask)

    @contextmanager
    def pieces(self) -> Iterator[_Piece]:
        """Loop over the tile, in at most five pieces."""
        f, depth, width = self.f, self.depth, self.width
        at, size = f.variable(self.start), depth * width
        with f.loop() as only_while:
            only_while(at < self.stop)
            left, within = self.stop - at, at % size
            row, column = within // width, within % width
            in_row = (column > 0) | (left < width)
            slabs = ((within > 0) | (left < size)).pick(1, left // size)
            rows = in_row.pick(1, (depth - row).min(left // width))
            columns = (width - column).min(left)
            yield _Piece(at - self.start, at // size, row, column, slabs, rows, columns)
            at.set(at + slabs * rows * columns)


def spread(dtype: str) -> str:
    """A function that gives each element of a tile its value, and returns where those lie.

    It writes whole vectors in rising order, so what spills over is overwritten or in the margin.
    """
    r = _Routine(dtype, 6)
    f, many, depth, width = r.f, r.many, r.depth, r.width
    with r.pieces() as piece:
        first = piece.slab * width + piece.column
        with f.when(piece.columns.equals(r.stop - r.start)):
            f.leave(r.buffer + first * (int(dtype[1:]) // 8))

        def repeat(slab: Word) -> Any:
            return many.spread(r.load(r.one, r.buffer, first + slab, dtype))

        with f.when(width.equals(1) & (piece.rows <= _LANES)), f.range(0, piece.slabs) as slab:
            r.store(many, r.tile, piece.offset + slab * depth, dtype, repeat(slab))
        with f.when(width.equals(1) & (piece.rows > _LANES)), f.range(0, piece.slabs) as slab:
            values, top = repeat(slab), piece.offset + slab * depth
            with f.range(top, top + piece.rows, 2 * _LANES) as at:
                r.store(many, r.tile, at, dtype, values)
                r.store(many, r.tile, at + _LANES, dtype, values)
        with f.when((width > 1) & (piece.columns < _LANES)), f.range(0, piece.slabs) as slab:
            mask, top = many.below(piece.columns.value), piece.offset + slab * depth * width
            values = r.load(many, r.buffer, first + slab * width, dtype, mask)
            with f.range(top, top + piece.rows * width, width) as at:
                r.store(many, r.tile, at, dtype, values)
        with f.when(piece.columns >= _LANES), f.range(0, piece.slabs) as slab:
            top, last = piece.offset + slab * depth * width, piece.columns - _LANES
            with f.range(0, piece.columns, _LANES) as strip:
                column = strip.min(last)
                values = r.load(many, r.buffer, first + slab * width + column, dtype)
                with f.range(top, top + piece.rows * width, width) as at:
                    r.store(many, r.tile, at + column, dtype, values)
    return f.finish(r.tile)


def add(dtype: str) -> str:
    """A function that adds a tile to its sums, in float64, and writes those that end in it.

    Its last arguments are the chunk's first element and its accumulators. The sums of a slab that
    began in an earlier chunk are written again by `tiles.merge`.
    """
    r = _Routine(dtype, 8)
    f, depth, width = r.f, r.depth, r.width
    chunk_start, accumulators = f.arguments[6:]
    with r.pieces() as piece:
        whole = piece.rows.equals(depth)
        with f.either(whole) as (whole_slabs, part_of_one):
            with whole_slabs:
                _add_slabs(r, piece)
            with part_of_one:
                later = piece.slab * depth * width > chunk_start
                accumulator = accumulators.skip(later.pick(width + MARGIN, 0))
                opens = (piece.row + piece.column).equals(0)
                fresh = opens | (r.start + piece.offset).equals(chunk_start)
                with f.when(fresh), f.range(0, width + _LANES) as at:
                    accumulator[at] = 0
                _add_part(r, piece, accumulator)
    return f.finish()


def _add_slabs(r: _Routine, piece: _Piece) -> None:
    f, builder, many, depth, width = r.f, r.builder, r.many, r.depth, r.width
    first = piece.slab * width
    side_by_side = (depth < _SHORT) & (piece.slabs >= _LANES)
    with f.either(width.equals(1)) as (runs, columns):
        with runs, f.either(side_by_side) as (short, long):
            with short, f.range(0, piece.slabs, _LANES) as group:
                slab = group.min(piece.slabs - _LANES)
                top, sums = piece.offset + slab * depth, _zeros(r, many)
                with f.range(top, top + depth) as at:
                    values = many.type(r.dtype)(None)
                    for lane in range(_LANES):
                        value = r.load(r.one, r.tile, at + depth * lane, r.dtype)
                        values = builder.insert_element(values, value, TYPES["i32"](lane))
                    _increase(r, sums, many.cast(values, r.dtype, "f64"))
                r.store(many, r.buffer, first + slab, "f64", builder.load(sums))
            with long, f.range(0, piece.slabs) as slab:
                total = _run_sum(r, piece.offset + slab * depth, depth)
                r.store(r.one, r.buffer, first + slab, "f64", total)
        with columns, f.range(0, piece.slabs) as slab, f.range(0, width, _LANES) as strip:
            sums = _strip_sums(r, many, piece.offset + slab * depth * width + strip, depth)
            _write(r, many, first + slab * width + strip, first + piece.slabs * width, sums)


def _add_part(r: _Routine, piece: _Piece, accumulator: Word) -> None:
    f, builder, many, width = r.f, r.builder, r.many, r.width
    cells, first = accumulator.pointer(TYPES["f64"]), piece.slab * width + piece.column
    closes = (piece.row + piece.rows).equals(r.depth)
    with f.either(width.equals(1)) as (run, columns):
        with run:
            _increase(r, cells, _run_sum(r, piece.offset, piece.rows))
            with f.when(closes):
                r.store(r.one, r.buffer, first, "f64", builder.load(cells))
        with columns, f.range(0, piece.columns, _LANES) as strip:
            place = (piece.column + strip).value
            old = many.load(cells, place, "f64", "f64")
            new = builder.fadd(old, _strip_sums(r, many, piece.offset + strip, piece.rows))
            sums = builder.select(many.below((piece.columns - strip).value), new, old)
            many.store(cells, place, "f64", "f64", sums)
            with f.when(closes):
                _write(r, many, first + strip, first + piece.columns, sums)


def _zeros(r: _Routine, lanes: Lanes) -> Any:
    return control.variable(r.builder, lanes.type("f64")(None))


def _increase(r: _Routine, cell: Any, values: Any) -> None:
    r.builder.store(r.builder.fadd(r.builder.load(cell), values), cell)


def _run_sum(r: _Routine, top: Word, length: Word) -> Any:
    """The sum of `length` neighbours in the tile."""
    lanes = Lanes(r.builder, 2 * _LANES)
    sums, rest = _zeros(r, lanes), length % lanes.width
    with r.f.range(top, top + length - rest, lanes.width) as at:
        _increase(r, sums, r.load(lanes, r.tile, at, "f64"))
    with r.f.when(rest > 0):
        tail = r.load(lanes, r.tile, top + length - rest, r.dtype)
        tail = r.builder.select(lanes.below(rest.value), tail, tail.type(None))
        _increase(r, sums, lanes.cast(tail, r.dtype, "f64"))
    return lanes.fold("sum", "f64", r.builder.load(sums))


def _strip_sums(r: _Routine, lanes: Lanes, top: Word, rows: Word) -> Any:
    """The sums down a vector of neighbouring columns. Lanes past the last column mean nothing."""
    sums = control.variable(r.builder, r.load(lanes, r.tile, top, "f64"))
    with r.f.range(top + r.width, top + rows * r.width, r.width) as at:
        _increase(r, sums, r.load(lanes, r.tile, at, "f64"))
    return r.builder.load(sums)


def _write(r: _Routine, lanes: Lanes, at: Word, end: Word, sums: Any) -> None:
    """Write a vector, but nothing from `end` on. Later writes replace its lanes of no meaning."""
    with r.f.either(at + lanes.width <= end) as (inside, at_the_end):
        with inside:
            r.store(lanes, r.buffer, at, "f64", sums)
        with at_the_end:
            r.store(lanes, r.buffer, at, "f64", sums, lanes.below((end - at).value))
