"""One batch's sums of squares in a monitored step.

The step's own kernels give them, unless no pass reads the whole gradient, the weights move in no
pass or in several, or the gradient is sparse. What is then missing is measured beside the step.
"""

from functools import cache
from typing import Any

import torch
from torch import Tensor

from downslope.backends.launch import ROW_INDICES, Column, maths_of
from downslope.backends.selection import Backends
from downslope.distributed.norms import Gradients, gradient_norms
from downslope.engine.batch import Batch
from downslope.engine.kernels import Kernels
from downslope.ir.graph import Graph, Program
from downslope.state.codecs.base import FLOAT_NAMES, Codec
from downslope.state.tensors import as_real
from downslope.transforms.statistics import (
    GRADIENT,
    SQUARES,
    UPDATE,
    WEIGHT,
    sum_update,
    sum_weight,
)

_BEFORE = "weights before"


@cache
def _programs(codec: Codec, compute: torch.dtype) -> tuple[Program, ...]:
    """They copy the weights, measure them against that copy, and measure them alone."""
    dtype, graphs = FLOAT_NAMES[compute], (Graph(), Graph(), Graph())
    copied, moved, alone = (codec.load(graph, "p").to(dtype) for graph in graphs)
    copied.graph.store(_BEFORE, dtype, copied)
    sum_update(moved, moved.graph.load(_BEFORE, dtype))
    sum_weight(alone)
    return tuple(graph.finish() for graph in graphs)


class Squares:
    """Making it compiles and allocates, and writes nothing. A job then calls it as it runs."""

    def __init__(self, batch: Batch, kernels: Kernels, backends: Backends) -> None:
        self._batch, kind = batch, batch.kind
        self.sums: dict[str, Any] = {}
        """Over this rank's part of each tensor."""
        given = [name for it in kernels.stages if it for name in it.program.reductions]
        moves = given.count(UPDATE)
        self._measures_weights = moves != 1 or ROW_INDICES in batch.columns
        self._copy: Column | None = None
        self._rows: list[tuple[Tensor, Tensor, Tensor]] = []
        if batch.indexed:
            self._note_rows()
        elif GRADIENT not in given:
            grads = Gradients(batch.columns["g"], batch.extent, None)
            self.sums[GRADIENT] = gradient_norms([grads], 2, backends)[0] ** 2
        if self._measures_weights:
            copy, compare, weigh = _programs(kind.format.weight, kind.format.compute)
            self._weigh = backends.kernel(weigh, kind.device)
            if moves > 1:
                self._save, self._compare = (
                    backends.kernel(x, kind.device) for x in (copy, compare)
                )
                counts = batch.extent.counts
                room = torch.empty(int(counts.sum()), dtype=kind.format.compute, device=kind.device)
                self._copy = Column.within(room, counts)

    def _note_rows(self) -> None:
        """The kernel takes the entries for one row one by one, and so never sees their sum."""
        squares = []
        columns = (self._batch.columns[name].tensors for name in ("p", "g", ROW_INDICES))
        for weight, entries, indices in zip(*columns, strict=True):
            rows, places = indices.unique(return_inverse=True)
            weight, entries = as_real(weight.detach()), as_real(entries).double()
            grad = entries.new_zeros(len(rows), *entries.shape[1:]).index_add_(0, places, entries)
            squares.append(grad.square().sum())
            self._rows.append((weight, rows, weight.new_empty(grad.shape)))
        self.sums[GRADIENT] = torch.stack(squares).numpy()

    def before(self) -> None:
        """The first pass is about to run."""
        if self._copy:
            self._save(self._batch.extent, self._batch.columns | {_BEFORE: self._copy}, {})
        for weight, rows, old in self._rows:
            torch.index_select(weight, 0, rows, out=old)

    def take(self, results: dict[str, Any]) -> None:
        """Take its own out of the results of a pass."""
        for name in SQUARES:
            if name in results:
                self.sums[name] = results.pop(name)

    def after(self) -> None:
        """The last pass has run, and the weights are in their own memory."""
        if not self._measures_weights:
            return
        batch, sums = self._batch, self.sums
        if self._copy:
            sums |= self._compare(batch.extent, batch.columns | {_BEFORE: self._copy}, {})
        if self._rows:
            pairs = ((weight[rows], old) for weight, rows, old in self._rows)
            changes = (torch.where(new == old, 0, new - old).double() for new, old in pairs)
            sums[UPDATE] = torch.stack([it.square().sum() for it in changes]).numpy()
        self._copy, self._rows = None, []
        sums |= self._weigh(batch.bucket.extent, batch.whole_weights(), {})
        sums.setdefault(UPDATE, maths_of(sums[WEIGHT]).zeros_like(sums[WEIGHT]))
