"""Each rank's predicted peak, against its counted allocations."""

import math
import time
from functools import partial
from itertools import pairwise
from types import SimpleNamespace

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Shard
from torch.nn.parallel import DistributedDataParallel
from torch.utils._pytree import tree_leaves

import downslope as ds
from benchmarks.large_models import Sizes, fake_world, sharded_model, step
from benchmarks.sharding import counting_collectives
from downslope.distributed.sharding import Sharding
from downslope.gradients.modes import MODES

from support.allocations import assert_peak_is_predicted, language_model, peak_of
from support.ranks import ON_ONE_WORKER
from support.sharded import small_waves

pytestmark = ON_ONE_WORKER
SHAPES = [*5 * [(384, 128)], *2 * [(128, 128)], (513, 256)]
LAYER = [*2 * [(192, 96)], *2 * [(96, 96)]]
CONVOLUTIONS = 2 * [(48, 32, 3, 3)]
SOAP = {"type": "soap", "precondition_frequency": 2}
LOW_RANK = {"rank": 16, "update_proj_gap": 2}


def freeing_here(collective):
    """Gloo's thread may be the last to let go of a tensor, and the profiler would miss that."""

    def call(*args, async_op=False, **kwargs):
        tensors = [it for it in tree_leaves((args, kwargs)) if isinstance(it, torch.Tensor)]
        before = [it._use_count() for it in tensors]
        collective(*args, **kwargs)
        while [it._use_count() for it in tensors] != before:
            time.sleep(0.001)
        return SimpleNamespace(wait=lambda: None) if async_op else None

    return call


def peak_of_shards(recipe, shapes, steps=3):
    """The prediction, and the counted peak."""
    sharding = Sharding(init_device_mesh("cpu", (dist.get_world_size(),)), (Shard(0),))

    def train():
        parts = (sharding.wrap(torch.randn(sharding.local_shape(it)), it) for it in shapes)
        params = list(map(nn.Parameter, parts))
        optimizer = ds.build(params, recipe)
        memory = optimizer.memory()
        for _ in range(steps):
            optimizer.backward(sum(Dense.apply(param.to_local()) for param in params))
            optimizer.step()
            optimizer.zero_grad()
        return memory

    with pytest.MonkeyPatch.context() as patch:
        for name in ("all_to_all_single", "all_gather", "all_reduce"):
            patch.setattr(dist, name, freeing_here(getattr(dist, name)))
        memory, peak = peak_of(train)
    assert not memory.notes
    assert memory.peak_bytes == pytest.approx(peak, rel=0.05), (recipe, memory.peak_bytes, peak)
    return memory, peak


class Dense(torch.autograd.Function):
    """A loss that allocates only the gradient."""

    @staticmethod
    def forward(ctx, part):
        ctx.shape = part.shape
        return part.sum()

    @staticmethod
    def backward(ctx, _):
        return torch.randn(ctx.shape)


def step_shards(recipe):
    memory, _ = peak_of_shards(recipe, SHAPES)
    assert memory.weight_bytes < 0.51 * sum(4 * rows * columns for rows, columns in SHAPES)


def case(recipe, *args, is_quick=False):
    name = recipe if isinstance(recipe, str) else "-".join(map(str, recipe.values()))
    return pytest.param(recipe, *args, id=name, marks=() if is_quick else pytest.mark.full)


@pytest.mark.parametrize(
    "recipe",
    [
        *(case(it, is_quick=True) for it in ("adamw", "adafactor")),
        case(SOAP),
        case({"type": "muon", "gradients": "release"}, is_quick=True),
        case({"type": "adamw", "gradients": "compress"}, is_quick=True),
        *map(case, ["muon", "normuon", "came", "kl_shampoo", "prodigy_schedule_free"]),
        *(case({"type": name, **LOW_RANK}) for name in ("galore", "apollo")),
        *(case({"type": name, "gradients": "release"}) for name in ("adamw", "adafactor")),
        *(case({"type": name, "gradients": "compress"}) for name in ("muon", "adafactor")),
    ],
)
def test_the_peak_of_shards(two_ranks, recipe):
    two_ranks.run(step_shards, recipe)


