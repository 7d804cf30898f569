"""`cautious`, `cautious_decay` and `update_clip`, against their formulas in float64."""

import copy
import itertools
import pickle

import pytest
import torch

import downslope as ds
from downslope import rules
from downslope.algorithms.registry import ALGORITHMS
from downslope.rules import GlobalReduce, Pass, Scaled, Update
from downslope.testing.transforms import CHECKS

from support.helpers import (
    assert_equal,
    assert_same_optimizer,
    clones,
    give_gradients,
    make_params,
    params_of,
    train,
    unchanged,
)

ALL = {"cautious": True, "cautious_decay": True, "update_clip": 0.5}
SUBSETS = [dict(it) for n in (1, 2, 3) for it in itertools.combinations(ALL.items(), n)]


def doubles(shapes=((9, 20), (37,), (), (0, 3))):
    return make_params(shapes, torch.float64)


def transformed(u, g, options):
    if threshold := options.get("update_clip"):
        u = u / max(1, u.square().mean().sqrt() / threshold)
    if options.get("cautious"):
        mask = (u * g > 0).double()
        u = u * mask / mask.mean().clamp(min=1e-3)
    return u


def adam_step(p, g, state, t, options):
    lr, decay, coupled = options["lr"], options["weight_decay"], options["type"] == "adam"
    g = -g if options.get("maximize") else g
    g = g + decay * p if coupled else g
    state["exp_avg"] = 0.9 * state.get("exp_avg", 0) + 0.1 * g
    state["exp_avg_sq"] = 0.999 * state.get("exp_avg_sq", 0) + 0.001 * g**2
    root = (state["exp_avg_sq"] / (1 - 0.999**t)).sqrt()
    u = transformed(state["exp_avg"] / (1 - 0.9**t) / (root + 1e-8), g, options)
    decays = (u * p >= 0) if options.get("cautious_decay") else not coupled
    return p - lr * (u + decay * p * decays)


@pytest.mark.parametrize(
    "options",
    [
        *SUBSETS,
        ALL | {"maximize": True},
        ALL | {"backend": "torch"},
        {"type": "adam", "cautious": True, "update_clip": 0.5, "clip": {"value": 0.1}},
    ],
    ids=str,
)
def test_adam_follows_the_formulas(options):
    options = {"type": "adamw", "lr": 0.2, "weight_decay": 0.3} | options
    params = doubles()
    optimizer, states = ds.build(params, options), [{} for _ in params]
    expected = [param.detach().clone() for param in params]
    for t in range(1, 13):
        grads = give_gradients(params, t, scale=-1 if options.get("maximize") else 1)
        grads[1][:5] = 0
        grads = [g.clamp(-0.1, 0.1) if "clip" in options else g for g in grads]
        optimizer.step()
        expected = [adam_step(*it, t, options) for it in zip(expected, grads, states, strict=True)]
    torch.testing.assert_close(params, expected, rtol=1e-10, atol=1e-12)
    for param, state in zip(params, states, strict=True):
        torch.testing.assert_close({key: optimizer.state[param][key] for key in state}, state)


@pytest.mark.parametrize("average", ["ema", "schedule_free"])
def test_they_go_with_an_average(average):
    recipe = {"type": "lamb", "lr": 0.1, "weight_decay": 0.1} | ALL
    CHECKS[average].maths(lambda **options: ds.build(doubles(), recipe | options))


@pytest.mark.full
def test_adamw_equals_heavyballs(monkeypatch):
    heavyball = pytest.importorskip("heavyball")
    monkeypatch.setattr(heavyball.utils, "compile_mode", None)
    ours, theirs, m, v = doubles([(9, 20)]), doubles([(9, 20)]), 0, 0
    optimizer = ds.AdamW(ours, 0.2, weight_decay=0.3, cautious_decay=True)
    for t in range(1, 9):
        train(optimizer, ours, 1, t)
        (g,) = give_gradients(theirs, t)
        m, v = 0.9 * m + 0.1 * g, 0.999 * v + 0.001 * g**2
        u = m / (1 - 0.9**t) / ((v / (1 - 0.999**t)).sqrt() + 1e-8)
        heavyball.utils.update_param_([theirs[0].data], [u], 0.2, 0.3, cautious_decay=True)
    torch.testing.assert_close(ours, theirs)


@pytest.mark.parametrize(
    "recipe",
    [
        {"type": "adafactor", "lr": 0.1, "relative_step": False, "scale_parameter": False}
        | {"beta1": 0.5},
        {"type": "prodigy", "d0": 0.1},
        {"type": "lamb", "lr": 0.1},
        {"type": "lars", "lr": 0.1, "max_unorm": 0.5},
    ],
    ids=lambda recipe: recipe["type"],
)
def test_the_threshold_is_in_units_of_the_rate_wherever_a_rule_puts_that(recipe):
    params = doubles([(9, 20), (37,)])
    optimizer = ds.build(params, recipe | {"update_clip": 0.01})
    for step in range(3):
        before = clones(params)
        train(optimizer, params, 1, step)
        for old, new in zip(before, params, strict=True):
            size = (new - old).square().mean().sqrt().item()
            assert size == pytest.approx(0.01 * optimizer.last_rates[0], rel=1e-9)


