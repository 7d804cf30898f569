"""Lays out the tables of a launch and runs a compiled kernel on them."""

import struct
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np
import torch

from downslope.backends.cpu import machine, routines, threads
from downslope.backends.cpu.records import MARGIN, TILE, Launch, Operand, Spec
from downslope.backends.launch import DTYPES, ROW_INDICES, Column, Extent, PerTensor, flat
from downslope.ir.graph import Buffer, Level, Program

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


def by_element(program: Program) -> Program:
    """The program as its body sees it: row, column and indexed buffers are ordinary ones."""
    buffers = {n: Buffer(x.dtype, min(x.level, Level.ELEMENT)) for n, x in program.buffers.items()}
    stores = program.stores | program.sums
    return replace(program, buffers=buffers, stores=stores, sums={}, indexed=frozenset())


def _operands(program: Program) -> tuple[list[dict[Operand, int]], int]:
    """The program's `Operand` records, and the size of their tiles."""
    operands, offset = [], 0
    for at, (name, (dtype, level)) in enumerate(program.buffers.items()):
        size, is_sum = DTYPES[dtype].itemsize, name in program.sums
        if program.indexed and level is not Level.ELEMENT:
            raise NotImplementedError(f"{name!r} is not by element, so no buffer can be indexed")
        operand = {Operand.BUFFER: at, Operand.ITEM_SIZE: size}
        if level > Level.ELEMENT:
            if name in program.stores or (is_sum and dtype not in ("f32", "f64")):
                raise NotImplementedError(f"{name!r} can only be filled with sums of floats")
            operand[Operand.IS_COLUMN], operand[Operand.IS_SUM] = level is Level.COLUMN, is_sum
            routine = ("summing", "add") if is_sum else ("spreading", "spread")
            operand[Operand.ROUTINE] = routines.address(*routine, dtype)
            operand[Operand.TILE_OFFSET] = offset
            offset += (TILE + 2 * MARGIN) * size
        if level > Level.ELEMENT or name in program.indexed:
            operands.append(operand)
    return operands, offset


def _spec(program: Program) -> list[int]:
    """The program's `Spec` record. All the code that it points to is compiled here."""
    plain = by_element(program)
    operands, tile_bytes = _operands(program)
    if program.indexed and program.blocked:
        raise NotImplementedError("a program with blocks cannot have indexed buffers")
    body = machine.entry_point(plain.text(), lambda: routines.source("body", "body_module", plain))
    walker = "indexed" if program.indexed else "tiles"
    sums = [program.buffers[name].level for name in program.sums]
    fields = {
        Spec.BODY: body,
        Spec.WALK: routines.address(walker, "walk") if operands else body,
        Spec.BUFFERS: len(program.buffers),
        Spec.ARGUMENTS: len(program.arguments),
        Spec.REDUCTIONS: len(program.reductions),
        Spec.BLOCKED: program.blocked,
        Spec.INDEXED: bool(program.indexed),
        Spec.ROW_SUMS: sums.count(Level.ROW),
        Spec.COLUMN_SUMS: sums.count(Level.COLUMN),
        Spec.TILE_BYTES: tile_bytes,
        Spec.OPERANDS: len(operands),
    }
    return [
        *(fields[field] for field in sorted(fields)),
        *(kind == "peak" for kind, _ in program.reductions.values()),
        *(operand.get(field, 0) for operand in operands for field in Operand),
    ]


class CpuKernel:
    """A program as machine code. A launch compiles nothing, whatever its sizes."""

    def __init__(self, program: Program) -> None:
        self._program = program
        self._spec = np.array(_spec(program), np.int64)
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

        first = self._header_words
        sizes = first + count * len(self._columns)
        varying = sizes + count * (4 if self._has_matrices else 2)
        totals = varying + count * len(arrays)
        try:
            space = _idle.pop()
        except IndexError:
            space = _Workspace(0)
        lacking = 8 * totals - (space.end - space.address)
        while True:
            if lacking > 0:
                space = _Workspace(len(space.words) + lacking // 8 + totals)
            base, sources = space.address, [0] * len(numbers)
            np.concatenate(tables, out=space.words[first:varying])
            if arrays:
                np.concatenate(list(arrays.values()), out=space.floats[varying:totals])
                for row, at in enumerate(arrays):
                    sources[at] = base + 8 * (varying + row * count)
            places = base + 8 * first, base + 8 * sizes, base + 8 * totals, space.end
            self._header.pack_into(
                space.bytes,
                _GIVEN,
                self._spec_address,
                count,
                backward,
                *places,
                *numbers,
                *sources,
            )
            if not (lacking := self._plan(base)):
                break

        team = torch.get_num_threads() if space.words.item(_TASK_COUNT) > 1 else 1
        threads.run(self._work, base, team)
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