def extra_bytes(recipe, shapes):
    memory, peak = peak_of_shards(recipe, shapes, steps=1)
    return peak - memory.weight_bytes - memory.gradient_bytes - memory.total_bytes, memory


def scratch_is_bounded(recipe, layer, matrices):
    """Beside what one process takes, there are the lanes, each with room for a few matrices."""
    with small_waves(2**14):
        alone = ds.build([nn.Parameter(torch.ones(it)) for it in layer], recipe).memory()
        (small, _), (large, memory) = (extra_bytes(recipe, n * layer) for n in (4, 12))
    assert large - small < 0.02 * memory.weight_bytes, (small, large)
    assert large < alone.scratch_bytes + matrices * 4 * max(map(math.prod, layer)), large


@pytest.mark.parametrize(
    ("recipe", "layer", "matrices"),
    [
        case("muon", LAYER, 6, is_quick=True),
        case("adafactor", CONVOLUTIONS, 2, is_quick=True),
        case("came", CONVOLUTIONS, 4),
        case("prodigy_schedule_free", LAYER, 5),
        case({"type": "galore", **LOW_RANK}, LAYER, 12),
    ],
)
def test_the_scratch_of_shards_does_not_grow_with_the_model(two_ranks, recipe, layer, matrices):
    two_ranks.run(scratch_is_bounded, recipe, layer, matrices)


@pytest.mark.parametrize("name", [case("adafactor"), case("muon", is_quick=True)])
def test_nothing_on_a_rank_grows_with_the_world(name):
    """Rank 0 takes real steps. Sums per tensor may take 8 bytes for each rank, a few times."""
    figures = []
    for world_size in (2, 16, 128):
        with fake_world(world_size), small_waves(2**14):
            model = sharded_model(Sizes(2, 128, 128, 256, 256), "cpu")
            optimizer = ds.build(model, name)
            with counting_collectives() as made:
                _, peak = peak_of(partial(step, optimizer, model))
        small_sums = 4 * 8 * world_size * len(list(model.parameters()))
        # One rank keeps its own share of what it sends.
        sent = sum(it.sent for it in made) * world_size / (world_size - 1)
        figures.append((peak, sent, len(made), small_sums))
    for (peak, sent, count, _), (more_peak, more_sent, more_count, sums) in pairwise(figures):
        assert more_peak <= peak + sums, figures
        assert more_sent <= sent + sums, figures
        assert 0 < more_count <= count, figures


def test_the_buffers_of_collectives_stay_on_the_device_under_offload():
    with fake_world(4):
        model = sharded_model(Sizes(2, 128, 128, 256, 256), "meta")
        recipes = ({"type": name, "gradients": "offload"} for name in ("muon", "adamw"))
        muon, adamw = (ds.build(model, recipe).memory(device="cuda") for recipe in recipes)
    assert adamw.scratch_bytes == 0
    assert muon.scratch_bytes >= 4 * 128 * 256


def step_replicas(mode, views, micro_batches, build=ds.build):
    def make():
        return DistributedDataParallel(
            language_model(), gradient_as_bucket_view=views, init_sync=False
        )

    assert_peak_is_predicted(make, {"type": "adamw_8bit", "gradients": mode}, micro_batches, build)


@pytest.mark.parametrize("micro_batches", [1, 3])
@pytest.mark.parametrize("views", [False, pytest.param(True, marks=pytest.mark.full)])
@pytest.mark.parametrize("mode", MODES)
def test_the_peak_includes_the_buckets_of_ddp(two_ranks, mode, views, micro_batches):
    """Under `offload`, the highest pass of several is neither the first nor DDP's last."""
    two_ranks.run(step_replicas, mode, views, micro_batches)


@pytest.mark.parametrize("mode", MODES)
def test_the_peak_under_zero_has_this_ranks_state(two_ranks, mode):
    two_ranks.run(step_replicas, mode, False, 1, ds.zero)
