"""Row and column values of sharded matrices. A rank has those that its shard lies in."""

import math
from collections.abc import Iterator, Mapping, Sequence
from functools import lru_cache
from itertools import groupby
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

from downslope.algorithms.base import Shape, factor_shape
from downslope.backends import transfers
from downslope.backends.launch import Extent, PerTensor, maths_of
from downslope.distributed.collectives import PartialSums, add_across_shards
from downslope.distributed.sharding import Sharding
from downslope.ir.graph import Program

_ACROSS = {"row": -1, "column": -2}
"""The dimension that a row's or a column's one value stands for."""
_ALONG = {"row": -2, "column": -1}
"""The dimension along which those values lie."""
SUM_DTYPE = torch.float64


@lru_cache(1024)
def _cutting(sharding: Sharding, ndim: int, dim: int) -> tuple[int, ...]:
    """The mesh dimensions that cut a tensor's dimension, which is counted from the end."""
    return tuple(sorted(at for at, cut in sharding.cuts if cut % ndim == ndim + dim))


@lru_cache(1024)
def factor_sharding(sharding: Sharding, ndim: int, per: str) -> Sharding:
    """Of a value per `row` or `column`. Ranks that share the row or column each have a copy."""
    from torch.distributed.tensor import Replicate

    placements = list(sharding.placements)
    for at in _cutting(sharding, ndim, _ACROSS[per]):
        placements[at] = Replicate()
    for at in _cutting(sharding, ndim, _ALONG[per]):
        old = placements[at]
        stride = {"split_factor": old.split_factor} if hasattr(old, "split_factor") else {}
        placements[at] = type(old)(max(0, ndim - 2), **stride)
    return Sharding(sharding.mesh, tuple(placements))


def shared_values(sharding: Sharding, shape: Shape) -> int:
    """How many row and column sums of a shard of this shape other ranks add to."""
    shared = (per for per, dim in _ACROSS.items() if _cutting(sharding, len(shape), dim))
    return sum(math.prod(factor_shape(shape, per)) for per in shared)


class ShardSums(NamedTuple):
    """What one pass has added up over this rank's shards."""

    totals: PartialSums
    factors: Sequence[tuple[tuple[int, ...], Tensor]] = ()
    """Row, column and matrix sums, each with the mesh dimensions that it is still to span."""


class ShardedFactors:
    """The row and column values of one batch's shards."""

    def __init__(self, sharding: Sharding, shapes: Sequence[Shape], pers: Mapping[str, str]):
        self._sharding, self._pers, self._ndims = sharding, pers, list(map(len, shapes))
        sides = [(math.prod(shape[:-2]), *(1, 1, *shape)[-2:]) for shape in shapes]
        stacks, rows, columns = np.array(sides, np.int64).T
        lengths = {"row": rows, "column": columns, "matrix": np.ones_like(rows)}
        self.extents = {per: Extent(np.stack([stacks, it], 1)) for per, it in lengths.items()}
        """As `Extent.of_factors`. A shard without rows still has its columns."""

    def _shared(self, name: str, over: str) -> Iterator[tuple[tuple[int, ...], slice]]:
        per, start, member = self._pers[name], 0, 0
        dim = _ACROSS[per] if over == "element" else _ALONG[over]
        for ndim, run in groupby(self._ndims):
            first, member = member, member + len(list(run))
            end = start + int(self.extents[per].counts[first:member].sum())
            if dims := _cutting(self._sharding, ndim, dim):
                yield dims, slice(start, end)
            start = end

    def shared_count(self, program: Program, over: str) -> int:
        """How many of a pass's sums other ranks add to."""
        parts = (part for name in program.sums for _, part in self._shared(name, over))
        return sum(part.stop - part.start for part in parts)

    def sums(
        self, program: Program, over: str, totals: dict[str, Any], buffers: Mapping[str, Tensor]
    ) -> ShardSums:
        """This rank's share of what a pass has given."""
        if over in _ACROSS:
            totals = {name: self._counted_once(it, over) for name, it in totals.items()}
        factors = [
            (dims, buffers[name][part])
            for name in program.sums
            for dims, part in self._shared(name, over)
        ]
        return ShardSums(PartialSums(totals), factors)

    def _counted_once(self, totals: PerTensor, over: str) -> Any:
        """Of the ranks that have the same rows or columns, only the first counts them."""
        own = self._sharding.mesh.get_coordinate()
        copies = (_cutting(self._sharding, ndim, _ACROSS[over]) for ndim in self._ndims)
        is_copy: Any = np.array([any(own[at] for at in dims) for dims in copies])
        if isinstance(totals, Tensor):
            is_copy = transfers.upload(is_copy, totals.device)
        return maths_of(totals).where(is_copy, 0.0, totals)


def add_up(sharding: Sharding, sums: Sequence[ShardSums], room: Tensor | None) -> None:
    """Add sums across one `ShardGroup`, in place. `room` has bytes for all their factors."""
    add_across_shards([(sharding, it.totals) for it in sums])
    by_dims: dict[tuple[int, ...], list[Tensor]] = {}
    for dims, values in (pair for it in sums for pair in it.factors):
        by_dims.setdefault(dims, []).append(values)
    for dims, alike in by_dims.items():
        sizes = [values.numel() for values in alike]
        if not sum(sizes):  # All ranks along these dimensions have the same sizes.
            continue
        assert room is not None
        flat = room[: sum(sizes) * SUM_DTYPE.itemsize].view(SUM_DTYPE)
        torch._foreach_copy_(flat.split(sizes), alike)
        for at in dims:
            dist.all_reduce(flat, group=sharding.mesh.get_group(at))
        torch._foreach_copy_(alike, flat.split(sizes))
