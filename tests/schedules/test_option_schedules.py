"""`option_schedules`, against torch.optim with the options set by hand."""

import copy
import math
import pickle

import jsonschema
import pytest
import torch
from click.testing import CliRunner
from torch import nn

import downslope as ds
from downslope.engine.kernels import Compiler
from downslope.tools.cli.main import main

from support.helpers import (
    assert_same_optimizer,
    clones,
    give_gradients,
    make_params,
    params_of,
    through_a_file,
    train,
    unchanged,
)

TOTAL = 8
OPTIONS = {
    "weight_decay": {"type": "linear", "end": 0},
    "betas[0]": {"type": "linear", "from": 0.5, "to": 0.9, "steps": 4},
    "betas[1]": {"type": "cosine", "to": 0.8},
    "eps": {
        "type": "sequence",
        "phases": [{"type": "linear", "from": 0.2, "to": 0.1, "steps": 2}, "constant"],
    },
}
RECIPE = {
    "optimizer": {"type": "adamw", "lr": 0.1, "weight_decay": 0.5, "betas": [0.7, 0.99]},
    "option_schedules": OPTIONS,
    "total_steps": TOTAL,
}


def by_hand(step):
    first = 0.5 + 0.4 * min(1, step / 4)
    second = 0.8 + 0.19 * (1 + math.cos(math.pi * step / TOTAL)) / 2
    eps = [0.2, 0.15][step] if step < 2 else 1e-8
    return {"weight_decay": 0.5 * (1 - step / TOTAL), "betas": (first, second), "eps": eps}


@pytest.mark.parametrize(
    ("rate", "mode"), [(None, "keep"), ("linear", "keep"), ("outside", "keep"), (None, "release")]
)
def test_the_steps_are_torchs_with_the_options_set_by_hand(rate, mode):
    params = make_params()
    twins = clones(params)
    schedule = "linear" if rate == "linear" else None
    ours = ds.build(params, RECIPE | {"schedule": schedule, "gradients": mode})
    theirs = torch.optim.AdamW(twins, lr=0.1)
    outside = rate == "outside" and ds.build_scheduler("linear", optimizer=ours, total_steps=TOTAL)
    for step in range(TOTAL):
        theirs.param_groups[0].update(by_hand(step), lr=0.1 * (1 - step / TOTAL) if rate else 0.1)
        for optimizer in (ours, theirs):
            optimizer.zero_grad()
            sum((it - step).sin().sum() for it in params_of(optimizer)).backward()
            optimizer.step()
        if outside:
            outside.step()
    torch.testing.assert_close(params, twins)
    for param, twin in zip(params, twins, strict=True):
        torch.testing.assert_close(ours.state[param]["exp_avg"], theirs.state[twin]["exp_avg"])


def test_compressed_gradients_take_the_options_of_each_step():
    params = make_params()
    twins = clones(params)
    ours = ds.build(params, RECIPE | {"gradients": "compress"})
    manual = ds.AdamW(twins, lr=0.1, gradients="compress")
    for step in range(4):
        manual.param_groups[0].update(by_hand(step))
        for optimizer in (ours, manual):
            optimizer.zero_grad()
            sum(it.sum() for it in params_of(optimizer)).backward()
            optimizer.step()
    torch.testing.assert_close(params, twins)


def test_a_momentum_may_warm_up_from_zero():
    params = make_params()
    twins = clones(params)
    options = {"momentum": {"type": "linear", "to": 0.75, "steps": 3}}
    ours, theirs = ds.SGD(params, 0.1, option_schedules=options), torch.optim.SGD(twins, 0.1)
    for step in range(5):
        theirs.param_groups[0]["momentum"] = min(0.75, step / 4)
        for optimizer in (ours, theirs):
            give_gradients(params_of(optimizer), step)
            optimizer.step()
    torch.testing.assert_close(params, twins)


def test_no_step_but_the_first_needs_a_new_kernel(monkeypatch):
    optimizer, seen, kernels = ds.build(make_params(), RECIPE), set(), Compiler.kernels

    def noting(*args, **options):
        found = kernels(*args, **options)
        seen.update(map(id, kept.setdefault(len(kept), list(found))))
        return found

    kept = {}
    monkeypatch.setattr(Compiler, "kernels", noting)
    train(optimizer, params_of(optimizer), 2)
    count = len(seen)
    train(optimizer, params_of(optimizer), TOTAL - 2)
    assert len(seen) == count > 0


