"""Cuts the tensors of a launch into the pages that the torch back end works on.

A large tensor is cut into several pages. Small ones of one size are stacked into one page, so that
each operation serves them all.
"""

from collections.abc import Iterator
from functools import cached_property
from itertools import product
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from downslope.backends import transfers
from downslope.backends.launch import Extent, flat
from downslope.ir.graph import BLOCK, Buffer, Level, Program

AXES = {Level.ROW: 3, Level.COLUMN: 2}
"""The axis of (tensors, matrices, rows, columns) along which such a buffer's value is constant."""


def has_matrices(program: Program) -> bool:
    """Whether the program has row or column buffers."""
    return any(buffer.level in AXES for buffer in program.buffers.values())


class Box(NamedTuple):
    """Consecutive elements of a stack of matrices: whole matrices, whole rows, or part of a row."""

    shape: tuple[int, int, int]
    elements: slice
    """Counted from the start of its page."""
    spans: dict[Level, slice]
    """Its part of a row buffer, and of a column buffer."""
    strip: slice
    """The part of a column buffer that is summed together with the box's own part."""


class Page(NamedTuple):
    """The same run of some tensors: whole rows of `shape`, or whole blocks of one row."""

    places: slice
    """Of the tensors, once they are sorted by shape."""
    shape: tuple[int, int]
    matrix: tuple[int, int]
    rows: slice
    columns: slice

    @property
    def size(self) -> tuple[int, int]:
        """Its rows and columns."""
        return self.rows.stop - self.rows.start, self.columns.stop - self.columns.start

    @property
    def start(self) -> int:
        """The index of its first element."""
        return int(self.rows.start * self.shape[1] + self.columns.start)

    def of(self, tensor: Tensor, buffer: Buffer) -> Tensor:
        """Its part of an element or block buffer."""
        table = flat(tensor).view(self.shape[0], -1)
        if buffer.level is Level.BLOCK:
            return table[self.rows, self.columns.start // BLOCK : -(-self.columns.stop // BLOCK)]
        if buffer.dtype == "u4":
            return table[self.rows, self.columns.start // 2 : self.columns.stop // 2]
        return table[self.rows, self.columns]

    def positions(self, device: torch.device) -> Tensor:
        """Each element's index, modulo 2**32."""
        offsets = torch.arange(self.size[0] * self.size[1], dtype=torch.int32, device=device)
        return offsets.add_((self.start + 2**31) % 2**32 - 2**31).view(1, *self.size)

    def boxes(self, limit: int) -> Iterator[Box]:
        """Its elements in order. `limit` is the most that a page holds."""
        (height, width), done, size = self.matrix, 0, self.size[0] * self.size[1]
        while left := size - done:
            row, column = divmod(self.start + done, width)
            matrix, top = divmod(row, height)
            if column or left < width:
                shape = 1, 1, min(left, width - column, limit - column % limit)
            elif top or left < height * width:
                shape = 1, min(left // width, height - top), width
            else:
                shape = left // (height * width), height, width
            first, count = matrix * width + column, shape[0] * shape[1] * shape[2]
            spans = {
                Level.ROW: slice(row, row + shape[0] * shape[1]),
                Level.COLUMN: slice(first, first + shape[0] * shape[2]),
            }
            strip = slice(
                first - column % limit, first + min(limit - column % limit, width - column)
            )
            yield Box(shape, slice(done, done + count), spans, strip)
            done += count


class Pages:
    """The pages of an extent, and the order of its tensors in them."""

    def __init__(self, extent: Extent, program: Program, limit: int, device: torch.device) -> None:
        ones = np.ones_like(extent.counts)
        sizes = matrices = np.stack([ones, extent.counts], 1)
        if has_matrices(program):
            matrices = extent.matrices.reshape(-1, 2)
            sizes = np.stack([extent.counts // matrices[:, 1].clip(1), matrices[:, 1]], 1)
        if program.blocked:
            sizes = extent.sizes
        alike: dict[tuple[int, ...], list[int]] = {}
        for at, kind in enumerate(np.hstack([sizes, matrices]).tolist()):
            alike.setdefault(tuple(kind), []).append(at)
        self._counts = {kind: len(members) for kind, members in alike.items()}
        self.order = [at for members in alike.values() for at in members]
        self.limit, self._device = limit, device
        self._in_order = self.order == sorted(self.order)

    @cached_property
    def _permutations(self) -> Tensor:
        return transfers.upload(np.stack([self.order, np.argsort(self.order)]), self._device)

    def sort(self, values: Tensor) -> Tensor:
        """One value for each tensor, from the extent's order into the pages'."""
        return values if self._in_order else values[self._permutations[0]]

    def unsort(self, values: Tensor) -> Tensor:
        """The reverse of `sort`."""
        return values if self._in_order else values[self._permutations[1]]

    def __iter__(self) -> Iterator[Page]:
        """Long rows are taken strip by strip, so that few column sums are unfinished at a time."""
        end, limit = 0, self.limit
        for (rows, columns, *matrix), count in self._counts.items():
            start, end = end, end + count
            if not rows * columns:
                continue
            depth, height = max(1, limit // (rows * columns)), max(1, limit // columns)
            corners = range(start, end, depth), range(0, columns, limit), range(0, rows, height)
            for first, left, top in product(*corners):
                yield Page(
                    slice(first, min(end, first + depth)),
                    (rows, columns),
                    (matrix[0], matrix[1]),
                    slice(top, min(rows, top + height)),
                    slice(left, min(columns, left + limit)),
                )
