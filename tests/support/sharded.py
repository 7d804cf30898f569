"""Ways to shard a model, and checks that each rank makes against one process."""

import math
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

import downslope as ds
from downslope.distributed.sharding import local
from downslope.engine import plan
from downslope.testing.variants import fullest

from support.helpers import assert_equal
from support.ranks import feed, make_model, weights, whole_gradients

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


def small_waves(elements):
    """A block in which a small model fills several waves."""
    return mock.patch.object(plan, "SCRATCH_ELEMENTS", elements)


def unsharded(model):
    return model


def fsdp(model):
    return fully_shard(model, mesh=init_device_mesh("cpu", (dist.get_world_size(),)))


def by_columns(model):
    mesh = init_device_mesh("cpu", (dist.get_world_size(),))
    return parallelize_module(model, mesh, {"0": ColwiseParallel(), "2": RowwiseParallel()})


def compare(recipe, shard, dtype=torch.float64, tolerance=1e-9, make=ds.build, steps=12):
    """The distance from the one-process weights, as a share of the way that they moved."""
    inputs = 38 if recipe.get("state_bits") == 4 else 35
    plain, model = make_model(dtype, inputs), shard(make_model(dtype, inputs))
    start, one, many = weights(plain), ds.build(plain, recipe), make(model, recipe)
    expected, found = feed(one, plain, range(steps)), feed(many, model, range(steps))
    assert (found - expected).norm() <= tolerance * (expected - start).norm(), (
        recipe,
        shard,
        dtype,
    )
    norm = one.last_step.grad_norm
    if norm is None and many.last_step.grad_norm is not None:  # Ranks compare replicas by it.
        norm = math.hypot(*(it.double().norm() for it in whole_gradients(plain, steps - 1)))
    assert many.last_step.grad_norm == pytest.approx(norm)
    assert many.last_step.clipped == one.last_step.clipped
    with one.eval_weights(), many.eval_weights():
        assert (weights(model) - weights(plain)).norm() <= 2 * tolerance * (expected - start).norm()
    assert_equal(weights(model), found)
    return many


def recipe_of(name):
    """Where SOAP's Gram matrix is singular, rounding picks the basis; so the head is AdamW's."""
    groups = [{"match": {"name": "4.weight"}, "optimizer": "adamw"}] * (name == "soap")
    return fullest(name) | {"clip": CLIP, "groups": groups}


def one_bad_gradient_skips_all(shard, make=ds.build, **options):
    model = shard(make_model())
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
