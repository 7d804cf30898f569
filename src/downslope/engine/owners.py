"""Runs a `TorchStage` on sharded tensors: each is gathered on one rank, and sent back."""

import math
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from downslope.algorithms.base import TorchStage
from downslope.backends import transfers
from downslope.distributed.collectives import ShardTransfer, exchange, shard_group
from downslope.distributed.sharding import Sharding
from downslope.engine.job import Job, PartialSums, call


class Share:
    """The `Step` of the tensors that this rank owns in a sharded job, each of them whole."""

    def __init__(self, job: Job, sharding: Sharding, owners: list[int]) -> None:
        self._job, self._sharding, self._owners = job, sharding, owners
        self.mine = [at for at, owner in enumerate(owners) if owner == shard_group(sharding).me]
        self.t, self.shape, self.options = job.t, job.shape, job.options
        self.group, self.scalars, self.is_new = job.group, job.scalars, job.is_new
        self.values: dict[str, Any] = {}
        layout = job.batch.layout.of_whole
        assert layout is not None
        self._arrays = {key: layout.tensors[key].shape for key in layout.arrays}
        shapes = dict.fromkeys(job.algorithm.scratch, job.shape) | self._arrays
        like: dict[str, Any] = {"dtype": layout.format.compute, "device": job.batch.device}
        self._wholes = {key: torch.empty(len(self.mine), *shapes[key], **like) for key in shapes}
        self._has_arrays = False

    def scratch(self, name: str) -> Tensor:
        return self._wholes[name]

    def read(self, slot: str) -> Tensor:
        return self._wholes[slot]

    def write(self, slot: str, stacked: Tensor) -> None:
        self._wholes[slot].copy_(stacked)

    def parcels(self, *, inward: bool) -> Iterator[ShardTransfer]:
        """`Array` slots come in for the step's first call, and go back after its last."""
        with_arrays = not (self._has_arrays if inward else self._job.has_calls())
        self._has_arrays = True
        for key, stacked in self._wholes.items():
            if with_arrays or key not in self._arrays:
                sharding = self._sharding.by_rows if key in self._arrays else self._sharding
                shape, wholes = tuple(stacked.shape[1:]), dict(zip(self.mine, stacked, strict=True))
                for at, (part, owner) in enumerate(
                    zip(self._job.parts(key), self._owners, strict=True)
                ):
                    yield ShardTransfer(
                        sharding,
                        shape,
                        part.view(sharding.local_shape(shape)),
                        owner,
                        wholes.get(at),
                    )


def share_out(jobs: Sequence[Job]) -> dict[Job, Share]:
    """Give each tensor to the rank with the least of its algorithm's work, the largest first."""
    loads: dict[Any, list[float]] = {}
    shares = {}
    calling = [job for job in jobs if job.sharding and job.has_calls()]
    for job in sorted(calling, key=lambda job: -math.prod(job.shape)):
        assert job.sharding is not None
        load, owners = (
            loads.setdefault(
                (job.sharding.team, type(job.options)), [0] * len(shard_group(job.sharding).ranks)
            ),
            [],
        )
        for _ in job.batch.bindings:
            owners.append(load.index(min(load)))
            load[owners[-1]] += math.prod(job.shape) * min(job.shape, default=1)
        shares[job] = Share(job, job.sharding, owners)
    return shares


def run_calls(
    calls: Sequence[tuple[Job, TorchStage]], shares: dict[Job, Share]
) -> list[PartialSums]:
    """Run one call of each job. What each gives is zero for the tensors of other ranks."""
    exchange(
        [parcel for job, _ in calls for parcel in shares[job].parcels(inward=True)], inward=True
    )
    given = []
    for job, stage in calls:
        share, device = shares[job], job.batch.device
        mine = transfers.upload(np.array(share.mine, np.int64), device)
        share.values = {
            key: transfers.upload(value, device)[mine] if np.ndim(value) else value
            for key, value in job.values.items()
        }
        zeros = torch.zeros(len(job.batch.bindings), dtype=torch.float64, device=device)
        given.append(PartialSums({key: zeros.clone() for key in stage.gives}))
        if share.mine:
            call(stage, share, device)
            for key, values in given[-1].items():
                values[mine] = share.values[key].double()
    exchange(
        [parcel for job, _ in calls for parcel in shares[job].parcels(inward=False)], inward=False
    )
    return given
