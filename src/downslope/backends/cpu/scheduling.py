"""The native routines that every launch shares: cut it into chunks, run them, add their results."""

import math
from collections.abc import Iterator
from contextlib import contextmanager

from downslope.backends.cpu import records
from downslope.backends.cpu.control import I64, call_address
from downslope.backends.cpu.instructions import TYPES, Lanes
from downslope.backends.cpu.records import Chunk, Frame, Launch, Spec
from downslope.backends.cpu.words import Function, Word

CHUNK = 2**16
"""Elements whose sums are kept apart and added in order, so that no result depends on the number
of threads."""
_TASK = 2**15
"""Small chunks are handed out together, until they have this many elements."""
_CHUNK_COST = 256
"""What starting a chunk costs, in elements."""
_FEWEST_ROWS, _MOST_CHUNKS = 32, 256
"""Each chunk has its own column sums. These limits keep them small beside the tensor."""
_MOST_PARTS = 16
"""Of a tensor with indexed buffers. Each part reads all the indices."""
_LINE = 16
"""Words that keep two counters off one cache line."""


def plan() -> str:
    """`plan(launch)` lists the chunks and tasks. It returns how many bytes the workspace lacks."""
    f = Function(1)
    (launch,) = f.arguments
    spec, tensors = launch[Launch.SPEC], launch[Launch.TENSORS]
    elements = f.variable(0)
    with f.range(0, tensors) as tensor:
        rows, columns = records.size_of(launch, tensor)
        elements.set(elements + rows * columns)
    most = tensors + elements // (CHUNK // 2)
    counters = launch[Launch.TOTALS].skip(tensors * spec[Spec.REDUCTIONS] + _LINE)
    tasks = counters.skip(launch[Launch.THREADS] * _LINE)
    launch[Launch.COUNTERS], launch[Launch.TASKS] = counters, tasks
    launch[Launch.CHUNKS] = tasks.skip(most + 2)
    free = f.variable(records.chunk_at(launch, most))
    with f.when(free > launch[Launch.END]):
        f.leave(free - launch[Launch.END])

    chunks, task, load, empty = (f.variable(0) for _ in range(4))
    tasks[0], indexed = 0, spec[Spec.INDEXED] > 0

    def add_chunk(tensor: Word, start: Word, stop: Word, cost: Word, room: Word | int) -> None:
        chunk = records.chunk_at(launch, chunks)
        chunk[Chunk.TENSOR], chunk[Chunk.START], chunk[Chunk.STOP] = tensor, start, stop
        chunk[Chunk.ACCUMULATORS] = free
        free.set(free.skip(room))
        chunks.set(chunks + 1)
        tasks[task + 1] = chunks
        load.set(load + cost + _CHUNK_COST)
        task.set(task + (load >= _TASK).pick(1, 0))
        load.set((load >= _TASK).pick(0, load))

    with f.range(0, tensors) as tensor:
        rows, columns = records.size_of(launch, tensor)
        count = rows * columns
        empty.set(empty + count.equals(0).pick(1, 0))
        with f.cases() as case:
            with case(indexed):
                parts = ((count + (CHUNK - 1)) // CHUNK).min(_MOST_PARTS)
                with f.range(0, parts) as part:
                    add_chunk(tensor, part, parts, count // parts, 0)
            length, room = _chunk_size(f, launch, tensor, count)
            start = f.variable(0)
            with f.loop() as only_while:
                only_while(start < count)
                stop = f.variable(count)
                with f.when(start + length < count):
                    stop.set(records.block_start(spec, start + length, columns))
                add_chunk(tensor, start, stop, stop - start, room)
                start.set(stop)
    launch[Launch.CHUNK_COUNT], launch[Launch.EMPTY_TENSORS] = chunks, empty
    launch[Launch.TASK_COUNT] = task + (load > 0).pick(1, 0)
    with f.range(0, launch[Launch.THREADS]) as share:
        counters[share * _LINE] = 0
    return f.finish((free - launch[Launch.END]).max(0))


def _chunk_size(f: Function, launch: Word, tensor: Word, count: Word) -> tuple[Word, Word]:
    """The elements in each chunk of a tensor, and the words of its accumulators."""
    spec, length, room = launch[Launch.SPEC], f.variable(CHUNK), f.variable(0)
    row_sums, column_sums = spec[Spec.ROW_SUMS], spec[Spec.COLUMN_SUMS]
    with f.when(row_sums + column_sums > 0):
        rows, columns = records.matrix_of(launch, tensor)
        for_rows = records.accumulator_words(count, columns, f.word(1))
        for_columns = column_sums * records.accumulator_words(count, rows, columns)
        room.set(row_sums * for_rows + for_columns)
        with f.when(for_columns > 0):
            length.set(length.max(columns * _FEWEST_ROWS).max(count // _MOST_CHUNKS))
    return length, room


def accumulator_bytes(shape: tuple[int, ...]) -> int:
    """About what `plan` takes for one buffer of column sums, for a stack of matrices."""
    count, (rows, columns) = math.prod(shape), shape[-2:]
    chunks = -(-count // max(CHUNK, columns * _FEWEST_ROWS, count // _MOST_CHUNKS))
    return 8 * chunks * (columns + records.MARGIN) * (rows > 1) * (1 + (count > rows * columns))


@contextmanager
def _tasks(f: Function, launch: Word) -> Iterator[Word]:
    """Loop over the tasks that this thread gets: those of its own share, and then what is left.

    So the same thread has the same part of memory in each launch, and finds it in its cache.
    """
    count, backward = launch[Launch.TASK_COUNT], launch[Launch.BACKWARD] > 0
    ask, own, shares = launch[Launch.SPEC][Spec.THREAD_NUMBER], f.variable(0), f.variable(1)
    with f.when(ask > 0):
        own.set(
            Word(f.builder, f.builder.zext(call_address(f.builder, ask.value, TYPES["i32"]), I64))
        )
        shares.set(launch[Launch.THREADS].min(count))
    with f.range(own, own + shares) as turn:
        share = turn % shares
        first, end = count * share // shares, count * (share + 1) // shares
        counter = launch[Launch.COUNTERS].skip(share * _LINE).pointer()
        with f.loop() as only_while:
            taken = Word(f.builder, f.builder.atomic_rmw("add", counter, I64(1), "monotonic"))
            only_while(first + taken < end)
            yield launch[Launch.TASKS].skip(backward.pick(end - 1 - taken, first + taken))


def work() -> str:
    """All threads call `work(launch)`, and take tasks until none is left."""
    f = Function(1)
    (launch,) = f.arguments
    spec, tensors, table = (
        launch[field] for field in (Launch.SPEC, Launch.TENSORS, Launch.ADDRESSES)
    )
    buffers, arguments, reductions = (
        spec[field] for field in (Spec.BUFFERS, Spec.ARGUMENTS, Spec.REDUCTIONS)
    )
    frame = f.stack((buffers + arguments + reductions + Frame.ADDRESSES) * 8)
    frame[Frame.LAUNCH] = launch
    addresses, given = frame.skip(Frame.ADDRESSES), launch.skip(Launch.ARGUMENTS)
    numbers, results = addresses.skip(buffers), addresses.skip(buffers + arguments)
    varying, varying_count = f.stack(arguments * 8 + 8), f.variable(0)
    with f.range(0, arguments) as at:
        numbers[at], varying[varying_count] = given[at], at
        varying_count.set(varying_count + given[arguments + at].equals(0).pick(0, 1))
    with f.range(0, reductions) as at:
        results[at] = 0
    with _tasks(f, launch) as task, f.range(task[0], task[1]) as which:
        chunk = records.chunk_at(launch, which)
        tensor = chunk[Chunk.TENSOR]
        frame[Frame.CHUNK], frame[Frame.COLUMNS] = chunk, records.size_of(launch, tensor)[1]
        with f.range(0, buffers) as at:
            addresses[at] = table[at * tensors + tensor]
        with f.range(0, varying_count) as at:
            numbers[varying[at]] = given[arguments + varying[at]][tensor]
        spec[Spec.WALK](frame, chunk[Chunk.START], chunk[Chunk.STOP])
        with f.range(0, reductions) as at:
            chunk[at + Chunk.REDUCTIONS], results[at] = results[at], 0
    return f.finish()


def total() -> str:
    """`total(launch)` combines the chunks' reductions into each tensor's, in order."""
    f = Function(1)
    (launch,) = f.arguments
    builder, one, double = f.builder, Lanes(f.builder, 1), TYPES["f64"]
    spec, tensors = launch[Launch.SPEC], launch[Launch.TENSORS]
    with f.range(0, spec[Spec.REDUCTIONS]) as reduction:
        totals = launch[Launch.TOTALS].skip(reduction * tensors)
        is_peak = spec[reduction + Spec.IS_PEAK] > 0
        with f.range(0, tensors) as tensor:
            totals[tensor] = 0
        with f.range(0, launch[Launch.CHUNK_COUNT]) as which:
            chunk = records.chunk_at(launch, which)
            cell = totals.skip(chunk[Chunk.TENSOR]).pointer(double)
            part = builder.load(chunk.skip(reduction + Chunk.REDUCTIONS).pointer(double))
            ways = (one.combine(op, "f64", builder.load(cell), part) for op in ("max", "sum"))
            builder.store(builder.select(is_peak.value, *ways), cell)
    return f.finish()