@pytest.mark.filterwarnings("error:the checkpoint")
@pytest.mark.parametrize("way", ["checkpoint", "recipe", "deepcopy", "pickle"])
def test_resume_is_exact(way):
    optimizer = ds.build(make_params(), RECIPE)
    train(optimizer, params_of(optimizer), 3)
    if way in ("checkpoint", "recipe"):
        resumed = ds.build(clones(params_of(optimizer)), optimizer.recipe.to_dict())
        options = "recipe" if way == "recipe" else None
        resumed.load_state_dict(through_a_file(optimizer.state_dict()), options=options)
    else:
        resumed = (
            copy.deepcopy(optimizer) if way == "deepcopy" else pickle.loads(pickle.dumps(optimizer))
        )
    for each in (optimizer, resumed):
        train(each, params_of(each), 3)
    assert_same_optimizer(optimizer, resumed)


def test_a_resume_may_gain_or_lose_a_schedule():
    def build(decay=0.5, **options):
        return ds.AdamW(make_params(), weight_decay=decay, total_steps=TOTAL, **options)

    fading = {"option_schedules": {"weight_decay": "linear"}}
    plain, scheduled = build(), build(**fading)
    for each in (plain, scheduled):
        train(each, params_of(each), 2)
    gains, loses, lower = build(**fading), build(), build(0.25, **fading)
    gains.load_state_dict(plain.state_dict())
    lower.load_state_dict(scheduled.state_dict(), options="recipe")
    with pytest.warns(UserWarning, match=r"weight_decay 0.375 in place of 0.5"):
        loses.load_state_dict(scheduled.state_dict())
    decays = [it.param_groups[0]["weight_decay"] for it in (gains, loses, lower)]
    assert decays == [0.375, 0.375, 0.1875]


def test_late_groups_join_skips_do_not_count_and_a_reset_restarts():
    optimizer = ds.build(make_params(), RECIPE | {"nonfinite": "skip"})
    train(optimizer, params_of(optimizer), 2)
    with unchanged(optimizer):
        train(optimizer, params_of(optimizer), 1, scale=math.nan)
    optimizer.add_param_group({"params": make_params([(2,)]), "weight_decay": 2.0})
    own = {"weight_decay": {"type": "step", "period": 2, "gamma": 0.5}}
    optimizer.add_param_group({"params": make_params([(2,)]), "option_schedules": own})
    assert [it["weight_decay"] for it in optimizer.param_groups] == [0.375, 1.5, 0.25]
    assert {it["betas"] for it in optimizer.param_groups} == {optimizer.param_groups[0]["betas"]}
    optimizer.reset_state()
    assert [it["weight_decay"] for it in optimizer.param_groups] == [0.5, 2.0, 0.5]


def network():
    return nn.Sequential(nn.Embedding(9, 4), nn.Linear(4, 4), nn.LayerNorm(4), nn.Linear(4, 9))


def test_rules_have_their_own_and_what_a_rule_switched_off_stays_off():
    recipe = {
        "optimizer": "adamw",
        "option_schedules": {"weight_decay": {"type": "linear", "from": 0.04, "to": 0.4}},
        "groups": [
            {"match": {"role": "norm"}, "optimizer": {"weight_decay": 0}},
            {"match": {"role": "bias"}, "option_schedules": {"weight_decay": None}},
            {
                "match": {"role": "embedding"},
                "option_schedules": {"eps": {"type": "constant", "scale": 2}},
            },
        ],
    }
    optimizer = ds.build(network(), recipe, total_steps=TOTAL)
    found = [(it["weight_decay"], it["eps"]) for it in optimizer.param_groups]
    assert found == [(0.04, 1e-8), (0, 1e-8), (0.01, 1e-8), (0.04, 2e-8)]
    assert "weight_decay: linear (from 0.04, to 0.4)" in optimizer.explain().groups[0].schedule
    assert ds.Recipe.load(ds.Recipe.load(recipe).to_dict()) == ds.Recipe.load(recipe)
    jsonschema.validate(recipe, ds.json_schema())
    recipe["groups"][0]["optimizer"]["weight_decay"] = 0.2
    with pytest.warns(UserWarning, match=r"replaces a group's own 0.2"):
        ds.build(network(), recipe, total_steps=TOTAL)


