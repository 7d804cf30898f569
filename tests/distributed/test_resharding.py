"""Checkpoints that move between world sizes and ways of sharding."""

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.state_dict import (
    StateDictOptions,
    get_optimizer_state_dict,
    set_optimizer_state_dict,
)
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor.parallel import RowwiseParallel, parallelize_module

import downslope as ds
from downslope.distributed.sharding import whole

from support.helpers import assert_equal
from support.ranks import ON_ONE_WORKER, feed, make_model, weights
from support.sharded import (
    MIXED,
    fsdp,
    unsharded,
)

pytestmark = ON_ONE_WORKER


MODES = {
    "sharded": StateDictOptions(),
    "flattened": StateDictOptions(flatten_optimizer_state_dict=True),
    "full": StateDictOptions(full_state_dict=True),
}
IDLE = ("4.bias",)


def first_half(model, make=ds.build):
    optimizer = make(model, MIXED)
    feed(optimizer, model, range(4), IDLE)
    return optimizer


def saving(folder):
    model = fsdp(make_model())
    optimizer = first_half(model)
    ds.save(optimizer, folder / "fsdp.pt", {"model": model.state_dict()})
    for mode, options in MODES.items():
        dcp.save(
            get_optimizer_state_dict(model, optimizer, options=options), checkpoint_id=folder / mode
        )
    shared = first_half(make_model(), ds.zero)
    ds.save(shared, folder / "zero.pt")
    shared.consolidate_state_dict(1)
    if dist.get_rank() == 1:
        assert len(shared.state_dict()["state"]) == 6


def resuming(folder, shard):
    """Every way of loading gives the saved bits, and goes on as one process does."""
    saved, plain = torch.load(folder / "fsdp.pt", weights_only=True), make_model()
    start, expected = weights(plain), feed(first_half(plain), plain, range(4, 12))
    for way in [*MODES, "fsdp.pt", "zero.pt"]:
        model = make_model()
        model.load_state_dict(saved["extra"]["model"])
        use_zero = way == "zero.pt" and dist.is_initialized()
        model = model if use_zero else shard(model)
        optimizer = (ds.zero if use_zero else ds.build)(model, MIXED)
        if way in MODES:
            state = get_optimizer_state_dict(model, optimizer, options=MODES[way])
            dcp.load(state, checkpoint_id=folder / way)
            set_optimizer_state_dict(model, optimizer, state, options=MODES[way])
        else:
            ds.load(optimizer, folder / way)
        if way != "zero.pt":
            loaded = optimizer.state_dict()["state"]
            loaded = {at: {key: whole(x) for key, x in loaded[at].items()} for at in sorted(loaded)}
            assert_equal(loaded, saved["optimizer"]["state"])
            assert optimizer.state[model[4].bias]["step"] == 0
        assert (feed(optimizer, model, range(4, 12)) - expected).norm() < 0.01 * (
            expected - start
        ).norm(), way


@pytest.mark.filterwarnings("ignore:torch.distributed is")
def test_a_run_saved_on_two_ranks_goes_on_on_three_and_on_one(two_ranks, three_ranks, tmp_path):
    two_ranks.run(saving, tmp_path)
    three_ranks.run(resuming, tmp_path, fsdp)
    resuming(tmp_path, unsharded)


def sampled_slots_move_between_shards_and_one_process(folder):
    recipe = {"type": "prodigy", "slice_p": 4, "d0": 1e-3}
    models = [make_model(torch.float64), fsdp(make_model(torch.float64)), make_model(torch.float64)]
    optimizers = [ds.build(model, recipe) for model in models]
    for optimizer, model in zip(optimizers, models, strict=True):
        feed(optimizer, model, range(5))
    optimizers[1].load_state_dict(optimizers[0].state_dict())
    ds.save(optimizers[1], folder / "sampled.pt")
    ds.load(optimizers[2], folder / "sampled.pt")
    runs = [feed(*pair, range(5, 9)) for pair in zip(optimizers, models, strict=True)]
    torch.testing.assert_close(runs[1:], 2 * runs[:1])


def test_sampled_slots_move_between_shards_and_one_process(ranks, tmp_path):
    ranks.run(sampled_slots_move_between_shards_and_one_process, tmp_path)


def _first_by_columns(model):
    mesh = init_device_mesh("cpu", (dist.get_world_size(),))
    return parallelize_module(model, mesh, {"0": RowwiseParallel()})


def four_bit_state_moves_between_shards_and_one_process(folder, shard):
    """Column shards decode it, and keep bfloat16."""
    recipe = {"type": "adamw_4bit", "min_quantized_size": 0}
    models = [fsdp(make_model(inputs=38)), shard(make_model(inputs=38))]
    source, target = (ds.build(model, recipe) for model in models)
    feed(source, models[0], range(5))
    assert "4-bit" in [row.storage for row in source.explain().rows]
    ds.save(source, folder / "four.pt")
    ds.load(target, folder / "four.pt")
    for old, new in zip(*(model.parameters() for model in models), strict=True):
        for slot in ("exp_avg", "exp_avg_sq"):
            values = whole(target.read_slot(new, slot)), whole(source.read_slot(old, slot))
            torch.testing.assert_close(*values, rtol=2**-8 * (shard is _first_by_columns), atol=0)


@pytest.mark.parametrize("shard", [unsharded, fsdp, _first_by_columns])
def test_four_bit_state_moves_between_shards_and_one_process(three_ranks, shard, tmp_path):
    three_ranks.run(four_bit_state_moves_between_shards_and_one_process, tmp_path, shard)
