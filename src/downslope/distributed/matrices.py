"""Runs a `TorchStage` on sharded tensors: each is gathered on its owner, and sent back."""

import math
from collections.abc import Iterator, Sequence
from typing import Any, Protocol, TypeVar

import numpy as np
import torch
from torch import Tensor

from downslope.algorithms.base import Algorithm, Shape, Stage, Step, TorchStage, run_torch_stage
from downslope.backends import transfers
from downslope.backends.launch import Column
from downslope.distributed.collectives import PartialSums, ShardTransfer, exchange, shard_group
from downslope.distributed.sharding import Sharding
from downslope.state.layout import Layout


class ShardedStep(Step, Protocol):
    """A step over this rank's shards of some tensors."""

    algorithm: Algorithm[Any]
    stages: Sequence[Stage]
    sharding: Sharding | None
    layout: Layout
    device: torch.device
    columns: dict[str, Column]
    scratch_sizes: dict[str, Any]


S = TypeVar("S", bound=ShardedStep)


class WholeMatrices:
    """The `Step` of the tensors that this rank owns, each of them whole."""

    def __init__(self, shards: ShardedStep, sharding: Sharding, owners: list[int]) -> None:
        self.shards, self._sharding, self._owners = shards, sharding, owners
        self.mine = [at for at, owner in enumerate(owners) if owner == shard_group(sharding).me]
        self.t, self.shape, self.options = shards.t, shards.shape, shards.options
        self.group, self.scalars, self.is_new = shards.group, shards.scalars, shards.is_new
        self.values: dict[str, Any] = {}
        layout = shards.layout.of_whole
        assert layout is not None
        self._arrays = {key: layout.tensors[key].shape for key in layout.arrays}
        projected = dict.fromkeys(shards.algorithm.projected_scratch, layout.projected or ())
        self._by_rows = projected | self._arrays
        shapes = dict.fromkeys(shards.scratch_sizes, shards.shape) | self._by_rows
        like: dict[str, Any] = {"dtype": layout.format.compute, "device": shards.device}
        self._wholes = {key: torch.empty(len(self.mine), *shapes[key], **like) for key in shapes}
        self._exchanges, self._last = 0, 2 * _torch_stages(shards)

    def scratch(self, name: str) -> Tensor:
        return self._wholes[name]

    def read(self, slot: str) -> Tensor:
        return self._wholes[slot]

    def write(self, slot: str, stacked: Tensor) -> None:
        self._wholes[slot].copy_(stacked)

    def next_transfers(self) -> Iterator[ShardTransfer]:
        """`Array` slots come in before the first stage, and go back after the last."""
        self._exchanges += 1
        for key, stacked in self._wholes.items():
            if key not in self._arrays or self._exchanges in (1, self._last):
                sharding = self._sharding.by_rows if key in self._by_rows else self._sharding
                shape, wholes = tuple(stacked.shape[1:]), dict(zip(self.mine, stacked, strict=True))
                parts = self.shards.columns[key].tensors
                for at, (part, owner) in enumerate(zip(parts, self._owners, strict=True)):
                    part = part.view(sharding.local_shape(shape))
                    yield ShardTransfer(sharding, shape, part, owner, wholes.get(at))


def _torch_stages(step: ShardedStep) -> int:
    return sum(isinstance(stage, TorchStage) for stage in step.stages)


def next_owner(load: list[float], shape: Shape) -> int:
    """The rank with the least `load`, to which the work on a tensor of this shape is added."""
    owner = load.index(min(load))
    load[owner] += math.prod(shape) * min(shape, default=1)
    return owner


def assign_matrices(steps: Sequence[S]) -> dict[S, WholeMatrices]:
    """Give each tensor to the rank with the least of its algorithm's work, the largest first."""
    loads: dict[Any, list[float]] = {}
    wholes = {}
    for step in sorted(filter(_torch_stages, steps), key=lambda step: -math.prod(step.shape)):
        assert step.sharding is not None
        idle = [0.0] * len(shard_group(step.sharding).ranks)
        load = loads.setdefault((step.sharding.team, type(step.options)), idle)
        owners = [next_owner(load, step.shape) for _ in step.columns["p"].tensors]
        wholes[step] = WholeMatrices(step, step.sharding, owners)
    return wholes


def run_on_owners(stages: Sequence[tuple[WholeMatrices, TorchStage]]) -> list[PartialSums]:
    """Run one stage of each step. What each gives is zero for the tensors of other ranks."""
    exchange([it for step, _ in stages for it in step.next_transfers()], inward=True)
    given = []
    for step, stage in stages:
        device, count = step.shards.device, len(step.shards.columns["p"].tensors)
        mine = transfers.upload(np.array(step.mine, np.int64), device)
        step.values = {
            key: transfers.upload(value, device)[mine] if np.ndim(value) else value
            for key, value in step.shards.values.items()
        }
        zeros = torch.zeros(count, dtype=torch.float64, device=device)
        given.append(PartialSums({key: zeros.clone() for key in stage.gives}))
        if step.mine:
            run_torch_stage(stage, step, device)
            for key, values in given[-1].items():
                values[mine] = step.values[key].double()
    exchange([it for step, _ in stages for it in step.next_transfers()], inward=False)
    return given