def test_each_group_has_its_own_and_the_threshold_can_have_a_schedule():
    params = doubles([(5,)] * 3)
    falling = {"update_clip": {"type": "linear", "from": 0.4, "to": 0.2, "steps": 2}}
    own = [{}, {"update_clip": 0.1}, {"update_clip": 0.4, "option_schedules": falling}]
    optimizer = ds.Lion([{"params": [p], **it} for p, it in zip(params, own, strict=True)], lr=1)
    for threshold in (0.4, 0.3, 0.2):
        before = clones(params)
        train(optimizer, params, 1)
        sizes = [(new - old).abs().mean().item() for old, new in zip(before, params, strict=True)]
        assert sizes == pytest.approx([1, 0.1, threshold])


def test_extreme_values_neither_vanish_nor_overflow():
    tiny, huge, lone = params = [torch.zeros(n, requires_grad=True) for n in (2, 2, 4000)]
    tiny.grad, huge.grad = torch.tensor([1e-30, 0]), torch.tensor([3e30, -3e30])
    lone.grad = torch.eye(1, 4000)[0]
    ds.SGD(params, 1.0, cautious=True, update_clip=2.0).step()
    assert tiny.tolist() == pytest.approx([-2e-30, 0], abs=0, rel=1e-6)
    assert huge.tolist() == pytest.approx([-2, 2])
    assert lone[0] == -1000


@pytest.mark.parametrize("backend", ["cpu", "torch"])
@pytest.mark.parametrize("name", ["sgd", "adagrad"])
def test_sparse_gradients_act_as_dense_ones(name, backend):
    recipe = {"type": name, "lr": 0.1, "cautious": True, "update_clip": 0.1, "backend": backend}
    runs = [ds.build(doubles([(8, 3)]), recipe) for _ in "ab"]
    for rows in ([1, 5, 1], [], [5, 2]):
        values = doubles([(len(rows), 3)])[0].detach()
        grad = torch.sparse_coo_tensor([rows], values, (8, 3), check_invariants=True)
        for optimizer, given in zip(runs, (grad, grad.to_dense()), strict=True):
            params_of(optimizer)[0].grad = given
            optimizer.step()
    torch.testing.assert_close(*map(params_of, runs))


@pytest.mark.parametrize("name", ["cautious", "update_clip"])
def test_flat_shards_are_refused_also_after_an_edit(name, monkeypatch):
    for module in ("entries", "engine.binding"):
        monkeypatch.setattr(f"downslope.{module}.is_flat", lambda param: True)
    params = doubles([(5,)])
    optimizer = ds.AdamW(params, cautious_decay=True)
    train(optimizer, params, 2)
    optimizer.param_groups[0][name] = ALL[name]
    before = clones(params)
    with pytest.raises(ds.StepError, match=f"flat shard.*, but {name} needs"):
        optimizer.step()
    assert_equal(params, before)


def test_cautious_decay_is_refused_on_an_l2_penalty():
    model = torch.nn.Linear(3, 3)
    inherited = {"type": "muon", "lr": 0.1, "fallback": {"type": "sgd", "weight_decay": 0.1}}
    for recipe in ({"type": "sgd"}, {"type": "lamb", "adam_w_mode": False}, inherited):
        with pytest.raises(ds.ConfigError, match=r"cautious_decay: .* L2 penalty"):
            ds.build(model, recipe | {"cautious_decay": True})
    optimizer = ds.build(model, inherited | {"fallback": "sgd", "cautious_decay": True})
    train(optimizer, params_of(optimizer), 1)
    optimizer.param_groups[1]["weight_decay"] = 0.1
    with pytest.raises(ds.ConfigError, match="L2 penalty"):
        optimizer.step()


def test_cautious_decay_warns_if_nothing_decays():
    a, b, *_ = doubles()
    ds.AdamW([{"params": [a]}, {"params": [b], "weight_decay": 0}], cautious_decay=True)
    with pytest.warns(UserWarning, match="cautious_decay does nothing"):
        ds.Lion([a], cautious_decay=True)


def test_a_fallback_and_a_rule_of_another_type_inherit_them():
    model = torch.nn.Sequential(*(torch.nn.Linear(3, 3) for _ in range(3)))
    rule = {"match": {"name": "0.*"}, "optimizer": {"type": "lion", "cautious": False}}
    optimizer = ds.build(model, {"type": "muon", "groups": [rule]} | ALL)
    found = {it["type"]: {key: it[key] for key in ALL} for it in optimizer.param_groups}
    assert found == {"muon": ALL, "adamw": ALL, "lion": ALL | {"cautious": False}}


