"""Every algorithm and storage form, sharded, against one process."""

import pytest
import torch

import downslope as ds

from support.helpers import KERNEL_TYPES, ONE_OF_EACH_KIND, assert_equal, full_unless
from support.ranks import ON_ONE_WORKER, feed, make_model
from support.sharded import (
    MIXED,
    NARROW,
    by_columns,
    compare,
    fsdp,
    recipe_of,
    small_waves,
    unsharded,
)

pytestmark = ON_ONE_WORKER
WORLDS = ["two_ranks", "three_ranks"]
ELEMENTWISE = {"sgd", "lion", "rmsprop", "adagrad", "adadelta", "ademamix", "adopt"}
ELEMENTWISE |= {"adam", "adamw_hf", "adamax", "nadam", "radam"}
ELEMENTWISE |= {"schedule_free_adamw", "schedule_free_radam", "schedule_free_sgd"}
"""No rule of these needs another shard. AdamW stands for them in the larger products."""


def layouts_in_turn():
    """Each algorithm has both cuts and both worlds. An elementwise one has one of each."""
    for at, name in enumerate(KERNEL_TYPES):
        for cut, shard in enumerate([fsdp, by_columns]):
            for world in WORLDS:
                has_its_turn = name not in ELEMENTWISE or cut == at // 2 % 2
                yield full_unless(
                    has_its_turn and world == WORLDS[(at + cut) % 2], world, name, shard
                )


@pytest.mark.parametrize(("ranks", "name", "shard"), list(layouts_in_turn()), indirect=["ranks"])
def test_shards_match_one_process(ranks, name, shard):
    ranks.run(compare, recipe_of(name), shard)


@pytest.mark.parametrize("name", [full_unless(it in ("adamw", "muon"), it) for it in KERNEL_TYPES])
def test_the_sums_of_an_update_span_the_shards(ranks, name):
    recipe = recipe_of(name) | {"cautious": True, "update_clip": 1e-3}
    recipe |= {"cautious_decay": True, "ema": 0.7} if name in ("adamw", "muon") else {}
    for shard in (fsdp, by_columns):
        ranks.run(compare, recipe, shard)


@pytest.mark.parametrize(
    ("ranks", "name"),
    [
        full_unless(world == WORLDS[at % 2], world, name)
        for at, name in enumerate(KERNEL_TYPES)
        for world in WORLDS
    ],
    indirect=["ranks"],
)
def test_zero_matches_one_process(ranks, name):
    ranks.run(compare, recipe_of(name), unsharded, make=ds.zero)


@pytest.mark.parametrize(
    "recipe",
    [
        {"type": "prodigy", "slice_p": 4, "d0": 1e-3, "weight_decay": 0.1, "decouple": False},
        {"type": "adamw", "clip": {"global_norm": 1.0, "norm_type": "inf", "tensor_norm": 5.0}},
    ],
    ids=["sampled slots", "infinity norm"],
)
@pytest.mark.parametrize("shard", [fsdp, by_columns])
def test_options_that_span_shards(ranks, recipe, shard):
    ranks.run(compare, recipe, shard)


def convolutions_match_one_process():
    def make():
        torch.manual_seed(0)
        return torch.nn.Sequential(torch.nn.Conv2d(33, 5, 3), torch.nn.Conv2d(5, 35, 1)).double()

    plain, model = make(), fsdp(make())
    one, many = (ds.ProdigyPlusScheduleFree(it, d0=1e-3, d_limiter=False) for it in (plain, model))
    expected, found = feed(one, plain, range(8)), feed(many, model, range(8))
    torch.testing.assert_close(found, expected, rtol=1e-9, atol=1e-12)
    assert many.param_groups[0]["d"] == pytest.approx(one.param_groups[0]["d"], 1e-9)
    assert one.param_groups[0]["d"] > 2e-3


def test_factors_along_any_dimensions_span_shards(ranks):
    ranks.run(convolutions_match_one_process)


def compare_unstacked(*args, **options):
    """A stack's products round unlike a lone matrix's, and SOAP's bases magnify that."""
    with small_waves(1):
        compare(*args, **options)


def narrow_recipe_of(name):
    recipe = recipe_of(name) | NARROW | {"backend": "torch"}
    return recipe | ({"d0": 1e-3} if name.startswith("prodigy") else {})


@pytest.mark.parametrize("name", [full_unless(it in ONE_OF_EACH_KIND, it) for it in KERNEL_TYPES])
def test_narrow_storage_matches_one_process(three_ranks, name):
    """Shards of whole rows draw the same noise, so only a last bit of a sum can flip a rounding."""
    three_ranks.run(compare, narrow_recipe_of(name), fsdp, torch.float32, 0.01, steps=4)


@pytest.mark.parametrize("name", [full_unless(it not in ELEMENTWISE, it) for it in KERNEL_TYPES])
def test_half_weights_match_one_process(three_ranks, name):
    recipe = narrow_recipe_of(name)
    at, roundings = KERNEL_TYPES.index(name), ["stochastic", "kahan", "master", "nearest"]
    half = recipe | {"state_bits": (32, 16, 8, 4, 4)[at % 5], "rounding": roundings[at % 4]}
    dtype = (torch.bfloat16, torch.float16)[at // 4 % 2]
    three_ranks.run(compare_unstacked, half, fsdp, dtype, 0.01, steps=4)


ROWS_OR_ZERO = pytest.mark.parametrize(("shard", "make"), [(fsdp, ds.build), (unsharded, ds.zero)])


@ROWS_OR_ZERO
@pytest.mark.parametrize("bits", [8, 4])
def test_paged_adamw_on_bfloat16_gives_the_same_bits(three_ranks, shard, make, bits, tmp_path):
    recipe = {"type": "adamw", **NARROW, "state_bits": bits, "paged": True, "page_dir": tmp_path}
    three_ranks.run(compare, recipe, shard, torch.bfloat16, 0, make)


@ROWS_OR_ZERO
def test_a_mixture_of_algorithms(three_ranks, shard, make):
    three_ranks.run(compare, MIXED, shard, torch.float32, 0.01, make)


def column_shards_keep_16_bits():
    cut = compare({"type": "adamw", **NARROW}, by_columns, torch.float32, 0.05)
    assert [row.storage for row in cut.explain().rows][:3] == ["8-bit", "bfloat16", "bfloat16"]


def test_column_shards_keep_16_bits(three_ranks):
    three_ranks.run(column_shards_keep_16_bits)


def seeds_are_those_of_one_process(shard):
    seeds = []
    for model in (make_model(torch.bfloat16), shard(make_model(torch.bfloat16))):
        optimizer = ds.AdamW(model)
        feed(optimizer, model, range(1))
        seeds.append([optimizer.state[param]["rounding_seed"] for param in model.parameters()])
    assert_equal(*seeds)


@pytest.mark.parametrize("shard", [fsdp, by_columns])
def test_rounding_seeds_are_those_of_one_process(ranks, shard):
    ranks.run(seeds_are_those_of_one_process, shard)