def test_muon_and_its_fallback_each_take_the_options_that_they_have():
    options = {
        "momentum": {"type": "linear", "from": 0.75, "to": 0.95},
        "ns_steps": {"type": "linear", "to": 1},
        "betas[0]": {"type": "linear", "from": 0.5, "to": 0.9},
    }
    optimizer = ds.Muon(network(), option_schedules=options, total_steps=4)
    train(optimizer, params_of(optimizer), 2)
    muon, fallback = optimizer.param_groups
    assert (muon["momentum"], muon["ns_steps"], fallback["betas"][0]) == pytest.approx(
        (0.85, 3, 0.7)
    )
    assert "betas" not in muon
    assert "momentum" not in fallback


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"amsgrad": "linear"}, "amsgrad: is False, and only a number"),
        ({"betas": "linear"}, r"name one, as betas\[0\]"),
        ({"betas[2]": "linear"}, "unknown option"),
        ({"weight_dekay": "linear"}, "Did you mean 'weight_decay'"),
        ({"lr": "linear"}, "under the key 'schedule'"),
        ({"state_bits": "linear"}, "how the state is stored"),
        ({"type": "linear"}, "a schedule by option"),
        ({"eps": 3}, "a schedule's name or a mapping"),
        ({"eps": {"type": "linear", "to": "far"}}, "eps.to: got 'far'"),
        ({"eps": {"type": "linear", "to": 1, "end": 0}}, "eps.end: cannot be combined with 'to'"),
        ({"eps": {"type": "linear", "min_lr": 1}}, "give the final value as 'to'"),
        ({"eps": {"type": "step", "period": 2, "to": 1}}, "needs the type linear"),
        ({"eps": {"type": "linear", "plateau": {}}}, "cannot have a plateau"),
        ({"betas[0]": {"type": "linear", "to": 1}}, r"betas\[0\]: gives 1 at step 8, .*< 1"),
        ({"eps": {"type": "linear", "to": -1}}, "at step 1, but eps must be a number >= 0"),
    ],
)
def test_mistakes_are_refused_at_the_start(options, message):
    with pytest.raises(ds.ConfigError, match=message):
        ds.AdamW(make_params(), option_schedules=options, total_steps=TOTAL)


def test_conflicts_are_refused():
    options = {"option_schedules": {"momentum": "linear"}, "total_steps": TOTAL}
    with pytest.raises(ds.ConfigError, match=r"gives 0.0 at step 8, which is refused.*nesterov"):
        ds.SGD(make_params(), momentum=0.9, nesterov=True, **options)
    with pytest.raises(ds.ConfigError, match="cycled by the rate's schedule"):
        ds.SGD(make_params(), schedule={"type": "one_cycle", "momentum": (0.8, 0.9)}, **options)
    with pytest.warns(UserWarning, match="momentum: does nothing"):
        ds.SGD(make_params(), **options)


def test_an_edit_is_refused_and_an_edit_of_the_base_is_taken():
    optimizer = ds.build(make_params(), RECIPE)
    group = optimizer.param_groups[0]
    group["weight_decay"] = 0.3
    with unchanged(optimizer), pytest.raises(ds.ConfigError, match="set initial_weight_decay"):
        optimizer.step()
    group.update(weight_decay=0.5, initial_weight_decay=2)
    train(optimizer, params_of(optimizer), 1)
    assert group["weight_decay"] == 1.75


def test_check_finds_a_value_out_of_range_without_a_model(tmp_path):
    path = tmp_path / "recipe.yaml"
    path.write_text("optimizer: adamw\noption_schedules:\n  betas[0]: {type: linear, to: 1.5}\n")
    result = CliRunner().invoke(main, ["check", str(path)])
    assert result.exit_code
    assert "but betas must be" in result.output
