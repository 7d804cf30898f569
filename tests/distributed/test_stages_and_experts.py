"""Pipeline stages and per-rank experts give what one process does."""

import math

import pytest
import torch
import torch.distributed as dist
from torch.distributed.checkpoint.state_dict import get_optimizer_state_dict

import downslope as ds
from downslope.algorithms.registry import ALGORITHMS
from downslope.gradients import buckets
from downslope.testing.variants import fullest

from support.layouts import (
    NAMES,
    assert_same_weights,
    grid,
    groups_of,
    line,
    parameters,
    spread,
    take_step,
)
from support.ranks import ON_ONE_WORKER

pytestmark = ON_ONE_WORKER
LAYOUTS = {
    "stages": {"stages": True},
    "plain experts": {"experts": "plain"},
    "sharded experts": {"experts": "sharded"},
    "both": {"stages": True, "experts": "plain"},
}
QUICK = {"backend": "torch", "clip": {"global_norm": 1.0}}
PRODIGY = QUICK | {"type": "prodigy", "d0": 1e-2}
FREE = QUICK | {"type": "prodigy_schedule_free", "d0": 1e-2}
RATES = {"lr": 0.1}, {"lr": 1.0}
IDLE = {"layers.0.experts.1.weight": None}
"""An expert that got no tokens."""


def full(*values):
    return pytest.param(*values, marks=pytest.mark.full)


def follow(layout, recipe, layers=({}, {}), steps=4):
    plain, (params, many) = parameters(), spread(recipe, layers, **LAYOUTS[layout])
    one = ds.build(groups_of(plain, layers), recipe)
    for step in range(steps):
        for its_params, optimizer in ((plain, one), (params, many)):
            take_step(its_params, optimizer, step, IDLE if step == 1 else {})
        if (norm := one.last_step.grad_norm) is not None:
            assert many.last_step.grad_norm == pytest.approx(norm, rel=1e-10)
        assert many.last_step.clipped == one.last_step.clipped
    assert_same_weights(params, plain)
    return (plain, one), (params, many)


def same_estimate(layout, recipe, layers):
    (_, one), (_, many) = follow(layout, recipe, layers)
    expected = {name: it.get("d") for it in one.param_groups for name in it["param_names"]}
    assert max(filter(None, expected.values())) > recipe["d0"]
    for group in many.param_groups:
        assert group.get("d") == pytest.approx(expected[group["param_names"][0]], rel=1e-10)


@pytest.mark.parametrize("layout", [*map(full, list(LAYOUTS)[:2]), *list(LAYOUTS)[2:]])
def test_prodigys_estimate_spans_groups_of_other_rates(four_ranks, layout):
    four_ranks.run(same_estimate, layout, PRODIGY, RATES)


@pytest.mark.parametrize(
    ("recipe", "layers"),
    [
        (FREE, ({}, {})),
        (FREE | {"split_groups_mean": True}, RATES),
        (PRODIGY, ({"lr": 0.0}, {})),
        full(FREE, RATES),
        full(FREE | {"split_groups": False}, RATES),
        full(PRODIGY | {"shared_estimate": False}, ({"name": "first"}, {"name": "second"})),
    ],
)
def test_which_groups_share_an_estimate(four_ranks, recipe, layers):
    four_ranks.run(same_estimate, "both", recipe, layers)


def test_one_stage_alone_has_prodigy_and_the_other_percentiles(four_ranks):
    layers = {"type": "prodigy", "d0": 1e-2}, {"percentile_clipping": 5}
    four_ranks.run(follow, "both", {"type": "sgd", "lr": 0.1, "backend": "torch"}, layers)


def test_a_stage_whose_rates_are_all_0(four_ranks):
    four_ranks.run(follow, "stages", QUICK | {"type": "sgd"}, ({"lr": 0.0}, {"lr": 0.1}), 2)


@pytest.mark.full
@pytest.mark.parametrize("name", [name for name, it in ALGORITHMS.items() if not it.wraps])
@pytest.mark.parametrize("layout", ["both", "sharded experts"])
def test_every_algorithm_has_the_norm_of_one_process(four_ranks, layout, name):
    four_ranks.run(same_norm, layout, fullest(name) | QUICK)


def same_norm(layout, recipe):
    plain, (params, many) = parameters(), spread(recipe, **LAYOUTS[layout])
    one = ds.build(groups_of(plain), recipe)
    for step in range(3):
        take_step(plain, one, step, IDLE if step == 1 else {})
        take_step(params, many, step, IDLE if step == 1 else {})
        assert many.last_step.grad_norm == pytest.approx(one.last_step.grad_norm, rel=1e-10)
        assert many.last_rates == pytest.approx(one.last_rates)


def in_small_buckets(layout, recipe):
    """An idle expert must not move the ends of the others' buckets."""
    real, buckets.bucket_elements = buckets.bucket_elements, lambda _: 50
    follow(layout, recipe, RATES)
    buckets.bucket_elements = real


@pytest.mark.parametrize("layout", ["both", full("sharded experts")])
@pytest.mark.parametrize("recipe", [PRODIGY, PRODIGY | {"clip": None, "ema": 0.9}])
def test_released_gradients(four_ranks, layout, recipe):
    four_ranks.run(in_small_buckets, layout, recipe | {"gradients": "release"})


def test_offloaded_gradients(four_ranks):
    four_ranks.run(in_small_buckets, "both", PRODIGY | {"gradients": "offload"})


