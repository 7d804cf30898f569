"""Reads and fills row and column buffers for the torch back end, a page at a time."""

from collections.abc import Sequence

import torch
from torch import Tensor

from downslope.backends import transfers
from downslope.backends.launch import flat
from downslope.backends.torch_pages import AXES, Box
from downslope.ir.graph import Level


def spread(
    tensors: Sequence[Tensor], level: Level, boxes: Sequence[Box], device: torch.device
) -> Tensor:
    """For each tensor and each element of the boxes, the value of its row or column."""
    parts = []
    for box in boxes:
        values = transfers.stack([flat(tensor)[box.spans[level]] for tensor in tensors], device)
        shape = [len(tensors), *box.shape]
        shape[AXES[level]] = 1
        parts.append(values.view(shape).expand(-1, *box.shape).flatten(1))
    return torch.cat(parts, 1) if len(parts) > 1 else parts[0]


class MatrixSums:
    """Fills one buffer in one launch. A sum is kept in float64 until its last term has come."""

    def __init__(self, level: Level, device: torch.device) -> None:
        self._level, self._device = level, device
        self._unfinished: dict[int, tuple[Tensor, int]] = {}
        """By their place in the buffer: a run of sums, and how many terms it still lacks."""

    def add(self, targets: Sequence[Tensor], box: Box, matrix: tuple[int, int], x: Tensor) -> None:
        """Add a box's terms. `x` has a row for each target, with the elements of the box's page."""
        axis, span = AXES[self._level], box.spans[self._level]
        terms = x[:, box.elements].unflatten(1, box.shape)
        sums = terms.sum(axis, dtype=transfers.widest_float(self._device)).flatten(1)
        if terms.shape[axis] < (length := matrix[axis - 2]):
            run = box.strip if self._level is Level.COLUMN else span
            size = run.stop - run.start
            if run.start not in self._unfinished:
                self._unfinished[run.start] = sums.new_zeros(len(sums), size), size * length
            totals, lacking = self._unfinished.pop(run.start)
            totals[:, span.start - run.start : span.stop - run.start].add_(sums)
            if lacking := lacking - terms[0].numel():
                self._unfinished[run.start] = totals, lacking
                return
            sums, span = totals, run
        self._write([flat(target)[span] for target in targets], sums)

    def clear(self, target: Tensor) -> None:
        """Fill the buffer of an empty tensor, whose sums have no terms."""
        if size := flat(target).numel():
            self._write([flat(target)], torch.zeros(1, size, device=self._device))

    def _write(self, targets: Sequence[Tensor], sums: Tensor) -> None:
        transfers.copy_all(targets, sums.to(targets[0].dtype).unbind(), self._device)
