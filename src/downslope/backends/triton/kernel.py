"""Keeps the tables of a launch on the device, and launches a Triton kernel on them."""

import struct
from collections.abc import Mapping
from contextlib import AbstractContextManager
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from downslope.backends import transfers
from downslope.backends.launch import Column, Extent, PerTensor
from downslope.backends.triton import functions, offload
from downslope.backends.triton.pieces import Pieces
from downslope.backends.triton.source import HEAD, options
from downslope.ir.graph import Program


class _Mirror:
    """Copies of host arrays on a device, each uploaded again only when its content changes."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._copies: dict[str, tuple[bytes, Tensor]] = {}

    def __call__(self, key: str, array: NDArray[Any]) -> Tensor:
        content = array.tobytes()
        if key not in self._copies or self._copies[key][0] != content:
            self._copies[key] = content, transfers.upload(array, self._device)
        return self._copies[key][1]


class _Tables:
    """What the launches of one program over one extent need. They belong to one stream."""

    def __init__(
        self, program: Program, extent: Extent, remote: Mapping[str, Column], device: torch.device
    ) -> None:
        page_chunks = offload.PAGE_CHUNKS if remote else None
        self.pieces = pieces = Pieces(extent, program.blocked, page_chunks)
        self.offload = offload.OffloadPipeline(program, pieces, remote) if remote else None
        self.mirror = _Mirror(device)
        self.rows = np.pad(pieces.heads, ((0, 0), (0, len(program.buffers))))
        self.owners = transfers.upload(pieces.owners(), device)
        self.bounds = transfers.upload(pieces.bounds, device)
        peaks = [kind == "peak" for kind, _ in program.reductions.values()]
        self.peaks = transfers.upload(np.array(peaks, np.int32), device)
        size = max(1, int(pieces.bounds[-1]) * len(program.reductions))
        self.partial = torch.empty(size, dtype=torch.float64, device=device)


class TritonKernel:
    """A program on a GPU, or in Triton's interpreter on the CPU. Launching waits for nothing."""

    def __init__(self, program: Program, device: torch.device) -> None:
        self._program, self._device = program, device
        self._function = functions.kernel_function(program)
        self._options = options(program, nvidia=torch.version.hip is None)

    def _selected(self) -> AbstractContextManager[Any]:
        """Triton launches on the current device. Its interpreter computes masked lanes too."""
        if self._device.type == "cuda":
            return torch.cuda.device(self._device)
        return np.errstate(all="ignore")

    def _tables(self, extent: Extent, columns: Mapping[str, Column]) -> _Tables:
        remote = {
            name: columns[name]
            for name in self._program.buffers
            if transfers.is_remote(columns[name].tensors[0], self._device)
        }
        stream = transfers.streams_of(self._device).current_stream(self._device)
        key = stream, {name: column.addresses.tobytes() for name, column in remote.items()}
        if extent.memo.get(self, [None])[0] != key:
            extent.memo[self] = key, _Tables(self._program, extent, remote, self._device)
        tables: _Tables = extent.memo[self][1]
        return tables

    def __call__(
        self,
        extent: Extent,
        columns: Mapping[str, Column],
        arguments: Mapping[str, float | PerTensor],
    ) -> dict[str, PerTensor]:
        program, count = self._program, len(extent.sizes)
        with self._selected():
            tables = self._tables(extent, columns)
            by_tensor = {
                name: self._by_tensor(name, value, count, tables)
                for name in program.arguments
                if isinstance(value := arguments[name], np.ndarray | Tensor)
            }
            numbers: list[int] = []
            for name in program.arguments:
                if name in by_tensor:
                    numbers += 0, by_tensor[name].data_ptr()
                else:
                    numbers += struct.unpack("q", struct.pack("d", arguments[name]))[0], 0
            self._launch(tables, columns, numbers)
            if not program.reductions:
                return {}
            shape = len(program.reductions), count
            totals = torch.empty(shape, dtype=torch.float64, device=self._device)
            operands = tables.partial, tables.bounds, totals, tables.peaks
            functions.gather[shape[::-1]](*operands, enable_fp_fusion=False)
        return dict(zip(program.reductions, totals, strict=True))

    def _by_tensor(self, name: str, value: PerTensor, count: int, tables: _Tables) -> Tensor:
        if isinstance(value, Tensor):
            return transfers.upload(value, self._device).double().expand(count).contiguous()
        return tables.mirror(f"argument {name}", np.broadcast_to(value, count).astype(np.float64))

    def _launch(self, tables: _Tables, columns: Mapping[str, Column], numbers: list[int]) -> None:
        pieces, pipeline = tables.pieces, tables.offload
        if not pieces.pages:
            return
        room = pipeline.allocate(self._device) if pipeline else None
        for at, name in enumerate(self._program.buffers, HEAD):
            if pipeline and room is not None and name in pipeline.names:
                tables.rows[:, at] = pipeline.addresses(name, room)
            else:
                tables.rows[:, at] = columns[name].addresses[pieces.tensors]
        operands = tables.owners, tables.mirror("rows", tables.rows), tables.partial

        def launch(page: int) -> None:
            first, end = pieces.pages[page]
            self._function[end - first,](*operands, first, *numbers, **self._options)

        if pipeline and room is not None:
            pipeline.run(room, launch)
        else:
            launch(0)
