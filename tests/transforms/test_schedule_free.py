"""Evaluation weights, and checkpoints in either mode."""

import warnings

import pytest
import torch

import downslope as ds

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

RECIPE = {"type": "schedule_free_adamw", "lr": 0.05}


def trained():
    params = make_params()
    optimizer = ds.build(params, RECIPE)
    train(optimizer, params[:2], 9)
    return optimizer, params


@pytest.mark.parametrize("name", ["adamw", "radam", "sgd"])
def test_evaluation_weights_are_the_references(backend, name):
    runs, recipe = [make_params(), make_params()], RECIPE | {"type": f"schedule_free_{name}"}
    optimizers = ds.build(runs[0], recipe | {"backend": backend}), reference(runs[1], recipe)
    for optimizer, params in zip(optimizers, runs, strict=True):
        train(optimizer, params, 20)
        optimizer.eval()
        optimizer.eval()
    torch.testing.assert_close(*runs)


def test_a_look_at_the_evaluation_weights_leaves_no_trace():
    optimizer, params = trained()
    before = clones(params)
    with unchanged(optimizer), torch.inference_mode(), optimizer.eval_weights():
        with optimizer.eval_weights():
            pass
        assert not torch.equal(params[0], before[0])
        with pytest.raises(ds.StepError, match=r"train\(\)"):
            optimizer.step()


def test_a_checkpoint_in_evaluation_mode_resumes_exactly():
    optimizer, params = trained()
    with optimizer.eval_weights():
        resumed = ds.build(clones(params), RECIPE)
        resumed.load_state_dict(through_a_file(optimizer.state_dict()))
    resumed.train()
    for each in (optimizer, resumed):
        train(each, params_of(each), 5)
    assert_same_optimizer(optimizer, resumed)


def test_without_the_weights_set_aside_the_formula_serves():
    optimizer, params = trained()
    before = clones(params)
    optimizer.eval()
    del optimizer.state[params[0]]["train_weights"]
    with pytest.warns(UserWarning, match="not exact"):
        optimizer.train()
    torch.testing.assert_close(params, before)


def test_a_rate_that_overflows_the_average_is_refused():
    params = make_params()
    with pytest.raises(ds.ConfigError, match="lower its rate"):
        train(ds.ScheduleFreeAdamW(params, lr=1e200), params, 1)
    assert_equal(params, make_params())


def test_modes_are_harmless_elsewhere():
    params = make_params()
    optimizer = ds.AdamW(params)
    train(optimizer, params, 2)
    before = clones(params)
    optimizer.eval()
    assert_equal(params, before)
    train(optimizer, params, 1)
    assert optimizer.state[params[0]]["step"] == 3


def test_a_state_dict_from_evaluation_mode_outlives_it():
    optimizer, _ = trained()
    with optimizer.eval_weights():
        checkpoint = optimizer.state_dict()
    assert "train_weights" in checkpoint["state"][0]


@pytest.mark.parametrize("recipe", [RECIPE, {"type": "adamw", "ema": 0.9}])
def test_train_warns_before_it_undoes_a_load(recipe):
    params = make_params()
    optimizer = ds.build(params, recipe)
    train(optimizer, params, 3)
    optimizer.eval()
    saved = through_a_file(optimizer.state_dict())
    params[1].detach().zero_()
    with pytest.warns(UserWarning, match=r"params\[1\] was loaded or edited after eval"):
        optimizer.train()

    optimizer.eval()
    params[1].detach().zero_()
    optimizer.load_state_dict(saved)
    with warnings.catch_warnings(action="error"):  # Both were loaded, as in a resume.
        optimizer.train()
