"""A bucket's tensors in one step, as the columns that kernels take."""

import math
from collections.abc import Container, Sequence
from copy import copy
from itertools import repeat
from typing import Any

import numpy as np
import torch
from torch import Tensor

from downslope.backends import transfers
from downslope.backends.fingerprints import ADDRESS, VALUE, Rows
from downslope.backends.launch import ROW_INDICES, Column, Extent
from downslope.backends.selection import Backends
from downslope.distributed.state import sampled
from downslope.engine.gradients import SparseRows
from downslope.engine.plan import Bucket
from downslope.state.codecs.base import Plain
from downslope.state.conform import EXACT_COUNT
from downslope.state.tensors import as_real, is_dense, is_in_order_of


class Batch:
    """Kernels walk all of a parameter's buffers in step, so each must be dense and in the same
    order. Where one is not, a copy is staged in its place.
    """

    def __init__(self, bucket: Bucket, tensors: list[list[Tensor]], fingerprints: Rows) -> None:
        """Both have a row for the weights, one for each key of the state, and any gradients."""
        self.bucket, self.kind, self.fingerprints = bucket, bucket.kind, fingerprints
        self.extent = bucket.extent
        columns = map(Column, tensors, fingerprints[..., ADDRESS])
        self.columns = dict(zip(("p", *self.kind.keys, "g"), columns, strict=False))
        self._counts = self.values("step")
        self.read_counts()
        self.odd_gradients: dict[int, Tensor | SparseRows] = {}
        """The gradients that are not known to be usable where they lie."""
        self.new: dict[int, frozenset[str]] = {}
        """The keys that a parameter's state has only just got."""
        self.indexed: frozenset[str] = frozenset()
        """The buffers of which the kernel itself picks the rows that sparse gradients name."""
        self._homes: dict[str, Sequence[Any]] = {}

    def __len__(self) -> int:
        return len(self.bucket.indices)

    def read_counts(self) -> None:
        """Take the step counts from the fingerprints."""
        counts = self._counts
        packed = counts.tobytes()
        self.one_count = packed == packed[:8] * len(counts)
        self.counts: list[float] = (
            [counts.item(0)] * len(counts) if self.one_count else counts.tolist()
        )

    def not_counting(self) -> set[float]:
        """Counts need a new binding at 0, when weights are copied, and where float32 ends."""
        most = EXACT_COUNT if self.kind.count_dtype.itemsize < 8 else math.inf
        counts = self.counts[:1] if self.one_count else set(self.counts)
        return {count for count in counts if not 0 < count < most or count % 1}

    def values(self, key: str, dtype: type = np.float64) -> Any:
        """A scalar of the state, for each parameter, as it was before the step."""
        return self.fingerprints[1 + self.kind.keys.index(key), :, VALUE].view(dtype)

    def take(self, members: Sequence[int]) -> "Batch":
        """The batch of some of these parameters."""
        if len(members) == len(self):
            return self

        def pick(items: Sequence[Tensor]) -> list[Tensor]:
            return [items[at] for at in members]

        part = copy(self)
        part.bucket, part.fingerprints = self.bucket.take(members), self.fingerprints[:, members]
        part.counts = [self.counts[at] for at in members]
        part.extent = Extent(self.extent.sizes[members], self.extent.matrices[members])
        part.columns = {
            name: Column(pick(tensors), addresses[members])
            for name, (tensors, addresses) in self.columns.items()
        }
        part._homes = {name: pick(tensors) for name, tensors in self._homes.items()}
        part.new = {at: self.new[old] for at, old in enumerate(members) if old in self.new}
        return part

    def sample(self, every: int, read: Container[str]) -> tuple[Extent, dict[str, Column]]:
        """The slots of every so-many-th weight, and such a sample of each full-size buffer that is
        `read`."""
        columns, kind, layout = dict(self.columns), self.kind, self.bucket.form.layout
        is_cut = bool(kind.sharding and kind.sharding.cuts)
        counts = -(-self.extent.counts // every)
        copies = (key for key, _ in layout.read_in_samples)
        for key in filter(read.__contains__, ("g", *kind.format.weight.keys("p"), *copies)):
            tensors = columns[key].tensors
            if transfers.is_remote(tensors[0], kind.device):
                tensors = [transfers.stack([x], kind.device)[0] for x in tensors]
            tensors = [as_real(x) if x.is_complex() else x for x in tensors]
            if kind.sharding and is_cut:
                pairs = zip(
                    tensors, (it.layout.whole_shape for it in self.bucket.forms), strict=True
                )
                columns[key] = Column.of([sampled(x, every, kind.sharding, it) for x, it in pairs])
            else:
                views = map(Tensor.as_strided, tensors, zip(counts.tolist()), repeat((every,)))
                columns[key] = Column.within(torch.cat(list(views)), counts)
        sizes = self.extent.sizes if is_cut else np.stack([np.ones_like(counts), counts], 1)
        return Extent(sizes), columns

    def staged(self, backends: Backends, *, clips: bool = False) -> list["Batch"]:
        """This batch made fit for kernels: one of dense gradients, and one of sparse ones."""
        odd = self.odd_gradients
        if not (odd or self.bucket.staged):
            return [self]
        sparse = {at: grad for at, grad in odd.items() if isinstance(grad, SparseRows)}
        dense = [at for at in range(len(self)) if at not in sparse] if sparse else range(len(self))
        batches = []
        if dense:
            batches.append(self.take(dense))
            batches[-1]._stage_dense({dense.index(at): odd[at] for at in odd.keys() - sparse})
        if sparse:
            batches.append(self.take(list(sparse)))
            on_cpu_kernels = backends.name(self.kind.device) == "cpu"
            batches[-1]._stage_rows(list(sparse.values()), on_cpu_kernels, clips)
        return batches

    def _stage_dense(self, odd_gradients: dict[int, Any]) -> None:
        if self.bucket.staged:
            weights, homes = list(self.columns["p"].tensors), list[Any]([None] * len(self))
            for at in self.bucket.staged:
                home = homes[at] = weights[at]
                keeps_order = is_dense(home) and not self.bucket.form.layout.ordered
                weights[at] = torch.empty_like(home) if keeps_order else home.new_empty(home.shape)
            self._homes["p"], self.columns["p"] = homes, Column.of(weights)
            self.stage_in()
        if odd_gradients:
            grads, addresses = list(self.columns["g"].tensors), self.columns["g"].addresses.copy()
            for at, grad in odd_gradients.items():
                if not is_in_order_of(weight := self.columns["p"].tensors[at], grad):
                    grad = torch.empty_like(weight, dtype=grad.dtype).copy_(grad)
                grads[at], addresses[at] = grad, grad.data_ptr()
            self.columns["g"] = Column(grads, addresses)

    def _stage_rows(self, rows: Sequence[SparseRows], on_cpu_kernels: bool, clips: bool) -> None:
        kind = self.kind
        codecs = kind.format.weight, *(codec for _, _, codec in kind.format.slots)
        indexes_rows = (
            on_cpu_kernels
            and not (self.bucket.staged or self.bucket.form.layout.ordered)
            and all(isinstance(codec, Plain) for codec in codecs)
            and all(map(Tensor.is_contiguous, self.columns["p"].tensors))
        )
        may_repeat = indexes_rows and not clips
        grads = [it.grad if may_repeat and it.is_additive else it.grad.coalesce() for it in rows]
        indices = [grad._indices()[0].contiguous() for grad in grads]
        values = [grad._values().resolve_conj().resolve_neg().contiguous() for grad in grads]
        self.columns |= {"g": Column.of(values), ROW_INDICES: Column.of(indices)}
        self.extent = Extent(np.stack([list(map(len, indices)), self.extent.sizes[:, 1]], 1))
        tensors = self.bucket.form.layout.tensors
        names = ["p", *(key for key, spec in tensors.items() if not spec.host)]
        if indexes_rows:
            self.indexed = frozenset(names)
            return
        for name in names:
            homes = self._homes[name] = self.columns[name].tensors
            pairs = zip(homes, indices, strict=True)
            self.columns[name] = Column.of([x.new_empty(len(i), *x.shape[1:]) for x, i in pairs])
        self.stage_in()

    def whole_weights(self) -> dict[str, Column]:
        """The columns that hold the weights, also where only some of their rows are staged."""
        columns = {key: self.columns[key] for key in self.kind.format.weight.keys("p")}
        if ROW_INDICES not in self.columns or self.indexed:
            return columns
        homes = {key: [x.resolve_conj().resolve_neg() for x in self._homes[key]] for key in columns}
        return {key: Column.of([x.contiguous() for x in each]) for key, each in homes.items()}

    def _staged(self) -> list[tuple[Tensor, Tensor, Tensor | None]]:
        rows = self.columns.get(ROW_INDICES)
        return [
            (home, self.columns[name].tensors[at], rows and rows.tensors[at].to(home.device))
            for name, homes in self._homes.items()
            for at, home in enumerate(homes)
            if home is not None
        ]

    def stage_in(self) -> None:
        """Fill the staged copies."""
        for home, staged, rows in self._staged():
            staged.copy_(home if rows is None else home[rows])

    def stage_out(self) -> None:
        """Write the staged copies back."""
        for home, staged, rows in self._staged():
            home.copy_(staged) if rows is None else home.index_copy_(0, rows, staged)
