"""Decides which rank writes a sharded checkpoint, and makes sure that the file will lack nothing.

Ranks that share device meshes form a team with one file, which its first rank writes. Each pipeline
stage is such a team. Two teams may share a path only if they are replicas.
"""

import zlib
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from downslope.config.groups import label, members
from downslope.distributed.collectives import all_gather_objects
from downslope.distributed.gathering import (
    check_shard,
    empty_on_host,
    failing_together,
    send_or_broadcast,
)
from downslope.distributed.sharding import Sharding, is_dtensor, local
from downslope.distributed.state import first_index
from downslope.errors import CheckpointError
from downslope.state.tensors import as_real

_SAMPLES = 64
_DRIFT = 0.1
"""Replicas may differ by this share of their norm: a GPU does not always add in one order."""
_OWN_PATHS = "Give each pipeline stage its own path"
_EXPERTS = (
    "For experts that differ between the ranks of one mesh, make them DTensors over those ranks, "
    "or save optimizer.state_dict() on each rank with torch.save"
)

Named = list[tuple[str, Tensor]]


class _RankInfo(NamedTuple):
    """What a rank tells the others."""

    path: Path
    first: int
    """The first rank that it shares anything with."""
    outline: int
    """A checksum of its tensors' names and shapes."""


def _holders(tensor: Any) -> list[int]:
    return tensor.device_mesh.mesh.flatten().tolist() if is_dtensor(tensor) else [dist.get_rank()]


def _tensors(optimizer: Any) -> Named:
    """The weights and the floats of the state, in which replicas are alike."""
    found: Named = []
    for at, position, param in members(optimizer.param_groups):
        if not torch.nn.parameter.is_lazy(param):
            entry = optimizer.state.get(param, {})
            name = label(optimizer.param_groups, at, position)
            state = (entry[key] for key in sorted(entry, key=str))
            floats = (x for x in state if isinstance(x, Tensor) and x.is_floating_point())
            found += [(name, x) for x in (param, *floats) if x is param or x.dim()]
    return found


def _sample(tensor: Tensor) -> Tensor:
    """Which piece of the tensor this rank has, and then some of its values."""
    values = as_real(local(tensor).detach()).reshape(-1)
    row = empty_on_host(2 + _SAMPLES, torch.float64)
    some = values[:: len(values) // _SAMPLES | 1][:_SAMPLES]
    row.zero_()[2 : 2 + len(some)].copy_(some)
    row[0], row[1] = first_index(tensor, tuple(tensor.shape)), len(values)
    return row.nan_to_num_(0, 0, 0)


def _compare(tensors: Named, ranks: Sequence[int], device_type: str) -> str | None:
    """On the first rank: how two of them differ in a piece of which the file has only one."""
    tensors = [it for it in tensors if len(_holders(it[1])) < len(ranks)]
    if not tensors:
        return None
    rows = torch.stack([_sample(x) for _, x in tensors])
    me, world = dist.get_rank(), dist.group.WORLD
    if me != ranks[0]:
        send_or_broadcast(rows, world, device_type, me, ranks[0])
        return None
    seen: dict[Any, tuple[int, Tensor]] = {}
    problem = None
    for rank in ranks:
        if rank != me:
            rows = torch.empty_like(rows)
            send_or_broadcast(rows, world, device_type, rank, me)
        for at, (name, _) in enumerate(tensors):
            values = rows[at, 2:]
            other, known = seen.setdefault((at, *rows[at, :2].tolist()), (rank, values))
            if (values - known).norm() > _DRIFT * known.norm():
                problem = problem or f"ranks {other} and {rank} have different values for {name}"
    return problem


def _declared_clash(engine: Any, roots: Sequence[int], ranks: Sequence[int]) -> str | None:
    """A rank among `ranks` that is known to have other weights than this one."""
    me = dist.get_rank()
    if getattr(engine, "partition", None) is not None:
        for rank in set(dist.get_process_group_ranks(engine.partition)).intersection(ranks):
            if roots[rank] != roots[me]:
                return f"ranks {me} and {rank} are in a partition, with weights of their own"
    if getattr(engine, "expert_group", None) is not None:
        peers = set(dist.get_process_group_ranks(engine.expert_group)).intersection(ranks)
        for param in engine.experts.values():
            if others := peers.difference(_holders(param)):
                return f"ranks {me} and {min(others)} have different experts"
    return None


def _refuse(problem: str | None, path: Path) -> None:
    if problem:
        raise CheckpointError(
            f"{problem}, and {path} could hold only one rank's, so nothing was written. "
            f"{_OWN_PATHS}. {_EXPERTS}"
        )


def choose_writer(optimizer: Any, shards: Sequence[Tensor], path: Path, zero_group: Any) -> int:
    """The rank that writes this rank's DTensors, `shards`. All ranks must call it."""
    world, me = dist.group.WORLD, dist.get_rank()
    tensors = _tensors(optimizer) if zero_group is None else []
    known = {id(tensor) for _, tensor in tensors}
    tensors += [("a DTensor that is saved", x) for x in shards if id(x) not in known]
    meshes = {x.device_mesh: x for _, x in tensors if is_dtensor(x)}  # type: ignore[attr-defined]
    team = {me}.union(*map(_holders, meshes.values()))
    team.update([] if zero_group is None else dist.get_process_group_ranks(zero_group))
    outline = [
        (name, x.shape, x.dtype, (it := Sharding.of(x)) and (it.placements, it.mesh.shape))
        for name, x in (*tensors, *(("", shard) for shard in shards))
    ]
    infos = all_gather_objects(
        world, _RankInfo(path, min(team), zlib.crc32(repr(outline).encode()))
    )
    roots: list[int] = []
    for rank, info in enumerate(infos):
        roots.append(rank if info.first == rank else roots[info.first])
    path = infos[roots[me]].path
    ranks = [rank for rank, root in enumerate(roots) if infos[root].path == path]
    with failing_together(world):
        if infos[me].outline != infos[ranks[0]].outline or team.difference(ranks):
            _refuse(f"rank {me} has other tensors than the ranks that share its path", path)
        _refuse(_declared_clash(getattr(optimizer, "_engine", None), roots, ranks), path)
        for shard in shards:
            if problem := check_shard(shard):
                message = f"a DTensor of shape {tuple(shard.shape)} on rank {me} {problem}"
                raise CheckpointError(f"{message}; leave it out, or gather it first")
    with failing_together(world):
        device_types = [mesh.device_type for mesh in meshes] or [x.device.type for _, x in tensors]
        _refuse(_compare(tensors, ranks, device_types[0] if device_types else "cpu"), path)
    return ranks[0]
