"""Runs a body that has row or column buffers, a tile of elements at a time.

The body sees each such buffer as an ordinary one, which lies on the stack. Row and column values
are spread over it before the body runs, and what the body leaves there is added up after it.

For one buffer, a tensor is a run of slabs of `depth` x `width` elements, each with `width` values
in the buffer. A column buffer's slab is a matrix; a row buffer's is one row, as `columns` x 1.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

from downslope.backends.cpu import records
from downslope.backends.cpu.instructions import TYPES, Lanes
from downslope.backends.cpu.records import MARGIN, TILE, Chunk, Frame, Launch, Operand, Spec
from downslope.backends.cpu.words import Function, Word


class _View(NamedTuple):
    """An operand, as one chunk sees it."""

    operand: Word
    address: Word
    depth: Word
    width: Word
    accumulators: Word
    """Their offset in each chunk's room, in words."""


@contextmanager
def _views(f: Function, launch: Word, tensor: Word, sums: bool) -> Iterator[_View]:
    """Loop over the sums or the loads, but for those with a value for each element."""
    spec, offset = launch[Launch.SPEC], f.variable(0)
    rows, columns = records.matrix_of(launch, tensor)
    with f.range(0, spec[Spec.OPERANDS]) as at:
        operand = records.operand_at(spec, at)
        is_column = operand[Operand.IS_COLUMN] > 0
        depth, width = is_column.pick(rows, columns), is_column.pick(columns, 1)
        with f.when(operand[Operand.IS_SUM].equals(int(sums)) & (depth > 1)):
            address = records.address_of(launch, operand[Operand.BUFFER], tensor)
            yield _View(operand, address, depth, width, offset.get())
            size = records.size_of(launch, tensor)
            offset.set(offset + records.accumulator_words(size[0] * size[1], depth, width))


def walk() -> str:
    """`walk(frame, start, stop)` runs the body on a chunk."""
    f = Function(3)
    frame, first, end = f.arguments
    launch, chunk = frame[Frame.LAUNCH], frame[Frame.CHUNK]
    spec, tensor = launch[Launch.SPEC], chunk[Chunk.TENSOR]
    tiles, start = f.stack(spec[Spec.TILE_BYTES]), f.variable(first)

    def point_at(values: Word, operand: Word) -> None:
        shifted = values - start * operand[Operand.ITEM_SIZE]
        frame[operand[Operand.BUFFER] + Frame.ADDRESSES] = shifted

    with f.loop() as only_while:
        only_while(start < end)
        whole = records.block_start(spec, start + TILE, frame[Frame.COLUMNS])
        stop = (start + TILE < end).pick(whole, end)
        with _views(f, launch, tensor, sums=False) as (operand, address, depth, width, _):
            tile = tiles + operand[Operand.TILE_OFFSET]
            point_at(operand[Operand.ROUTINE](address, tile, start, stop, depth, width), operand)
        with _views(f, launch, tensor, sums=True) as view:
            point_at(tiles + view.operand[Operand.TILE_OFFSET], view.operand)
        spec[Spec.BODY](frame, start, stop)
        with _views(f, launch, tensor, sums=True) as (operand, address, depth, width, offset):
            tile, room = tiles + operand[Operand.TILE_OFFSET], chunk[Chunk.ACCUMULATORS]
            add = operand[Operand.ROUTINE]
            add(address, tile, start, stop, depth, width, first, room.skip(offset))
        start.set(stop)
    return f.finish()


def merge() -> str:
    """`merge(launch)` finishes the sums of the slabs that several chunks share, in order."""
    f = Function(1)
    (launch,) = f.arguments
    builder, lanes = f.builder, Lanes(f.builder, 8)
    with f.range(1, launch[Launch.CHUNK_COUNT]) as which:
        before, chunk = records.chunk_at(launch, which - 1), records.chunk_at(launch, which)
        start = chunk[Chunk.START]
        with f.when(start > 0), _views(f, launch, chunk[Chunk.TENSOR], sums=True) as view:
            size, width = view.depth * view.width, view.width
            slab = start // size
            with f.when(slab * size < start):
                later = (before[Chunk.START] < slab * size).pick(width + MARGIN, 0)
                carried = before[Chunk.ACCUMULATORS].skip(view.accumulators + later)
                own = chunk[Chunk.ACCUMULATORS].skip(view.accumulators)
                with f.range(0, width, lanes.width) as at:
                    mine, theirs = (x.pointer(TYPES["f64"]) for x in (own, carried))
                    sums = builder.fadd(
                        *(lanes.load(x, at.value, "f64", "f64") for x in (theirs, mine))
                    )
                    lanes.store(mine, at.value, "f64", "f64", sums)
                    for dtype, item_size in (("f32", 4), ("f64", 8)):
                        fits = view.operand[Operand.ITEM_SIZE].equals(item_size)
                        with f.when(fits & ((slab + 1) * size <= chunk[Chunk.STOP])):
                            target, place = view.address.pointer(TYPES[dtype]), slab * width + at
                            mask = lanes.below((width - at).min(lanes.width).value)
                            lanes.store(target, place.value, dtype, "f64", sums, mask)
    return f.finish()
