"""Moves the shards of tensors to the ranks that work on them whole, and back.

Shards travel along one dimension of their mesh at a time, so only that mesh's groups take part.
"""

import math
from collections.abc import Iterator, Mapping, Sequence
from functools import lru_cache
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from downslope.algorithms.base import Shape
from downslope.distributed.sharding import Coordinate, Sharding, coordinates_along

Piece = tuple[int, Coordinate]
"""The number of a transfer, and the rank whose shard of it this is."""


class ShardGroup:
    """The ranks that hold one tensor's shards, each by its coordinate in the mesh."""

    def __init__(self, mesh: Any, dims: tuple[int, ...]) -> None:
        self.own: Coordinate = tuple(mesh.get_coordinate())
        self.dims = [at for at in dims if mesh.size(at) > 1] or dims[:1]
        """Those that shards travel along, in order."""
        self.sources = [
            coordinates_along(mesh, self.dims[:hops]) for hops in range(len(self.dims) + 1)
        ]
        """The ranks whose shards can be here after so many hops."""
        self.members = self.sources[-1]
        self.me = self.members.index(self.own)
        ranks = mesh.mesh
        self.group_ranks = {
            at: [
                dist.get_group_rank(mesh.get_group(at), rank)
                for rank in ranks[(*self.own[:at], slice(None), *self.own[at + 1 :])].tolist()
            ]
            for at in self.dims
        }
        """Along each dimension, each coordinate's rank in the group."""


@lru_cache(64)
def shard_group(sharding: Sharding) -> ShardGroup:
    """The ranks of this sharding."""
    return ShardGroup(*sharding.shard_dims)


def sending_device(sharding: Sharding, device: torch.device) -> torch.device:
    """Where the collectives' buffers must lie, for shards that are stepped on `device`."""
    kind = sharding.mesh.device_type
    return device if device.type == kind else torch.device(kind)


class ShardTransfer(NamedTuple):
    """A sharded tensor, and the member of its `ShardGroup` that works on it whole."""

    sharding: Sharding
    shape: Shape
    owner: int


class Exchange:
    """Some transfers of one `ShardGroup` and dtype: one all-to-all for each hop."""

    def __init__(self, transfers: Sequence[ShardTransfer]) -> None:
        self._transfers, self._mesh = transfers, transfers[0].sharding.mesh
        peers = self._peers = shard_group(transfers[0].sharding)
        self._held: list[dict[Piece, Shape]] = [
            {
                (number, source): sharding.local_shape(shape, source)
                for number, (sharding, shape, owner) in enumerate(transfers)
                if all(peers.members[owner][at] == peers.own[at] for at in peers.dims[:hops])
                for source in sources
            }
            for hops, sources in enumerate(peers.sources)
        ]
        """The pieces that are on this rank after so many hops towards their owners."""

    def sizes(self) -> tuple[int, int]:
        """The elements of the two buffers that `run` needs: `near` and `far`."""
        sizes = [sum(map(math.prod, held.values())) for held in self._held]
        return max(sizes[:-1]), max(sizes[1:])

    def run(
        self,
        parts: Sequence[Tensor],
        wholes: Mapping[int, Tensor],
        near: Tensor,
        far: Tensor,
        *,
        inward: bool,
    ) -> Iterator[None]:
        """Fill the wholes that this rank owns, or else its parts. It pauses while they travel.

        The parts may lie in the memory of `far`, and the wholes in that of `near`.
        """
        peers, transfers, order = self._peers, self._transfers, 1 if inward else -1
        shards = {it: parts[it[0]].view(shape) for it, shape in self._held[0].items()}
        boxes = {
            (number, source): wholes[number][
                transfers[number].sharding.box(transfers[number].shape, source)
            ]
            for number, source in self._held[-1]
        }
        here, goal = (shards, boxes)[::order]
        for hop, dim in list(enumerate(peers.dims))[::order]:
            to_owners = {it: peers.members[transfers[it[0]].owner][dim] for it in self._held[hop]}
            from_sources = {it: it[1][dim] for it in self._held[hop + 1]}
            sent, received = (
                _lay_out(self._held[hop], to_owners, peers.group_ranks[dim], near),
                _lay_out(self._held[hop + 1], from_sources, peers.group_ranks[dim], far),
            )[::order]
            _copy(sent.pieces, here)
            group = self._mesh.get_group(dim)
            work = dist.all_to_all_single(
                received.flat, sent.flat, received.sizes, sent.sizes, group=group, async_op=True
            )
            yield
            work.wait()
            here = received.pieces
        _copy(goal, here)


class _Buffer(NamedTuple):
    flat: Tensor
    sizes: list[int]
    """The elements of each rank."""
    pieces: dict[Piece, Tensor]


def _lay_out(
    shapes: Mapping[Piece, Shape],
    peer_of: Mapping[Piece, int],
    group_ranks: list[int],
    room: Tensor,
) -> _Buffer:
    """Both ends of a hop put a peer's pieces in the same order."""
    pieces, sizes, end = {}, [0] * len(group_ranks), 0
    for rank, piece in sorted((group_ranks[peer], piece) for piece, peer in peer_of.items()):
        size = math.prod(shapes[piece])
        pieces[piece] = room.narrow(0, end, size).view(shapes[piece])
        sizes[rank] += size
        end += size
    return _Buffer(room[:end], sizes, pieces)


def _copy(targets: Mapping[Piece, Tensor], sources: Mapping[Piece, Tensor]) -> None:
    if targets:
        torch._foreach_copy_(list(targets.values()), [sources[piece] for piece in targets])
