"""NorMuon against pytorch_optimizer's, with that one's products in float64."""

from functools import partial

import pytest
import pytorch_optimizer
import torch
from pytorch_optimizer.optimizer.muon import normuon

import downslope as ds

from support.helpers import make_params, train

SHAPES = [(20, 6), (6, 20), (20, 6), (8, 3, 2), (5,)]
ADAMW = {"adamw_lr": 0.01, "adamw_betas": (0.8, 0.9), "adamw_wd": 0.1, "adamw_eps": 1e-3}


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"lr": 0.1, "momentum": 0.8, "beta2": 0.5, "weight_decay": 0.1, "eps": 0.1},
        {"nesterov": False, "ns_steps": 3, "maximize": True},
        {"update_scale": "match_rms"},
        {"use_adjusted_lr": True, "ns_steps": 2, "ns_coeffs": [(4, -6, 2.9), (3, -3.2, 1.2)]},
    ],
)
def test_it_matches_pytorch_optimizers(monkeypatch, options):
    exact = partial(normuon.zero_power_via_newton_schulz_5, dtype=torch.float64)
    monkeypatch.setattr(normuon, "zero_power_via_newton_schulz_5", exact)
    runs = []
    for kind in (ds.NorMuon, pytorch_optimizer.NorMuon):
        params = make_params(SHAPES, torch.float64)
        groups = [
            {"params": params[:-1], "use_muon": True},
            {"params": params[-1:], "use_muon": False},
        ]
        optimizer = kind(
            params if kind is ds.NorMuon else groups, **options, **ADAMW, foreach=False
        )
        train(optimizer, params, 12)
        states = [{k: v for k, v in optimizer.state[p].items() if k != "step"} for p in params]
        runs.append((params, states))
    torch.testing.assert_close(*runs, rtol=1e-9, atol=1e-11)


def test_rows_and_matrices_without_a_gradient_stay():
    params = make_params([(6, 4), (6, 4)])
    before = [it.detach().clone() for it in params]
    params[0].grad, params[1].grad = torch.zeros(6, 4), torch.ones(6, 4).tril(-1)
    ds.NorMuon(params).step()
    assert torch.equal(params[0], before[0])
    assert (params[1] != before[1]).any(1).tolist() == [False, *5 * [True]]
    assert params[1].isfinite().all()


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"update_scale": "match_rms", "adjust_lr_fn": "sqrt_max"}, "update_scale.*only one"),
        ({"ns_coeffs": "polar_express"}, "ns_coeffs.*list the triples"),
        ({"ns_coeffs": (3, -3, 1), "ns_coefficients": "polar_express"}, "give only one"),
        ({"adamw_lr": 0.1, "fallback": "lion"}, "adamw_lr.*give only one"),
        ({"weight_decouple": False}, "weight_decouple"),
    ],
)
def test_what_it_refuses(options, words):
    with pytest.raises(ds.ConfigError, match=words):
        ds.NorMuon(make_params(SHAPES), **options)


def test_use_muon_warns_on_another_algorithm_of_matrices():
    groups = [{"params": make_params(SHAPES[:1]), "use_muon": True}]
    ds.build(groups, "normuon")
    with pytest.warns(UserWarning, match="use_muon.*the group uses kl_shampoo"):
        ds.build(groups, "kl_shampoo")
