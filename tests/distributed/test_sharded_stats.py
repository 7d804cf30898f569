"""Every rank reports the norms and the culprit that one process does."""

import math

import pytest
import torch
import torch.distributed as dist

import downslope as ds
from downslope.distributed.sharding import local

from support.ranks import ON_ONE_WORKER, feed, make_model
from support.sharded import MIXED, fsdp, unsharded

pytestmark = ON_ONE_WORKER
WAYS = {"fsdp": (fsdp, ds.build), "zero": (unsharded, ds.zero)}


def same_stats(way):
    (shard, make), recipe = WAYS[way], MIXED | {"monitor": 2, "backend": "torch"}
    recipe |= {"optimizer": {"type": "prodigy", "d0": 1e-3}}
    plain, model = make_model(torch.float64), shard(make_model(torch.float64))
    one, many = ds.build(plain, recipe), make(model, recipe)
    for optimizer, its_model in ((one, plain), (many, model)):
        feed(optimizer, its_model, range(4), leave_out=["0.bias"])
    assert [it.step for it in many.stats_history()] == [2, 4]
    assert list(many.stats()) == list(one.stats())
    assert "0.bias" not in many.stats()
    for name, norms in one.stats().items():
        assert many.stats()[name] == pytest.approx(norms, rel=1e-6)

    for name, param in model.named_parameters():
        param.grad = torch.ones_like(param)
        if name in ("0.weight", "2.weight") and (way == "zero" or dist.get_rank() == 1):
            local(param.grad)[0, 0] = math.nan
    with pytest.warns(ds.SkippedStepWarning, match=r"2\.weight .*of 2 such"):
        many.step()
    assert many.last_step.culprit == "2.weight"


@pytest.mark.parametrize("way", WAYS)
def test_shards_and_shares(two_ranks, way):
    two_ranks.run(same_stats, way)


def a_rank_without_state():
    model = torch.nn.Linear(4, 4, bias=False)
    optimizer = ds.zero(model, {"type": "sgd", "monitor": 2})
    feed(optimizer, model, range(1))
    optimizer.load_state_dict(optimizer.state_dict())
    feed(optimizer, model, range(1))
    assert optimizer.stats().step == 2
    assert optimizer.stats()["weight"].weight_norm == pytest.approx(model.weight.norm().item())


def flat_shards():
    own = torch.nn.Parameter(torch.ones(8))
    own._is_flat_param, own.grad = True, torch.ones(8) / 2
    optimizer = ds.SGD([("flat", own)], lr=0.5, monitor=True)
    optimizer.partition(None)
    optimizer.step()
    assert optimizer.stats()["flat"] == pytest.approx((2, 3, 1, 1 / 3))


@pytest.mark.parametrize("case", [a_rank_without_state, flat_shards])
def test_partitions(two_ranks, case):
    two_ranks.run(case)
