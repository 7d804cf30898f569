"""Sorts sharded jobs into waves of bounded size, gives each matrix an owner, and sizes their room.

The jobs of a wave share their collectives. The waves and owners follow from whole shapes alone, so
all ranks of a shard group find the same, whatever else they step.
"""

import heapq
import math
from collections import Counter
from collections.abc import Hashable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import torch

from downslope.algorithms.base import Algorithm
from downslope.distributed.exchange import Exchange, ShardTransfer, shard_group
from downslope.distributed.matrices import Buffers, stage_buffers
from downslope.distributed.sharding import Sharding
from downslope.engine.plan import scratch_elements, scratch_limit
from downslope.state.layout import Layout

LANES = 3
"""The waves under way at once: one comes in, one is worked on, and one goes back."""
_ALIGNMENT = 64
Region = tuple[Hashable, torch.device, str]
"""A lane, a device, and the name of some memory there."""
_NEAR, _FAR = "near", "far"


class Demand(NamedTuple):
    """What one job needs."""

    sharding: Sharding
    algorithm: Algorithm[Any]
    layout: Layout
    """Of its first parameter. With a `TorchStage`, all have that shape."""
    device: torch.device
    sends_from: torch.device
    length: int
    torch_stages: int
    elements: float
    """What it counts towards the limit of a wave, the same on every rank."""
    scratch_bytes: int
    sum_bytes: int
    """For the row and column sums that one pass adds across ranks."""
    pauses: bool = False
    """Whether it needs its memory after a `GlobalReduce`."""

    @property
    def buffers(self) -> Buffers:
        """Those that may travel."""
        return stage_buffers(self.algorithm, self.layout, self.sharding)

    @property
    def matrix_size(self) -> int:
        """What one whole matrix counts towards its owner's limit."""
        return scratch_elements(self.layout.of_whole or self.layout)

    @property
    def matrix_cost(self) -> int:
        """About the products that one whole matrix takes."""
        return math.prod(self.layout.whole_shape) * min(self.layout.whole_shape, default=1)


