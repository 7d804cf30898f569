"""What every back end is given at a launch, and what it returns."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

PerTensor = NDArray[np.float64]
"""One number for each tensor of a launch."""

address_of = Tensor.data_ptr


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


class Extent:
    """The size of each tensor of a launch, as rows and columns of real numbers."""

    def __init__(self, sizes: Sequence[tuple[int, int]]) -> None:
        self.sizes = sizes
        self.counts = np.array([rows * columns for rows, columns in sizes], np.int64)
        self.memo: dict[Any, Any] = {}
        """For back ends to keep what they derive from the sizes."""


Kernel = Callable[
    [Extent, Mapping[str, Column], Mapping[str, float | PerTensor]], dict[str, PerTensor]
]
"""Runs a program on columns and arguments, both by name, and returns its reductions."""
