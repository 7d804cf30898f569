"""Gives each element of a tile the value of its row or column."""

from downslope.backends.cpu.records import MARGIN
from downslope.backends.cpu.slabs import LANES, SHALLOW, Piece, SlabFunction


def spread(dtype: str) -> str:
    """A function that fills a tile, and returns its address or that of the same values elsewhere.

    It writes whole vectors in rising order, so what spills over is overwritten or in the margin.
    """
    f = SlabFunction(dtype, 6)
    with f.pieces() as piece:
        with f.when(piece.columns.equals(f.stop - f.start)):
            f.leave(f.buffer + piece.first * (int(dtype[1:]) // 8))
        with f.cases() as case:
            with case(f.width.equals(1)):
                _repeat_values(f, piece)
            with case(piece.columns < LANES):
                _repeat_narrow_rows(f, piece)
            with case(piece.columns < 4 * LANES):
                _repeat_rows(f, piece, LANES)
            _repeat_rows(f, piece, 4 * LANES)
    return f.finish(f.tile)


def _repeat_values(f: SlabFunction, piece: Piece) -> None:
    dtype = f.dtype
    with f.cases() as case:
        for depth in SHALLOW:
            fits = f.depth.equals(depth) & (piece.slabs >= LANES)
            with case(fits), f.each_vector(piece) as (top, source):
                values = f.load(LANES, f.buffer, source, dtype)
                places = [at // depth for at in range(LANES * depth)]
                f.store(f.tile, top, dtype, f.shuffle(values, places))
        with case(piece.rows <= LANES), f.each_slab(piece) as (top, source):
            f.store(f.tile, top, dtype, f.lanes(LANES).spread(f.load(1, f.buffer, source, dtype)))
        with f.each_slab(piece) as (top, source):
            values = f.lanes(MARGIN).spread(f.load(1, f.buffer, source, dtype))
            with f.range(top, top + piece.rows, MARGIN) as at:
                f.store(f.tile, at, dtype, values)


def _repeat_narrow_rows(f: SlabFunction, piece: Piece) -> None:
    dtype, mask = f.dtype, f.lanes(LANES).below(piece.columns.value)
    with f.cases() as case:
        for depth in SHALLOW:
            with case(piece.rows.equals(depth)), f.each_slab(piece) as (top, source):
                values = f.load(LANES, f.buffer, source, dtype, mask)
                for row in range(depth):
                    f.store(f.tile, top + f.width * row, dtype, values)
        with f.each_slab(piece) as (top, source):
            values = f.load(LANES, f.buffer, source, dtype, mask)
            with f.range(top, top + piece.rows * f.width, f.width) as at:
                f.store(f.tile, at, dtype, values)


def _repeat_rows(f: SlabFunction, piece: Piece, lanes: int) -> None:
    """The last strip of columns overlaps the one before, so nothing past the row is read."""
    with f.each_slab(piece) as (top, source), f.range(0, piece.columns, lanes) as strip:
        column = strip.min(piece.columns - lanes)
        values = f.load(lanes, f.buffer, source + column, f.dtype)
        with f.range(top, top + piece.rows * f.width, f.width) as at:
            f.store(f.tile, at + column, f.dtype, values)
