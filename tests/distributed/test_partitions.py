"""Ranks that each step weights of their own: flat shards and ZeRO."""

import pytest
import torch
import torch.distributed as dist
from torch.distributed.checkpoint.state_dict import (
    get_optimizer_state_dict,
)

import downslope as ds

from support.ranks import ON_ONE_WORKER, feed

pytestmark = ON_ONE_WORKER


def flat_shards(folder):
    rank, world_size = dist.get_rank(), dist.get_world_size()
    recipe = {"type": "prodigy", "d0": 1e-3, "clip": {"global_norm": 1.0}}
    full = torch.nn.Parameter(torch.linspace(0, 1, 12, dtype=torch.float64))
    own = torch.nn.Parameter(full.detach().chunk(world_size)[rank].clone())
    own._is_flat_param = True
    one, many = ds.build([full], recipe), ds.build([own], recipe)
    full.grad, own.grad = full.detach().clone(), own.detach().clone()
    with pytest.raises(ds.StepError, match=r"partition\(process_group\)"):
        many.step()
    many.partition(None)
    for _ in range(9):
        one.step()
        many.step()
    torch.testing.assert_close(own, full.chunk(world_size)[rank])
    with pytest.raises(ds.CheckpointError, match="its own path"):
        ds.save(many, folder / "flat.pt")


def test_flat_shards_match_one_process_once_partitioned(ranks, tmp_path):
    ranks.run(flat_shards, tmp_path)


def a_rank_without_state(folder):
    model = torch.nn.Linear(4, 4)
    model.bias = torch.nn.Parameter(model.bias.bfloat16(), requires_grad=False)
    optimizer = ds.zero(model, {"type": "adamw", "clip": {"global_norm": 1.0}})
    feed(optimizer, model, range(2), leave_out=["bias"])
    assert list(get_optimizer_state_dict(model, optimizer)["state"]) == ["weight"]
    optimizer.consolidate_state_dict(1)
    optimizer.param_groups[0]["lr"] = 0.5
    if dist.get_rank() == 1:
        assert optimizer.state_dict()["param_groups"][0]["lr"] == 0.5
    else:
        with pytest.raises(ds.CheckpointError, match="rank 1"):
            optimizer.state_dict()
    ds.save(optimizer, folder / "after consolidation.pt")


def test_a_rank_without_state_takes_part_in_saving(ranks, tmp_path):
    ranks.run(a_rank_without_state, tmp_path)


def resume_at_a_lower_rate(folder):
    model = torch.nn.Linear(4, 4)
    recipe = {"type": "adamw", "schedule": "linear", "option_schedules": {"eps": "linear"}}
    optimizer = ds.zero(model, recipe | {"lr": 0.5, "eps": 0.25}, total_steps=4)
    feed(optimizer, model, range(2))
    ds.save(optimizer, folder / "run.pt")
    lower = ds.zero(model, recipe | {"lr": 0.25, "eps": 0.5}, total_steps=4)
    with pytest.warns(UserWarning, match='options="recipe"'):
        ds.load(lower, folder / "run.pt")
    ds.load(lower, folder / "run.pt", options="recipe")
    feed(lower, model, range(1))
    assert (lower.last_rates, lower.param_groups[0]["eps"]) == ((0.125,), 0.125)


def test_zero_can_keep_the_recipes_options(ranks, tmp_path):
    ranks.run(resume_at_a_lower_rate, tmp_path)
