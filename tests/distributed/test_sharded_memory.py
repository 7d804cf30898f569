"""Each rank's predicted peak, against its counted allocations."""

import time

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Shard
from torch.nn.parallel import DistributedDataParallel
from torch.utils._pytree import tree_leaves

import downslope as ds
from downslope.distributed.sharding import Sharding
from downslope.gradients.modes import MODES

from support.allocations import assert_peak_is_predicted, language_model, peak_of
from support.ranks import ON_ONE_WORKER

pytestmark = ON_ONE_WORKER
SHAPES = [*5 * [(384, 128)], *2 * [(128, 128)], (513, 256)]


def freeing_here(collective):
    """Gloo's thread may be the last to let go of a tensor, and the profiler would miss that."""

    def call(*args, **kwargs):
        tensors = [it for it in tree_leaves((args, kwargs)) if isinstance(it, torch.Tensor)]
        before = [it._use_count() for it in tensors]
        collective(*args, **kwargs)
        while [it._use_count() for it in tensors] != before:
            time.sleep(0.001)

    return call


def step_shards(recipe):
    sharding = Sharding(init_device_mesh("cpu", (dist.get_world_size(),)), (Shard(0),))

    def shard(shape):
        return sharding.wrap(torch.randn(sharding.local_shape(shape)), shape)

    def train():
        params = [nn.Parameter(shard(shape)) for shape in SHAPES]
        optimizer = ds.build(params, recipe)
        memory = optimizer.memory()
        for param in params:
            param.grad = shard(param.shape)
        for _ in range(3):
            optimizer.step()
        return memory

    with pytest.MonkeyPatch.context() as patch:
        for name in ("all_to_all_single", "all_gather"):
            patch.setattr(dist, name, freeing_here(getattr(dist, name)))
        memory, peak = peak_of(train)
    assert memory.weight_bytes < 0.51 * sum(4 * rows * columns for rows, columns in SHAPES)
    assert memory.peak_bytes == pytest.approx(peak, rel=0.05), (memory.peak_bytes, peak)


@pytest.mark.parametrize(
    "recipe", ["adamw", "adafactor", "muon", {"type": "soap", "precondition_frequency": 2}], ids=str
)
def test_the_peak_of_shards(two_ranks, recipe):
    two_ranks.run(step_shards, recipe)


def step_replicas(mode, views, micro_batches, build=ds.build):
    def make():
        return DistributedDataParallel(
            language_model(), gradient_as_bucket_view=views, init_sync=False
        )

    assert_peak_is_predicted(make, {"type": "adamw_8bit", "gradients": mode}, micro_batches, build)


@pytest.mark.parametrize("micro_batches", [1, 2])
@pytest.mark.parametrize("views", [False, pytest.param(True, marks=pytest.mark.full)])
@pytest.mark.parametrize("mode", MODES)
def test_the_peak_includes_the_buckets_of_ddp(two_ranks, mode, views, micro_batches):
    two_ranks.run(step_replicas, mode, views, micro_batches)


@pytest.mark.parametrize("mode", MODES)
def test_the_peak_under_zero_has_this_ranks_state(two_ranks, mode):
    two_ranks.run(step_replicas, mode, False, 1, ds.zero)
