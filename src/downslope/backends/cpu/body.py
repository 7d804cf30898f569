"""Emits the function that runs a program over one chunk of a tensor."""

from collections.abc import Callable
from functools import reduce
from typing import Any, NamedTuple

from downslope.backends.cpu import control
from downslope.backends.cpu.emitter import Emitter, Values
from downslope.backends.cpu.instructions import TYPES, Lanes
from downslope.backends.cpu.loops import Loop, loops_of, needs
from downslope.backends.cpu.records import Frame
from downslope.backends.cpu.words import Function, Word
from downslope.ir.graph import BLOCK, FastPath, Level, Program

WIDTH = 16
"""Lanes per instruction. It is the same on every CPU, so sums are too; LLVM splits as needed."""
_BLOCKED_WIDTH = 32
"""That of programs with blocks, which fills a vector with their 8-bit codes."""
_GROUP = 4
"""Blocks that take each loop together. Their scales are then worked out side by side, once."""
_PADDING = 80
"""Elements that keep the arrays on the stack out of each other's cache sets."""


class _Group(NamedTuple):
    first: Word
    """The number of its first block."""
    count: Word
    bounds: Word
    """An array of each block's first element, and then the end."""


def body_module(program: Program) -> str:
    """`body(frame, start, stop)` runs the program on a range of elements, of whole blocks."""
    f = Function(3)
    frame, first, stop = f.arguments
    if not program.blocked:
        emitter = Emitter(f, frame, program, program.nodes, WIDTH)
        (loop,) = loops_of(program, program.nodes)
        emitter.loop(loop, first, stop, emitter.uniform, {})
        return f.finish()
    general = _Blocks(f, frame, program, FastPath(program.nodes, ()))
    fast = program.fast_path and _Blocks(f, frame, program, program.fast_path)
    columns, bounds = frame[Frame.COLUMNS], f.stack(8 * (_GROUP + 1))
    start, left = f.variable(first), f.variable(columns - first % columns)
    per_row = (columns + (BLOCK - 1)) // BLOCK
    block = f.variable(first // columns * per_row + first % columns // BLOCK)
    with f.loop() as only_while:
        only_while(start < stop)
        bounds[0], count = start, f.variable(0)
        with f.loop() as fill_while:
            fill_while((start < stop) & (count < _GROUP))
            start.set(start + left.min(BLOCK))
            left.set((left > BLOCK).pick(left - BLOCK, columns))
            count.set(count + 1)
            bounds[count] = start
        group = _Group(block.get(), count.get(), bounds)
        with f.cases() as case:
            if fast:
                with f.attempt() as require, case(_needs_no_mask(program, columns)):
                    fast.emit(group, require)
            general.emit(group)
        block.set(block + count)
    return f.finish()


def _needs_no_mask(program: Program, columns: Word) -> Word:
    """Whether each block is whole vectors, or can end with one that overlaps the one before.

    AVX2 cannot mask bytes, so that is much faster. But a sum would count some elements twice.
    """
    whole = (columns % _BLOCKED_WIDTH).equals(0)
    return whole if program.reductions else whole | (columns % BLOCK > _BLOCKED_WIDTH)


class _Blocks:
    """One way to run a group of blocks. With conditions, it gives up before it writes."""

    def __init__(self, f: Function, frame: Word, program: Program, path: FastPath) -> None:
        self._f, self._program, (self._nodes, self._conditions) = f, program, path
        self._emitter = Emitter(f, frame, program, path.nodes, _BLOCKED_WIDTH)
        self._loops = loops_of(program, path.nodes)
        self._carried: Values = {}
        for index in sorted({index for loop in self._loops for index in loop.restored}):
            kind = TYPES[path.nodes[index].dtype]
            self._carried[index] = control.stack_array(f.builder, kind, _GROUP * BLOCK + _PADDING)
            self._carried[index].align = 64

    def emit(self, group: _Group, require: Callable[[Word], None] = lambda _: None) -> None:
        """Block-level values have one lane for each block of the group."""
        builder, emitter, lanes = self._f.builder, self._emitter, Lanes(self._f.builder, _GROUP)
        self._check_elements(group, require)
        mask, first = lanes.below(group.count.value), group.first.value
        values = {index: lanes.spread(scalar) for index, scalar in emitter.uniform.items()}
        for loop in self._loops:
            for index in loop.per_block:
                if index not in values:
                    values[index] = emitter.value(lanes, index, first, values, mask)
                if index in self._conditions:
                    require(Word(builder, lanes.all(values[index], mask)))
            values.update(zip(loop.block_reductions, self._run(loop, group, values), strict=True))
        for name in self._program.stores:
            if self._program.buffers[name].level <= Level.BLOCK:
                emitter.store(lanes, name, first, values, mask)

    def _check_elements(self, group: _Group, require: Callable[[Word], None]) -> None:
        checks = [index for index in self._conditions if self._nodes[index].level is Level.ELEMENT]
        if not checks:
            return
        builder, emitter, lanes = self._f.builder, self._emitter, self._emitter.lanes
        needed, stop = needs(self._nodes, checks), group.bounds[group.count]
        values = emitter.operands(lanes, needed, emitter.uniform)
        with self._f.range(group.bounds[0], stop, lanes.width) as at:
            offset = at.min(stop - lanes.width).value
            for index in needed:
                values[index] = emitter.value(lanes, index, offset, values)
            require(Word(builder, lanes.all(reduce(builder.and_, map(values.get, checks)))))

    def _run(self, loop: Loop, group: _Group, values: Values) -> list[Any]:
        """Take each block through a loop. Returns a vector for each block reduction."""
        builder, emitter = self._f.builder, self._emitter
        arrays = [control.stack_array(builder, TYPES["i32"], _GROUP) for _ in loop.block_reductions]
        # Earlier loops have read the memory, so the last asks for the next group's meanwhile.
        fetch_ahead = _GROUP * BLOCK * (loop is self._loops[-1] is not self._loops[0])
        with self._f.range(0, group.count) as at:
            own = values.keys() - emitter.uniform.keys()
            scalars = {index: builder.extract_element(values[index], at.value) for index in own}
            results = emitter.loop(
                loop,
                group.bounds[at],
                group.bounds[at + 1],
                emitter.uniform | scalars,
                {i: builder.gep(x, [(at * BLOCK).value]) for i, x in self._carried.items()},
                overlap=bool(self._conditions),
                fetch_ahead=fetch_ahead,
            )
            for array, result in zip(arrays, results, strict=True):
                control.set_item(builder, array, at.value, result)
        return [Lanes(builder, _GROUP).load(x, control.I64(0), "i32", "i32") for x in arrays]
