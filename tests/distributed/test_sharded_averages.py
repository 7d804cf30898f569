"""`ema` and `schedule_free` under FSDP2 and ZeRO, against one process."""

import pytest
import torch
import torch.distributed as dist
from torch.distributed.checkpoint.state_dict import (
    StateDictOptions,
    get_optimizer_state_dict,
    set_optimizer_state_dict,
)
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

import downslope as ds
from downslope.distributed.sharding import whole

from support.helpers import assert_equal
from support.ranks import ON_ONE_WORKER, feed, make_model, weights

pytestmark = ON_ONE_WORKER


def compare(way, average):
    recipe = {"type": "adamw", "lr": 0.05, "backend": "torch"} | average
    models = make_model(), make_model()
    if way == "fsdp2":
        fully_shard(models[1], mesh=init_device_mesh("cpu", (2,)))
    optimizers = (
        ds.build(models[0], recipe),
        (ds.zero if way == "zero" else ds.build)(models[1], recipe),
    )
    found = []
    for model, optimizer in zip(models, optimizers, strict=True):
        feed(optimizer, model, range(3))
        before = feed(optimizer, model, range(3, 5), leave_out=["0.weight"])
        averages = optimizer.ema_weights() if "ema" in average else {}
        # After each of these passes, FSDP2 holds on to the weights that it gathered.
        with torch.no_grad():
            outputs = [model(torch.ones(35))]
            with optimizer.eval_weights():
                outputs.append(model(torch.ones(35)))
            outputs.append(model(torch.ones(35)))
        assert_equal(weights(model), before)
        assert outputs[0] == outputs[2] != outputs[1]
        found.append((outputs, {name: whole(it) for name, it in averages.items()}))
    assert_equal(*found)


@pytest.mark.parametrize("way", ["fsdp2", "zero"])
@pytest.mark.parametrize("average", [{"ema": 0.5}, {"schedule_free": True}], ids=str)
def test_averages_are_those_of_one_process_and_forward_passes_use_them(two_ranks, way, average):
    two_ranks.run(compare, way, average)


def from_a_full_state_dict(broadcasts):
    model, mesh = make_model(), init_device_mesh("cpu", (2,))
    recipe = {"type": "schedule_free_adamw", "lr": 0.05, "backend": "torch"}
    optimizer = ds.build(fully_shard(model, mesh=mesh), recipe)
    training = feed(optimizer, model, range(3))
    optimizer.eval()
    options = StateDictOptions(full_state_dict=True)
    saved = get_optimizer_state_dict(model, optimizer, options=options)
    fresh, is_left_out = ds.build(model, recipe), broadcasts and dist.get_rank()
    model.zero_grad()
    options.broadcast_from_rank0 = broadcasts
    set_optimizer_state_dict(model, fresh, {} if is_left_out else saved, options=options)
    if is_left_out:
        with pytest.warns(UserWarning, match="not exact.*broadcast_from_rank0"):
            fresh.train()
    else:
        fresh.train()
    tolerance = 1e-5 * broadcasts
    torch.testing.assert_close(weights(model), training, rtol=0, atol=tolerance)


@pytest.mark.parametrize("broadcasts", [False, True])
def test_training_weights_come_from_a_full_state_dict_or_the_rank_warns(two_ranks, broadcasts):
    two_ranks.run(from_a_full_state_dict, broadcasts)
