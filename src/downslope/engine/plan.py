"""Sorts parameters into buckets, each of which one launch of a kernel can serve."""

import math
from collections.abc import Collection, Iterable, Iterator, Sequence
from functools import cached_property
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from downslope.algorithms.base import works_on_matrices
from downslope.backends.launch import Extent
from downslope.config.groups import GroupConfig, Place
from downslope.distributed.exchange import shard_group
from downslope.engine.binding import Form
from downslope.engine.table import (
    FIRST_INDEX,
    GRAD_DIGEST,
    GROUP,
    IS_STAGED,
    KIND,
    SIZES,
    WHOLE_SIZES,
    BindingTable,
)
from downslope.state.layout import Layout

Indices = NDArray[np.intp]
SCRATCH_ELEMENTS = 2**21
"""A bucket that needs scratch memory is filled until any buffer of that would pass this size.
That suits a CPU's cache. An accelerator needs more work in a launch, and takes 16 times as much."""


class Bucket:
    """Parameters of one kind: their `rows` in the table, and their `indices` in a subset."""

    def __init__(self, table: BindingTable, rows: Indices, indices: Indices, in_turn: bool) -> None:
        self.table, self.rows, self.indices, self.in_turn = table, rows, indices, in_turn
        self.forms: Any = table.forms[rows]
        self.form: Form = self.forms[0]
        self.kind, self._numbers = self.form.kind, table.numbers[rows]
        self.groups: list[int] = self._numbers[:, GROUP].tolist()
        self.one_group = self.groups[0] == self.groups[-1]  # The rows are in order.
        self.fingerprints = table.fingerprints[: 1 + len(self.kind.keys)].take(rows, 1).tobytes()
        self.grad_digests = self._numbers[:, GRAD_DIGEST]
        self.first_indices = (
            self._numbers[:, FIRST_INDEX].astype(np.int32) if self.kind.sharding else 0
        )
        self.staged: list[int] = np.flatnonzero(self._numbers[:, IS_STAGED]).tolist()
        self.extent = self._extent(SIZES)

    def _extent(self, columns: slice) -> Extent:
        sizes = self._numbers[:, columns]
        return Extent(sizes[:, :2].copy(), sizes[:, 2:])

    @cached_property
    def whole_extent(self) -> Extent:
        """The sizes before any sharding."""
        return self._extent(WHOLE_SIZES)

    @cached_property
    def shares(self) -> float:
        """What its shards count towards `scratch_limit`."""
        assert self.kind.sharding
        ranks = len(shard_group(self.kind.sharding).members)
        return sum(share_of(form.layout, ranks) for form in self.forms)

    @cached_property
    def index_list(self) -> list[int]:
        """`indices`, for Python to use."""
        return self.indices.tolist()  # type: ignore[no-any-return]

    def is_whole(self, count: int) -> bool:
        """Whether these are all of a subset of so many parameters, in its order."""
        return count == len(self.indices) and self._is_in_order

    @cached_property
    def _is_in_order(self) -> bool:
        return bool((self.indices[1:] > self.indices[:-1]).all())

    def place(self, member: int) -> Place:
        """Where one of the parameters stands in the groups."""
        return self.table.places[int(self.rows[member])]

    def take(self, members: Sequence[int]) -> "Bucket":
        """The bucket of some of these parameters."""
        return Bucket(self.table, self.rows[members], self.indices[members], self.in_turn)


def scratch_limit(device: torch.device) -> int:
    """`SCRATCH_ELEMENTS`, for this device."""
    return SCRATCH_ELEMENTS * (1 if device.type == "cpu" else 16)


def scratch_elements(layout: Layout) -> int:
    """What one parameter counts towards that limit."""
    arrays = [math.prod(layout.tensors[key].shape) for key in layout.arrays]
    arrays += [math.prod(layout.projected)] if layout.projected else []
    return max([0, *arrays, math.prod(layout.shape) * bool(layout.format.scratch)])


def share_of(layout: Layout, ranks: int) -> float:
    """What one parameter counts on each of the ranks that shard it. They all find the same."""
    whole = layout.of_whole or layout
    if whole.format.scratch:
        return scratch_elements(whole) / ranks
    return max(scratch_elements(whole), math.prod(whole.shape) * bool(whole.sampled) / ranks)


def within_limit(sizes: Iterable[float], device: torch.device, unit: int = 1) -> Iterator[slice]:
    """Cut a list into runs within `scratch_limit`. It is taken `unit` equal items at a time."""
    most, start, used = scratch_limit(device), 0, 0.0
    for at, size in enumerate(sizes):
        if used and at % unit == 0 and used + unit * size > most:
            yield slice(start, at)
            start, used = at, 0
        used += size
    yield slice(start, None)


def _within_scratch(table: BindingTable, rows: Indices) -> Iterable[slice]:
    kind = table.forms[rows[0]].kind
    if kind.sharding and kind.sharding.cuts:
        ranks = len(shard_group(kind.sharding).members)
        shares = (share_of(form.layout, ranks) for form in table.forms[rows])
        return within_limit(shares, kind.device, ranks if kind.format.scratch else 1)
    if works_on_matrices(kind.algorithm):
        return within_limit((scratch_elements(it.layout) for it in table.forms[rows]), kind.device)
    return [slice(None)]


def make_buckets(
    table: BindingTable,
    rows: Indices,
    indices: Indices,
    configs: Sequence[GroupConfig],
    sharing_memory: Collection[int] = (),
) -> list[Bucket]:
    """Bucket bound parameters, whatever their groups and step counts, in order of appearance.

    Those whose indices are in `sharing_memory` go alone, to be updated in turn.
    """
    numbers: dict[object, int] = {}
    variants = [numbers.setdefault(config.kernel_key, len(numbers)) for config in configs]
    keys = table.numbers[rows, KIND]
    if len(numbers) > 1:
        keys = keys * len(numbers) + np.array(variants)[table.numbers[rows, GROUP]]
    if sharing_memory:
        keys = np.where(np.isin(indices, list(sharing_memory)), ~indices, keys)
    buckets = []
    for key in dict.fromkeys(keys.tolist()):
        alike = keys == key
        its_rows, its_indices = rows[alike], indices[alike]
        for part in _within_scratch(table, its_rows):
            buckets.append(Bucket(table, its_rows[part], its_indices[part], key < 0))
    return buckets
