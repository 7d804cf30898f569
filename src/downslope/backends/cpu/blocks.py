"""Emits a program with blocks, for a group of neighbouring blocks at a time.

Each loop runs over all blocks of the group before the next one starts. Between two loops lies a
long chain of work on each block's own values. That is done once, with a block in each lane.
"""

from collections.abc import Callable
from functools import partial, reduce
from typing import Any

from downslope.backends.cpu import control
from downslope.backends.cpu.emitter import Emitter, Values
from downslope.backends.cpu.instructions import TYPES, Lanes
from downslope.backends.cpu.loops import Loop, loops_of, needs
from downslope.backends.cpu.records import Frame
from downslope.backends.cpu.totals import Totals
from downslope.backends.cpu.words import Function, Word
from downslope.ir.graph import BLOCK, FastPath, Level, Program, bits_of

_WIDTH = 32
"""Lanes per instruction, which fill a vector with their 8-bit codes."""
_GROUP = 4
"""Blocks in a group. What they hand from loop to loop must stay in the first-level cache."""


def emit_blocks(
    f: Function, program: Program, streamed: tuple[str, ...], lanes: type[Lanes]
) -> None:
    """The code of `body(frame, start, stop)`, for a range of whole blocks."""
    frame, first, stop = f.arguments
    path = partial(_Path, f, program, streamed, lanes(f.builder, _WIDTH))
    general = path(FastPath(program.nodes, ()), 1)
    fast = program.fast_path and path(program.fast_path, _GROUP)
    columns, bounds = frame[Frame.COLUMNS], f.stack(8 * (_GROUP + 1))
    start, left = f.variable(first), f.variable(columns - first % columns)
    per_row = (columns + (BLOCK - 1)) // BLOCK
    block = f.variable(first // columns * per_row + first % columns // BLOCK)

    def run_alone(slot: Word) -> None:
        general.emit(block + slot, f.word(1), bounds.skip(slot), lambda _: None)

    with f.loop() as only_while:
        only_while(start < stop)
        count, bounds[0] = f.variable(0), start
        with f.loop() as has_room:
            start.set(start + left.min(BLOCK))
            left.set((left > BLOCK).pick(left - BLOCK, columns))
            count.set(count + 1)
            bounds[count] = start
            has_room((count < (_GROUP if fast else 1)) & (start < stop))
        if fast:
            fast.emit(block, count, bounds, run_alone)
        else:
            run_alone(f.word(0))
        block.set(block + count)


class _Path:
    """One way to run a group. It writes nothing for a block where one of its conditions fails."""

    def __init__(
        self,
        f: Function,
        program: Program,
        streamed: tuple[str, ...],
        lanes: Lanes,
        path: FastPath,
        size: int,
    ) -> None:
        self._f, self._program, (self._nodes, self._conditions) = f, program, path
        self._emitter, self._across = Emitter(f, program, path.nodes, lanes), Lanes(f.builder, size)
        self._loops = loops_of(program, path.nodes, overlap=bool(path.conditions))
        self._carried = self._emitter.stack_arrays(self._loops, size * BLOCK)
        self._extremes = [self._emitter.extreme_arrays(loop, size) for loop in self._loops]
        self._streamed = sorted(streamed, key=lambda name: -bits_of(program.buffers[name].dtype))

    def emit(
        self, block: Word, count: Word, bounds: Word, fall_back: Callable[[Word], None]
    ) -> None:
        """The code for `count` blocks from number `block` on, which lie between these `bounds`."""
        f, emitter, across = self._f, self._emitter, self._across
        mask = across.below(count.value) if across.width > 1 else None
        values = {index: across.spread(x) for index, x in emitter.uniform.items()}
        by_slot: Values = {}
        holds = _Slots(across, "bool", across.type("bool")(1))
        for loop, extremes in zip(self._loops, self._extremes, strict=True):
            for index in loop.per_block:
                if index not in values:
                    values[index] = emitter.value(across, index, block.value, values, mask)
                by_slot[index] = _Slots(across, self._nodes[index].dtype, values[index])
                if index in self._conditions:  # After a failed one, it may be undefined.
                    holds.set_all(f.builder.select(holds.all(), values[index], holds.all()))
            with f.range(0, count) as slot, f.cases() as case:
                span = bounds[slot], bounds[slot + 1]
                with f.attempt() as require, case(Word(f.builder, holds[slot])):
                    if self._conditions and loop is self._loops[0]:
                        holds[slot] = TYPES["bool"](0)
                        self._check_elements(span, require)
                        holds[slot] = TYPES["bool"](1)
                    scalars = emitter.uniform | {index: it[slot] for index, it in by_slot.items()}
                    results = self._run(loop, block, slot, span, scalars)
                    for array, result in zip(extremes.values(), results, strict=True):
                        control.set_item(f.builder, array, slot.value, result)
                if loop is self._loops[-1]:
                    fall_back(slot)
            values |= {index: emitter.fold(index, it, across) for index, it in extremes.items()}

    def _run(
        self, loop: Loop, block: Word, slot: Word, span: tuple[Word, Word], scalars: Values
    ) -> list[Any]:
        """One loop over one block. Each prefetches its share of the next group's buffers."""
        builder, emitter, turn = self._f.builder, self._emitter, self._loops.index(loop)
        carried = {i: builder.gep(it, [(slot * BLOCK).value]) for i, it in self._carried.items()}
        ahead = partial(emitter.prefetch, self._streamed[turn :: len(self._loops)], _GROUP * BLOCK)
        totals, overlap = Totals(self._program, emitter.lanes), bool(self._conditions)
        results = emitter.loop(loop, span, scalars, carried, totals, overlap=overlap, before=ahead)
        if loop is self._loops[-1]:
            totals.add_to(emitter.results)
            for name in self._program.stores:
                if self._program.buffers[name].level <= Level.BLOCK:
                    emitter.store(Lanes(builder, 1), name, (block + slot).value, scalars)
        return results

    def _check_elements(self, span: tuple[Word, Word], require: Callable[[Word], None]) -> None:
        """A block must also be whole vectors, or have room for two that overlap.

        That is much faster than a mask. But a sum would count some elements twice.
        """
        builder, emitter, lanes = self._f.builder, self._emitter, self._emitter.lanes
        length = span[1] - span[0]
        require((length % _WIDTH).equals(0) if self._program.reductions else length >= _WIDTH)
        checks = [index for index in self._conditions if self._nodes[index].level is Level.ELEMENT]
        if not checks:
            return
        needed = needs(self._nodes, checks)
        values = emitter.operands(lanes, needed, emitter.uniform)
        with emitter.overlapping(*span) as (element, _):
            for index in needed:
                values[index] = emitter.value(lanes, index, element.value, values)
            require(Word(builder, lanes.all(reduce(builder.and_, map(values.get, checks)))))


class _Slots:
    """A value for each block of a group, which can be used as a vector or one by one."""

    def __init__(self, across: Lanes, dtype: str, vector: Any) -> None:
        self._across, self._one = across, Lanes(across.builder, 1)
        self._types = "i32" if dtype == "bool" else dtype, dtype
        self._array = control.stack_array(across.builder, TYPES[self._types[0]], across.width)
        self.set_all(vector)

    def all(self) -> Any:
        return self._across.load(self._array, control.word(0), *self._types)

    def set_all(self, vector: Any) -> None:
        self._across.store(self._array, control.word(0), *self._types, vector)

    def __getitem__(self, slot: Word) -> Any:
        return self._one.load(self._array, slot.value, *self._types)

    def __setitem__(self, slot: Word, value: Any) -> None:
        self._one.store(self._array, slot.value, *self._types, value)
