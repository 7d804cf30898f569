"""Emits the function that runs a program over one chunk of a tensor."""

from collections.abc import Callable
from functools import partial, reduce

from downslope.backends.cpu import control
from downslope.backends.cpu.emitter import Emitter, Values
from downslope.backends.cpu.instructions import TYPES, Lanes
from downslope.backends.cpu.loops import loops_of, needs
from downslope.backends.cpu.records import TILE, Frame
from downslope.backends.cpu.words import Function, Word
from downslope.ir.graph import BLOCK, FastPath, Level, Program

WIDTH = 16
"""Lanes per instruction. It is the same on every CPU, so sums are too; LLVM splits as needed."""
_BLOCKED_WIDTH = 32
"""That of programs with blocks, which fills a vector with their 8-bit codes."""
_FETCH_AHEAD = 2 * BLOCK


def body_module(program: Program, streamed: tuple[str, ...] = ()) -> str:
    """`body(frame, start, stop)` runs the program on a range of elements, of whole blocks.

    Without blocks, it prefetches the `streamed` buffers a tile ahead, into the second-level cache.
    """
    f = Function(3)
    frame, first, stop = f.arguments
    if not program.blocked:
        emitter = Emitter(f, frame, program, program.nodes, WIDTH)
        (loop,) = loops_of(program, program.nodes)

        def fetch_ahead(element: Word) -> None:
            emitter.prefetch(streamed, element + TILE, WIDTH, cache=2)

        emitter.loop(loop, first, stop, emitter.uniform, {}, before=fetch_ahead)
        return f.finish()
    general = _Block(f, frame, program, FastPath(program.nodes, ()))
    fast = program.fast_path and _Block(f, frame, program, program.fast_path)
    columns = frame[Frame.COLUMNS]
    start, left = f.variable(first), f.variable(columns - first % columns)
    per_row = (columns + (BLOCK - 1)) // BLOCK
    block = f.variable(first // columns * per_row + first % columns // BLOCK)
    with f.loop() as only_while:
        only_while(start < stop)
        length = left.min(BLOCK)
        with f.cases() as case:
            if fast:
                with f.attempt() as require, case(_needs_no_mask(program, length)):
                    fast.emit(block, start, start + length, require)
            general.emit(block, start, start + length)
        start.set(start + length)
        left.set((left > BLOCK).pick(left - BLOCK, columns))
        block.set(block + 1)
    return f.finish()


def _needs_no_mask(program: Program, length: Word) -> Word:
    """Whether a block is whole vectors, or can end with one that overlaps its neighbour.

    AVX2 cannot mask bytes, so that is much faster. But a sum would count some elements twice.
    """
    return (length % _BLOCKED_WIDTH).equals(0) if program.reductions else length >= _BLOCKED_WIDTH


class _Block:
    """One way to run a block. Where one of its conditions fails, it gives up before it writes."""

    def __init__(self, f: Function, frame: Word, program: Program, path: FastPath) -> None:
        self._f, self._program, (self._nodes, self._conditions) = f, program, path
        self._emitter = Emitter(f, frame, program, path.nodes, _BLOCKED_WIDTH)
        self._loops = loops_of(program, path.nodes)
        self._carried: Values = {}
        for index in sorted({index for loop in self._loops for index in loop.restored}):
            array = control.stack_array(f.builder, TYPES[path.nodes[index].dtype], BLOCK)
            self._carried[index], array.align = array, 64

    def emit(
        self, block: Word, start: Word, stop: Word, require: Callable[[Word], None] = lambda _: None
    ) -> None:
        """The code for block number `block`, which has these elements."""
        builder, emitter, one = self._f.builder, self._emitter, Lanes(self._f.builder, 1)
        self._check_elements(start, stop, require)
        scalars, overlap = dict(emitter.uniform), bool(self._conditions)
        for turn, loop in enumerate(self._loops):
            for index in loop.per_block:
                if index not in scalars:
                    scalars[index] = emitter.value(one, index, block.value, scalars)
                if index in self._conditions:
                    require(Word(builder, scalars[index]))
            ahead = partial(self._fetch_ahead, start, stop, turn)
            results = emitter.loop(
                loop, start, stop, scalars, self._carried, overlap=overlap, before=ahead
            )
            scalars.update(zip(loop.block_reductions, results, strict=True))
        for name in self._program.stores:
            if self._program.buffers[name].level <= Level.BLOCK:
                emitter.store(one, name, block.value, scalars)

    def _check_elements(self, start: Word, stop: Word, require: Callable[[Word], None]) -> None:
        checks = [index for index in self._conditions if self._nodes[index].level is Level.ELEMENT]
        if not checks:
            return
        builder, emitter, lanes = self._f.builder, self._emitter, self._emitter.lanes
        needed = needs(self._nodes, checks)
        values = emitter.operands(lanes, needed, emitter.uniform)
        with self._f.range(start, stop, lanes.width) as at:
            offset = at.min(stop - lanes.width).value
            for index in needed:
                values[index] = emitter.value(lanes, index, offset, values)
            require(Word(builder, lanes.all(reduce(builder.and_, map(values.get, checks)))))

    def _fetch_ahead(self, start: Word, stop: Word, turn: int, element: Word) -> None:
        """Each loop asks for its share of a later block, so that memory is busy all the time."""
        if (turns := len(self._loops)) > 1:
            progress = (element - start + (stop - start) * turn) // turns
            names = (n for n, it in self._program.buffers.items() if it.level is Level.ELEMENT)
            share = -(-_BLOCKED_WIDTH // turns)
            self._emitter.prefetch(names, start + progress + _FETCH_AHEAD, share, cache=1)
