"""bfloat16 and float16 weights."""

import math
from functools import partial

import pytest
import torch

import downslope as ds
from benchmarks.drift import distance_moved

from support.helpers import assert_equal, clones, make_params, train

HALVES = pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
KEEPING = pytest.mark.parametrize("rounding", ["stochastic", "kahan", "master"])


def every_value(dtype):
    return torch.arange(-(2**15), 2**15).short().view(dtype)


def stepped(weights, grad, rounding, backend):
    param = torch.nn.Parameter(weights.clone())
    param.grad_dtype, param.grad = None, None
    param.grad = grad
    ds.SGD([param], lr=1, rounding=rounding, backend=backend).step()
    return param.detach()


@HALVES
def test_nearest_is_torchs_rounding_of_a_float32_update(dtype, backend):
    weights = every_value(dtype)
    weights = weights[weights.isfinite()]
    for share in (torch.randn(len(weights)), torch.tensor(0.5)):
        grad = weights.float() * share * torch.finfo(dtype).eps
        grad[:3] = torch.tensor([math.nan, math.inf, -3e38])
        assert_equal(stepped(weights, grad, "nearest", backend), (weights.float() - grad).to(dtype))


@HALVES
@KEEPING
def test_a_zero_update_changes_no_value(dtype, rounding, backend):
    weights = every_value(dtype)
    weights = weights[~weights.isinf()]
    assert_equal(stepped(weights, torch.zeros(len(weights)), rounding, backend), weights)


@HALVES
@pytest.mark.parametrize("target", [1.0001, -0.9999, 3.3e-7, -6.09e-5, 777.7])
def test_stochastic_rounding_picks_a_neighbour_with_the_right_odds(dtype, target):
    count = 200_000
    values = stepped(
        torch.zeros(count, dtype=dtype), torch.full((count,), -target), "stochastic", "cpu"
    )
    low, high = values.unique()
    assert abs(int(low.view(torch.int16)) - int(high.view(torch.int16))) == 1
    assert abs(values.double().mean() - target) < 0.005 * float(high - low)


def test_small_steps_add_up():
    full = distance_moved(torch.optim.AdamW, torch.float32)
    for rounding in ("stochastic", "kahan", "master"):
        moved = distance_moved(partial(ds.AdamW, rounding=rounding), torch.bfloat16)
        assert moved == pytest.approx(full, rel=0.03)


@HALVES
@KEEPING
def test_weight_decay_survives(dtype, rounding):
    param = torch.nn.Parameter((1 + torch.rand(100_000)).to(dtype))
    optimizer, start = (
        ds.AdamW([param], lr=1e-3, weight_decay=0.01, rounding=rounding),
        param.double().sum(),
    )
    param.grad = torch.zeros_like(param)
    for _ in range(500):
        optimizer.step()
    (kept,) = optimizer.master_weights().values()
    assert 1 - (kept.double().sum() / start).item() == pytest.approx(
        1 - (1 - 1e-5) ** 500, rel=0.02
    )


@HALVES
def test_master_weights_are_a_float32_run_and_can_be_exported(dtype):
    model = torch.nn.Linear(30, 20).to(dtype)
    twins = clones(param.float() for param in model.parameters())
    optimizer, full = ds.AdamW(model, rounding="master"), ds.AdamW(twins)
    for _ in range(10):
        for param, twin in zip(model.parameters(), twins, strict=True):
            param.grad_dtype = torch.float32
            param.grad = twin.grad = torch.randn_like(twin)
        optimizer.step()
        full.step()
    assert_equal(optimizer.master_weights(), {"weight": twins[0].data, "bias": twins[1].data})
    assert_equal(model.weight, twins[0].to(dtype))


@pytest.mark.parametrize("rounding", ["kahan", "master"])
def test_an_edit_of_the_weights_wins_over_what_is_kept(rounding):
    params = make_params([(500,)], torch.bfloat16)
    optimizer = ds.SGD(params, rounding=rounding)
    train(optimizer, params, 3)
    params[0].data.zero_()
    assert not train(optimizer, params, 1, scale=0)[0].any()


def test_the_default_rounding_follows_the_dtype():
    params = make_params([(4,)], torch.bfloat16) + make_params([(4,)], torch.float16)
    rows = ds.AdamW(params).explain().rows
    assert [row.storage.split()[-1] for row in rows] == ["stochastic", "master"]


def test_muon_without_nesterov_keeps_its_buffer():
    (param,) = make_params([(16, 16)], torch.bfloat16)
    optimizer = ds.Muon(
        [param], nesterov=False, precision="bfloat16", state_bits=16, min_quantized_size=0
    )
    train(optimizer, [param], 1)
    buffer = optimizer.state[param]["momentum_buffer"]
    torch.testing.assert_close(buffer.float(), 0.05 * param.grad.float(), rtol=2**-7, atol=0)


@KEEPING
def test_evaluation_weights_leave_what_is_kept_alone(rounding):
    runs = [make_params(dtype=torch.bfloat16) for _ in range(2)]
    for params, looks in zip(runs, (True, False), strict=True):
        optimizer = ds.ScheduleFreeAdamW(params, lr=0.05, rounding=rounding)
        before = clones(train(optimizer, params, 9))
        if looks:
            with optimizer.eval_weights():
                assert not torch.equal(params[0], before[0])
                assert optimizer.memory()["train_weights"] == sum(p.nbytes for p in params)
        train(optimizer, params, 9)
    assert_equal(*runs)
