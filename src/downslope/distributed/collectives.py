"""The collectives of a step. Each serves all tensors at once, so their number is fixed.

A collective over several groups runs over each in turn. For the dimensions of a device mesh, that
reaches all ranks of the mesh.
"""

from collections.abc import Iterable, Mapping, Sequence
from functools import cache
from itertools import accumulate
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from downslope.backends import transfers
from downslope.backends.launch import PerTensor, maths_of
from downslope.distributed.sharding import Sharding


def _all_gather(groups: Iterable[Any], device_type: str, values: Any) -> Any:
    """One row for each rank of these groups. Tensors give a tensor, without waiting."""
    is_there = isinstance(values, Tensor) and values.device.type == device_type
    table = (values if is_there else transfers.upload(values, torch.device(device_type)))[None]
    table = table.double()
    for group in groups:
        rows = [torch.empty_like(table) for _ in range(dist.get_world_size(group))]
        dist.all_gather(rows, table, group=group)
        table = torch.cat(rows)
    return table.to(values.device) if isinstance(values, Tensor) else table.cpu().numpy()


def device_type_of(group: Any) -> str:
    """An accelerator where the group has a back end made for one, and else the CPU."""
    pairs = (pair.split(":") for pair in str(dist.get_backend_config(group)).split(","))
    return next((device for device, backend in pairs if backend not in ("gloo", "mpi")), "cpu")


def all_gather_by_shard(items: Sequence[tuple[Sharding | None, PerTensor]]) -> list[PerTensor]:
    """For each array of per-tensor values, a table with a row from each shard.

    Every rank then combines the same rows in the same order, and so gets the same bits.
    """
    tables: list[PerTensor] = [values[None] for _, values in items]
    by_group: dict[Any, list[int]] = {}
    for at, (sharding, _) in enumerate(items):
        if sharding and sharding.cuts:
            by_group.setdefault(sharding.shard_dims, []).append(at)
    for (mesh, dims), members in by_group.items():
        arrays = transfers.together([items[at][1] for at in members])
        joined = maths_of(arrays[0]).concatenate(arrays)
        table = _all_gather(map(mesh.get_group, dims), mesh.device_type, joined)
        for at, array, end in zip(members, arrays, accumulate(map(len, arrays)), strict=True):
            tables[at] = table[:, end - len(array) : end]
    return tables


class PartialSums(dict[str, Any]):
    """Sums over this rank's shards, by name."""


def add_across_shards(items: Sequence[tuple[Sharding | None, PartialSums]]) -> None:
    """Replace each partial sum by that over all shards."""
    places = [(sharding, sums, name) for sharding, sums in items for name in sums]
    tables = all_gather_by_shard([(sharding, sums[name]) for sharding, sums, name in places])
    for (_, sums, name), table in zip(places, tables, strict=True):
        sums[name] = table.sum(0)


class RankGroup(NamedTuple):
    """A process group, the type of device that it sends from, and its ranks in the world."""

    group: Any
    device_type: str
    ranks: frozenset[int]

    @classmethod
    def of(cls, group: Any) -> "RankGroup":
        """That of a group which a user has named."""
        return cls(group, device_type_of(group), frozenset(dist.get_process_group_ranks(group)))


@cache
def ranks_of_mesh(mesh: Any) -> frozenset[int]:
    """Its ranks in the world."""
    return frozenset(mesh.mesh.flatten().tolist())


def _all_reduce(groups: Iterable[RankGroup], values: Tensor, op: Any) -> Tensor:
    """The values, reduced over these groups. It waits only to bring them to the host."""
    result = values.clone()
    for group, device_type, _ in groups:
        if result.device.type != device_type:
            result = transfers.upload(result, torch.device(device_type))
        dist.all_reduce(result, op, group=group)
    return result.to(values.device)


def all_reduce_max(groups: Iterable[RankGroup], values: Tensor) -> Tensor:
    """The greatest of each value on these groups."""
    return _all_reduce(groups, values, dist.ReduceOp.MAX)


class Range(NamedTuple):
    """The least and the greatest of some ranks' integers. By default, that of no rank."""

    low: int = 2**62
    high: int = -(2**62)

    @classmethod
    def of(cls, value: int | None) -> "Range":
        """One rank's. None counts for nothing."""
        return cls() if value is None else cls(value, value)

    @property
    def differs(self) -> bool:
        """Whether the ranks have more than one value."""
        return self.low < self.high


