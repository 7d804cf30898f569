"""Runs a program's body on the rows that a sparse gradient names."""

from downslope.backends.cpu import records
from downslope.backends.cpu.instructions import emit_prefetch
from downslope.backends.cpu.records import Chunk, Frame, Operand, Spec
from downslope.backends.cpu.words import Function, Word

_BATCH = 512
"""Indices that are sifted at a time."""
_AHEAD = 8
"""Rows that are on their way from memory."""
_FETCHED_BYTES = 1024
"""Of a longer row, the CPU fetches the rest by itself."""
_GOLDEN = 0x9E3779B97F4A7C15 - 2**64


def walk() -> str:
    """`walk(frame, part, parts)` updates, in order, the entries whose index hashes to `part`.

    So all entries for one row go to one thread.
    """
    f = Function(3)
    frame, part, parts = f.arguments
    launch, tensor = frame[Frame.LAUNCH], frame[Frame.CHUNK][Chunk.TENSOR]
    spec = launch[records.Launch.SPEC]
    entries, length = records.size_of(launch, tensor)
    indices = records.address_of(launch, spec[Spec.BUFFERS], tensor)
    chosen = f.stack(8 * _BATCH)

    def locate(at: Word, row: Word) -> tuple[Word, Word, Word]:
        operand = records.operand_at(spec, at)
        buffer, size = operand[Operand.BUFFER], length * operand[Operand.ITEM_SIZE]
        return buffer, records.address_of(launch, buffer, tensor) + row * size, size

    with f.range(0, entries, _BATCH) as first:
        count = f.variable(0)
        with f.range(first, entries.min(first + _BATCH)) as entry:
            chosen[count] = entry
            its_part = ((indices[entry] * _GOLDEN) >> 32) * parts >> 32
            count.set(count + its_part.equals(part).pick(1, 0))
        with f.range(-_AHEAD, count) as turn:
            with f.when(turn + _AHEAD < count), f.range(0, spec[Spec.OPERANDS]) as at:
                _, row, size = locate(at, indices[chosen[turn + _AHEAD]])
                with f.range(row & -64, row + size.min(_FETCHED_BYTES), 64) as line:
                    emit_prefetch(f.builder, line.value, f.word(0).value)
            with f.when(turn >= 0):
                entry = chosen[turn]
                with f.range(0, spec[Spec.OPERANDS]) as at:
                    # The body adds the entry's own offset to every address.
                    buffer, shifted, _ = locate(at, indices[entry] - entry)
                    frame[buffer + Frame.ADDRESSES] = shifted
                spec[Spec.BODY](frame, entry * length, (entry + 1) * length)
    return f.finish()
