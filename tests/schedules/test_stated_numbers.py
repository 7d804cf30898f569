"""Short warmups, lengths below 1, absolute floors and a group's `lr_scale`."""

import jsonschema
import pytest
import torch
import transformers

import downslope as ds

from support.helpers import make_params, train

TOTAL = 30


def rates(schedule, *, lr=0.1, **group):
    params = make_params([(2,)])
    optimizer = ds.SGD([{"params": params, **group}], lr, schedule=schedule, total_steps=TOTAL)
    found = []
    for _ in range(TOTAL + 1):
        train(optimizer, params, 1)
        found.append(optimizer.last_rates[0])
    return found


def by_torch(make):
    optimizer = torch.optim.SGD(make_params([(2,)]), lr=0.1)
    scheduler, found = make(optimizer), []
    for _ in range(TOTAL + 1):
        found.append(optimizer.param_groups[0]["lr"])
        optimizer.step()
        scheduler.step()
    return pytest.approx(found, abs=1e-15)


@pytest.mark.parametrize(
    ("warmup", "steps"), [(4, 4), (0, 0), (1, 1), ("10%", 3), (0.05, 2), ({"steps": 0.05}, 2)]
)
def test_a_warmup_is_transformers(warmup, steps):
    recipe = {"optimizer": "sgd", "schedule": {"type": "cosine", "warmup": warmup}}
    make = transformers.get_cosine_schedule_with_warmup
    assert rates(recipe["schedule"]) == by_torch(lambda it: make(it, steps, TOTAL))
    assert ds.Recipe.load(ds.Recipe.load(recipe).to_dict()) == ds.Recipe.load(recipe)
    if steps == 4:
        jsonschema.validate(recipe, ds.json_schema())


@pytest.mark.parametrize("warmup", [-1, True, "soon", [3]])
def test_a_bad_short_warmup_is_refused(warmup):
    with pytest.raises(ds.ConfigError, match=r"schedule.warmup: got .*expected a number >= 0 or"):
        ds.Recipe.load({"type": "sgd", "schedule": {"type": "cosine", "warmup": warmup}})


@pytest.mark.parametrize(
    ("kind", "key"),
    [
        ("linear", "steps"),
        ("cosine", "period"),
        ("step", "period"),
        ("wsd", "decay"),
        ("inverse_sqrt", "timescale"),
        ("multi_step", "milestones"),
    ],
)
def test_every_length_below_one_is_a_share(kind, key):
    share, steps = ([0.25], [8]) if key == "milestones" else (0.25, 8)
    assert rates({"type": kind, key: share}) == rates({"type": kind, key: steps})


@pytest.mark.parametrize(
    ("recipe", "example"),
    [
        ({"optimizer": "sgd", "warmup": 100}, "schedule: {type: cosine, warmup: 100}"),
        ({"type": "sgd", "warmup": 100}, "schedule: {type: cosine, warmup: 100}"),
        ({"type": "sgd", "min_lr": 0.1}, "schedule: {type: cosine, min_lr: 0.1}"),
        ({"optimizer": "sgd", "lr": 0.1}, "optimizer: {type: adamw, lr: 0.1}"),
    ],
)
def test_a_number_outside_its_block_is_told_its_place(recipe, example):
    with pytest.raises(ds.ConfigError) as caught:
        ds.Recipe.load(recipe)
    assert f"as in {example}" in str(caught.value)


def test_a_share_needs_the_length_of_the_run():
    with pytest.raises(ds.ConfigError, match="give total_steps"):
        ds.SGD(make_params(), schedule={"type": "constant", "warmup": 0.05})


def test_cosine_with_a_floor_is_torchs():
    make = torch.optim.lr_scheduler.CosineAnnealingLR
    assert rates({"type": "cosine", "min_lr": 1e-5}) == by_torch(lambda it: make(it, TOTAL, 1e-5))


@pytest.mark.parametrize("kind", ["linear", "cosine", "polynomial", "wsd"])
def test_min_lr_is_the_end_as_a_rate_and_a_tiny_end_is_reported(kind):
    expected = rates({"type": kind, "end": 0.2})
    assert rates({"type": kind, "min_lr": 0.02}) == pytest.approx(expected)
    with pytest.warns(UserWarning, match="1e-05 times the rate.*use min_lr"):
        ds.Recipe.load({"type": "sgd", "schedule": {"type": kind, "end": 1e-5}})
    with pytest.raises(ds.ConfigError, match="min_lr: sets the final rate"):
        rates({"type": kind, "end": 0.2, "min_lr": 0.02})


