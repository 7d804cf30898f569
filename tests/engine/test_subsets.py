"""A step is begin, apply and end, and costs in proportion to what it is given."""

import math
import random

import pytest
import torch

import downslope as ds
from downslope.backends.cpu.kernel import CpuKernel
from downslope.engine import guards

from support.helpers import (
    KERNEL_TYPES,
    assert_same_optimizer,
    give_gradients,
    make_params,
    params_of,
    train,
    unchanged,
)

SHAPES = [(9, 20), (20, 7), (37,), (9, 20), (2, 3, 4)]
CLIPS = {"none": {}, "norms": {"global_norm": 2.0, "tensor_norm": 1.0, "percentile": 50}}


def begin(optimizer):
    return optimizer._engine.begin(optimizer.param_groups, optimizer.state)


@pytest.fixture
def launches(monkeypatch):
    """How many tensors each launch of a CPU kernel had."""
    sizes, launch = [], CpuKernel.__call__

    def counted(kernel, extent, *rest):
        sizes.append(len(extent.sizes))
        return launch(kernel, extent, *rest)

    monkeypatch.setattr(CpuKernel, "__call__", counted)
    return sizes


@pytest.fixture
def bound(monkeypatch):
    """The place of each parameter that is checked in full."""
    places, conform = [], guards.conform

    def noted(config, groups, place, *rest, **options):
        places.append(place)
        return conform(config, groups, place, *rest, **options)

    monkeypatch.setattr(guards, "conform", noted)
    return places


@pytest.mark.parametrize("clip", CLIPS)
@pytest.mark.parametrize("name", KERNEL_TYPES)
def test_a_step_in_parts_equals_a_whole_one(name, clip):
    recipe = {"type": name, "clip": CLIPS[clip]}
    whole, in_parts = (ds.build(make_params(SHAPES), recipe) for _ in "ab")
    train(whole, params_of(whole), 4)
    params = params_of(in_parts)
    # Matrices of one shape stay together, as torch rounds a stack's products differently.
    parts = [[p for p in params[::-1] if p.shape == shape] for shape in sorted(set(SHAPES))]
    for at in range(4):
        give_gradients(params, at)
        step = begin(in_parts)
        for part in parts:
            step.measure(part)
        for part in parts:
            step.apply(part)
            for param in part:
                param.grad = None
        step.end()
    assert_same_optimizer(whole, in_parts)
    assert (whole.last_step, whole.last_rates) == (in_parts.last_step, in_parts.last_rates)


def test_a_part_that_is_not_finite_skips_all_parts():
    params = make_params()
    optimizer = ds.AdamW(params, nonfinite="skip")
    train(optimizer, params, 2)
    params[2].grad[0] = math.nan
    with unchanged(optimizer):
        step = begin(optimizer)
        for method in (step.measure, step.apply):
            method(params[:1])
            method(params[1:])
        step.end()
    assert optimizer.last_step.skipped


@pytest.mark.parametrize(
    ("clip", "second", "words"),
    [
        ({}, lambda params: params[:1], "twice"),
        ({}, lambda params: train(ds.SGD(new := make_params()), new, 1), "not one that"),
        ({"global_norm": 1}, lambda params: params[1:], "measure all gradients first"),
    ],
)
def test_a_part_that_cannot_be_right_is_refused(clip, second, words):
    params = make_params()
    give_gradients(params, 0)
    step = begin(ds.AdamW(params, clip=clip))
    step.apply(params[:1])
    with pytest.raises(ds.StepError, match=words):
        step.apply(second(params))


def test_a_step_that_was_never_ended_blocks_the_next():
    params = make_params()
    give_gradients(params, 0)
    begin(optimizer := ds.AdamW(params)).apply(params[:1])
    with pytest.raises(ds.StepError, match="midway"):
        optimizer.step()


def test_apply_looks_at_its_own_parameters_only(monkeypatch):
    params = make_params(50 * [(4,)])
    optimizer = ds.AdamW(params)
    train(optimizer, params, 2)
    step, seen = begin(optimizer), []
    read = (inspector := optimizer._engine.inspector).read_with_state

    def watched(*arguments):
        lists, rows = read(*arguments)
        seen.extend(lists)
        return lists, rows

    monkeypatch.setattr(inspector, "read_with_state", watched)
    step.apply(params[7:9])
    assert list(map(len, seen)) == 5 * [2]


@pytest.mark.parametrize("name", ["AdamW", "NAdam", "RAdam", "SGD"])
def test_unequal_counts_and_options_share_one_launch(name, launches):
    runs = []
    for library in (torch.optim, ds):
        params, chance = make_params(12 * [(5, 3)], torch.float64), random.Random(0)
        groups = [{"params": params[at : at + 3], "lr": 0.01 + at / 99} for at in range(0, 12, 3)]
        optimizer = getattr(library, name)(groups, weight_decay=0.1)
        for step in range(20):
            give_gradients(params, step)
            for param in chance.sample(params, 6):
                param.grad = None
            for group in optimizer.param_groups:
                group.update(weight_decay=chance.random(), betas=(chance.uniform(0.5, 0.9), 0.9))
            optimizer.step()
        runs.append(params)
    torch.testing.assert_close(*runs, rtol=1e-6, atol=1e-7)  # torch's mu_product is float32.
    assert launches == 20 * [6]


