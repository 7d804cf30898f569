"""Streams paged buffers through the device: while one page is worked on, the next comes in and
the last goes out."""

from collections.abc import Callable, Mapping
from functools import cache
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from downslope.backends import transfers
from downslope.backends.launch import Column, flat
from downslope.backends.triton.pieces import Indices, Pieces
from downslope.backends.triton.source import CHUNK
from downslope.ir.graph import Program, bits_of

PAGE_CHUNKS = 1024
"""About four million elements."""
_SLOTS = 3
ELEMENTS_IN_TRANSIT = _SLOTS * PAGE_CHUNKS * CHUNK


@cache
def _side_streams(streams: Any, device: torch.device) -> tuple[Any, Any]:
    return streams.Stream(device), streams.Stream(device)


class _Transfer(NamedTuple):
    """Bytes of a host tensor, and where in its page's slot they go."""

    name: str
    home: Tensor
    offset: int


class OffloadPipeline:
    """The transfers of one program over one extent, for the buffers that are in host memory."""

    def __init__(self, program: Program, pieces: Pieces, columns: Mapping[str, Column]) -> None:
        self._program, self.names = program, frozenset(columns)
        self._read = {node.attr for node in program.nodes.values() if node.op == "load"}
        self._pages: list[list[_Transfer]] = []
        self._slots = np.zeros(len(pieces.tensors), np.int64)
        self._shifts = {name: np.zeros_like(self._slots) for name in columns}
        self._slot_bytes = 0
        for page in range(len(pieces.pages)):
            moves, used = [], 0
            for piece in pieces.of_page(page):
                self._slots[piece] = page % _SLOTS
                for name, column in columns.items():
                    dtype, level = program.buffers[name]
                    start, end = (pieces.spans[level][:, piece] * bits_of(dtype) // 8).tolist()
                    home = flat(column.tensors[pieces.tensors[piece]]).view(torch.uint8)[start:end]
                    # The copy is aligned as its home is, so the kernel goes the same way.
                    used += (home.data_ptr() - used) % 16
                    moves.append(_Transfer(name, home, used))
                    self._shifts[name][piece] = used - start
                    used += end - start
            self._pages.append(moves)
            self._slot_bytes = max(self._slot_bytes, used + -used % 256)

    def allocate(self, device: torch.device) -> Tensor:
        """Room on the device for the pages in transit."""
        shape = min(_SLOTS, len(self._pages)), self._slot_bytes
        return torch.empty(shape, dtype=torch.uint8, device=device)

    def addresses(self, name: str, room: Tensor) -> Indices:
        """For each piece: where its tensor would start, if all of it were in `room`."""
        addresses: Indices = room.data_ptr() + self._slots * self._slot_bytes + self._shifts[name]
        return addresses

    def run(self, room: Tensor, launch: Callable[[int], None]) -> None:
        """Call `launch` for each page. Later work on the current stream waits for the copies."""
        streams = transfers.streams_of(room.device)
        main = streams.current_stream(room.device)
        inward, outward = _side_streams(streams, room.device)
        inward.wait_stream(main)
        emptied: list[Any] = []
        for page, moves in enumerate(self._pages):
            slot = room[page % _SLOTS]
            places = [(name, home, slot[at : at + len(home)]) for name, home, at in moves]
            if page >= _SLOTS:
                inward.wait_event(emptied[page - _SLOTS])
            with streams.stream(inward):
                for name, home, place in places:
                    if name in self._read:
                        place.copy_(home, non_blocking=True)
            main.wait_stream(inward)
            launch(page)
            outward.wait_stream(main)
            with streams.stream(outward):
                for name, home, place in places:
                    if name in self._program.stores:
                        home.copy_(place, non_blocking=True)
            emptied.append(outward.record_event())
        main.wait_stream(outward)
