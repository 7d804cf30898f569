"""Meshes of two dimensions, on four ranks."""

from functools import cache

import pytest
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

from downslope.distributed.sharding import Sharding, local

from support.helpers import assert_equal
from support.ranks import ON_ONE_WORKER, make_model
from support.sharded import (
    compare,
    one_bad_gradient_skips_all,
    recipe_of,
)

pytestmark = ON_ONE_WORKER


@cache
def mesh():
    return init_device_mesh("cpu", (2, 2), mesh_dim_names=("outer", "inner"))


def hsdp(model):
    return fully_shard(model, mesh=mesh())


def fsdp_over_tp(model):
    parallelize_module(model, mesh()["inner"], {"0": ColwiseParallel(), "2": RowwiseParallel()})
    return fully_shard(model, mesh=mesh()["outer"])


@pytest.fixture(params=[hsdp, fsdp_over_tp])
def shard(request):
    return request.param


def boxes_are_torchs(shard):
    for param, plain in zip(
        shard(make_model()).parameters(), make_model().parameters(), strict=True
    ):
        assert_equal(local(param), plain[Sharding.of(param).box(plain.shape)])


def test_each_rank_knows_which_part_it_has(four_ranks, shard):
    four_ranks.run(boxes_are_torchs, shard)


@pytest.mark.parametrize("name", ["lamb", "prodigy", "adafactor", "muon", "soap"])
def test_shards_match_one_process(four_ranks, shard, name):
    four_ranks.run(compare, recipe_of(name), shard)


def test_one_bad_gradient_skips_the_step_on_all_ranks(four_ranks, shard):
    four_ranks.run(one_bad_gradient_skips_all, shard)
