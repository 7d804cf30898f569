"""How a transform's options are inherited, scheduled, resumed, and told from a program's keys."""

import copy
import warnings

import pytest
import torch
from torch import nn

import downslope as ds

from support.helpers import assert_equal, clones, make_params, params_of, train, unchanged

AVERAGE = {"decay": 0.9, "warmup": True}


def model():
    return nn.Sequential(nn.Embedding(30, 8), nn.Linear(8, 16), nn.Linear(16, 30))


def build(params, **options):
    return ds.build(params, {"type": "adamw", "backend": "torch", **options})


@pytest.mark.parametrize("kind", ["adamw", "muon"])
@pytest.mark.parametrize(
    ("stated", "expected"),
    [(True, AVERAGE), ({"bits": 16}, AVERAGE | {"bits": 16}), (0.5, AVERAGE | {"decay": 0.5})],
)
def test_a_rule_overrides_only_the_keys_of_a_transform_that_it_states(kind, stated, expected):
    rule = {"name": "table", "match": {"role": "embedding"}, "optimizer": {"ema": stated}}
    recipe = ds.Recipe.load({"optimizer": {"type": kind, "ema": AVERAGE}, "groups": [rule]})
    for each in (recipe, recipe.to_dict()):
        for group in ds.build(model(), each).param_groups:
            wanted = expected if group.get("name") == "table" else AVERAGE | {"bits": 32}
            assert wanted.items() <= group["ema"].items()


def test_so_does_a_group_and_a_fallback():
    own = {"schedule_free": {"r": 1}}
    listed = build([{"params": make_params(), **own}], schedule_free={"momentum": 0.5})
    muon = ds.Muon(model(), schedule_free={"momentum": 0.5}, fallback=own)
    for group in listed.param_groups[0], muon.param_groups[1]:
        assert (group["schedule_free"]["momentum"], group["schedule_free"]["r"]) == (0.5, 1)


@pytest.mark.parametrize("name", ["cautious", "cautious_decay", "update_clip", "ema"])
def test_false_turns_any_transform_off_in_a_group(name):
    ours, theirs = make_params(), make_params()
    on = {name: 0.1 if name == "update_clip" else True, "weight_decay": 0.1}
    train(off := build([{"params": ours, name: False}], **on), ours, 2)
    off.eval()
    assert_equal(ours, train(build(theirs, weight_decay=0.1), theirs, 2))


@pytest.mark.parametrize("value", [True, 0, -1.0])
def test_update_clip_needs_a_threshold(value):
    with pytest.raises(ds.ConfigError, match=r"update_clip: got .* > 0 or false or null"):
        build(make_params(), update_clip=value)


OWN = [
    ("cautious", "always"),
    ("cautious_decay", 0.001),
    ("update_clip", [-1.0, 1.0]),
    ("update_clip", True),
    ("ema", {"teacher": 1}),
]


@pytest.mark.parametrize(("name", "value"), OWN)
def test_a_programs_own_key_with_a_transforms_name_stays_its_own(name, value):
    ours, theirs = make_params(), make_params()
    with pytest.warns(UserWarning, match=f"{name}: got .*has no effect"):  # noqa: PT031
        optimizer = build([{"params": ours, name: value}])
        train(optimizer, ours, 1)
        optimizer.load_state_dict(optimizer.state_dict())
        train(optimizer, ours, 1, start=1)
    assert optimizer.param_groups[0][name] == value
    assert_equal(ours, train(build(theirs), theirs, 2))


def test_a_bad_value_of_a_transform_that_is_on_is_an_error():
    params = make_params()
    with pytest.raises(ds.ConfigError, match="update_clip"):
        build([{"params": params, "update_clip": -1}], update_clip=1.0)
    optimizer = build(params, update_clip=1.0)
    train(optimizer, params, 1)
    saved = copy.deepcopy(optimizer.state_dict())
    saved["param_groups"][0]["update_clip"] = -1
    with unchanged(optimizer), pytest.raises(ds.CheckpointError, match="update_clip"):
        optimizer.load_state_dict(saved)
    optimizer.param_groups[0]["update_clip"] = -1
    with pytest.raises(ds.ConfigError, match="update_clip"):
        optimizer.step()


def test_a_new_group_takes_a_transform_that_was_put_into_the_defaults():
    optimizer = build(make_params())
    optimizer.defaults["cautious"] = True
    optimizer.add_param_group({"params": make_params()})
    assert [group.get("cautious") for group in optimizer.param_groups] == [None, True]


