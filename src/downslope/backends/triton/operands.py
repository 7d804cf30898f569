"""What a Triton kernel is given at a launch: one table on the device, and its arguments."""

import struct
from collections.abc import Mapping

import numpy as np
import torch
from torch import Tensor

from downslope.backends import transfers
from downslope.backends.launch import PerTensor
from downslope.backends.triton.pieces import Indices
from downslope.backends.triton.printer import HEAD
from downslope.ir.graph import Program


class Operands:
    """The pieces' rows, and after them the per-tensor arguments that come from the host.

    They go to the device in one copy, and again only when they change.
    """

    def __init__(self, program: Program, heads: Indices, count: int, device: torch.device) -> None:
        self._program, self._count, self._device = program, count, device
        self._rows = np.zeros((len(heads), HEAD + len(program.buffers)), np.int64)
        self._rows[:, :HEAD] = heads
        self.addresses = dict(zip(program.buffers, self._rows.T[HEAD:], strict=True))
        """For the caller to fill in: where each piece's tensor starts, by buffer."""
        self._uploaded: tuple[bytes, Tensor] | None = None
        self._on_device: dict[str, Tensor] = {}
        """Kept, since a kernel is given only their addresses."""

    def prepare(self, arguments: Mapping[str, float | PerTensor]) -> tuple[Tensor, list[int]]:
        """The table, and for each argument a number's bits and an address, of which one is 0."""
        names, count = self._program.arguments, self._count
        arrays = [name for name in names if isinstance(arguments[name], np.ndarray)]
        content = np.empty(self._rows.size + len(arrays) * count, np.int64)
        content[: self._rows.size] = self._rows.ravel()
        offsets = {name: self._rows.size + at * count for at, name in enumerate(arrays)}
        for name, offset in offsets.items():
            content.view(np.float64)[offset : offset + count] = arguments[name]
        if self._uploaded is None or self._uploaded[0] != content.tobytes():
            self._uploaded = content.tobytes(), transfers.upload(content, self._device)
        table, numbers = self._uploaded[1], list[int]()
        for name in names:
            if name in offsets:
                numbers += 0, table.data_ptr() + 8 * offsets[name]
            elif isinstance(value := arguments[name], Tensor):
                value = transfers.upload(value, self._device).double().expand(count).contiguous()
                self._on_device[name] = value
                numbers += 0, value.data_ptr()
            else:
                numbers += struct.unpack("q", struct.pack("d", value))[0], 0
        return table, numbers
