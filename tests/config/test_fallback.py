"""How Muon shares parameters and options with its fallback."""

import pytest
import torch
from torch import nn

import downslope as ds
from downslope.tools.cli.rates import rates
from downslope.tools.compare.sweep import scaled

from support.helpers import assert_equal, clones, make_params, params_of, train
from support.routing import held, model

MATCHED = {"adjust_lr_fn": "match_rms_adamw"}


def rule(options, **match):
    return [{"match": match, "optimizer": options}]


@pytest.mark.parametrize(
    "says",
    [
        {"optimizer": {"state_bits": 32}},
        {"optimizer": {"betas": [0.5, 0.6]}},
        {"lr_scale": 2},
        {"name": "tables"},
        {"schedule": "constant"},
        {"optimizer": {"weight_decay": 0}, "combine": True},
    ],
)
def test_a_rule_without_a_type_leaves_the_embedding_with_the_fallback(says):
    groups = [{"match": {"role": "embedding"}, **says}]
    optimizer = ds.Muon(model(), lr=0.02, state_bits=8, fallback={"lr": 0.003}, groups=groups)
    stated = says.get("optimizer", {})
    assert held(optimizer, "type", "lr", "state_bits", "betas")["0.weight"] == (
        "adamw",
        0.003 * says.get("lr_scale", 1),
        stated.get("state_bits", 8),
        tuple(stated.get("betas", (0.9, 0.999))),
    )


def test_muons_own_options_are_refused_for_what_falls_back_unless_the_type_is_stated():
    with pytest.raises(ds.ConfigError, match=r"groups\[0\].optimizer.momentum.*fallback, adamw"):
        ds.Muon(model(), groups=rule({"momentum": 0.5}, role="head"))
    optimizer = ds.Muon(model(), groups=rule({"type": "muon", "momentum": 0.5}, role="head"))
    assert held(optimizer, "type", "momentum")["3.weight"] == ("muon", 0.5)


def test_a_fallback_without_a_type_adds_to_the_main_one():
    groups = rule({"fallback": {"weight_decay": 0.5}}, name="1.*")
    optimizer = ds.Muon(model(), fallback={"type": "lion", "lr": 2e-4}, groups=groups)
    assert held(optimizer, "type", "lr", "weight_decay")["1.bias"] == ("lion", 2e-4, 0.5)
    assert optimizer.recipe.to_dict()["groups"] == groups


def test_a_matched_rate_and_decay_are_the_fallbacks_too():
    ours, theirs = model(), model()
    train(ds.Muon(ours, lr=1e-5, weight_decay=0, **MATCHED), [ours[0].weight], 3)
    train(torch.optim.AdamW(theirs.parameters(), 1e-5, weight_decay=0), [theirs[0].weight], 3)
    torch.testing.assert_close(ours[0].weight, theirs[0].weight, rtol=0, atol=1e-6)

    groups = rule({"lr": 0.5}, name="1.*")
    optimizer = ds.Muon(model(), lr=1e-5, fallback={"weight_decay": 0.3}, groups=groups, **MATCHED)
    found = held(optimizer, "lr", "weight_decay")
    assert (found["0.weight"], found["1.bias"]) == ((1e-5, 0.3), (0.5, 0.3))


@pytest.mark.parametrize(
    "options",
    [
        {"lr": 1e-5},
        {"lr": 1e-5, "fallback": {"weight_decay": 0}},
        {"lr": 1e-5, "fallback": "lion", **MATCHED},
        {"lr": 0.02, "fallback": {"lr": 0.003}, "groups": rule({"lr": 1e-5}, name="1.*")},
    ],
)
def test_a_fallback_that_is_faster_unasked_is_warned_about(options):
    with pytest.warns(UserWarning, match=r"muon has lr=1e-05, but its fallback.*lr=0\.00") as seen:
        ds.Muon(model(), **options)
    assert len(seen) == 1


def test_a_stated_fallback_rate_needs_no_warning():
    assert held(ds.Muon(model(), lr=1e-5, fallback={"lr": 0.1}), "lr")["1.bias"] == (0.1,)


@pytest.mark.parametrize("way", ["group", "group under a rule", "rule", "main"])
def test_a_rate_of_zero_freezes_the_vectors_too(way):
    layer, fallback = nn.Linear(4, 4), {"lr": 0.1}
    group = [{"params": layer, "lr": 0}]
    params, options = {
        "group": (group, {"fallback": fallback}),
        "group under a rule": (group, {"groups": rule({"weight_decay": 0.5}, role="bias")}),
        "rule": (layer, {"fallback": fallback, "groups": rule({"lr": 0}, name="*")}),
        "main": (layer, {"lr": 0}),
    }[way]
    optimizer = ds.Muon(params, **options)
    before = clones(params_of(optimizer))
    assert_equal(train(optimizer, params_of(optimizer), 2), before)


def test_no_decay_for_a_group_holds_for_its_vectors():
    optimizer = ds.Muon([{"params": model(), "weight_decay": 0}])
    assert set(held(optimizer, "weight_decay").values()) == {(0,)}


def test_muons_rate_for_a_group_is_not_given_to_the_vectors_that_a_rule_leaves():
    groups = rule({"momentum": 0.5}, ndim=2)
    optimizer = ds.Muon([{"params": model(), "lr": 0.02}], groups=groups)
    assert held(optimizer, "lr")["1.bias"] == (1e-3,)


def test_muon_says_when_it_has_nothing_to_train():
    frozen = model()
    frozen[1].weight.requires_grad_(False)
    for make in (
        lambda: ds.Muon(make_params([(3,), (4,)]), lr=1e-5),
        lambda: ds.Muon(frozen),
        lambda: ds.AdamW(model(), groups=rule("muon", role="bias")),
        lambda: ds.AdamW(model()).add_param_group({"params": make_params([(3,)]), "type": "muon"}),
    ):
        with pytest.warns(UserWarning, match="muon has no hidden matrix.*adamw.*at lr=0.001"):
            make()


def test_a_bare_matrix_of_a_vocabularys_size_is_warned_about():
    def bare(*shapes):
        return [torch.empty(shape, requires_grad=True) for shape in shapes]

    with pytest.warns(UserWarning, match=r"muon updates a matrix of shape \(32000, 8\)"):
        ds.Muon(bare((32000, 8), (8, 8)))
    ds.Muon(bare((32000, 8)), fallback=None)
    ds.Muon(bare((11008, 8), (8, 11008)))  # An MLP.
    ds.Muon(bare(*3 * [(11008, 8)]))  # Adapters.


def test_the_plot_and_the_sweep_follow_scales_and_inherited_rates():
    groups = [
        {"match": {"name": "1.*"}, "optimizer": {"lr": 0.5}, "lr_scale": 4},
        {"match": {"role": "norm"}, "optimizer": {"betas": [0.5, 0.6], "lr": 0.125}},
    ]
    recipe = ds.Recipe.load({"type": "muon", "lr": 0.25, **MATCHED, "groups": groups})
    assert list(rates(recipe, [0]).values()) == [[0.25], [0.25], [2], [2], [0.125]]
    once, twice = (held(ds.build(model(), it), "lr") for it in (recipe, scaled(recipe, 2)))
    assert twice == {name: (2 * rate,) for name, (rate,) in once.items()}
