"""Runs a program as Triton kernels: one for each row or column sum, and then one for the rest."""

from collections.abc import Mapping
from contextlib import AbstractContextManager
from dataclasses import replace
from functools import lru_cache
from typing import Any

import numpy as np
import torch

from downslope.backends import transfers
from downslope.backends.launch import Column, Extent, PerTensor
from downslope.backends.torch_backend import TorchKernel, check_not_indexed
from downslope.backends.triton import functions, offload, sums
from downslope.backends.triton.operands import Operands
from downslope.backends.triton.pieces import Pieces
from downslope.backends.triton.source import options
from downslope.ir.graph import Program


def _pruned(program: Program) -> Program:
    live = {*program.stores.values(), *program.sums.values()}
    live.update(index for _, index in program.reductions.values())
    for index in reversed(program.nodes):
        live.update(program.nodes[index].args if index in live else ())
    nodes = {index: node for index, node in program.nodes.items() if index in live}
    used = {(node.op, node.attr) for node in nodes.values()}
    written = program.stores | program.sums
    return replace(
        program,
        nodes=nodes,
        buffers={k: x for k, x in program.buffers.items() if k in written or ("load", k) in used},
        arguments=tuple(name for name in program.arguments if ("argument", name) in used),
    )


@lru_cache(1024)
def parts(program: Program) -> tuple[list[Program], Program]:
    """A program for each row or column sum, and one for the stores and reductions."""
    each = [
        _pruned(replace(program, stores={}, reductions={}, sums={name: index}))
        for name, index in program.sums.items()
    ]
    return each, _pruned(replace(program, sums={}))


class _Chunks:
    """An extent's chunks, on the device. All programs that cut it the same way share them."""

    def __init__(self, pieces: Pieces, device: torch.device) -> None:
        self.pieces = pieces
        both = np.concatenate([pieces.owners(), pieces.bounds], dtype=np.int32)
        self.owners = transfers.upload(both, device)
        self.bounds = self.owners[-len(pieces.bounds) :]


class _Tables:
    """What the launches of one program over one extent need. They belong to one stream."""

    def __init__(
        self, program: Program, extent: Extent, remote: Mapping[str, Column], device: torch.device
    ) -> None:
        cut = program.blocked, offload.PAGE_CHUNKS if remote else None
        key = _Chunks, *cut, transfers.current_stream(device)
        if key not in extent.memo:
            extent.memo[key] = _Chunks(Pieces(extent, *cut), device)
        self.chunks: _Chunks = extent.memo[key]
        pieces = self.chunks.pieces
        self.offload = offload.OffloadPipeline(program, pieces, remote) if remote else None
        self.operands = Operands(program, pieces.heads, len(extent.sizes), device)
        size = max(1, int(pieces.bounds[-1]) * len(program.reductions))
        self.partial = torch.empty(size, dtype=torch.float64, device=device)


class TritonKernel:
    """A program on a GPU, or in Triton's interpreter on the CPU. Launching waits for nothing."""

    def __init__(self, program: Program, device: torch.device) -> None:
        check_not_indexed(program)
        summing, self._program = parts(program)
        self._sums, self._device = {part: TorchKernel(part, device) for part in summing}, device
        self._options = options(self._program, nvidia=torch.version.hip is None)
        peaks = [kind == "peak" for kind, _ in program.reductions.values()]
        self._peaks = sum(peak << at for at, peak in enumerate(peaks))
        self._function = functions.kernel_function(self._program) if self._program.nodes else None

    def __call__(
        self,
        extent: Extent,
        columns: Mapping[str, Column],
        arguments: Mapping[str, float | PerTensor],
    ) -> dict[str, PerTensor]:
        reductions = self._program.reductions
        with self._selected():
            # The sums come first, since they are of what the buffers held before the stores.
            for part, by_pages in self._sums.items():
                # Their kernel goes across the order in which blocks and pages are laid out.
                if part.blocked or self._remote(part, columns):
                    by_pages(extent, columns, arguments)
                else:
                    sums.fill(part, extent, columns, arguments, self._device)
            if self._function is None:
                return {}
            tables = self._tables(extent, columns)
            self._launch(self._function, tables, columns, arguments)
            if not reductions:
                return {}
            shape = len(reductions), len(extent.sizes)
            totals = torch.empty(shape, dtype=torch.float64, device=self._device)
            operands = tables.partial, tables.chunks.bounds, totals, self._peaks
            functions.gather[shape[::-1]](*operands, enable_fp_fusion=False)
        return dict(zip(reductions, totals, strict=True))

    def _selected(self) -> AbstractContextManager[Any]:
        """Triton launches on the current device. Its interpreter computes masked lanes too."""
        if self._device.type == "cuda":
            return torch.cuda.device(self._device)
        return np.errstate(all="ignore")

    def _remote(self, program: Program, columns: Mapping[str, Column]) -> dict[str, Column]:
        return {
            name: columns[name]
            for name in program.buffers
            if transfers.is_remote(columns[name].tensors[0], self._device)
        }

    def _tables(self, extent: Extent, columns: Mapping[str, Column]) -> _Tables:
        remote = self._remote(self._program, columns)
        stream = transfers.current_stream(self._device)
        key = stream, {name: column.addresses.tobytes() for name, column in remote.items()}
        if extent.memo.get(self, [None])[0] != key:
            extent.memo[self] = key, _Tables(self._program, extent, remote, self._device)
        tables: _Tables = extent.memo[self][1]
        return tables

    def _launch(
        self,
        function: Any,
        tables: _Tables,
        columns: Mapping[str, Column],
        arguments: Mapping[str, float | PerTensor],
    ) -> None:
        pieces, pipeline = tables.chunks.pieces, tables.offload
        if not pieces.pages:
            return
        room = pipeline.allocate(self._device) if pipeline else None
        for name, addresses in tables.operands.addresses.items():
            if pipeline and room is not None and name in pipeline.names:
                addresses[:] = pipeline.addresses(name, room)
            else:
                addresses[:] = columns[name].addresses[pieces.tensors]
        table, numbers = tables.operands.prepare(arguments)
        operands = tables.chunks.owners, table, tables.partial

        def launch(page: int) -> None:
            first, end = pieces.pages[page]
            function[end - first,](*operands, first, *numbers, **self._options)

        if pipeline and room is not None:
            pipeline.run(room, launch)
        else:
            launch(0)