@pytest.mark.parametrize("name", ["adamw_8bit", "prodigy", "lamb", "adafactor", "muon"])
def test_counts_do_not_split_launches_or_change_results(name, launches):
    """The reference has an optimizer for each parameter, and so no launch to share."""
    recipe = {"type": name, "min_quantized_size": 0}
    recipe |= {"shared_estimate": False} if name == "prodigy" else {}
    ours, theirs = (make_params(4 * [(4, 32)]) for _ in "ab")
    together = ds.build([{"params": [p]} for p in ours] if name == "prodigy" else ours, recipe)
    rest = make_params(3 * [(4, 32)])
    apart = [
        ds.build([*rest[: at * (name != "prodigy")], p], recipe) for at, p in enumerate(theirs)
    ]
    for step in range(6):
        for params, optimizers in ((theirs, apart), (ours, [together])):
            give_gradients(params, step)
            for param in params[step + 1 :]:
                param.grad = None
            launches.clear()
            for optimizer in optimizers:
                optimizer.step()
    assert set(launches) == {4}
    torch.testing.assert_close(ours, theirs)


EDITS = {
    "no gradient": (lambda p, group, state: setattr(p, "grad", None), []),
    "transposed": (lambda p, group, state: setattr(p, "grad", p.grad.t().contiguous().t()), []),
    "new betas": (lambda p, group, state: group.update(betas=(0.5, 0.6), weight_decay=0), []),
    "new weights": (lambda p, group, state: setattr(p, "data", p.data.clone()), [(1, 0)]),
    "new slot": (lambda p, group, state: state.update(exp_avg=torch.ones(4, 4)), [(1, 0)]),
    "a wrapper's key": (lambda p, group, state: state.update(old_p=p.data), [(1, 0)]),
    "amsgrad": (lambda p, group, state: group.update(amsgrad=True), [(1, 0), (1, 1)]),
}


@pytest.mark.parametrize("edit", EDITS)
def test_only_what_has_changed_is_bound_again(edit, bound):
    params = make_params(6 * [(4, 4)])
    optimizer = ds.AdamW([{"params": params[:4]}, {"params": params[4:]}])
    train(optimizer, params, 2)
    bound.clear()
    change, expected = EDITS[edit]
    change(params[4], optimizer.param_groups[1], optimizer.state[params[4]])
    optimizer.step()
    optimizer.add_param_group({"params": make_params([(3,)])})
    train(optimizer, params, 2)
    assert bound == expected


def test_weights_that_come_to_share_memory_in_separate_steps_are_updated_in_turn():
    torch.set_num_threads(2)
    runs = []
    for library in (ds, torch.optim):
        runs.append(torch.ones(600_000))
        params = [torch.nn.Parameter(runs[-1]) for _ in range(2)]
        optimizer = library.SGD(params, lr=0.1, weight_decay=0.5, foreach=False)
        for some in (params[:1], params[1:], params):
            optimizer.zero_grad()
            train(optimizer, some, 1)
    torch.testing.assert_close(*runs)


@pytest.mark.parametrize(("key", "value"), [("lr", -0.5), ("eps", math.inf), ("betas", (0.5, 1.0))])
def test_a_number_that_moves_out_of_range_is_refused(key, value):
    params = make_params()
    optimizer = ds.AdamW(params)
    train(optimizer, params, 2)
    optimizer.param_groups[0][key] = value
    with pytest.raises(ds.ConfigError, match=rf"param_groups\[0\].{key}"):
        optimizer.step()


@pytest.mark.parametrize("name", ["SGD", "RMSprop", "Prodigy"])
def test_cycling_the_momentum_binds_nothing_again(name, bound):
    params = make_params()
    optimizer = getattr(ds, name)(params)
    cycle = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.1, total_steps=9)
    for _ in range(4):
        train(optimizer, params, 1)
        cycle.step()
    assert len(bound) == len(params)


def test_a_batch_does_not_depend_on_how_a_shard_lies_in_memory(launches):
    """An empty shard is contiguous where the others are not, and ranks must batch alike."""
    params = make_params([(4, 3, 2, 2), (4, 3, 2, 2), (5, 5)])
    params[1].data = params[1].data.contiguous(memory_format=torch.channels_last)
    train(ds.AdamW(params, state_bits=16, min_quantized_size=0), params, 2)
    assert launches == [3, 3]


def test_a_new_parameter_inherits_nothing_from_one_that_had_its_id():
    groups = [{"params": make_params(9 * [(3,)]), "type": name} for name in ("sgd", "adam")]
    optimizer = ds.build(groups, "sgd")
    del groups
    for _ in range(5):
        train(optimizer, params_of(optimizer), 1)
        entries = [optimizer.state.pop(param) for param in params_of(optimizer)]
        for group in optimizer.param_groups:
            group["params"].clear()
        for group in optimizer.param_groups:
            group["params"] += make_params(9 * [(3,)])
        optimizer.state.update(zip(params_of(optimizer), entries, strict=True))
    assert {entry["step"].item() for entry in optimizer.state.values()} == {5}
