"""Emits a program's loops over one chunk of a tensor, as explicit vectors with a masked tail."""

from collections.abc import Iterable
from typing import Any, NamedTuple

from downslope.backends.cpu import control
from downslope.backends.cpu.control import item
from downslope.backends.cpu.instructions import TYPES, Lanes, emit_prefetch
from downslope.backends.cpu.records import Frame
from downslope.backends.cpu.words import Function
from downslope.ir.graph import BLOCK, BLOCK_REDUCTIONS, Level, Program, bits_of, float32_terms

WIDTH = 16
"""Lanes per instruction. It is the same on every CPU, so sums are too; LLVM splits as needed.
Programs with blocks take twice as many, which fills a vector with their 8-bit codes."""
_I64 = TYPES["i64"]
_START = {"sum": 0, "peak": 0, "block_max": -(2**31), "block_min": 2**31 - 1}
_COMBINE = {"sum": "sum", "peak": "max", "block_max": "max", "block_min": "min"}


def body_module(program: Program) -> str:
    """`body(frame, start, stop)` runs the program on a range of elements, of whole blocks."""
    f = Function(3)
    frame, first, stop = f.arguments
    addresses = frame.skip(Frame.ADDRESSES)
    arguments = addresses.skip(len(program.buffers))
    numbers = (x.pointer(TYPES["f64"]) for x in (arguments, arguments.skip(len(program.arguments))))
    body = _Body(f.builder, program, addresses.pointer(), *numbers)
    if not program.blocked:
        body.emit(first.value, (stop - first).value, None)
        return f.finish()
    columns = frame[Frame.COLUMNS]
    start, left = f.variable(first), f.variable(columns - first % columns)
    per_row = (columns + (BLOCK - 1)) // BLOCK
    block = f.variable(first // columns * per_row + first % columns // BLOCK)
    with f.loop() as only_while:
        only_while(start < stop)
        length = left.min(BLOCK)
        body.emit(start.value, length.value, block.value)
        start.set(start + length)
        left.set((left > BLOCK).pick(left - BLOCK, columns))
        block.set(block + 1)
    return f.finish()


class _Loop(NamedTuple):
    """One loop over a block."""

    nodes: set[int]
    restored: set[int]
    """Those of them that an earlier loop has left on the stack."""
    stores: dict[str, int]
    folds: list[tuple[str, int]]
    gives: list[int]
    """The block reductions that its last folds are."""


class _Body:
    """Each block reduction ends a loop, and what depends on it goes into the next one. So the
    first loop updates the elements, and later ones encode them from values left on the stack.
    """

    def __init__(
        self, builder: Any, program: Program, addresses: Any, arguments: Any, results: Any
    ) -> None:
        self._builder, self._program, self._nodes = builder, program, program.nodes
        self._arguments, self._results = arguments, results
        self._one, self._many = Lanes(builder, 1), Lanes(builder, WIDTH * (1 + program.blocked))
        self._bases = {
            name: builder.inttoptr(item(builder, addresses, at), TYPES[buffer.dtype].as_pointer())
            for at, (name, buffer) in enumerate(program.buffers.items())
        }
        self._scalars: dict[int, Any] = {}
        self._block: Any = None
        self._emit_scalars(i for i, node in self._nodes.items() if node.level is Level.TENSOR)

    def emit(self, start: Any, length: Any, block: Any) -> None:
        """The code for `length` elements from `start`, which are block number `block`."""
        self._start, self._length, self._block = start, length, block
        nodes, program = self._nodes, self._program
        phases = self._phases()
        stores = {n: i for n, i in program.stores.items() if program.buffers[n].level > Level.BLOCK}
        reductions = {i: node for i, node in nodes.items() if node.op in BLOCK_REDUCTIONS}
        loops, known = [], set[int]()
        for phase in range(max(phases.values(), default=0) + 1):
            blockwise = {i: node for i, node in reductions.items() if phases[i] == phase + 1}
            folds = list(program.reductions.values()) if phase == 0 else []
            folds += [(node.op, node.args[0]) for node in blockwise.values()]
            its_stores = {name: index for name, index in stores.items() if phases[index] == phase}
            needed = self._needs([*its_stores.values(), *(index for _, index in folds)], known)
            restored = {index for index in needed & known if nodes[index].dtype != "bool"}
            loops.append(_Loop(needed, restored, its_stores, folds, list(blockwise)))
            known |= needed

        carried = {
            index: control.stack_array(self._builder, TYPES[nodes[index].dtype], BLOCK)
            for index in sorted({index for loop in loops for index in loop.restored})
        }
        for phase, loop in enumerate(loops):
            self._emit_scalars(i for i in nodes if phases[i] == phase and i not in self._scalars)
            if not (loop.stores or loop.folds):
                continue
            folded = self._loop(loop, carried, fetch_ahead=phase == len(loops) - 1 > 0)
            if phase == 0:
                self._add_to_results(folded)
            self._scalars.update(zip(reversed(loop.gives), reversed(folded), strict=False))
        for name, index in program.stores.items():
            if name not in stores:
                self._store(self._one, name, self._block, index, self._scalars[index])

    def _phases(self) -> dict[int, int]:
        """For each node, how many loops must have ended before it can be computed."""
        phases: dict[int, int] = {}
        for index, node in self._nodes.items():
            latest = max((phases[arg] for arg in node.args), default=0)
            phases[index] = latest + (node.op in BLOCK_REDUCTIONS)
        return phases

    def _needs(self, roots: Iterable[int], given: set[int]) -> set[int]:
        """The element-level nodes that `roots` depend on, looking no further than `given` ones."""
        needed = set(roots)
        for index in reversed(self._nodes):
            node = self._nodes[index]
            flag = node.dtype == "bool"  # Cheaper to compute again than to keep.
            if index in needed and node.level is Level.ELEMENT and (flag or index not in given):
                needed.update(node.args)
        return {index for index in needed if self._nodes[index].level is Level.ELEMENT}

    def _emit_scalars(self, indices: Iterable[int]) -> None:
        for index in indices:
            node = self._nodes[index]
            if node.op == "argument":
                at = self._program.arguments.index(node.attr)
                self._scalars[index] = item(self._builder, self._arguments, at)
            elif node.op == "constant":
                number = int(node.attr) if node.dtype == "i32" else float(node.attr)
                self._scalars[index] = TYPES[node.dtype](number)
            elif node.level is not Level.ELEMENT:
                self._scalars[index] = self._value(self._one, index, self._block, self._scalars)

    def _value(
        self, lanes: Lanes, index: int, offset: Any, values: dict[int, Any], mask: Any = None
    ) -> Any:
        node = self._nodes[index]
        if node.op == "load":
            stored = self._program.buffers[node.attr].dtype
            return lanes.load(self._bases[node.attr], offset, stored, node.dtype, mask)
        if node.op == "position":
            return lanes.positions(offset)
        args = [values[arg] for arg in node.args]
        return lanes.compute(node, args, self._nodes[node.args[-1]].dtype)

    def _store(
        self, lanes: Lanes, name: str, offset: Any, index: int, value: Any, mask: Any = None
    ) -> None:
        stored = self._program.buffers[name].dtype
        lanes.store(self._bases[name], offset, stored, self._nodes[index].dtype, value, mask)

    def _loop(self, loop: _Loop, carried: dict[int, Any], *, fetch_ahead: bool) -> list[Any]:
        """Compute nodes for the whole range, write the stores, and return each fold's result."""
        indices, restored, stores, folds, _ = loop
        builder, nodes, lanes = self._builder, self._nodes, self._many
        kinds = [(_COMBINE[kind], nodes[index].dtype) for kind, index in folds]
        starts = (TYPES[nodes[index].dtype](_START[kind]) for kind, index in folds)
        cells = [control.variable(builder, lanes.spread(start)) for start in starts]
        used = {arg for index in indices for arg in nodes[index].args}
        used |= {*stores.values(), *(index for _, index in folds)}
        values = {i: lanes.spread(scalar) for i, scalar in self._scalars.items() if i in used}

        def one_vector(at: Any, mask: Any) -> None:
            offset = builder.add(self._start, at)
            if fetch_ahead:
                self._fetch_ahead(offset, lanes.width)
            for index in sorted(indices):
                dtype = nodes[index].dtype
                if index in restored:
                    values[index] = lanes.load(carried[index], at, dtype, dtype)
                    continue
                values[index] = self._value(lanes, index, offset, values, mask)
                if index in carried:
                    lanes.store(carried[index], at, dtype, dtype, values[index])
            for name, index in stores.items():
                self._store(lanes, name, offset, index, values[index], mask)
            for cell, kind, (_, index) in zip(cells, kinds, folds, strict=True):
                old = builder.load(cell)
                if kind == ("sum", "f64") and (float32_terms(nodes, index) or (0, 0))[1] == 2:
                    new = lanes.add_square(old, values[nodes[index].args[0]])
                else:
                    new = lanes.combine(*kind, old, values[index])
                builder.store(new if mask is None else builder.select(mask, new, old), cell)

        whole = builder.and_(self._length, _I64(-lanes.width))
        with control.counted(builder, 0, whole, lanes.width) as at:
            one_vector(at, None)
        with builder.if_then(builder.icmp_signed("<", whole, self._length)):
            one_vector(whole, lanes.below(builder.sub(self._length, whole)))
        return [lanes.fold(*kind, builder.load(x)) for kind, x in zip(kinds, cells, strict=True)]

    def _fetch_ahead(self, offset: Any, width: int) -> None:
        """The last loop reads nothing from memory, so it asks for the next block meanwhile."""
        builder = self._builder
        for name, (dtype, level) in self._program.buffers.items():
            bits = bits_of(dtype)
            unit = builder.lshr(offset, _I64(1)) if bits == 4 else offset
            address = builder.ptrtoint(builder.gep(self._bases[name], [unit]), _I64)
            for line in range(0, width * bits // 8, 64) if level is Level.ELEMENT else ():
                emit_prefetch(builder, address, _I64(BLOCK * bits // 8 + line))

    def _add_to_results(self, folded: list[Any]) -> None:
        for at, (kind, index) in enumerate(self._program.reductions.values()):
            cell = self._builder.gep(self._results, [_I64(at)])
            value = self._one.cast(folded[at], self._nodes[index].dtype, "f64")
            total = self._one.combine(_COMBINE[kind], "f64", self._builder.load(cell), value)
            self._builder.store(total, cell)
