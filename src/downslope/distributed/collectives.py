"""The collectives of a step. Each serves all tensors at once, so their number is fixed."""

from collections.abc import Iterable, Sequence
from itertools import accumulate
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from downslope.backends import transfers
from downslope.backends.launch import PerTensor, maths_of
from downslope.distributed.sharding import Sharding


def _gather(groups: Iterable[Any], device_type: str, values: Any) -> Any:
    """One row for each rank of these groups, crossed. Tensors give a tensor, without waiting."""
    is_there = isinstance(values, Tensor) and values.device.type == device_type
    table = (values if is_there else transfers.upload(values, torch.device(device_type)))[None]
    table = table.double()
    for group in groups:
        rows = [torch.empty_like(table) for _ in range(dist.get_world_size(group))]
        dist.all_gather(rows, table, group=group)
        table = torch.cat(rows)
    return table.to(values.device) if isinstance(values, Tensor) else table.cpu().numpy()


def _device_type(group: Any) -> str:
    """An accelerator where the group has a back end made for one, and else the CPU."""
    pairs = (pair.split(":") for pair in str(dist.get_backend_config(group)).split(","))
    return next((device for device, backend in pairs if backend not in ("gloo", "mpi")), "cpu")


def from_all_shards(items: Sequence[tuple[Sharding | None, PerTensor]]) -> list[PerTensor]:
    """For each array of per-tensor values, a table with a row from each shard.

    Every rank then combines the same rows in the same order, and so gets the same bits.
    """
    tables: list[PerTensor] = [values[None] for _, values in items]
    teams: dict[Any, list[int]] = {}
    for at, (sharding, _) in enumerate(items):
        if sharding and sharding.cuts:
            teams.setdefault(sharding.team, []).append(at)
    for (mesh, dims), members in teams.items():
        arrays = transfers.together([items[at][1] for at in members])
        joined = maths_of(arrays[0]).concatenate(arrays)
        table = _gather(map(mesh.get_group, dims), mesh.device_type, joined)
        for at, array, end in zip(members, arrays, accumulate(map(len, arrays)), strict=True):
            tables[at] = table[:, end - len(array) : end]
    return tables


class PartialSums(dict[str, Any]):
    """Sums over this rank's shards, by name."""


def add_across_shards(items: Sequence[tuple[Sharding | None, PartialSums]]) -> None:
    """Replace each partial sum by that over all shards."""
    places = [(sharding, sums, name) for sharding, sums in items for name in sums]
    tables = from_all_shards([(sharding, sums[name]) for sharding, sums, name in places])
    for (_, sums, name), table in zip(places, tables, strict=True):
        sums[name] = table.sum(0)


class Ranks(NamedTuple):
    """The ranks that take a step together: those of some meshes, and those of a partition.

    In a partition, as under ZeRO or with flat shards, each rank has weights of its own.
    """

    meshes: Sequence[Any] = ()
    partition: Any = None

    def each(self, value: Any) -> list[Any]:
        """`value` from each rank of the partition."""
        return [value] if self.partition is None else objects_from(self.partition, value)

    def place(self) -> int:
        """This rank's place among the results of `each`."""
        return 0 if self.partition is None else int(dist.get_rank(self.partition))

    def numbers(self, value: float | Tensor) -> Any:
        """A number from each rank of the partition, as an array or a tensor."""
        return _gather([self.partition], _device_type(self.partition), value)

    def any(self, flag: Any, *, wait: bool = True) -> Any:
        """Whether the flag is set on any rank, replicas included.

        A tensor gives a tensor, and so does a bool that is not to `wait` for a device.
        """
        teams = [(mesh.get_all_groups(), mesh.device_type) for mesh in self.meshes]
        if self.partition is not None:
            teams.append(([self.partition], _device_type(self.partition)))
        for groups, device_type in teams:
            if not (wait or isinstance(flag, Tensor)):
                flag = transfers.upload(flag, torch.device(device_type))
            flag = _gather(groups, device_type, flag).any()
        return flag


def objects_from(group: Any, value: Any) -> list[Any]:
    """`value` from each rank of a process group."""
    values = [None] * dist.get_world_size(group)
    dist.all_gather_object(values, value, group=group)
    return values
