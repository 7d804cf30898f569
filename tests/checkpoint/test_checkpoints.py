"""Loading state dicts: ours, torch's, and ones that do not fit."""

import copy
from collections import OrderedDict

import pytest
import torch

import downslope as ds
from downslope.testing.variants import fullest

from support.helpers import (
    assert_equal,
    assert_same_optimizer,
    clones,
    make_params,
    params_of,
    through_a_file,
    train,
    unchanged,
)
from support.references import reference

TORCHS = [
    "sgd",
    "adam",
    "adamw",
    "lion",
    "adadelta",
    "adagrad",
    "adamax",
    "nadam",
    "radam",
    "rmsprop",
]


@pytest.mark.parametrize("name", TORCHS)
def test_checkpoints_move_both_ways(name):
    params = make_params()
    theirs = reference(params, fullest(name) | {"lr": 0.01})
    train(theirs, params, 5)
    ours = ds.build(clones(params), name)
    ours.load_state_dict(through_a_file(theirs.state_dict()))
    back = reference(clones(params), {"type": name})
    back.load_state_dict(through_a_file(ours.state_dict()))
    runs = [train(each, params_of(each), 5, start=5) for each in (theirs, ours, back)]
    torch.testing.assert_close(runs[1], runs[0])
    torch.testing.assert_close(runs[2], runs[0])


@pytest.mark.parametrize("library", [ds, torch.optim])
def test_another_algorithms_checkpoint_is_refused(library):
    params = make_params()
    adam, lion = library.Adam(params), ds.Lion(params)
    for optimizer in (adam, lion):
        train(optimizer, params, 2)
    with unchanged(lion), pytest.raises(ds.CheckpointError, match=r"lion.*adam"):
        lion.load_state_dict(adam.state_dict())


DAMAGE = {
    "no state": (lambda c: c.pop("state"), "'state'"),
    "no groups": (lambda c: c.update(param_groups=[]), "no group lists"),
    "more groups": (lambda c: c["param_groups"].append({"params": []}), "has 2"),
    "other name": (lambda c: c["param_groups"][0].update(param_names=["a", "b", "x"]), "'c'"),
    "shape": (lambda c: c["state"][2].update(s=torch.zeros(5)), r"c: 's' has shape \(5,\)"),
    "missing slot": (lambda c: c["state"][2].pop("exp_avg"), "c: 'exp_avg' is missing"),
    "negative": (lambda c: c["state"][2]["exp_avg_sq"].fill_(-1), "c: 'exp_avg_sq' has negative"),
    "count": (lambda c: c["state"][2].update(step="many"), "c: 'step'"),
    "option": (lambda c: c["param_groups"][0].update(lr=-1), "lr: got -1"),
    "estimate": (lambda c: c["param_groups"][0].pop("d"), "'d'"),
    "version": (lambda c: c["param_groups"][0].update(format_version=99), "Upgrade"),
}


@pytest.mark.parametrize("damage", DAMAGE)
def test_a_damaged_checkpoint_changes_nothing(damage):
    params = make_params()
    optimizer = ds.Prodigy(zip("abc", params, strict=True))
    train(optimizer, params, 2)
    checkpoint = copy.deepcopy(optimizer.state_dict())
    train(optimizer, params, 2)
    DAMAGE[damage][0](checkpoint)
    with unchanged(optimizer), pytest.raises(ds.CheckpointError, match=DAMAGE[damage][1]):
        optimizer.load_state_dict(checkpoint)


def test_state_follows_names_past_order_and_wrappers():
    layers = [(name, torch.nn.Linear(4, 4)) for name in "ab"]
    model = torch.nn.Sequential(OrderedDict(layers))
    optimizer = ds.AdamW(torch.compile(model))
    train(optimizer, params_of(optimizer), 2)
    other = ds.AdamW(torch.nn.Sequential(OrderedDict(layers[::-1])))
    other.load_state_dict(optimizer.state_dict())
    for param in model.parameters():
        assert_equal(other.state[param], optimizer.state[param])


def test_a_loaded_optimizer_shares_nothing_with_the_source():
    params = make_params()
    source = ds.AdamW(params)
    train(source, params, 2)
    loaded = ds.AdamW(clones(params))
    loaded.load_state_dict(source.state_dict())
    with unchanged(source):
        train(loaded, params_of(loaded), 2)


def test_a_frozen_parameter_and_a_new_option_survive():
    params = make_params()
    optimizer = ds.AdamW(params)
    train(optimizer, params, 2)
    params[0].requires_grad_(False).grad = None
    optimizer.param_groups[0]["amsgrad"] = True
    resumed = ds.AdamW(clones(params))
    resumed.load_state_dict(through_a_file(optimizer.state_dict()))
    assert_equal(
        resumed.state[params_of(resumed)[0]]["exp_avg"], optimizer.state[params[0]]["exp_avg"]
    )
    for each in (optimizer, resumed):
        train(each, params_of(each)[1:], 2)
    assert_same_optimizer(optimizer, resumed)


@pytest.mark.parametrize(
    ("recipe", "change"),
    [
        ({"type": "soap"}, {"precondition_1d": True}),
        ({"type": "sgd", "dampening": 0.5, "state_bits": 8}, {"momentum": 0.9}),
    ],
)
def test_saving_before_a_new_slots_first_step_changes_nothing(recipe, change):
    plain, saved = (ds.build(make_params([(64, 64), (9,)]), recipe) for _ in "ab")
    for optimizer in (plain, saved):
        train(optimizer, params_of(optimizer), 3)
        optimizer.param_groups[0].update(change)
    saved.load_state_dict(through_a_file(saved.state_dict()))
    assert_equal(*(train(each, params_of(each), 3) for each in (plain, saved)))


def test_groups_that_share_a_tensor_rate_can_load_different_ones():
    source, target = (
        ds.AdamW([{"params": [p]} for p in make_params()], lr=torch.tensor(0.25)) for _ in "ab"
    )
    source.param_groups[1]["lr"] = 0.5
    target.load_state_dict(source.state_dict())
    assert [float(group["lr"]) for group in target.param_groups] == [0.25, 0.5, 0.25]


def test_state_loaded_under_inference_mode_can_be_stepped():
    params = make_params()
    optimizer = ds.Adafactor(params)
    train(optimizer, params, 1)
    with torch.inference_mode():
        optimizer.load_state_dict(optimizer.state_dict())
    train(optimizer, params, 1)
    assert optimizer.state[params[0]]["step"] == 2


@pytest.mark.parametrize("name", ["schedule_free_adamw", "prodigy"])
def test_a_negative_count_of_a_groups_steps_is_refused(name):
    optimizer = ds.build(make_params(), name)
    train(optimizer, params_of(optimizer), 1)
    saved = optimizer.state_dict()
    saved["param_groups"][0]["k"] = -1
    with unchanged(optimizer), pytest.raises(ds.CheckpointError, match="-1 steps"):
        optimizer.load_state_dict(saved)