def test_explain_says_where_each_is_on():
    a, b, *_ = doubles()
    groups = [{"params": [a], "name": "a", "update_clip": 0.5, "ema": {"decay": 0.9}}]
    groups.append({"params": [b]})
    summary = ds.AdamW(groups, cautious=True).explain().summary
    assert "\ncautious: all groups\nupdate_clip 0.5: a\nema (decay 0.9, " in summary


def test_lbfgs_refuses_them():
    for name, value in ALL.items():
        with pytest.raises(ds.ConfigError, match=f"{name}: does not apply to lbfgs"):
            ds.build(doubles(), {"type": "lbfgs", name: value})


def test_a_key_like_one_of_theirs_stays_the_programs_own():
    with pytest.warns(UserWarning, match="caution: is not an option.*cautious"):
        assert ds.AdamW([{"params": doubles(), "caution": True}]).param_groups[0]["caution"]


def test_checkpoints_have_only_those_that_were_given():
    plain, cautious = (ds.AdamW(doubles(), **it) for it in ({}, {"cautious": True}))
    assert not ALL.keys() & plain.state_dict()["param_groups"][0].keys()
    cautious.load_state_dict(plain.state_dict())
    assert cautious.param_groups[0]["cautious"]
    plain.load_state_dict(cautious.state_dict(), options="recipe")
    assert not plain.param_groups[0]["cautious"]
    with pytest.warns(UserWarning, match="cautious True in place of False"):
        ds.AdamW(doubles()).load_state_dict(cautious.state_dict())


def test_a_pickle_from_before_them_loads():
    optimizer = ds.AdamW(doubles())
    twin = copy.deepcopy(optimizer)
    for name in ALL:
        del vars(twin.recipe.optimizer.options)[name]
    twin = pickle.loads(pickle.dumps(twin))
    assert twin.recipe.optimizer.options == optimizer.recipe.optimizer.options
    for it in (optimizer, twin):
        train(it, params_of(it), 2)
    assert_same_optimizer(optimizer, twin)


class Decaying(rules.Options):
    lr: float = 0.1
    weight_decay: float = 0.5


@pytest.fixture
def outside():
    def make(stages, options=Decaying, joint=False, **recipe):
        members = {"name": "odd", "options": options, "slots": lambda *_: {}, "joint": joint}
        ds.register_optimizer(
            type("Odd", (rules.Algorithm,), members | {"stages": lambda *_: stages})
        )
        return ds.build(doubles(), {"type": "odd", **recipe})

    yield make
    ALGORITHMS.pop("odd", None)


def trained(optimizer):
    return train(optimizer, params_of(optimizer), 3)


def shifted(state, hp):
    return state.g + 0.3


def test_the_sign_of_the_rate_and_a_rules_own_sums_change_nothing(outside):
    def count(state, hp):
        state.total("n", state.g * 0 + 1)

    def reversed_twice(state, hp):
        state.total("n", state.g)
        return Scaled(-shifted(state, hp) * (hp.n / state.numel), -hp.lr, decay_lr=hp.lr)

    expected = trained(outside([Update(shifted)], **ALL))
    odd = outside([Pass(count), Update(reversed_twice)], **ALL)
    torch.testing.assert_close(trained(odd), expected)


@pytest.mark.parametrize("name", ALL)
def test_an_algorithm_that_assigns_the_weights_itself_is_refused(outside, name):
    def assign(state, hp):
        state.p = state.p - state.g * hp.lr

    optimizer = outside([Pass(assign)], **{name: ALL[name]})
    with unchanged(optimizer), pytest.raises(ds.ConfigError, match=f"{name}: odd assigns the"):
        trained(optimizer)


def test_an_algorithm_keeps_its_own_options_of_these_names(outside):
    class Own(Decaying):
        cautious: bool = True
        cautious_decay: str = "yes"
        update_clip: float = 0.3

    def rule(state, hp):
        return state.g + hp.update_clip if hp.cautious else state.g

    own = outside([Update(rule)], Own)
    assert own.param_groups[0]["cautious_decay"] == "yes"
    assert_equal(trained(own), trained(outside([Update(shifted)])))


def test_cautious_decay_needs_an_algorithm_with_a_decay(outside):
    class Bare(rules.Options):
        lr: float = 0.1

    with pytest.raises(ds.ConfigError, match="weight_decay, which odd lacks"):
        outside([Update(shifted)], Bare, cautious_decay=True)


def test_a_mask_after_a_global_reduce_holds_the_gradients_and_says_so(outside):
    stages = [GlobalReduce(lambda steps: None), Update(shifted)]
    with pytest.warns(UserWarning, match="saves no memory for odd.*turn cautious off"):
        outside(stages, joint=True, cautious=True, gradients="release")
