"""Lays out the tables of a launch and runs a compiled kernel on them."""

import ctypes
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from downslope.backends.cpu import machine, threads
from downslope.backends.launch import Column, Extent, PerTensor
from downslope.ir.graph import BLOCK, Program

CHUNK = 2**16
"""Elements that a thread takes at a time. Sums are kept per chunk and added in order, so no
result depends on the number of threads."""


class _Chunks(NamedTuple):
    table: NDArray[np.int64]
    """Per chunk: tensor, first span, end span, first element, elements left in its row, columns."""
    filled: NDArray[np.intp]
    """The tensors that have any chunk."""
    firsts: NDArray[np.int64]
    """The first chunk of each of those."""
    worth_threads: bool


def _cut(extent: Extent, span: int) -> _Chunks:
    rows, columns = np.array(extent.sizes, np.int64).reshape(-1, 2).T
    if span == CHUNK:
        rows, columns = np.ones_like(rows), extent.counts
    per_row, per_chunk = -(-columns // span), CHUNK // span
    spans = rows * per_row
    counts = -(-spans // per_chunk)
    firsts = np.cumsum(counts) - counts
    tensor = np.repeat(np.arange(len(counts)), counts)
    first = (np.arange(len(tensor)) - firsts[tensor]) * per_chunk
    row, within = np.divmod(first, per_row[tensor])
    width, column = columns[tensor], within * span
    end = np.minimum(first + per_chunk, spans[tensor])
    table = np.stack([tensor, first, end, row * width + column, width - column, width], 1)
    filled = np.flatnonzero(counts)
    worth_threads = len(table) > 1 and extent.counts.sum() > CHUNK // 2
    return _Chunks(np.ascontiguousarray(table, np.int64), filled, firsts[filled], worth_threads)


class _Tables:
    """What a kernel reads and fills in a launch over one extent, kept for the next launch."""

    def __init__(self, program: Program, extent: Extent, span: int, body: int) -> None:
        self.chunks = chunks = _cut(extent, span)
        self.addresses = np.empty((len(extent.sizes), len(program.buffers)), np.int64)
        self.values = np.empty((len(extent.sizes), len(program.arguments)))
        self.partial = np.empty((len(chunks.table), len(program.reductions)))
        tables = (chunks.table, self.addresses, self.values, self.partial)
        places = (x for t in tables for x in (t.ctypes.data, t.shape[1] * t.itemsize))
        self.header = (ctypes.c_int64 * 12)(0, len(chunks.table), body, *places, 0)
        self.copied: list[object] = [None] * len(program.buffers)
        """The array that each column of `addresses` was filled from."""


def _compile_skeleton() -> str:
    from downslope.backends.cpu.skeleton import compile_skeleton

    return compile_skeleton()


class CpuKernel:
    """A program as machine code."""

    def __init__(self, program: Program) -> None:
        self._program = program
        self._span = BLOCK if program.blocked else CHUNK
        self._skeleton = machine.entry_point("skeleton", _compile_skeleton)
        self._body = machine.entry_point(f"{self._span}{program.text()}", self._compile)

    def _compile(self) -> str:
        from downslope.backends.cpu.body import body_module

        return body_module(self._program, self._span)

    def __call__(
        self,
        extent: Extent,
        columns: Mapping[str, Column],
        arguments: Mapping[str, float | PerTensor],
    ) -> dict[str, PerTensor]:
        program = self._program
        if self not in extent.memo:
            extent.memo[self] = _Tables(program, extent, self._span, self._body)
        tables: _Tables = extent.memo[self]
        for at, name in enumerate(program.buffers):
            if (addresses := columns[name].addresses) is not tables.copied[at]:
                tables.addresses[:, at] = tables.copied[at] = addresses
        values = [arguments[name] for name in program.arguments]
        if not {np.ndarray, torch.Tensor}.isdisjoint(map(type, values)):
            for at, value in enumerate(values):
                tables.values[:, at] = np.asarray(value)
        else:
            tables.values[:] = values
        if program.reductions:
            tables.partial.fill(0)

        chunks, tables.header[0] = tables.chunks, 0
        # What follows a pass of sums starts where that ended, which is still in the cache.
        tables.header[11] = backward = extent.memo.get("ended at the end", False)
        extent.memo["ended at the end"] = bool(program.reductions) and not backward
        team = torch.get_num_threads() if chunks.worth_threads else 1
        threads.run(self._skeleton, ctypes.addressof(tables.header), team)

        results: dict[str, PerTensor] = {}
        for at, (name, (kind, _)) in enumerate(program.reductions.items()):
            total = results[name] = np.zeros(len(extent.sizes))
            combine = np.add if kind == "sum" else np.maximum
            with np.errstate(all="ignore"):
                total[chunks.filled] = combine.reduceat(tables.partial[:, at], chunks.firsts)
        return results
