"""Emits a program's nodes, and one loop of them as explicit vectors."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any

from downslope.backends.cpu import control
from downslope.backends.cpu.control import item, set_item
from downslope.backends.cpu.instructions import TYPES, Lanes, emit_prefetch
from downslope.backends.cpu.loops import Loop
from downslope.backends.cpu.records import Frame
from downslope.backends.cpu.words import Function, Word
from downslope.ir.graph import Level, Node, Program, bits_of, float32_terms

Values = dict[int, Any]
"""The IR value of each node."""
_I64 = TYPES["i64"]
_START = {"sum": 0, "peak": 0, "block_max": -(2**31), "block_min": 2**31 - 1}
_COMBINE = {"sum": "sum", "peak": "max", "block_max": "max", "block_min": "min"}
_EXTREME_LANES = 8
"""A block's extremes are the same in any order, so each runs in a single register."""


class Emitter:
    """The code of a program's own nodes, or of its fast path's, for the tensor of a frame."""

    def __init__(
        self, f: Function, frame: Word, program: Program, nodes: Mapping[int, Node], width: int
    ) -> None:
        self._f, self._builder, self._program, self._nodes = f, f.builder, program, nodes
        self.lanes, self._one = Lanes(f.builder, width), Lanes(f.builder, 1)
        addresses = frame.skip(Frame.ADDRESSES)
        arguments = addresses.skip(len(program.buffers))
        self._results = arguments.skip(len(program.arguments)).pointer(TYPES["f64"])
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
        dtype = self._nodes[index].dtype
        lanes.store(self._bases[name], offset, stored, dtype, values[index], mask)

    def loop(
        self,
        loop: Loop,
        start: Word,
        stop: Word,
        scalars: Values,
        carried: Values,
        *,
        before: Callable[[Word], None],
        overlap: bool = False,
    ) -> list[Any]:
        """Run a loop over a range, and return its block reductions.

        `carried` has the stack arrays through which nodes reach later loops. A last vector that the
        range does not fill is masked. With `overlap`, it goes back over its neighbour instead.
        `before` is called with each vector's first element.
        """
        builder, nodes, lanes = self._builder, self._nodes, self.lanes
        roots = [*loop.stores.values(), *(index for _, index in loop.reductions)]
        values = self.operands(lanes, loop.per_element + loop.block_reductions, scalars)
        values |= {index: lanes.spread(scalars[index]) for index in roots if index in scalars}
        narrow = Lanes(builder, _EXTREME_LANES)
        totals = [self._cell(lanes, kind, index) for kind, index in loop.reductions]
        extremes = [self._cell(narrow, nodes[index].op, index) for index in loop.block_reductions]
        length, width = stop - start, lanes.width
        saved = self._save(loop, (stop - width).value) if overlap and loop.stores else {}

        def one_vector(at: Word, mask: Any) -> None:
            offset = (start + at).value
            before(start + at)
            for index in loop.per_element:
                dtype = nodes[index].dtype
                if index in loop.restored:
                    values[index] = lanes.load(carried[index], at.value, dtype, dtype)
                elif index in saved:
                    values[index] = self._reload(index, offset, saved, at.equals(length - width))
                else:
                    values[index] = self.value(lanes, index, offset, values, mask)
                    if index in carried:
                        lanes.store(carried[index], at.value, dtype, dtype, values[index])
            for name in loop.stores:
                self.store(lanes, name, offset, values, mask)
            for cell, (kind, index) in zip(totals, loop.reductions, strict=True):
                self._add(cell, kind, index, values, mask)
            for cell, index in zip(extremes, loop.block_reductions, strict=True):
                op, x = nodes[index].op, values[nodes[index].args[0]]
                x = x if mask is None else builder.select(mask, x, x.type(_START[op]))
                x = lanes.narrow(_COMBINE[op], "i32", x, narrow.width)
                builder.store(narrow.combine(_COMBINE[op], "i32", builder.load(cell), x), cell)

        if overlap:
            with self._f.range(0, length, width) as at:
                one_vector(at.min(length - width), None)
        else:
            whole = length & -width
            with self._f.range(0, whole, width) as at:
                one_vector(at, None)
            with self._f.when(whole < length):
                one_vector(whole, lanes.below((length - whole).value))
        self._add_to_results(loop, totals)
        return [
            narrow.fold(_COMBINE[nodes[index].op], "i32", builder.load(cell))
            for cell, index in zip(extremes, loop.block_reductions, strict=True)
        ]

    def _cell(self, lanes: Lanes, kind: str, index: int) -> Any:
        start = TYPES[self._nodes[index].dtype](_START[kind])
        return control.variable(self._builder, lanes.spread(start))

    def _add(self, cell: Any, kind: str, index: int, values: Values, mask: Any) -> None:
        builder, node = self._builder, self._nodes[index]
        old = builder.load(cell)
        if kind == "sum" and (float32_terms(self._nodes, index) or (0, 0))[1] == 2:
            new = self.lanes.add_square(old, values[node.args[0]])
        else:
            new = self.lanes.combine(_COMBINE[kind], node.dtype, old, values[index])
        builder.store(new if mask is None else builder.select(mask, new, old), cell)

    def _add_to_results(self, loop: Loop, cells: list[Any]) -> None:
        builder, one = self._builder, self._one
        for at, (cell, (kind, index)) in enumerate(zip(cells, loop.reductions, strict=True)):
            op, dtype = _COMBINE[kind], self._nodes[index].dtype
            part = one.cast(self.lanes.fold(op, dtype, builder.load(cell)), dtype, "f64")
            total = one.combine(op, "f64", item(builder, self._results, at), part)
            set_item(builder, self._results, at, total)

    def _save(self, loop: Loop, offset: Any) -> Values:
        """Copy what a loop's last vector loads, since the one before may write over a part."""
        saved = {}
        for index in loop.per_element:
            node = self._nodes[index]
            if node.op == "load" and index not in loop.restored:
                stored = self._program.buffers[node.attr].dtype
                saved[index] = control.stack_array(self._builder, TYPES[stored], self.lanes.width)
                value = self.value(self.lanes, index, offset, {})
                self.lanes.store(saved[index], _I64(0), stored, node.dtype, value)
        return saved

    def _reload(self, index: int, offset: Any, saved: Values, is_last: Word) -> Any:
        node, select = self._nodes[index], self._builder.select
        base = select(is_last.value, saved[index], self._bases[node.attr])
        stored = self._program.buffers[node.attr].dtype
        return self.lanes.load(base, select(is_last.value, _I64(0), offset), stored, node.dtype)

    def prefetch(self, names: Iterable[str], first: Word, count: int, *, cache: int) -> None:
        """Ask for so many elements of these buffers."""
        for name in names:
            bits = bits_of(self._program.buffers[name].dtype)
            unit = self._builder.gep(self._bases[name], [(first >> int(bits == 4)).value])
            for line in range(0, count * bits // 8, 64):
                emit_prefetch(self._builder, self._builder.ptrtoint(unit, _I64), _I64(line), cache)
