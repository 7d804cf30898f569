"""Sharded runs against one process. Each launch checks many cases, as ranks are slow to start."""

import math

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
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import Shard, distribute_tensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.nn.parallel import DistributedDataParallel

import downslope as ds
from benchmarks.sharding import counting_collectives
from downslope.algorithms import muon
from downslope.distributed.collectives import objects_from
from downslope.distributed.sharding import Sharding, local, whole

from support.helpers import KERNEL_TYPES, assert_equal
from support.ranks import feed, launch, make_model, weights
from support.variants import fullest

CLIP = {"global_norm": 30.0, "tensor_norm": 20.0, "percentile": 80, "value": 2.0}
NARROW = {"state_bits": 8, "min_quantized_size": 0}
MIXED = {
    "optimizer": {"type": "prodigy", "d0": 1e-3, **NARROW},
    "groups": [
        {"match": {"name": "0.weight"}, "optimizer": "soap"},
        {"match": {"name": "2.weight"}, "optimizer": "muon"},
    ],
    "schedule": {"type": "cosine", "steps": 20, "warmup": {"steps": 2}},
    "clip": CLIP,
}


def fsdp(model):
    return fully_shard(model, mesh=init_device_mesh("cpu", (dist.get_world_size(),)))


def by_columns(model):
    mesh = init_device_mesh("cpu", (dist.get_world_size(),))
    return parallelize_module(model, mesh, {"0": ColwiseParallel(), "2": RowwiseParallel()})


def compare(recipe, shard, dtype=torch.float64, tolerance=1e-9, make=ds.build, steps=12):
    """The distance from the one-process weights, as a share of the way that they moved."""
    plain, model = make_model(dtype), shard(make_model(dtype))
    start, one, many = weights(plain), ds.build(plain, recipe), make(model, recipe)
    expected, found = feed(one, plain, range(steps)), feed(many, model, range(steps))
    assert (found - expected).norm() <= tolerance * (expected - start).norm(), (
        recipe,
        shard,
        dtype,
    )
    assert many.last_step.grad_norm == pytest.approx(one.last_step.grad_norm)
    assert many.last_step.clipped == one.last_step.clipped
    with one.eval_weights(), many.eval_weights():
        assert (weights(model) - weights(plain)).norm() <= 2 * tolerance * (expected - start).norm()
    assert_equal(weights(model), found)
    return many


def recipe_of(name):
    """Where SOAP's Gram matrix is singular, rounding picks the basis; so the head is AdamW's."""
    groups = [{"match": {"name": "4.weight"}, "optimizer": "adamw"}] * (name == "soap")
    return fullest(name) | {"clip": CLIP, "groups": groups}


def every_algorithm():
    for name in KERNEL_TYPES:
        recipe = recipe_of(name)
        compare(recipe, fsdp)
        compare(recipe, by_columns)
        compare(recipe, lambda model: model, make=ds.zero)
    for shard in (fsdp, by_columns):
        compare(
            {"type": "prodigy", "slice_p": 4, "d0": 1e-3, "weight_decay": 0.1, "decouple": False},
            shard,
        )
        compare(
            {"type": "adamw", "clip": {"global_norm": 1.0, "norm_type": "inf", "tensor_norm": 5.0}},
            shard,
        )


