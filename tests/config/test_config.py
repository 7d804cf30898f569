"""Recipes, and the errors for bad ones."""

import math

import pytest
import torch

import downslope as ds

from support.helpers import make_params, train, unchanged


def test_every_form_of_a_recipe(tmp_path):
    path = tmp_path / "recipe.yaml"
    path.write_text("optimizer:\n  type: Lion\n  learning_rate: 2e-5\nclip: {value: 1}\n")
    flat = {"type": "lion", "lr": 2e-5, "clip": {"value": 1}}
    expected = ds.Recipe.load(flat)
    for source in (path, str(path), {"optimizer": flat}, expected):
        optimizer = ds.build(make_params(), source)
        assert optimizer.recipe == expected
        assert optimizer.param_groups[0]["lr"] == 2e-5
    assert ds.build(torch.nn.Linear(2, 2), "AdamW").param_groups[0]["type"] == "adamw"


@pytest.mark.parametrize(
    ("recipe", "words"),
    [
        ("adamww", ["optimizer.type", "'adamww'", "Did you mean 'adamw'", "lion"]),
        (
            {"type": "adam", "wieght_decay": 0.1},
            ["optimizer.wieght_decay", "0.1", "'weight_decay'?"],
        ),
        ({"type": "adam", "lr": -1}, ["optimizer.lr", "-1", ">= 0"]),
        ({"type": "adam", "lr": math.nan}, ["optimizer.lr", "nan"]),
        ({"type": "adam", "lr": True}, ["optimizer.lr", "True", "a number"]),
        ({"type": "adam", "lr": 1, "learning_rate": 2}, ["learning_rate", "only one"]),
        ({"type": "adam", "betas": [0.9, 1.0]}, ["optimizer.betas", "1.0", "< 1"]),
        ({"type": "adam", "capturable": True}, ["optimizer.capturable", "not supported"]),
        ({"type": "sgd", "nesterov": True}, ["optimizer.nesterov", "momentum"]),
        ({"type": "sgd", "clip": {"global": 1}}, ["clip.global", "'global_norm'?"]),
        ({"type": "sgd", "clip": {"value": 0}}, ["clip.value", "> 0"]),
        ({"type": "sgd", "clip": {"norm_type": 1}}, ["clip.norm_type", "global_norm"]),
        ({"type": "sgd", "clip": -1.0}, ["clip", "mapping", "global_norm"]),
        ({"type": "sgd", "nonfinite": "skp"}, ["nonfinite", "'skp'", "Did you mean 'skip'"]),
        ({"type": "sgd", "backend": "tritn"}, ["backend", "'triton'"]),
        ({"optimiser": "sgd"}, ["optimiser", "'optimizer'?", "optimizer.type: is missing"]),
        ({"type": "adam", "lr": -1, "eps": -1, "clip": {"value": -1}}, ["3 problems"]),
        ("missing.yaml", ["missing.yaml", "cannot read"]),
        (7, ["got 7"]),
    ],
)
def test_a_bad_recipe_says_what_and_where(recipe, words):
    with pytest.raises(ds.ConfigError) as caught:
        ds.build(make_params(), recipe)
    for word in words:
        assert word in str(caught.value)


def test_a_class_refuses_an_unknown_argument():
    with pytest.raises(ds.ConfigError, match="'weight_decay'"):
        ds.AdamW(make_params(), weightdecay=0.1)


@pytest.mark.parametrize("key", ["wieght_decay", "fallback", "clip", "lr"])
def test_a_bad_group_is_not_added(key):
    optimizer = ds.AdamW(make_params())
    with unchanged(optimizer), pytest.raises(ds.ConfigError, match=rf"param_groups\[1\].{key}"):
        optimizer.add_param_group({"params": make_params(), key: -1})


def test_a_parameter_cannot_be_in_two_groups():
    params = make_params()
    with pytest.raises(ds.ConfigError, match="more than one"):
        ds.AdamW([{"params": params}, {"params": params[:1]}])


def test_the_given_groups_are_left_as_they_were():
    groups = [{"params": make_params(), "lr_scale": 0.5}]
    assert ds.AdamW(groups).param_groups[0]["lr_scale"] == 0.5
    assert ds.Lion(groups).param_groups[0]["betas"] == (0.9, 0.99)


@pytest.mark.parametrize(
    ("key", "value"), [("eps", -1), ("lr", -1.0), ("lr", math.inf), ("lr", True)]
)
def test_an_edited_group_is_checked_before_the_step(key, value):
    params = make_params()
    optimizer = ds.AdamW([{"params": params[:1]}, {"params": params[1:]}])
    train(optimizer, params, 2)
    with unchanged(optimizer):
        before, optimizer.param_groups[1][key] = optimizer.param_groups[1][key], value
        with pytest.raises(ds.ConfigError, match=rf"param_groups\[1\].{key}"):
            optimizer.step()
        optimizer.param_groups[1][key] = before


def test_a_number_too_long_to_print_is_refused_in_a_group():
    with pytest.raises(ds.ConfigError, match="lr: got a number too long"):
        ds.SGD([{"params": [torch.ones(1, requires_grad=True)], "lr": 16**5000}])
