"""Emits the function that runs a program over one chunk of a tensor."""

from functools import partial

from downslope.backends.cpu.avx2 import Avx2Lanes
from downslope.backends.cpu.blocks import emit_blocks
from downslope.backends.cpu.emitter import Emitter
from downslope.backends.cpu.instructions import Lanes
from downslope.backends.cpu.loops import loops_of
from downslope.backends.cpu.totals import Totals
from downslope.backends.cpu.words import Function
from downslope.ir.graph import Program

WIDTH = 16
"""Lanes per instruction. It is the same on every CPU, so sums are too; LLVM splits as needed."""
_STRIP = 256
"""Elements that one loop takes before the next does, where there are several."""
_FETCH_AHEAD = 512
"""In elements. It is doubled where other buffers are tiles, since the body pauses between those."""


def body_module(program: Program, streamed: tuple[str, ...] = (), avx2: bool = False) -> str:
    """`body(frame, start, stop)` runs the program on a range of elements, of whole blocks.

    It prefetches the `streamed` buffers, as the CPU by itself falls behind any long loop.
    """
    f, lanes = Function(3), Avx2Lanes if avx2 else Lanes
    (emit_blocks if program.blocked else _emit_elements)(f, program, streamed, lanes)
    return f.finish()


def _emit_elements(
    f: Function, program: Program, streamed: tuple[str, ...], lanes: type[Lanes]
) -> None:
    _, first, stop = f.arguments
    emitter = Emitter(f, program, program.nodes, lanes(f.builder, WIDTH))
    loops, totals = loops_of(program, program.nodes), Totals(program, emitter.lanes)
    carried = emitter.stack_arrays(loops, _STRIP)
    distance = _FETCH_AHEAD * (1 if len(streamed) == len(program.buffers) else 2)
    strip = stop - first if len(loops) == 1 else _STRIP
    with f.range(first, stop, strip) as start:
        span = start, stop.min(start + strip)
        for loop in loops:
            ahead = partial(emitter.prefetch, streamed * (loop is loops[0]), distance)
            emitter.loop(loop, span, emitter.uniform, carried, totals, before=ahead)
    totals.add_to(emitter.results)
