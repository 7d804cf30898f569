"""The gradient modes under DDP, ZeRO and FSDP2, with each rank's own data."""

import contextlib
import gc
import weakref

import pytest
import torch
import torch.distributed as dist
from torch.distributed.checkpoint.state_dict import (
    get_model_state_dict,
    get_optimizer_state_dict,
    set_model_state_dict,
    set_optimizer_state_dict,
)
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.pipelining import PipelineStage, ScheduleGPipe
from torch.nn.parallel import DistributedDataParallel

import downslope as ds
from downslope.distributed.collectives import all_gather_objects
from downslope.distributed.sharding import local

from support.helpers import assert_equal, params_of
from support.loops import Model, batch, build, one_step
from support.ranks import ON_ONE_WORKER, weights

pytestmark = ON_ONE_WORKER
NORM = {"clip": {"global_norm": 0.1}}
SGD = {"type": "sgd", "lr": 0.1, "momentum": 0.9}


def run(model, optimizer, micro_batches=(1, 1, 3, 1), no_sync=contextlib.nullcontext):
    start = weights(model)
    for step, count in enumerate(micro_batches):
        numbers = [100 * step + 10 * part + dist.get_rank() for part in range(count)]
        for number in numbers[1:]:
            with no_sync(), optimizer.accumulating():
                optimizer.backward(model(batch(number)))
        loss = model(batch(numbers[0]))
        if step == 1:  # As Lightning does. DDP has just rebuilt its buckets around `.grad`.
            optimizer.zero_grad()
        optimizer.backward(loss)
        optimizer.step()
        if step or len(micro_batches) == 1:
            optimizer.zero_grad()
    return weights(model) - start


def assert_like_keep(moves):
    assert_equal(moves["release"], moves["keep"])
    assert_equal(moves["offload"], moves["keep"])
    assert 0 < (moves["compress"] - moves["keep"]).norm() / moves["keep"].norm() < 0.06


def with_ddp(options, make):
    moves = {}
    for mode in ("keep", "release", "compress", "offload"):
        inner = Model()
        if "find_unused_parameters" not in options:
            del inner.unused
        model = DistributedDataParallel(inner, **options)
        optimizer = make(model.parameters(), SGD | NORM | {"gradients": mode})
        no_sync = contextlib.nullcontext if "static_graph" in options else model.no_sync
        moves[mode] = run(model, optimizer, no_sync=no_sync)
        assert_equal(*all_gather_objects(None, moves[mode]))
    assert_like_keep(moves)


@pytest.mark.parametrize(
    "option", [None, "gradient_as_bucket_view", "find_unused_parameters", "static_graph"]
)
def test_ddp(two_ranks, option):
    two_ranks.run(with_ddp, {option: True} if option else {}, ds.build)


def build_and_freeze(params, recipe):
    optimizer = ds.build(params, recipe)
    if recipe["gradients"] == "release":
        gc.freeze()
    return optimizer


def test_ddp_is_found_after_gc_freeze(two_ranks):
    two_ranks.run(with_ddp, {}, build_and_freeze)


def test_zero(two_ranks):
    two_ranks.run(with_ddp, {}, ds.zero)


def unused_in_the_last_pass():
    moves = {}
    for mode in ("keep", "release", "compress", "offload"):
        inner = Model()
        model, start = DistributedDataParallel(inner, find_unused_parameters=True), weights(inner)
        optimizer = ds.build(model, SGD | {"gradients": mode})
        model(batch(dist.get_rank())).backward()
        inner.first = inner.unused
        model(batch(2 + dist.get_rank())).backward()
        optimizer.step()
        moves[mode] = torch.cat([it.detach().flatten() for it in params_of(optimizer)]) - start
    assert_like_keep(moves)


def test_a_weight_that_no_rank_uses_in_the_last_micro_batch(two_ranks):
    two_ranks.run(unused_in_the_last_pass)


def wrapped_late():
    inner, optimizer = build("compress")
    one_step(inner, optimizer, 0)
    model = DistributedDataParallel(inner, find_unused_parameters=True)
    with pytest.raises(ds.StepError, match="wrap it earlier"):
        model(batch(0)).backward()


def test_ddp_that_comes_after_the_first_step(two_ranks):
    two_ranks.run(wrapped_late)


def ddp_holds_one_copy(mode):
    inner, storages = Model(), []
    weight = inner.first.weight
    weight.register_post_accumulate_grad_hook(
        lambda it: storages.append(weakref.ref(it.grad.untyped_storage()))
    )
    optimizer = ds.AdamW(inner, gradients=mode)
    assert "DDP" not in optimizer.explain()
    model = DistributedDataParallel(inner, find_unused_parameters=True)
    assert "DDP's buckets" in optimizer.explain()
    model(batch(0)).backward()
    assert storages[0]() is None
    assert weight.grad.contents.read().untyped_storage().nbytes() > weight.nbytes