class Wave:
    """Jobs of one shard group that run side by side, each known by its number."""

    def __init__(self, ranks: int = 0, most: int = 0) -> None:
        self.lane: Hashable = 0
        self.demands: dict[int, Demand] = {}
        self.owners: dict[int, list[int]] = {}
        """Of each matrix, for the jobs that have a `TorchStage`."""
        self._sizes, self._costs, self._most = [0] * ranks, [0] * ranks, most

    def take(self, number: int, demand: Demand, totals: list[int]) -> bool:
        """Give a job's matrices to the ranks with the least work, unless one would be too full.

        `totals` has each rank's work in the step so far.
        """
        size, cost, most = demand.matrix_size, demand.matrix_cost, self._most
        if self.demands and sum(self._sizes) + demand.length * size > most * len(totals):
            return False
        sizes, owners = self._sizes.copy(), []
        ranks = sorted(zip(self._costs, totals, range(len(totals)), strict=True))
        for _ in range(demand.length):
            here, in_all, owner = ranks[0]
            heapq.heapreplace(ranks, (here + cost, in_all + cost, owner))
            owners.append(owner)
            sizes[owner] += size
        if self.demands and max(sizes) > most:
            return False
        for here, in_all, rank in ranks:
            self._costs[rank], totals[rank] = here, in_all
        self._sizes, self.demands[number], self.owners[number] = sizes, demand, owners
        return True

    def owned(self, number: int) -> int:
        """How many of a job's matrices this rank works on."""
        return self.owners[number].count(shard_group(self.demands[number].sharding).me)

    def places(self) -> Iterator[tuple[Hashable, Region, int, int]]:
        """Each use of memory, with its region and its first and end byte there.

        While shards travel, their scratch is idle, unless it has sums or a job that has paused. So
        it shares a region with a buffer of the collectives. So do the whole matrices, unless they
        are kept for another stage.
        """
        demands, ends = self.demands, Counter[Region]()
        first = next(iter(demands.values()))
        wire, itemsize = first.sends_from, first.layout.format.compute.itemsize
        is_busy = self.owners and (first.algorithm.row_and_column_sums or first.pauses)
        keeps_wholes = any(it.torch_stages > 1 for it in demands.values())
        uses: list[tuple[Hashable, torch.device, str, int]] = [
            (("scratch", at), it.device, "scratch" if is_busy else _FAR, it.scratch_bytes)
            for at, it in demands.items()
        ]
        moves: list[ShardTransfer] = []
        for at, owners in self.owners.items():
            for key, (sharding, shape) in demands[at].buffers.items():
                size = self.owned(at) * math.prod(shape) * itemsize
                uses.append(((at, key), first.device, "wholes" if keeps_wholes else _NEAR, size))
                moves += [ShardTransfer(sharding, shape, owner) for owner in owners]
        for use, device, name, size in uses:
            start = ends[region := (self.lane, device, name)]
            ends[region] += -(-size // _ALIGNMENT) * _ALIGNMENT
            yield use, region, start, start + size
        yield "sums", (self.lane, wire, _NEAR), 0, sum(it.sum_bytes for it in demands.values())
        for name, size in zip(
            (_NEAR, _FAR), Exchange(moves).sizes() if moves else (), strict=False
        ):
            yield name, (self.lane, wire, name), 0, size * itemsize


class Planner:
    """Plans the waves of one step, which may come in parts."""

    def __init__(self) -> None:
        self._totals: dict[Any, list[int]] = {}

    def waves(self, demands: Sequence[Demand]) -> list[Wave]:
        """The waves of one shard group after another, in the order in which they start."""
        by_shards: dict[Any, dict[Any, dict[int, Demand]]] = {}
        for number, it in enumerate(demands):
            stacks = it.torch_stages and (it.algorithm, it.layout.format.compute, it.device)
            kinds = by_shards.setdefault(it.sharding.shard_dims, {})
            kinds.setdefault((stacks, it.pauses), {})[number] = it
        planned = []
        for kinds in by_shards.values():
            waves, turns = list[Wave](), 0
            for (stacks, pauses), alike in kinds.items():
                for wave in self._exchanging(alike) if stacks else _in_place(alike):
                    wave.lane = object() if pauses else turns % LANES if stacks else 0
                    turns += bool(stacks)
                    waves.append(wave)
            planned += sorted(waves, key=lambda wave: bool(wave.owners))
        return planned

    def _exchanging(self, demands: dict[int, Demand]) -> list[Wave]:
        """The costliest first, each in the first wave that has room."""
        first, waves = next(iter(demands.values())), list[Wave]()
        ranks = len(shard_group(first.sharding).members)
        totals = self._totals.setdefault((first.sharding.shard_dims, first.algorithm), [0] * ranks)
        for number, demand in sorted(demands.items(), key=lambda it: -it[1].matrix_cost):
            if not any(wave.take(number, demand, totals) for wave in waves):
                waves.append(Wave(ranks, max(scratch_limit(first.device), demand.matrix_size)))
                waves[-1].take(number, demand, totals)
        return waves


def _in_place(demands: dict[int, Demand]) -> list[Wave]:
    waves, used = [Wave()], 0.0
    for number, demand in demands.items():
        if used and demand.elements and used + demand.elements > scratch_limit(demand.device):
            waves.append(Wave())
            used = 0
        waves[-1].demands[number] = demand
        used += demand.elements
    return waves


def region_sizes(places: Iterable[tuple[Hashable, Region, int, int]]) -> Counter[Region]:
    """The bytes of each region, which all waves of its lane use in turn."""
    sizes = Counter[Region]()
    for _, region, _, end in places:
        sizes[region] = max(sizes[region], end)
    return sizes