def every_storage_form(folder):
    """Shards of whole rows draw the same noise, so only a last bit of a sum can flip a rounding."""
    roundings = ["stochastic", "kahan", "master", "nearest"]
    for at, name in enumerate(KERNEL_TYPES):
        recipe = (
            recipe_of(name)
            | NARROW
            | {"backend": "torch"}
            | ({"d0": 1e-3} if name == "prodigy" else {})
        )
        compare(recipe, fsdp, torch.float32, 0.01, steps=4)
        half = recipe | {"state_bits": (32, 16, 8)[at % 3], "rounding": roundings[at % 4]}
        compare(half, fsdp, (torch.bfloat16, torch.float16)[at // 4 % 2], 0.01, steps=4)
    exact = {"type": "adamw", **NARROW, "paged": True, "page_dir": folder}
    compare(exact, fsdp, torch.bfloat16, 0)
    compare(exact, lambda model: model, torch.bfloat16, 0, ds.zero)
    compare(MIXED, fsdp, torch.float32, 0.01)
    compare(MIXED, lambda model: model, torch.float32, 0.01, ds.zero)
    cut = compare({"type": "adamw", **NARROW}, by_columns, torch.float32, 0.05)
    assert [row.storage for row in cut.explain().rows][:3] == ["8-bit", "bfloat16", "bfloat16"]


def one_bad_gradient_skips_all(model, make=ds.build, **options):
    optimizer = make(model, {"type": "adamw", "clip": {"global_norm": 1.0}, **options})
    before = feed(optimizer, model, range(2))
    state = [local(x).clone() for entry in optimizer.state.values() for x in entry.values()]
    for param in model.parameters():
        param.grad = torch.ones_like(param)
        if dist.get_rank() == 1 and local(param).numel():
            local(param.grad).view(-1)[0] = math.inf
    optimizer.step()
    assert optimizer.last_step.skipped
    assert_equal(weights(model), before)
    assert_equal([local(x) for entry in optimizer.state.values() for x in entry.values()], state)


def real_passes():
    """Forward and backward through FSDP2 and DDP, with each rank's own data and generator."""
    data = torch.randn(6, 35, dtype=torch.float64, generator=torch.Generator().manual_seed(0))
    own, runs = data.chunk(dist.get_world_size())[dist.get_rank()], []
    for wrap, batch in ((lambda model: model, data), (fsdp, own)):
        model = wrap(make_model(torch.float64))
        optimizer = ds.build(model, {"type": "muon", "clip": {"global_norm": 0.01}})
        for _ in range(4):
            model(batch).square().mean().backward()
            optimizer.step()
            optimizer.zero_grad()
        runs.append(weights(model))
    torch.testing.assert_close(*runs)

    model = DistributedDataParallel(make_model(torch.bfloat16))
    torch.manual_seed(dist.get_rank())
    optimizer = ds.AdamW(model, **NARROW, clip={"global_norm": 0.01})
    for _ in range(4):
        model(own.bfloat16()).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()
    for other in objects_from(None, weights(model)):
        assert_equal(other, weights(model))


def work_is_shared_and_collectives_are_few():
    counts, matrices, iterate = [], [], muon.newton_schulz
    muon.newton_schulz = lambda x, o: matrices.append(len(x)) or iterate(x, o)
    mesh = init_device_mesh("cpu", (dist.get_world_size(),))
    for many in (1, 6):
        groups = [
            {
                "params": [
                    torch.nn.Parameter(distribute_tensor(torch.ones(7 + i, 5), mesh, [Shard(0)]))
                    for i in range(many)
                ],
                "type": name,
            }
            for name in ("muon", "lamb", "prodigy", "adafactor")
        ]
        optimizer = ds.build(groups, {"type": "sgd", "clip": CLIP})
        for param in (param for group in groups for param in group["params"]):
            param.grad = torch.ones_like(param)
        matrices.clear()
        with counting_collectives() as made:
            optimizer.step()
        counts.append(len(made))
    muon.newton_schulz = iterate
    assert 0 < counts[0] == counts[1] < 15
    assert objects_from(None, sum(matrices)) == [6 // dist.get_world_size()] * dist.get_world_size()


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


def scenarios(folder):
    every_algorithm()
    if dist.get_world_size() == 3:
        every_storage_form(folder)
    for options in ({}, {"type": "prodigy", "backend": "torch"}):  # The second runs behind a gate.
        one_bad_gradient_skips_all(fsdp(make_model()), **options)
        one_bad_gradient_skips_all(make_model(), ds.zero, **options)
    real_passes()
    work_is_shared_and_collectives_are_few()
    flat_shards(folder)
    a_rank_without_state(folder)
    sampled_slots_move_between_shards_and_one_process(folder)


@pytest.mark.parametrize("world_size", [2, 3])
def test_ranks_match_one_process(world_size, tmp_path):
    launch(world_size, tmp_path, scenarios, tmp_path)


def two_dimensions():
    mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("outer", "inner"))

    def hsdp(model):
        return fully_shard(model, mesh=mesh)

    def fsdp_over_tp(model):
        parallelize_module(model, mesh["inner"], {"0": ColwiseParallel(), "2": RowwiseParallel()})
        return fully_shard(model, mesh=mesh["outer"])

    for shard in (hsdp, fsdp_over_tp):
        for param, plain in zip(
            shard(make_model()).parameters(), make_model().parameters(), strict=True
        ):
            assert_equal(local(param), plain[Sharding.of(param).box(plain.shape)])
        for name in ("lamb", "prodigy", "adafactor", "muon", "soap"):
            compare(recipe_of(name), shard)
        one_bad_gradient_skips_all(shard(make_model()))


def test_meshes_of_two_dimensions(tmp_path):
    launch(4, tmp_path, two_dimensions)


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
def test_a_run_saved_on_two_ranks_goes_on_on_three_and_on_one(tmp_path):
    launch(2, tmp_path, saving, tmp_path)
    launch(3, tmp_path, resuming, tmp_path, fsdp)
    resuming(tmp_path, lambda model: model)
