"""Runs a `TorchStage` on sharded tensors: each is gathered on its owner, and sent back."""

from collections.abc import Collection, Iterator, Sequence
from typing import Any, NamedTuple, Protocol

import numpy as np
import torch
from torch import Tensor

from downslope.algorithms.base import Algorithm, Shape, Step, TorchStage, run_torch_stage
from downslope.backends import transfers
from downslope.backends.launch import Column
from downslope.distributed.collectives import PartialSums, add_across_shards
from downslope.distributed.exchange import Exchange, ShardTransfer, shard_group
from downslope.distributed.factors import factor_sharding
from downslope.distributed.sharding import Sharding
from downslope.ir.graph import Program
from downslope.state.layout import Layout

Buffers = dict[str, tuple[Sharding, Shape]]


class ShardedStep(Step, Protocol):
    """A step over this rank's shards of some tensors."""

    device: torch.device
    columns: dict[str, Column]


def stage_buffers(algorithm: Algorithm[Any], layout: Layout, sharding: Sharding) -> Buffers:
    """What a `TorchStage` can use of one parameter: how each is cut, and its whole shape."""
    whole, by_rows = layout.of_whole or layout, sharding.by_rows
    buffers = dict.fromkeys(whole.format.scratch, (sharding, whole.shape))
    if whole.projected:
        buffers |= dict.fromkeys(algorithm.projected_scratch, (by_rows, whole.projected))
    for key in whole.arrays:
        per = whole.factors.get(key)
        cut = factor_sharding(sharding, len(whole.shape), per) if per else by_rows
        buffers[key] = cut, whole.tensors[key].shape
    return buffers


class StageTraffic(NamedTuple):
    """The buffers that travel for one `TorchStage`."""

    inward: Collection[str]
    outward: Collection[str]


def stage_traffic(
    passes: Sequence[Sequence[Program]], arrays: Collection[str]
) -> list[StageTraffic]:
    """`passes` has those before the first `TorchStage`, and those after each.

    What they have written comes in, and what they will read goes back. `Array` slots come in before
    the first stage, and go back after the last.
    """
    written = [{key for it in some for key in it.stores} for some in passes[:-1]]
    read = [
        {node.attr for it in some for node in it.nodes.values() if node.op == "load"}
        for some in passes[1:]
    ]
    written[0].update(arrays)
    read[-1].update(arrays)
    return list(map(StageTraffic, written, read))


class WholeMatrices:
    """The `Step` of the tensors that this rank owns, each of them whole."""

    def __init__(
        self,
        shards: ShardedStep,
        buffers: Buffers,
        owners: Sequence[int],
        traffic: Sequence[StageTraffic],
    ) -> None:
        self.shards, self.buffers, self.owners = shards, buffers, owners
        self.sharding, self.traffic = next(iter(buffers.values()))[0], iter(traffic)
        self.mine = [
            at for at, owner in enumerate(owners) if owner == shard_group(self.sharding).me
        ]
        self.t, self.shape, self.options = shards.t, shards.shape, shards.options
        self.group, self.scalars, self.is_new = shards.group, shards.scalars, shards.is_new
        self.keeps_gradients = shards.keeps_gradients
        self.values: dict[str, Any] = {}
        self._wholes: dict[str, Tensor] = {}

    def lay_out(self, key: str, room: Tensor) -> None:
        """Give one buffer its memory."""
        self._wholes[key] = room.view(len(self.mine), *self.buffers[key][1])

    def scratch(self, name: str) -> Tensor:
        return self._wholes[name]

    def read(self, slot: str) -> Tensor:
        return self._wholes[slot]

    def write(self, slot: str, stacked: Tensor) -> None:
        self._wholes[slot].copy_(stacked)

    def run(self, stage: TorchStage) -> PartialSums:
        """Run a stage. What it gives is zero for the tensors of other ranks."""
        device = self.shards.device
        zeros = torch.zeros(len(self.owners), dtype=torch.float64, device=device)
        given = PartialSums({key: zeros.clone() for key in stage.gives})
        if self.mine:
            mine = transfers.upload(np.array(self.mine, np.int64), device)
            self.values = {
                key: transfers.upload(value, device)[mine] if np.ndim(value) else value
                for key, value in self.shards.values.items()
            }
            run_torch_stage(stage, self, device)
            for key, values in given.items():
                values[mine] = self.values[key].double()
        return given


def _exchange(
    loads: Sequence[tuple[WholeMatrices, Collection[str]]], near: Tensor, far: Tensor, inward: bool
) -> Iterator[None]:
    moves, parts, wholes = list[ShardTransfer](), list[Tensor](), dict[int, Tensor]()
    for step, keys in loads:
        for key in filter(keys.__contains__, step.buffers):
            wholes.update(zip((len(parts) + at for at in step.mine), step.read(key), strict=True))
            moves += [ShardTransfer(*step.buffers[key], owner) for owner in step.owners]
            parts += [step.shards.columns[key].tensors[at] for at in range(len(step.owners))]
    if moves:
        yield from Exchange(moves).run(parts, wholes, near, far, inward=inward)


def run_on_owners(
    stages: Sequence[tuple[WholeMatrices, TorchStage]], near: Tensor, far: Tensor
) -> Iterator[None]:
    """Run one stage of each step. It pauses while matrices are in flight."""
    traffic = [(step, next(step.traffic)) for step, _ in stages]
    yield from _exchange([(step, it.inward) for step, it in traffic], near, far, inward=True)
    given = [(step.sharding, step.run(stage)) for step, stage in stages]
    add_across_shards(given)  # Queued after the matrices, it would wait for them.
    for (step, _), (_, values) in zip(stages, given, strict=True):
        step.shards.values.update(values)
    yield from _exchange([(step, it.outward) for step, it in traffic], near, far, inward=False)