def compressed():
    recipe = PRODIGY | {"gradients": "compress", "min_quantized_size": 0}
    real, buckets.bucket_elements = buckets.bucket_elements, lambda _: 50
    plain, (params, many) = parameters(), spread(recipe, **LAYOUTS["both"])
    one = ds.build(groups_of(plain), PRODIGY)
    for step in range(2):
        take_step(plain, one, step, IDLE)
        take_step(params, many, step, IDLE)
        assert many.last_step.grad_norm == pytest.approx(one.last_step.grad_norm, rel=0.01)
    buckets.bucket_elements = real


def test_compressed_gradients(four_ranks):
    four_ranks.run(compressed)


def same_reports(layout, steps):
    runs = follow(layout, QUICK | {"type": "sgd", "lr": 0.1, "monitor": True}, steps=steps)
    (plain, one), (params, many) = runs
    assert list(many.stats()) == NAMES
    for name, norms in one.stats().items():
        assert many.stats()[name] == pytest.approx(norms, rel=1e-6)
    faulty = "layers.0.experts.1.weight"
    for factor in (1e3, math.nan):
        for run in runs:
            take_step(*run, steps, {"layers.0.router": factor, faulty: factor})
        assert many.last_step.culprit == one.last_step.culprit == faulty
        assert many.last_step.skipped == math.isnan(factor)
    assert_same_weights(params, plain)


@pytest.mark.parametrize("layout", ["both", *map(full, list(LAYOUTS)[:3])])
def test_every_rank_has_the_figures_the_skip_and_the_culprit(four_ranks, layout):
    four_ranks.run(same_reports, layout, 9)


def equal_names():
    layer = torch.nn.Linear(2, 2)
    optimizer = ds.build(layer, {"type": "sgd", "monitor": True, "backend": "torch"})
    optimizer.partition(grid().get_group("outer"))
    optimizer.partition_experts(grid().get_group("inner"), layer.weight)
    layer(torch.full((2,), 1.0 + dist.get_rank())).sum().backward()
    optimizer.step()
    assert optimizer.stats()["weight (stage 1, expert rank 0)"].grad_norm == pytest.approx(6)
    assert optimizer.stats()["bias (stage 0)"].grad_norm == pytest.approx(2**0.5)


def test_names_that_several_ranks_have_say_whose_they_are(four_ranks):
    four_ranks.run(equal_names)


def a_group_joins_later():
    layers = {"type": "prodigy", "d0": 1e-2}, {}
    (plain, one), (params, many) = follow("stages", QUICK | {"type": "sgd"}, layers)
    for its_params, optimizer in ((plain, one), (params, many)):
        if "layers.1.out" in its_params:
            its_params |= (new := parameters(["layers.1.new"]))
            optimizer.add_param_group({"params": list(new.items()), **layers[0]})
        take_step(its_params, optimizer, 9)
    assert_same_weights(params, plain)


def test_a_new_group_takes_another_stages_estimate(four_ranks):
    four_ranks.run(a_group_joins_later)


def listing_the_whole_model():
    recipe, plain, params = PRODIGY | {"monitor": True}, parameters(), parameters()
    own = {name: params[name] for name in NAMES[dist.get_rank() :: 2]}
    params = {name: own.get(name, torch.nn.Parameter(it.to("meta"))) for name, it in params.items()}
    one, many = (ds.build(groups_of(it, RATES), recipe) for it in (plain, params))
    many.partition(None, own.values())
    for step in range(3):
        take_step(plain, one, step)
        take_step(own, many, step)
    assert_same_weights(own, plain)
    assert list(many.stats()) == NAMES


def test_a_stage_may_list_the_others_parameters_without_their_memory(two_ranks):
    two_ranks.run(listing_the_whole_model)


def a_frozen_stage():
    layer = torch.nn.Linear(2, 2).requires_grad_(dist.get_rank() == 1)
    optimizer = ds.build(layer, QUICK | {"type": "adamw"})
    optimizer.partition(None)
    if dist.get_rank() == 1:
        layer(torch.ones(2)).sum().backward()
    optimizer.step()
    optimizer.zero_grad()
    assert optimizer.last_step.grad_norm == pytest.approx(6**0.5)
    entries = get_optimizer_state_dict(layer, optimizer)["state"].values()
    assert sum(map(bool, entries)) == 2 * dist.get_rank()


def test_a_frozen_stage_takes_part(two_ranks):
    two_ranks.run(a_frozen_stage)


def undeclared(recipe):
    names = ["layers.0.router", f"layers.0.experts.{dist.get_rank()}.weight"]
    params = parameters(names, lambda name: None if "experts" in name else line())
    with pytest.raises(ds.StepError, match="partition_experts"):
        take_step(params, ds.build(groups_of(params), recipe), 0)
    assert_same_weights(params, parameters())
    take_step(params, ds.build(groups_of(params), {"type": "sgd", "backend": "torch"}), 0)


@pytest.mark.parametrize("recipe", [QUICK | {"type": "sgd"}, PRODIGY | {"clip": None}])
def test_experts_that_nobody_declared_are_refused_where_it_matters(two_ranks, recipe):
    two_ranks.run(undeclared, recipe)


def declared_wrongly():
    params = parameters(mesh_of=lambda _: line())
    optimizer = ds.build(groups_of(params), QUICK | {"type": "sgd"})
    with pytest.raises(ds.ConfigError, match=r"experts\[0\].*DTensor"):
        optimizer.partition_experts(None, params.values())
    with pytest.raises(ds.ConfigError, match=r"experts\[0\].*no parameter"):
        optimizer.partition_experts(None, parameters().values())
    optimizer.partition(None)
    with pytest.raises(ds.StepError, match="count twice"):
        take_step(params, optimizer, 0)


def test_declarations_that_would_count_twice_are_refused(two_ranks):
    two_ranks.run(declared_wrongly)
