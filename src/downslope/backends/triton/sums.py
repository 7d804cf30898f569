"""Launches the Triton kernel that fills one row or column buffer."""

from collections.abc import Mapping
from dataclasses import replace
from functools import cache

import numpy as np
import torch

from downslope.backends import transfers
from downslope.backends.launch import Column, Extent, PerTensor, flat
from downslope.backends.triton import functions
from downslope.backends.triton.operands import Operands
from downslope.backends.triton.pieces import Indices
from downslope.backends.triton.source import options
from downslope.backends.triton.sums_source import LANES, SEGMENT, SHORT, WARPS, WAYS
from downslope.ir.graph import Buffer, Graph, Level, Program


@cache
def segments_program(dtype: str) -> Program:
    """Adds up the segments of long sums, and rounds the sums to their buffer's type."""
    graph = Graph()
    graph.sum_into("sums", Level.COLUMN, graph.load("segments", "f64"))
    program = graph.finish()
    return replace(program, buffers=program.buffers | {"sums": Buffer(dtype, Level.COLUMN)})


class _Plan:
    """The instances for tensors that are stacks of `matrices`, and have `sums` sums each."""

    def __init__(
        self, program: Program, matrices: Indices, sums: Indices, device: torch.device
    ) -> None:
        (self._target,) = program.sums
        dtype, level = program.buffers[self._target]
        self._function, self._device = functions.sum_function(program), device
        self._options = options(program, nvidia=torch.version.hip is None) | {"num_warps": WARPS}
        lengths = matrices[:, int(level is Level.ROW)]
        segments = np.maximum(1, -(-lengths // SEGMENT))
        instances = segments * -(-sums // np.where(lengths <= SHORT, LANES, LANES // WAYS))
        self._long = long = np.flatnonzero(segments > 1)
        cells = (segments > 1) * segments * sums
        self._cells, self._offsets = int(cells.sum()), cells.cumsum() - cells
        tensors = np.arange(len(sums), dtype=np.int32)
        heads = tensors, instances.cumsum() - instances, self._offsets, sums, matrices
        self._operands = Operands(program, np.column_stack(heads), len(sums), device)
        self._owners = transfers.upload(np.repeat(tensors, instances), device)
        tables = np.stack([segments[long], sums[long]], 1)
        self._next = (
            _Plan(segments_program(dtype), tables, sums[long], device) if len(long) else None
        )

    def run(
        self, addresses: Mapping[str, Indices], arguments: Mapping[str, float | PerTensor]
    ) -> None:
        if not len(self._owners):
            return
        for name, cells in self._operands.addresses.items():
            cells[:] = addresses[name]
        partial = torch.empty(max(1, self._cells), dtype=torch.float64, device=self._device)
        table, numbers = self._operands.prepare(arguments)
        self._function[len(self._owners),](
            self._owners, table, partial, 0, *numbers, **self._options
        )
        if self._next:
            segments = partial.data_ptr() + 8 * self._offsets[self._long]
            self._next.run({"segments": segments, "sums": addresses[self._target][self._long]}, {})


def fill(
    program: Program,
    extent: Extent,
    columns: Mapping[str, Column],
    arguments: Mapping[str, float | PerTensor],
    device: torch.device,
) -> None:
    """Run a program whose only result is one sum, whose buffers are on the device, unblocked."""
    key = program, transfers.current_stream(device)
    if key not in extent.memo:
        (target,) = program.sums
        matrices = extent.matrices.reshape(-1, 2)
        sums = extent.counts // matrices[:, int(program.buffers[target].level is Level.ROW)].clip(1)
        for at in np.flatnonzero(extent.counts == 0).tolist():  # Their sums have no terms.
            sums[at] = flat(columns[target].tensors[at]).numel()
        extent.memo[key] = _Plan(program, matrices, sums, device)
    extent.memo[key].run({name: columns[name].addresses for name in program.buffers}, arguments)