@pytest.mark.parametrize("mode", ["release", "compress", "offload"])
def test_under_ddp_the_buckets_are_the_only_copy(two_ranks, mode):
    two_ranks.run(ddp_holds_one_copy, mode)


def sharded(**options):
    model, mesh = Model(**options), init_device_mesh("cpu", (dist.get_world_size(),))
    for module in (model.first, model.shared, model):
        fully_shard(module, mesh=mesh)
    return model


def with_fsdp(recipe, syncs, modes, **options):
    moves = {}
    for mode in ("keep", *modes):
        model = sharded(**options)

        @contextlib.contextmanager
        def no_sync(model=model):
            model.set_requires_gradient_sync(syncs)
            yield
            model.set_requires_gradient_sync(True)

        moves[mode] = run(model, ds.build(model, recipe | {"gradients": mode}), no_sync=no_sync)
    if "compress" in modes:
        assert_like_keep(moves)
    else:
        assert_equal([moves[mode] for mode in modes], [moves["keep"]] * len(modes))


@pytest.mark.parametrize(("recipe", "syncs"), [(SGD, True), (SGD | NORM, False)])
def test_fsdp(ranks, recipe, syncs):
    ranks.run(with_fsdp, recipe, syncs, ["release", "compress", "offload"])


@pytest.mark.parametrize("name", ["prodigy", "adafactor", "lamb", "muon", "adamw_8bit"])
def test_fsdp_with_algorithms_that_need_the_other_ranks(two_ranks, name):
    two_ranks.run(with_fsdp, NORM | {"type": name}, True, ["release", "offload"], reentrant=False)


def offload_resumes_under_fsdp():
    """`get_optimizer_state_dict` steps a fresh optimizer, which must only allocate."""
    runs = []
    for mode in ("keep", "offload"):
        model = sharded()
        runs.append((model, ds.build(model, SGD | {"gradients": mode})))
    run(*runs[0], [1])
    set_model_state_dict(runs[1][0], get_model_state_dict(runs[0][0]))
    fresh = get_optimizer_state_dict(*runs[1])
    assert {float(entry["step"]) for entry in fresh["state"].values()} == {0}
    set_optimizer_state_dict(*runs[1], get_optimizer_state_dict(*runs[0]))
    assert_equal(run(*runs[1], [2]), run(*runs[0], [2]))


def test_offload_resumes_from_a_sharded_checkpoint_of_keep(two_ranks):
    two_ranks.run(offload_resumes_under_fsdp)


def in_a_pipeline(wrapper):
    """The schedule divides each gradient by the number of micro-batches, which SGD's move shows."""
    mesh = init_device_mesh("cpu", (2, dist.get_world_size() // 2), mesh_dim_names=("pp", "dp"))
    at, group, moves = mesh.get_local_rank("pp"), mesh.get_group("pp"), {}
    seed = torch.Generator().manual_seed(mesh.get_local_rank("dp"))
    data = torch.randn(6, 16, generator=seed)
    for mode in ("keep", "release", "compress", "offload"):
        torch.manual_seed(at)
        model = torch.nn.Linear(16, 16)
        if wrapper == "fsdp":
            fully_shard(model, mesh=mesh["dp"])
        elif wrapper == "ddp":
            model = DistributedDataParallel(model, process_group=mesh.get_group("dp"))
        recipe = {"gradients": mode, "min_quantized_size": 32, "backend": "torch"}
        optimizer, start = ds.build(model, SGD | recipe), weights(model)
        optimizer.partition(group)
        shapes = data[:2].clone().requires_grad_()
        stage = PipelineStage(model, at, 2, torch.device("cpu"), shapes, shapes, group=group)
        schedule = ScheduleGPipe(stage, n_microbatches=3, loss_fn=torch.nn.functional.mse_loss)
        for runs in (1, 2):
            with optimizer.accumulating():
                for _ in range(runs):
                    schedule.step(target=data) if at else schedule.step(data)
            optimizer.step()
            optimizer.zero_grad()
        moves[mode] = weights(model) - start
    assert_like_keep(moves)


@pytest.mark.parametrize("wrapper", [None, "fsdp", pytest.param("ddp", marks=pytest.mark.full)])
def test_a_pipeline_schedule_scales_the_gradients(four_ranks, wrapper):
    four_ranks.run(in_a_pipeline, wrapper)


def fsdp_frees_its_shards():
    model = sharded()
    optimizer = ds.AdamW(model, gradients="release", **NORM)
    before = local(model.first.weight).clone()
    optimizer.backward(model(batch(0)))
    assert not torch.equal(local(model.first.weight), before)
    with pytest.raises(ds.StepError, match="give clip in the recipe"):
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    optimizer.step()


def test_under_fsdp_backward_updates_the_shards(two_ranks):
    two_ranks.run(fsdp_frees_its_shards)
