"""A resume under another recipe: the warning, and `options="recipe"`."""

import copy
import warnings

import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.state_dict import (
    get_optimizer_state_dict,
    set_optimizer_state_dict,
)
from torch.optim import lr_scheduler as torchs

import downslope as ds

from support.helpers import (
    assert_same_optimizer,
    clones,
    make_params,
    params_of,
    through_a_file,
    train,
    unchanged,
)

pytestmark = pytest.mark.filterwarnings("error:the checkpoint")
LINEAR = {"schedule": "linear", "total_steps": 10}


def trained(kind=ds.AdamW, **options):
    optimizer = kind(make_params(), **options)
    train(optimizer, params_of(optimizer), 2)
    return optimizer


@pytest.mark.parametrize("extra", [{}, LINEAR], ids=["plain", "scheduled"])
@pytest.mark.parametrize(
    "change", [{"lr": 0.01}, {"lr": 0.5}, {"betas": (0.8, 0.9)}, {"maximize": True}], ids=str
)
def test_another_recipe_is_reported_and_can_be_kept(change, extra, tmp_path):
    old = trained(lr=0.1, **extra)
    ds.save(old, tmp_path / "run.pt")
    new = ds.AdamW(clones(params_of(old)), **{"lr": 0.1} | change | extra)
    ((name, value),) = change.items()
    with unchanged(new), pytest.raises(UserWarning, match=f'{name} .* in place.*options="recipe"'):
        ds.load(new, tmp_path / "run.pt")
    ds.load(new, tmp_path / "run.pt", options="checkpoint")
    assert_same_optimizer(old, new)
    ds.load(new, tmp_path / "run.pt", options="recipe")
    old.param_groups[0]["initial_lr" if extra and name == "lr" else name] = value
    for each in (old, new):
        train(each, params_of(each), 2)
    assert all(map(torch.equal, params_of(old), params_of(new)))
    assert new.last_rates[0] == pytest.approx(change.get("lr", 0.1) * (0.7 if extra else 1))


def test_the_recipe_may_need_state_that_the_checkpoint_lacks():
    old, theirs = trained(ds.SGD, lr=0.1), trained(torch.optim.SGD, lr=0.1)
    new = ds.SGD(params_of(old), lr=0.1, momentum=0.9)
    new.load_state_dict(old.state_dict(), options="recipe")
    theirs.param_groups[0]["momentum"] = 0.9
    for each in (new, theirs):
        train(each, params_of(each), 3)
    torch.testing.assert_close(params_of(new), params_of(theirs))


def test_an_option_that_sizes_the_state_cannot_change():
    saved, new = trained(ds.Prodigy, slice_p=3).state_dict(), ds.Prodigy(make_params())
    with unchanged(new), pytest.raises(ds.CheckpointError, match=r"slice_p=1, .* size for 3"):
        new.load_state_dict(saved, options="recipe")


def by_hand(optimizer):
    return lambda: optimizer.param_groups[0].update(lr=0.003, weight_decay=0.5)


def plateau(optimizer):
    scheduler = torchs.ReduceLROnPlateau(optimizer, patience=0)
    return lambda: scheduler.step(1.0)


MOVERS = {
    "by hand": ({}, by_hand),
    "torch's plateau": ({}, plateau),
    "StepLR": ({}, lambda it: torchs.StepLR(it, 1).step),
    "OneCycleLR": ({}, lambda it: torchs.OneCycleLR(it, 1.0, total_steps=9).step),
    "our plateau": (
        {"schedule": {"type": "constant", "plateau": {"patience": 0}}},
        lambda it: lambda: it.observe(1.0),
    ),
    "our cycle": (
        {"schedule": {"type": "one_cycle", "momentum": (0.8, 0.95), "steps": 9}},
        lambda it: lambda: None,
    ),
}


@pytest.mark.parametrize("mover", MOVERS)
def test_options_that_moved_in_the_run_are_no_other_recipe(mover):
    options, make = MOVERS[mover]
    old = ds.AdamW(make_params(), lr=0.1, **options)
    move = make(old)
    for _ in range(3):
        train(old, params_of(old), 1)
        move()
    saved = through_a_file(old.state_dict())
    for scheduler_first in (False, True):  # Each resumes from what the one before it saved.
        new = ds.AdamW(make_params(), lr=0.1, **options)
        if scheduler_first:
            make(new)
        new.load_state_dict(saved)
        assert new.param_groups[0]["lr"] == old.param_groups[0]["lr"] != 0.1
        saved = through_a_file(new.state_dict())
    with pytest.warns(UserWarning, match=r"lr 0.1 in place of 0.2"):
        ds.AdamW(make_params(), lr=0.2, **options).load_state_dict(saved)


def test_the_warning_returns_at_each_resume_and_names_the_groups():
    def build(lr):
        first, second = make_params([(2,), (3,)])
        return ds.SGD([{"params": [first]}, {"params": [second], "lr": lr, "name": "head"}])

    optimizer = build(0.5)
    for _ in range(2):
        train(optimizer, params_of(optimizer), 1)
        saved, optimizer = optimizer.state_dict(), copy.deepcopy(build(0.25))
        with pytest.warns(UserWarning, match=r"recipe's: lr 0.5 in place of 0.25 \(head\)\. "):
            optimizer.load_state_dict(saved)
    optimizer.load_state_dict(optimizer.state_dict())  # As Accelerate does, to move the state.


def test_an_outside_scheduler_goes_on_at_its_share_of_the_new_rate():
    old, new = ds.SGD(make_params(), lr=1.0), ds.SGD(make_params(), lr=0.25)
    first, second = (torchs.ExponentialLR(it, 0.5) for it in (old, new))
    train(old, params_of(old), 1)
    first.step()
    new.load_state_dict(old.state_dict(), options="recipe")
    assert [new.param_groups[0][key] for key in ("lr", "initial_lr")] == [0.125, 0.25]
    train(new, params_of(new), 1)
    second.step()
    assert new.param_groups[0]["lr"] == 0.0625


def test_a_recipe_without_the_schedule_gets_its_own_rate():
    new = ds.AdamW(make_params(), lr=torch.tensor(0.5))
    rate = new.param_groups[0]["lr"]
    new.load_state_dict(trained(**LINEAR).state_dict(), options="recipe")
    assert new.param_groups[0]["lr"] is rate
    assert rate == 0.5


def test_a_distributed_checkpoint_warns_of_another_recipe_only(tmp_path):
    def build(lr):
        model = torch.nn.ParameterList(make_params())
        return model, ds.AdamW(model, lr=lr, option_schedules={"betas[1]": "cosine"}, **LINEAR)

    def resume(model, optimizer):
        state = get_optimizer_state_dict(model, optimizer)
        dcp.load(state, checkpoint_id=tmp_path)
        set_optimizer_state_dict(model, optimizer, state)
        return optimizer.param_groups[0]["lr"], *optimizer.param_groups[0]["betas"]

    model, old = build(0.1)
    train(old, list(model), 5)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "torch.distributed is")
        dcp.save(get_optimizer_state_dict(model, old), checkpoint_id=tmp_path)
        assert resume(*build(0.1)) == pytest.approx((0.05, 0.9, 0.999 / 2))
        with pytest.raises(UserWarning, match=r"lr 0.1 in place of 0.01"):
            resume(*build(0.01))


def test_an_unknown_source_is_refused():
    optimizer = trained()
    with unchanged(optimizer), pytest.raises(ds.ConfigError, match="Did you mean 'recipe'"):
        optimizer.load_state_dict(optimizer.state_dict(), options="recipes")
