"""Adds a tile up into its row or column sums, in float64."""

from functools import reduce
from typing import Any

from downslope.backends.cpu import control
from downslope.backends.cpu.instructions import TYPES
from downslope.backends.cpu.records import MARGIN
from downslope.backends.cpu.slabs import LANES, SHALLOW, Piece, SlabFunction
from downslope.backends.cpu.words import Word

_WIDE = 2 * LANES


def add(dtype: str) -> str:
    """A function that adds a tile to its sums, and writes those that end in it.

    Its last arguments are the chunk's first element and its accumulators. The sums of a slab that
    began in an earlier chunk are written again by `tiles.merge`.
    """
    f = SlabFunction(dtype, 8)
    chunk_start, accumulators = f.arguments[6:]
    with f.pieces() as piece, f.cases() as case:
        whole = piece.rows.equals(f.depth)
        with case(whole & f.width.equals(1)):
            _add_runs(f, piece)
        with case(whole):
            _add_slabs(f, piece)
        later = piece.slab * f.depth * f.width > chunk_start
        accumulator = accumulators.skip(later.pick(f.width + MARGIN, 0))
        fresh = (piece.row + piece.column).equals(0) | (f.start + piece.offset).equals(chunk_start)
        with f.when(fresh), f.range(0, f.width + _WIDE) as at:
            accumulator[at] = 0
        _add_part(f, piece, accumulator)
    return f.finish()


def _add_runs(f: SlabFunction, piece: Piece) -> None:
    """Whole slabs of width 1. Short ones are added side by side, one in each lane."""
    builder, lanes, several = f.builder, f.lanes(LANES), piece.slabs >= LANES
    with f.cases() as case:
        for depth in SHALLOW:
            with case(several & f.depth.equals(depth)), f.each_vector(piece) as (top, target):
                values = f.load(LANES * depth, f.tile, top, f.dtype)
                rows = (
                    f.shuffle(values, [*range(at, LANES * depth, depth)]) for at in range(depth)
                )
                sums = reduce(builder.fadd, (lanes.cast(row, f.dtype, "f64") for row in rows))
                f.store(f.buffer, target, "f64", sums)
        with case(several & (f.depth < _WIDE)), f.each_vector(piece) as (top, target):
            cell = control.variable(builder, lanes.type("f64")(None))
            with f.range(top, top + f.depth) as at:
                values = lanes.type(f.dtype)(None)
                for lane in range(LANES):
                    value = f.load(1, f.tile, at + f.depth * lane, f.dtype)
                    values = builder.insert_element(values, value, TYPES["i32"](lane))
                _increase(f, cell, lanes.cast(values, f.dtype, "f64"))
            f.store(f.buffer, target, "f64", builder.load(cell))
        with f.each_slab(piece) as (top, target):
            f.store(f.buffer, target, "f64", _run_sum(f, top, f.depth))


def _add_slabs(f: SlabFunction, piece: Piece) -> None:
    end, narrow = piece.first + piece.slabs * f.width, LANES // 2
    with f.cases() as case:
        for depth in SHALLOW:
            fits = f.depth.equals(depth) & (f.width <= narrow)
            with case(fits), f.each_slab(piece) as (top, target):
                rows = (f.load(narrow, f.tile, top + f.width * at, "f64") for at in range(depth))
                _write(f, target, end, reduce(f.builder.fadd, rows))
        with f.each_slab(piece) as (top, target), f.range(0, f.width, LANES) as strip:
            _write(f, target + strip, end, _strip_sums(f, LANES, top + strip, f.depth))


def _add_part(f: SlabFunction, piece: Piece, accumulator: Word) -> None:
    builder, cells = f.builder, accumulator.pointer(TYPES["f64"])
    closes = (piece.row + piece.rows).equals(f.depth)

    def add_strips(count: int) -> None:
        lanes = f.lanes(count)

        def add_strip(strip: Word, mask: Any) -> None:
            place = (piece.column + strip).value
            old = lanes.load(cells, place, "f64", "f64")
            sums = builder.fadd(old, _strip_sums(f, count, piece.offset + strip, piece.rows))
            sums = sums if mask is None else builder.select(mask, sums, old)
            lanes.store(cells, place, "f64", "f64", sums)
            with f.when(closes):
                f.store(f.buffer, piece.first + strip, "f64", sums, mask)

        whole = piece.columns & -count
        with f.range(0, whole, count) as strip:
            add_strip(strip, None)
        with f.when(whole < piece.columns):
            add_strip(whole, lanes.below((piece.columns - whole).value))

    with f.cases() as case:
        with case(f.width.equals(1)):
            _increase(f, cells, _run_sum(f, piece.offset, piece.rows))
            with f.when(closes):
                f.store(f.buffer, piece.first, "f64", builder.load(cells))
        with case(piece.columns <= LANES):
            add_strips(LANES)
        add_strips(_WIDE)


def _increase(f: SlabFunction, cell: Any, values: Any) -> None:
    f.builder.store(f.builder.fadd(f.builder.load(cell), values), cell)


def _run_sum(f: SlabFunction, top: Word, length: Word) -> Any:
    """The sum of `length` neighbours in the tile."""
    lanes, rest = f.lanes(_WIDE), length % _WIDE
    cell = control.variable(f.builder, lanes.type("f64")(None))
    with f.range(top, top + length - rest, _WIDE) as at:
        _increase(f, cell, f.load(_WIDE, f.tile, at, "f64"))
    with f.when(rest > 0):
        tail = f.load(_WIDE, f.tile, top + length - rest, f.dtype)
        tail = f.builder.select(lanes.below(rest.value), tail, tail.type(None))
        _increase(f, cell, lanes.cast(tail, f.dtype, "f64"))
    return lanes.fold("sum", "f64", f.builder.load(cell))


def _strip_sums(f: SlabFunction, count: int, top: Word, rows: Word) -> Any:
    """The sums down `count` neighbouring columns. Lanes past the last column mean nothing."""
    cell = control.variable(f.builder, f.load(count, f.tile, top, "f64"))
    with f.range(top + f.width, top + rows * f.width, f.width) as at:
        _increase(f, cell, f.load(count, f.tile, at, "f64"))
    return f.builder.load(cell)


def _write(f: SlabFunction, at: Word, end: Word, sums: Any) -> None:
    """Write a vector, but nothing from `end` on. Later writes replace its lanes of no meaning."""
    with f.cases() as case:
        with case(at + sums.type.count <= end):
            f.store(f.buffer, at, "f64", sums)
        f.store(f.buffer, at, "f64", sums, f.lanes(sums.type.count).below((end - at).value))
