"""LBFGS is torch's, behind our options and checkpoints."""

import copy

import pytest
import torch
from torch.optim.optimizer import register_optimizer_step_post_hook

import downslope as ds

from support.helpers import assert_equal, clones, make_params, params_of, through_a_file, unchanged


def descend(optimizer, steps):
    params = params_of(optimizer)

    def closure():
        optimizer.zero_grad()
        loss = sum((p.cumsum(0) - 1).square().sum() + p.pow(4).sum() for p in params) / 100
        loss.backward()
        return loss

    for _ in range(steps):
        optimizer.step(closure)
    return params


CHANGES = {
    "lr": 0.3,
    "max_iter": 3,
    "max_eval": 2,
    "tolerance_grad": 0.05,
    "tolerance_change": 0.05,
    "history_size": 2,
    "line_search_fn": "strong_wolfe",
}


def test_the_default_that_newer_torch_states_is_taken():
    ours = descend(ds.LBFGS(make_params(), maximize=False), 2)
    assert_equal(ours, descend(torch.optim.LBFGS(make_params()), 2))


@pytest.mark.parametrize("option", ds.build(make_params(), "lbfgs").defaults)
def test_each_option_acts_as_in_torch(option):
    options = {option: CHANGES[option]}
    ours = descend(ds.build(make_params(), {"type": "lbfgs", **options}), 2)
    assert_equal(ours, descend(torch.optim.LBFGS(make_params(), **options), 2))
    assert not torch.equal(ours[0], descend(ds.LBFGS(make_params()), 2)[0])


@pytest.mark.parametrize("library", [ds, torch.optim])
def test_resume_is_exact(library):
    first = library.LBFGS(make_params(), max_iter=3)
    resumed = ds.LBFGS(clones(descend(first, 2)))
    resumed.load_state_dict(through_a_file(first.state_dict()))
    copied = copy.deepcopy(resumed)
    expected = descend(first, 2)
    assert_equal(descend(resumed, 2), expected)
    assert_equal(descend(copied, 2), expected)


def test_another_models_checkpoint_is_refused():
    first, other = ds.LBFGS(make_params([(4,)])), ds.LBFGS(make_params([(5,)]))
    descend(first, 1)
    with unchanged(other), pytest.raises(ds.CheckpointError, match="5 values"):
        other.load_state_dict(first.state_dict())


def test_hooks_run_once_and_a_closure_is_needed():
    optimizer, calls = ds.LBFGS(make_params()), []
    with register_optimizer_step_post_hook(lambda *_: calls.append(1)):
        descend(optimizer, 1)
    assert calls == [1]
    with pytest.raises(ds.StepError, match="closure"):
        optimizer.step()


@pytest.mark.parametrize(
    "extra",
    [
        {"clip": {"value": 1}},
        {"weight_decay": 0.1},
        {"maximize": True},
        {"nonfinite": "skip"},
        {"backend": "cpu"},
        {"percentile_clipping": 5},
        {"groups": [{"match": {"ndim": 1}, "optimizer": "sgd"}]},
    ],
)
def test_what_cannot_apply_is_refused(extra):
    with pytest.raises(ds.ConfigError, match=f"{next(iter(extra))}: does not apply to lbfgs"):
        ds.build(make_params(), {"type": "lbfgs", **extra})


@pytest.mark.parametrize("types", [("lbfgs", "lbfgs"), ("lbfgs", "sgd"), ("sgd", "lbfgs")])
def test_it_does_not_mix(types):
    with pytest.raises(ds.ConfigError, match="single group"):
        ds.build([{"params": make_params(), "type": name} for name in types], types[0])


def test_negative_tolerances_turn_the_early_stops_off():
    options = {"tolerance_grad": -1, "tolerance_change": -1, "max_iter": 3}
    ours = descend(ds.LBFGS(make_params(), **options), 2)
    assert_equal(ours, descend(torch.optim.LBFGS(make_params(), **options), 2))


def test_a_resumed_run_saves_the_same_groups():
    first, second = ds.LBFGS(make_params(), max_iter=3), ds.LBFGS(make_params(), max_iter=3)
    descend(first, 1)
    second.load_state_dict(first.state_dict())
    assert "started_with" not in first.state_dict()["param_groups"][0]
    assert first.state_dict()["param_groups"] == second.state_dict()["param_groups"]
