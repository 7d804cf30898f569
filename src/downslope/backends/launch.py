"""What every back end is given at a launch, and what it returns."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import ArrayLike, NDArray
from torch import Tensor

PerTensor = NDArray[np.float64] | Tensor
"""One number for each tensor of a launch: on the host, or where a device has left it."""

DTYPES = {
    "f16": torch.float16,
    "f32": torch.float32,
    "f64": torch.float64,
    "u4": torch.uint8,
    "i8": torch.int8,
    "u8": torch.uint8,
    "i16": torch.int16,
    "i32": torch.int32,
}

ROW_INDICES = "row indices"
"""The column of a program with `indexed` buffers: an int64 for each row of the extent, which names
a row of those buffers. A row may be named again, and is then updated again, in that order."""

address_of = Tensor.data_ptr


def maths_of(values: object) -> Any:
    """The module whose functions take these values, so that one formula serves both kinds."""
    return torch if isinstance(values, Tensor) else np


def flat(tensor: Tensor) -> Tensor:
    """A dense tensor's memory, as a vector of real numbers."""
    real = torch.view_as_real(tensor.detach()) if tensor.is_complex() else tensor.detach()
    return real.as_strided((real.numel(),), (1,))


class Column(NamedTuple):
    """One buffer of a program, for all tensors of a launch.

    Kernels trust a column. Whoever makes one has checked that each tensor is dense, has the
    buffer's type and the extent's size, and is ordered in memory like the other columns.
    """

    tensors: Sequence[Tensor]
    addresses: NDArray[np.int64]

    @classmethod
    def of(cls, tensors: Sequence[Tensor]) -> "Column":
        """The column of these tensors, where they now lie."""
        return cls(tensors, np.fromiter(map(address_of, tensors), np.int64, len(tensors)))

    @classmethod
    def within(cls, memory: Tensor, sizes: NDArray[np.int64]) -> "Column":
        """The column of consecutive parts of a vector."""
        starts = sizes.cumsum() - sizes
        return cls(_Parts(memory, starts, sizes), memory.data_ptr() + starts * memory.itemsize)


@dataclass
class _Parts(Sequence[Tensor]):
    """Most kernels need only addresses, so a view is made when it is asked for."""

    memory: Tensor
    starts: NDArray[np.int64]
    sizes: NDArray[np.int64]

    def __len__(self) -> int:
        return len(self.sizes)

    def __getitem__(self, at: Any) -> Any:
        return self.memory.narrow(0, self.starts.item(at), self.sizes.item(at))


class Extent:
    """The size of each tensor of a launch, in real numbers."""

    def __init__(self, sizes: ArrayLike, matrices: ArrayLike | None = None) -> None:
        self.sizes = np.asarray(sizes, np.int64).reshape(-1, 2)
        """Rows and columns. A block of codes never crosses one of these rows."""
        self.counts = self.sizes[:, 0] * self.sizes[:, 1]
        self.matrices = (
            self.sizes if matrices is None else np.asarray(matrices, np.int64).reshape(-1, 2)
        )
        """For row and column buffers, each tensor is a stack of matrices of this size. A stack of
        shape (s, r, c) has (s, r) values in a row buffer, and (s, c) in a column buffer."""
        self.memo: dict[Any, Any] = {}
        """For back ends to keep what they derive from the sizes."""

    def of_factors(self, per: str) -> "Extent":
        """The extent of one value per `row`, `column` or `matrix`, with a row for each matrix."""
        if per not in self.memo:
            rows, columns = self.matrices.T
            lengths = {"row": rows, "column": columns, "matrix": np.ones_like(rows)}[per]
            stacks = self.counts // np.maximum(1, rows * columns)
            self.memo[per] = Extent(np.stack([stacks, lengths], 1))
        extent: Extent = self.memo[per]
        return extent


Kernel = Callable[
    [Extent, Mapping[str, Column], Mapping[str, float | PerTensor]], dict[str, PerTensor]
]
"""Runs a program on columns and arguments, both by name, and returns its reductions.

An argument is a number, or has one for each tensor, or is a tensor of one for all. Only the CPU
kernel has finished when it returns, and gives arrays. The others give tensors on their device.
"""
