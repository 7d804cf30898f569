"""Real forward and backward passes, with each rank's own data and generator."""

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

import downslope as ds
from downslope.distributed.collectives import all_gather_objects

from support.helpers import assert_equal
from support.ranks import ON_ONE_WORKER, make_model, weights
from support.sharded import (
    NARROW,
    fsdp,
    unsharded,
)

pytestmark = ON_ONE_WORKER


def batches():
    """All the data, and this rank's."""
    data = torch.randn(6, 35, dtype=torch.float64, generator=torch.Generator().manual_seed(0))
    return data, data.chunk(dist.get_world_size())[dist.get_rank()]


def train_with_fsdp():
    runs = []
    for wrap, batch in zip((unsharded, fsdp), batches(), strict=True):
        model = wrap(make_model(torch.float64))
        optimizer = ds.build(model, {"type": "muon", "clip": {"global_norm": 0.01}})
        for _ in range(4):
            model(batch).square().mean().backward()
            optimizer.step()
            optimizer.zero_grad()
        runs.append(weights(model))
    torch.testing.assert_close(*runs)


def test_fsdp_trains_as_one_process_does(ranks):
    ranks.run(train_with_fsdp)


def train_with_ddp():
    _, own = batches()
    model = DistributedDataParallel(make_model(torch.bfloat16))
    torch.manual_seed(dist.get_rank())
    optimizer = ds.AdamW(model, **NARROW, clip={"global_norm": 0.01})
    for _ in range(4):
        model(own.bfloat16()).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()
    for other in all_gather_objects(None, weights(model)):
        assert_equal(other, weights(model))


def test_ddp_replicas_stay_equal(ranks):
    ranks.run(train_with_ddp)
