"""Brings state from the ranks that hold it to a host, one tensor at a time."""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from downslope.distributed.collectives import all_gather_objects, device_type_of
from downslope.distributed.sharding import Coordinate, Sharding, coordinates_along, local, whole


@contextmanager
def failing_together(group: Any) -> Iterator[None]:
    """A block that all ranks of a group leave at once, and with an error if any has one."""
    failure = None
    try:
        yield
    except Exception as error:
        failure = error
    failures = [failure] if group is None else [failure, *all_gather_objects(group, failure)]
    if failure := next((it for it in failures if it is not None), None):
        raise failure


def empty_on_host(shape: Any, dtype: torch.dtype) -> Tensor:
    """A buffer for a tensor that is to arrive."""
    return torch.empty(shape, dtype=dtype, device="cpu")


def _communicate(
    tensor: Tensor, group: Any, home: str, move: Callable[[Tensor], Any], *, arrives: bool
) -> None:
    """`move` the bytes of a tensor, which need not lie where the group's back end wants them.

    `home` is the type of its parameter's device. NCCL takes only memory there, and gloo sends only
    the host's. Bytes, since neither takes every dtype.
    """
    if not tensor.numel():
        return
    device = home if device_type_of(group) == home else "cpu"
    buffer = tensor = tensor.detach()
    if not arrives:
        buffer = tensor.resolve_conj().resolve_neg().to(device).contiguous()
    elif tensor.device.type != device or not tensor.is_contiguous():
        buffer = torch.empty(tensor.shape, dtype=tensor.dtype, device=device)
    move(buffer.as_strided((buffer.numel(),), (1,)).view(torch.uint8))
    if arrives and buffer is not tensor:
        tensor.copy_(buffer)


def send_or_broadcast(tensor: Tensor, group: Any, home: str, source: int, to: int | None) -> None:
    """Copy `source`'s tensor into that of rank `to`, or of all. Other ranks need not call."""
    arrives = dist.get_rank(group) != source

    def move(data: Tensor) -> None:
        if to is None:
            dist.broadcast(data, group=group, group_src=source)
            return
        # In a batch, NCCL uses the group's communicator, and not a new one for each pair.
        operation, peer = (dist.irecv, source) if arrives else (dist.isend, to)
        batch = [dist.P2POp(operation, data, group=group, group_peer=peer)]
        for work in dist.batch_isend_irecv(batch):
            work.wait()

    _communicate(tensor, group, home, move, arrives=arrives)


def _is_cut_in_boxes(sharding: Sharding) -> bool:
    """Not partial sums, nor strided in another way than FSDP2 around tensor parallelism."""
    for at, placement in enumerate(sharding.placements):
        others = (
            it for it, dim in sharding.cuts if it > at and dim == getattr(placement, "dim", -1)
        )
        expected = math.prod(map(sharding.mesh.size, others))
        if placement.is_partial() or getattr(placement, "split_factor", expected) != expected:
            return False
    return True


def _holders(sharding: Sharding) -> dict[int, Coordinate]:
    """The ranks whose shards make a whole with this rank's, and their coordinates."""
    ranks = sharding.mesh.mesh.numpy()
    return {int(ranks[place]): place for place in coordinates_along(*sharding.shard_dims)}


def gather_shards(value: Tensor, room: Tensor | None, to: int) -> None:
    """Put a DTensor together in the `room` of rank `to`. All ranks of its mesh must call it."""
    sharding, me, world = Sharding.of(value), dist.get_rank(), dist.group.WORLD
    assert sharding is not None
    if not _is_cut_in_boxes(sharding):
        gathered = whole(value.detach())
        if room is not None:
            room.copy_(gathered)
        return
    holders, home = _holders(sharding), sharding.mesh.device_type
    if room is None:
        if to in holders:
            send_or_broadcast(local(value), world, home, me, to)
        return
    for rank, coordinate in holders.items():
        piece = room[sharding.box(value.shape, coordinate)]
        if rank == me:
            piece.copy_(local(value).detach())
        else:
            send_or_broadcast(piece, world, home, rank, to)


def check_shard(value: Tensor) -> str | None:
    """Why `gather_shards` cannot take this rank's part of a DTensor."""
    sharding = Sharding.of(value)
    assert sharding is not None
    if sharding.mesh.get_coordinate() is None:
        return "has a device mesh that does not include this rank"
    if _is_cut_in_boxes(sharding) and sharding.local_shape(value.shape) != local(value).shape:
        return f"has a local shape that its placements {sharding.placements} do not give"
    return None
