"""A schedule inside an optimizer: groups, resuming, skipped steps and outside schedulers."""

import copy
import math
import pickle

import pytest
import torch
from torch.optim import lr_scheduler as torchs

import downslope as ds

from support.helpers import (
    assert_equal,
    assert_same_optimizer,
    clones,
    give_gradients,
    make_params,
    params_of,
    through_a_file,
    train,
    unchanged,
)
from support.schedules import WARMUP


def test_groups_have_their_own_rates_and_schedules_and_late_ones_join():
    recipe = {
        "optimizer": {"type": "sgd", "lr": torch.tensor(1.0)},
        "groups": [{"match": {"ndim": 1}, "schedule": {"type": "exponential", "gamma": 0.5}}],
        "schedule": "linear",
    }
    params = make_params()
    optimizer = ds.build(params, recipe, total_steps=8)
    train(optimizer, params, 2)
    optimizer.add_param_group({"params": make_params([(2, 2)]), "lr": 4.0})
    optimizer.add_param_group(
        {"params": make_params([(2, 2)]), "schedule": {"type": "step", "period": 2, "gamma": 0.125}}
    )
    assert optimizer.scheduler.get_last_lr() == [0.75, 0.25, 3.0, 0.125]
    optimizer.reset_state()
    assert optimizer.scheduler.get_last_lr() == [1, 1, 4, 1]


@pytest.mark.parametrize("way", ["checkpoint", "deepcopy", "pickle"])
@pytest.mark.parametrize("main", ["cosine", "CosineAnnealingLR"])
def test_resume_is_exact(main, way):
    params = make_params()
    optimizer = ds.AdamW(params, lr=0.1, schedule={"type": main, **WARMUP}, total_steps=20)
    train(optimizer, params, 7)
    if way == "checkpoint":
        resumed = ds.build(clones(params), optimizer.recipe)
        train(resumed, params_of(resumed), 15, scale=0)
        for twin, param in zip(params_of(resumed), params, strict=True):
            twin.data.copy_(param)
        resumed.load_state_dict(through_a_file(optimizer.state_dict()))
    else:
        resumed = (
            copy.deepcopy(optimizer) if way == "deepcopy" else pickle.loads(pickle.dumps(optimizer))
        )
    for each in (optimizer, resumed):
        train(each, params_of(each), 7)
    assert_same_optimizer(optimizer, resumed)


def test_torchs_checkpoint_joins_the_schedule_at_its_step():
    params = make_params()
    theirs, ours = (
        torch.optim.AdamW(params, lr=0.5),
        ds.AdamW(params, schedule="linear", total_steps=8),
    )
    train(theirs, params, 2)
    ours.load_state_dict(theirs.state_dict())
    assert (ours.scheduler.last_epoch, ours.scheduler.get_last_lr()) == (2, [0.375])


def test_skipped_steps_do_not_count():
    params = make_params()
    optimizer = ds.AdamW(params, schedule="linear", total_steps=8, nonfinite="skip")
    scaler = torch.amp.GradScaler("cpu")
    train(optimizer, params, 2)
    with unchanged(optimizer):
        train(optimizer, params, 1, scale=math.nan)
        scaler.scale(math.inf * params[0].sum()).backward()
        scaler.step(optimizer)


@pytest.mark.parametrize("first_rate", [0, 0.5])
def test_asking_for_state_uses_no_step_of_the_schedule(first_rate):
    from torch.distributed.checkpoint.state_dict import get_optimizer_state_dict

    runs = []
    for ask in (False, True):
        model = torch.nn.ParameterList(make_params())
        schedule = {"type": "cosine", "warmup": {"steps": 2, "ratio": first_rate}}
        runs.append(ds.AdamW(model, weight_decay=0.5, schedule=schedule, total_steps=9))
        if ask:
            get_optimizer_state_dict(model, runs[-1])
        train(runs[-1], list(model), 4)
    assert_same_optimizer(*runs)


def test_an_outside_scheduler_is_reported_and_the_passive_one_is_not():
    params = make_params()
    optimizer = ds.SGD(params, lr=1, schedule="linear", total_steps=4)
    assert isinstance(optimizer.scheduler, torchs.LRScheduler)
    optimizer.scheduler.step()
    optimizer.param_groups[0]["initial_lr"] = 2
    before = clones(train(optimizer, params, 1))
    assert optimizer.param_groups[0]["lr"] == 1.5
    torchs.ConstantLR(optimizer, 0.5)
    with pytest.raises(ds.ConfigError, match="outside scheduler"):
        optimizer.step()
    assert_equal(params, before)
    with pytest.raises(ds.ConfigError, match="schedule of its own"):
        ds.build_scheduler("constant", optimizer=optimizer)


def test_lbfgs_follows_a_schedule():
    params = make_params()
    optimizer = ds.LBFGS(params, max_iter=1, schedule="linear", total_steps=4)
    optimizer.step(lambda: give_gradients(params, 0) and 1.0)
    assert optimizer.param_groups[0]["lr"] == 0.75


def test_adafactors_own_rate_takes_no_schedule():
    with pytest.raises(ds.ConfigError, match="relative_step"):
        ds.Recipe.load({"type": "adafactor", "schedule": "constant"})


def test_losing_the_schedule_in_a_resume_warns():
    checkpoint = ds.SGD(make_params(), schedule={"type": "constant", **WARMUP}).state_dict()
    with pytest.warns(UserWarning, match="stays at 0"):
        ds.SGD(make_params()).load_state_dict(checkpoint)


def test_a_warmup_that_outlasts_the_run_warns():
    schedule = {"type": "constant", "warmup": 100}
    with pytest.warns(UserWarning, match=r"schedule\.warmup: lasts 100 and the run only 99"):
        ds.AdamW(make_params(), schedule=schedule, total_steps=99)
    for total_steps in (100, None):
        ds.AdamW(make_params(), schedule=schedule, total_steps=total_steps)
