"""Lays out the tables of a launch and runs a compiled kernel on them."""

import struct
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch

from downslope.backends.cpu import routines, threads
from downslope.backends.cpu.records import Launch
from downslope.backends.cpu.spec import compile_spec
from downslope.backends.launch import ROW_INDICES, Column, Extent, PerTensor, flat
from downslope.ir.graph import Level, Program

_ARRAYS = frozenset({np.ndarray, torch.Tensor})
_GIVEN, _TASK_COUNT = 8 * Launch.SPEC, int(Launch.TASK_COUNT)


class _Workspace:
    """The memory of one launch at a time: a `Launch` record, and all that it points to."""

    def __init__(self, words: int) -> None:
        self.words = np.empty(words, np.int64)
        self.floats = self.words.view(np.float64)
        self.bytes = self.words.data
        self.address: int = self.words.ctypes.data
        self.end = self.address + self.words.nbytes


_idle: list[_Workspace] = []
"""A launch takes its workspace out of here, so no other thread or nested launch can have it."""


class CpuKernel:
    """A program as machine code. A launch compiles nothing, whatever its sizes."""

    def __init__(self, program: Program) -> None:
        self._program = program
        self._spec = np.array(compile_spec(program), np.int64)
        self._spec_address = self._spec.ctypes.data
        self._plan = routines.function("scheduling", "plan")
        self._work = routines.address("scheduling", "work")
        self._total = routines.function("scheduling", "total") if program.reductions else None
        self._merge = routines.function("tiles", "merge") if program.sums else None
        self._columns = [*program.buffers, *([ROW_INDICES] if program.indexed else [])]
        self._has_matrices = any(x.level > Level.ELEMENT for x in program.buffers.values())
        count = len(program.arguments)
        self._header = struct.Struct(f"{Launch.ARGUMENTS - Launch.SPEC}q{count}d{count}q")
        self._header_words = Launch.ARGUMENTS + 2 * count

    def __call__(
        self,
        extent: Extent,
        columns: Mapping[str, Column],
        arguments: Mapping[str, float | PerTensor],
    ) -> dict[str, PerTensor]:
        program, count = self._program, len(extent.sizes)
        tables = [columns[name].addresses for name in self._columns]
        tables.append(extent.sizes.ravel())
        if self._has_matrices:
            tables.append(extent.matrices.ravel())
        numbers: list[Any] = [arguments[name] for name in program.arguments]
        arrays = {} if _ARRAYS.isdisjoint(map(type, numbers)) else _take_arrays(numbers)
        # What follows a pass of sums starts where that ended, which is still in the cache.
        backward = extent.memo.get("ended at the end", False)
        extent.memo["ended at the end"] = self._total is not None and not backward

        team = torch.get_num_threads()
        space, totals = self._planned(count, team, backward, tables, numbers, arrays)
        base = space.address
        threads.run(self._work, base, team if space.words.item(_TASK_COUNT) > 1 else 1)
        if self._merge:
            self._merge(base)
            if space.words[Launch.EMPTY_TENSORS]:
                self._clear_empty_sums(extent, columns)
        results: dict[str, PerTensor] = {}
        if self._total:
            self._total(base)
            for name in program.reductions:
                results[name] = space.floats[totals : totals + count].copy()
                totals += count
        _idle.append(space)
        return results

    def _planned(
        self,
        count: int,
        team: int,
        backward: bool,
        tables: list[Any],
        numbers: list[Any],
        arrays: dict[int, Any],
    ) -> tuple[_Workspace, int]:
        """A workspace that is ready for the threads, and the word at which its totals start."""
        first = self._header_words
        sizes = first + count * len(self._columns)
        varying = sizes + count * (4 if self._has_matrices else 2)
        totals = varying + count * len(arrays)
        try:
            space = _idle.pop()
        except IndexError:
            space = _Workspace(0)
        lacking = space.address + 8 * totals - space.end
        while True:
            if lacking > 0:
                space = _Workspace(len(space.words) + lacking // 8 + totals)
            base, sources = space.address, [0] * len(numbers)
            np.concatenate(tables, out=space.words[first:varying])
            if arrays:
                np.concatenate(list(arrays.values()), out=space.floats[varying:totals])
                for row, at in enumerate(arrays):
                    sources[at] = base + 8 * (varying + row * count)
            fields = self._spec_address, count, team, backward
            places = base + 8 * first, base + 8 * sizes, base + 8 * totals, space.end
            self._header.pack_into(space.bytes, _GIVEN, *fields, *places, *numbers, *sources)
            if not (lacking := self._plan(base)):
                return space, totals

    def _clear_empty_sums(self, extent: Extent, columns: Mapping[str, Column]) -> None:
        """A matrix without columns still has rows, and only its buffer tells how many."""
        for at in np.flatnonzero(extent.counts == 0).tolist():
            for name in self._program.sums:
                flat(columns[name].tensors[at]).zero_()


def _take_arrays(numbers: list[Any]) -> dict[int, Any]:
    """Take the arguments that have a value for each tensor out of the list, by their places."""
    arrays = {}
    for at, value in enumerate(numbers):
        if type(value) in _ARRAYS:
            array = np.asarray(value)
            if array.size == 1:
                numbers[at] = array.item()
            else:
                numbers[at], arrays[at] = 0.0, array
    return arrays
