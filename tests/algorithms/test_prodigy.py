"""What Prodigy does between groups, and what it shows."""

import pytest
import torch

import downslope as ds

from support.helpers import assert_equal, clones, make_params, train


def test_rates_of_groups_are_multipliers_on_one_estimate():
    params = make_params([(20, 7)], torch.float64)
    params += clones(params)
    start = clones(params)
    optimizer = ds.Prodigy([{"params": params[:1]}, {"params": params[1:], "lr": 0.25}])
    for _ in range(20):
        d = optimizer.param_groups[0]["d"]
        for param in params:
            param.grad = start[0].detach().clone()
        optimizer.step()
    first, second = optimizer.param_groups
    assert first["d"] == second["d"] > 1e-4
    assert (first["effective_lr"], second["effective_lr"]) == (d, 0.25 * d)
    torch.testing.assert_close(params[1] - start[1], 0.25 * (params[0] - start[0]))


def test_two_groups_at_one_rate_equal_one_group():
    one, two = make_params(dtype=torch.float64), make_params(dtype=torch.float64)
    train(ds.Prodigy(one), one, 30)
    train(ds.Prodigy([{"params": two[:1]}, {"params": two[1:]}]), two, 30)
    torch.testing.assert_close(one, two)


def test_an_estimate_per_group_equals_separate_optimizers():
    ours, theirs = make_params(), make_params()
    together = ds.Prodigy([{"params": ours[:1]}, {"params": ours[1:]}], shared_estimate=False)
    apart = [ds.Prodigy(theirs[:1]), ds.Prodigy(theirs[1:])]
    apart[0].register_step_post_hook(lambda *_: apart[1].step())
    assert_equal(train(together, ours, 20), train(apart[0], theirs, 20))
    assert together.param_groups[0]["d"] != together.param_groups[1]["d"]


def test_a_new_group_joins_the_estimate():
    params = make_params()
    optimizer = ds.Prodigy(params[:2])
    train(optimizer, params, 20)
    d = optimizer.param_groups[0]["d"]
    optimizer.add_param_group({"params": params[2:]})
    train(optimizer, params, 1)
    assert optimizer.param_groups[1]["effective_lr"] == d > 1e-5


def test_a_joint_stage_must_be_declared(monkeypatch):
    monkeypatch.setattr("downslope.algorithms.prodigy.Prodigy.joint", False)
    params = make_params()
    with pytest.raises(TypeError, match="set joint = True"):
        train(ds.Prodigy(params), params, 1)


def test_zero_gradients_move_nothing():
    params = make_params()
    start, optimizer = clones(params), ds.Prodigy(params, weight_decay=0.5, d0=0.1)
    assert_equal(train(optimizer, params, 3, scale=0.0), start)
    assert optimizer.param_groups[0]["k"] == 0


def test_groups_that_share_an_estimate_must_agree_on_it():
    params = make_params()
    optimizer = ds.Prodigy([{"params": params[:1]}, {"params": params[1:], "d_coef": 2}])
    with pytest.raises(ds.ConfigError, match=r"d_coef.*shared_estimate"):
        train(optimizer, params, 1)
    assert not optimizer.state


def test_other_spelling_and_frozen_estimate():
    assert ds.Prodigy(make_params(), initial_d=1e-4).param_groups[0]["d"] == 1e-4
    with pytest.warns(UserWarning, match="growth_rate"):
        ds.Prodigy(make_params(), growth_rate=1.0)


def test_a_slice_p_that_would_overflow_an_index_is_refused():
    with pytest.raises(ds.ConfigError, match="slice_p"):
        ds.Prodigy([torch.ones(4, requires_grad=True)], slice_p=2**63)