@pytest.mark.parametrize(
    "schedule",
    [
        {"type": "exponential", "gamma": 0.5},
        {"type": "step", "period": 5},
        {"type": "multi_step", "milestones": [5]},
        {"type": "inverse_sqrt", "timescale": 1},
    ],
)
def test_other_falling_schedules_stop_at_min_lr(schedule):
    assert rates(schedule | {"min_lr": 0.04}) == [max(0.04, it) for it in rates(schedule)]


def test_one_cycle_ends_at_min_lr():
    assert rates({"type": "one_cycle", "min_lr": 0.001})[-1] == 0.001


def test_a_floor_holds_against_a_plateau_and_raises_no_rate():
    first, second = make_params([(2,), (3,)])
    schedule = {"type": "linear", "min_lr": 0.05, "plateau": {"patience": 0}, "steps": 9}
    groups = [{"params": [first]}, {"params": [second], "lr": 0.01}]
    optimizer = ds.SGD(groups, 0.1, schedule=schedule)
    optimizer.observe(1.0)
    optimizer.observe(1.0)
    assert optimizer.scheduler.get_last_lr() == [0.05, 0.01]
    with pytest.warns(UserWarning, match="min_lr is 0.05, and no group's lr is above"):
        ds.SGD([first], 0.01, schedule=schedule)


@pytest.mark.parametrize("schedule", ["cosine", {"type": "OneCycleLR", "max_lr": 1.0}])
def test_a_groups_lr_scale_multiplies_its_schedule(schedule):
    assert rates(schedule, lr_scale=0.25) == [it / 4 for it in rates(schedule)]


@pytest.mark.parametrize(
    "schedule",
    [
        {"type": "cosine", "min_lr": 0.04, "warmup": 3},
        {"type": "exponential", "gamma": 0.5, "min_lr": 0.04},
        {"type": "CosineAnnealingLR", "eta_min": 0.04},
        {"type": "CyclicLR", "base_lr": 0.01, "max_lr": 1, "cycle_momentum": False},
    ],
)
def test_rules_and_layer_decay_scale_the_rates_that_a_schedule_states(schedule):
    model = torch.nn.Sequential(torch.nn.Linear(2, 2), torch.nn.Linear(2, 2))
    rules = [{"match": {"name": "0.bias"}, "lr_scale": 0}, {"match": {"ndim": 1}, "lr_scale": 16}]
    recipe = {"type": "sgd", "lr": 0.1, "schedule": schedule, "groups": rules, "layer_decay": 0.25}
    optimizer = ds.build(model, recipe, total_steps=TOTAL)
    for step, rate in enumerate(rates(schedule)):
        if step == TOTAL // 2:
            saved, optimizer = optimizer.state_dict(), ds.build(model, recipe, total_steps=TOTAL)
            optimizer.load_state_dict(saved)
        train(optimizer, list(model.parameters()), 1)
        assert list(optimizer.last_rates) == pytest.approx([rate, rate / 4, 0, 16 * rate])


def test_lr_scale_is_left_to_other_schedulers_and_must_be_a_number():
    assert set(rates(None, lr_scale=0.25)) == {0.1}
    theirs = torch.optim.SGD([{"params": make_params(), "lr_scale": 0.25}], lr=1.0)
    assert ds.build_scheduler("constant", optimizer=theirs).get_last_lr() == [0.25]
    with pytest.raises(ds.ConfigError, match="lr_scale: got -1"):
        rates("cosine", lr_scale=-1)


@pytest.mark.parametrize("scale", [-1, "x", None, True])
def test_a_checkpoint_with_a_bad_lr_scale_is_refused(scale):
    optimizer = ds.build(make_params(), {"type": "sgd", "schedule": "cosine"}, total_steps=9)
    saved = optimizer.state_dict()
    saved["param_groups"][0]["lr_scale"] = scale
    with pytest.raises(ds.CheckpointError, match="lr_scale"):
        optimizer.load_state_dict(saved)