def resumed(optimizer, **options):
    fresh = build(clones(params_of(optimizer)), **options)
    fresh.load_state_dict(copy.deepcopy(optimizer.state_dict()))
    return fresh


def test_a_resume_names_the_key_of_a_transform_that_differs():
    optimizer = build(params := make_params(), ema=0.9)
    train(optimizer, params, 2)
    with pytest.warns(UserWarning, match=r"recipe's: ema\.bits 32 in place of 16\. Load"):
        resumed(optimizer, ema={"decay": 0.9, "bits": 16})


def test_a_resume_keeps_its_own_paging_and_an_edited_decay_without_a_warning(tmp_path):
    optimizer = build(params := make_params(), ema=0.9)
    train(optimizer, params, 2)
    optimizer.param_groups[0]["ema"]["decay"] = 0.8
    with warnings.catch_warnings(action="error"):
        paged = resumed(optimizer, ema={"decay": 0.9, "paged": True}, page_dir=tmp_path)
    assert {"decay": 0.8, "paged": True}.items() <= paged.param_groups[0]["ema"].items()
    for each in (optimizer, paged):
        train(each, params_of(each), 2, start=2)
    assert_equal(paged.ema_weights(), optimizer.ema_weights())


def test_an_average_that_was_taken_out_starts_again_on_resume():
    optimizer = build(params := make_params(), ema=0.9)
    train(optimizer, params, 2)
    del optimizer.param_groups[0]["ema"]
    train(optimizer, params, 1, start=2)
    again = resumed(optimizer, ema=0.9)
    before = clones(train(again, params_of(again), 1, start=3))
    assert_equal(list(again.ema_weights().values()), before)
    train(again, params_of(again), 1, start=4)
    for average, old, new in zip(
        again.ema_weights().values(), before, params_of(again), strict=True
    ):
        torch.testing.assert_close(average, torch.lerp(old, new, 0.1).float())


@pytest.mark.parametrize(
    ("options", "key", "message"),
    [
        ({"ema": 0.9}, "ema.decay", "cannot have a schedule; edit them in param_groups, or use"),
        ({"schedule_free": True}, "schedule_free", "cannot have a schedule"),
        ({}, "update_clip", "is off; give the optimizer a threshold"),
        ({"type": "galore", "rank": 4}, "rank", "cannot change its size; keep rank fixed"),
    ],
)
def test_a_schedule_that_cannot_be_followed_is_refused_at_once(options, key, message):
    schedule = {"type": "linear", "steps": 10, "to": 1}
    with pytest.raises(ds.ConfigError, match=message):
        build(model(), **options, option_schedules={key: schedule})


@pytest.mark.parametrize("gap", ["steps", "reset"])
@pytest.mark.parametrize(("name", "value"), [("ema", {"warmup": True}), ("schedule_free", True)])
def test_an_average_that_is_turned_on_again_starts_afresh(name, value, gap):
    """The twin takes over while it is off. The last parameter rests all that time."""
    params = make_params()
    optimizer = ds.build(params, {"type": "sgd", "lr": 0.1, "backend": "torch", name: value})
    train(optimizer, params, 4)
    optimizer.param_groups[0][name] = None
    optimizer.zero_grad()
    twin = ds.build(twins := make_params(), {"type": "sgd", "lr": 0.1, "backend": "torch"})
    if gap == "reset":
        optimizer.reset_state()
    else:
        train(optimizer, params[:-1], 2)
        train(twin, twins[:-1], 6)
    for param, other in zip(params, twins, strict=True):
        other.detach().copy_(param.detach())
    for it, own in (optimizer, params), (twin, twins):
        it.param_groups[0][name] = value
        train(it, own[:-1], 3)
        it.eval()
    assert_equal(params, twins)


@pytest.mark.parametrize(
    ("name", "key", "value"),
    [
        ("ema", "ema_clock", 1e308),
        ("ema", "ema_step", -1),
        ("schedule_free", "schedule_free_k", -1),
    ],
)
def test_a_checkpoint_with_impossible_progress_is_refused(name, key, value):
    optimizer = build(params := make_params(), **{name: True})
    train(optimizer, params, 2)
    saved = optimizer.state_dict()
    saved["param_groups"][0][key] = value
    with pytest.raises(ds.CheckpointError, match=key):
        optimizer.load_state_dict(saved)


def test_a_rate_that_overflows_the_weight_of_a_step_is_named():
    optimizer = build(params := make_params(), schedule_free=True, lr=1e200)
    with pytest.raises(ds.ConfigError, match=r"schedule_free cannot go on .* lower its rate"):
        train(optimizer, params, 1)
