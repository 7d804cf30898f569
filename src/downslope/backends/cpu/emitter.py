"""Emits a program's nodes, and one loop of them as explicit vectors."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from itertools import product
from typing import Any

from downslope.backends.cpu import control
from downslope.backends.cpu.control import item
from downslope.backends.cpu.instructions import TYPES, Lanes, emit_prefetch
from downslope.backends.cpu.loops import Loop
from downslope.backends.cpu.records import Frame
from downslope.backends.cpu.totals import Totals
from downslope.backends.cpu.words import Function, Word
from downslope.ir.graph import Level, Node, Program, bits_of

Values = dict[int, Any]
"""The IR value of each node."""
_I64 = TYPES["i64"]
_START = {"block_max": -(2**31), "block_min": 2**31 - 1}
_COMBINE = {"block_max": "max", "block_min": "min"}
_EXTREME_LANES = 8
"""A block's extremes are the same in any order, so each runs in a single register."""


class Emitter:
    """The code of a program's own nodes, or of its fast path's, in a `body(frame, start, stop)`."""

    def __init__(
        self, f: Function, program: Program, nodes: Mapping[int, Node], lanes: Lanes
    ) -> None:
        self._f, self._builder, self._program, self._nodes = f, f.builder, program, nodes
        self.lanes, self._one = lanes, Lanes(f.builder, 1)
        addresses = f.arguments[0].skip(Frame.ADDRESSES)
        arguments = addresses.skip(len(program.buffers))
        self.results = arguments.skip(len(program.arguments)).pointer(TYPES["f64"])
        """Where the reductions go."""
        self._bases = {
            name: addresses[at].pointer(TYPES[buffer.dtype])
            for at, (name, buffer) in enumerate(program.buffers.items())
        }
        self.uniform: Values = {}
        """The scalars that are the same throughout the tensor."""
        for index, node in nodes.items():
            if node.op == "argument":
                at = program.arguments.index(node.attr)
                self.uniform[index] = item(f.builder, arguments.pointer(TYPES["f64"]), at)
            elif node.op == "constant":
                number = int(node.attr) if node.dtype == "i32" else float(node.attr)
                self.uniform[index] = TYPES[node.dtype](number)
            elif node.level is Level.TENSOR:
                self.uniform[index] = self.value(self._one, index, None, self.uniform)

    def operands(self, lanes: Lanes, indices: list[int], scalars: Values) -> Values:
        """Those of the `scalars` that these nodes take, in every lane."""
        used = {arg for index in indices for arg in self._nodes[index].args}
        return {index: lanes.spread(x) for index, x in scalars.items() if index in used}

    def value(self, lanes: Lanes, index: int, offset: Any, values: Values, mask: Any = None) -> Any:
        """A node, for the elements or the blocks from `offset` on."""
        node = self._nodes[index]
        if node.op == "load":
            stored = self._program.buffers[node.attr].dtype
            return lanes.load(self._bases[node.attr], offset, stored, node.dtype, mask)
        if node.op == "position":
            return lanes.positions(offset)
        args = [values[arg] for arg in node.args]
        return lanes.compute(node, args, self._nodes[node.args[-1]].dtype)

    def store(self, lanes: Lanes, name: str, offset: Any, values: Values, mask: Any = None) -> None:
        """Write a buffer's node there."""
        stored, index = self._program.buffers[name].dtype, self._program.stores[name]
        value, dtype = values[index], self._nodes[index].dtype
        if bits_of(stored) <= 8:
            value = lanes.narrowed(self._nodes, values, index)
            dtype = "u8" if stored == "u4" else stored
        lanes.store(self._bases[name], offset, stored, dtype, value, mask)

    def stack_arrays(self, loops: list[Loop], count: int) -> Values:
        """Room for so many elements of each node that one of these loops hands to a later one."""
        carried = {}
        for index in sorted({index for loop in loops for index in loop.restored}):
            array = control.stack_array(self._builder, TYPES[self._nodes[index].dtype], count)
            carried[index], array.align = array, 64
        return carried

    def loop(
        self,
        loop: Loop,
        span: tuple[Word, Word],
        scalars: Values,
        carried: Values,
        totals: Totals,
        *,
        before: Callable[[Word], None],
        overlap: bool = False,
    ) -> list[Any]:
        """Run a loop over a range of elements, and return its block reductions, still as vectors.

        `carried` has the `stack_arrays`. A last vector that the range does not fill is masked, or
        else the first two `overlap`. `before` is called with each vector's first element.
        """
        builder, nodes, lanes = self._builder, self._nodes, self.lanes
        roots = [*loop.stores.values(), *loop.reductions]
        values = self.operands(lanes, loop.per_element + loop.block_reductions, scalars)
        values |= {index: lanes.spread(scalars[index]) for index in roots if index in scalars}
        narrow = Lanes(builder, _EXTREME_LANES)
        extremes = {
            index: control.variable(builder, narrow.type("i32")(_START[nodes[index].op]))
            for index in loop.block_reductions
        }

        def one_vector(element: Word, at: Word, mask: Any = None) -> None:
            before(element)
            for index in loop.per_element:
                dtype = nodes[index].dtype
                if index in loop.restored:
                    values[index] = lanes.load(carried[index], at.value, dtype, dtype)
                else:
                    values[index] = self.value(lanes, index, element.value, values, mask)
                    if index in carried:
                        lanes.store(carried[index], at.value, dtype, dtype, values[index])
            for name in loop.stores:
                self.store(lanes, name, element.value, values, mask)
            if loop.reductions:
                totals.add(nodes, values, mask)
            for index, cell in extremes.items():
                op, x = nodes[index].op, values[nodes[index].args[0]]
                x = x if mask is None else builder.select(mask, x, x.type(_START[op]))
                x = lanes.narrow(_COMBINE[op], "i32", x, narrow.width)
                builder.store(narrow.combine(_COMBINE[op], "i32", builder.load(cell), x), cell)

        if overlap:
            with self.overlapping(*span) as (element, at):
                one_vector(element, at)
        else:
            start, length = span[0], span[1] - span[0]
            whole = length & -lanes.width
            with self._f.range(0, whole, lanes.width) as at:
                one_vector(start + at, at)
            with self._f.when(whole < length):
                one_vector(start + whole, whole, lanes.below((length - whole).value))
        return [builder.load(cell) for cell in extremes.values()]

    def extreme_arrays(self, loop: Loop, blocks: int) -> Values:
        """Room for what a loop returns for so many blocks. Unused, it must not hold denormals."""
        builder, kind = self._builder, Lanes(self._builder, _EXTREME_LANES).type("i32")
        arrays = {i: control.stack_array(builder, kind, blocks) for i in loop.block_reductions}
        for array, at in product(arrays.values(), range(blocks)):
            control.set_item(builder, array, at, kind(None))
        return arrays

    def fold(self, index: int, array: Any, across: Lanes) -> Any:
        """A block reduction from such an array, with a block in each lane."""
        builder, op = self._builder, _COMBINE[self._nodes[index].op]
        lanes = Lanes(builder, _EXTREME_LANES * across.width)
        vector = builder.load(builder.bitcast(array, lanes.type("i32").as_pointer()), align=4)
        if across.width == 1:
            return lanes.fold(op, "i32", vector)
        return lanes.narrow(op, "i32", vector, across.width, runs=across.width)

    @contextmanager
    def overlapping(self, start: Word, stop: Word) -> Iterator[tuple[Word, Word]]:
        """Cover a range with whole vectors, of which the second may go back over the first.

        It gives each one's first element, and its place in a stack array. There, none overlap.
        """
        width, element, at = self.lanes.width, self._f.variable(start), self._f.variable(0)
        padded = (stop - start + (width - 1)) & -width
        origin = stop - padded
        with self._f.loop() as only_while:
            yield element.get(), at.get()
            at.set(at + width)
            element.set(origin + at)
            only_while(at < padded)

    def prefetch(self, names: Iterable[str], distance: int, element: Word) -> None:
        """Ask for the vector of these buffers that is so many elements ahead."""
        for name in names:
            bits = bits_of(self._program.buffers[name].dtype)
            unit = self._builder.gep(self._bases[name], [(element >> int(bits == 4)).value])
            for line in range(distance * bits // 8, (distance + self.lanes.width) * bits // 8, 64):
                emit_prefetch(self._builder, self._builder.ptrtoint(unit, _I64), _I64(line))
