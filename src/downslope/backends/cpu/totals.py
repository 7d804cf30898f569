"""Emits a program's sums and peaks, which run in vector lanes until its range ends."""

from collections.abc import Mapping
from typing import Any

from downslope.backends.cpu import control
from downslope.backends.cpu.instructions import Lanes
from downslope.ir.graph import Node, Program, float32_terms

_COMBINE = {"sum": "sum", "peak": "max"}


class Totals:
    """The running value of each reduction. They start at zero where this is made."""

    def __init__(self, program: Program, lanes: Lanes) -> None:
        self._builder, self._lanes = lanes.builder, lanes
        self._cells = [
            (kind, index, control.variable(lanes.builder, lanes.type(dtype)(None)), dtype)
            for kind, index in program.reductions.values()
            for dtype in [program.nodes[index].dtype]
        ]

    def add(self, nodes: Mapping[int, Node], values: Mapping[int, Any], mask: Any) -> None:
        """Take in one vector of elements."""
        builder, lanes = self._builder, self._lanes
        for kind, index, cell, dtype in self._cells:
            old = builder.load(cell)
            if kind == "sum" and (float32_terms(nodes, index) or (0, 0))[1] == 2:
                new = lanes.add_square(old, values[nodes[index].args[0]])
            else:
                new = lanes.combine(_COMBINE[kind], dtype, old, values[index])
            builder.store(new if mask is None else builder.select(mask, new, old), cell)

    def add_to(self, results: Any) -> None:
        """Combine the lanes, and then each total with its float64 in that array."""
        builder, one = self._builder, Lanes(self._builder, 1)
        for at, (kind, _, cell, dtype) in enumerate(self._cells):
            op = _COMBINE[kind]
            part = one.cast(self._lanes.fold(op, dtype, builder.load(cell)), dtype, "f64")
            total = one.combine(op, "f64", control.item(builder, results, at), part)
            control.set_item(builder, results, at, total)