def all_reduce_ranges(groups: Iterable[RankGroup], ranges: Mapping[Any, Range]) -> dict[Any, Range]:
    """Each range, over these groups.

    The host needs them, so they go over gloo where a group has that beside an accelerator's.
    """
    groups = [
        it._replace(device_type="cpu") if "cpu:" in dist.get_backend_config(it.group) else it
        for it in groups
    ]
    own = torch.tensor([(-low, high) for low, high in ranges.values()], device="cpu")
    found = zip(ranges, all_reduce_max(groups, own).tolist(), strict=True)
    return {key: Range(-low, high) for key, (low, high) in found}


class Ranks(NamedTuple):
    """The ranks that take a step together.

    The ranks of a stage share the shards of tensors on some meshes, and those of `experts` each
    have some parameters of their own. Across a partition, as with a pipeline's stages, ZeRO or flat
    shards, all the weights differ.
    """

    meshes: Sequence[Any] = ()
    partition: Any = None
    experts: Any = None

    @property
    def is_split(self) -> bool:
        """Whether other ranks step parameters of which this one has no part."""
        return self.partition is not None or self.experts is not None

    @property
    def is_alone(self) -> bool:
        """Whether there is no other rank."""
        return not (self.meshes or self.is_split)

    def within_stage(self) -> list[RankGroup]:
        """The fewest groups that reach all ranks of this stage."""
        groups: list[RankGroup] = []
        for mesh in sorted(self.meshes, key=lambda it: -len(ranks_of_mesh(it))):
            ranks = ranks_of_mesh(mesh)
            if len(ranks) > 1 and not any(ranks <= it.ranks for it in groups):
                is_world = mesh.ndim > 1 and len(ranks) == dist.get_world_size()
                dims: Any = [dist.group.WORLD] if is_world else mesh.get_all_groups()
                groups += [RankGroup(it, mesh.device_type, ranks) for it in dims if it.size() > 1]
        own = None if self.experts is None else RankGroup.of(self.experts)
        if own and len(own.ranks) > 1 and not any(own.ranks <= it.ranks for it in groups):
            groups.append(own)
        return groups

    def across_stages(self) -> RankGroup:
        """The partition's group."""
        return RankGroup.of(self.partition)

    def collect(self, common: list[Any], own: list[Any]) -> list[Any]:
        """All ranks' items. Those that are `common` to the ranks of a stage come once.

        This rank's are the objects that it gave, not copies.
        """
        return _concatenated(self.partition, common + _concatenated(self.experts, own))

    def add_up(self, values: Tensor) -> Tensor:
        """The sums over the ranks of `experts` and of the partition."""
        groups = [RankGroup.of(it) for it in (self.experts, self.partition) if it is not None]
        return _all_reduce(groups, values, dist.ReduceOp.SUM)

    def any(self, flag: Any, *, wait: bool = True) -> Any:
        """Whether the flag is set on any rank, replicas included.

        A tensor gives a tensor, and so does a bool that is not to `wait` for a device.
        """
        groups = self.within_stage() + ([] if self.partition is None else [self.across_stages()])
        if not groups:
            return flag
        if isinstance(flag, Tensor):
            return all_reduce_max(groups, flag.long()) > 0
        device = torch.device("cpu" if wait else groups[0].device_type)
        found = all_reduce_max(groups, transfers.upload(int(flag), device)) > 0
        return bool(found) if wait else found


def _concatenated(group: Any, items: list[Any]) -> list[Any]:
    if group is None:
        return items
    by_rank = all_gather_objects(group, items)
    by_rank[dist.get_rank(group)] = items
    return [item for theirs in by_rank for item in theirs]


def all_gather_rows(group: Any, values: Tensor) -> Tensor:
    """A row from each rank of a process group."""
    table: Tensor = _all_gather([group], device_type_of(group), values)
    return table


def all_gather_objects(group: Any, value: Any) -> list[Any]:
    """`value` from each rank of a process group."""
    values = [None] * dist.get_world_size(group)
    dist.all_gather_object(values, value, group=group)
    return values
