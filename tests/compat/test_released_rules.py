"""Outside algorithms in the release's rule style, against plain statements in float64."""

import math
from collections import defaultdict
from contextlib import ExitStack
from types import SimpleNamespace

import pytest
import torch

import downslope as ds

from support.helpers import ROOT, clones, give_gradients, make_params, params_of, through_a_file
from support.outside import program

PROGRAMS = ROOT / "tests/data/programs"
SHAPES = [(6, 5), (6, 5), (3, 19), (6, 5), (6, 5)]
DEFAULTS = {"lr": 0.05, "beta": 0.8, "signed": False, "weight_decay": 0.0, "warmup": 0}


@pytest.fixture(scope="module", autouse=True)
def _registered():
    with ExitStack() as stack:
        with pytest.warns(UserWarning, match="'ademamix' now means"):
            stack.enter_context(program(PROGRAMS / "ademamix.py"))
        stack.enter_context(program(PROGRAMS / "outside_algorithms.py"))
        yield


def ademamix(p, g, s, o, run):
    betas, t = (0.9, 0.999, 0.9999), s["step"]
    for key, beta, new in zip(("", "_sq", "_slow"), betas, (g, g * g, g), strict=True):
        s[f"exp_avg{key}"] = beta * s.get(f"exp_avg{key}", 0) + (1 - beta) * new
    alpha = 5 * min(1, t / max(1, o.alpha_warmup))
    mean = s["exp_avg"] / (1 - betas[0] ** t) + alpha * s["exp_avg_slow"]
    p -= o.lr * (
        mean / ((s["exp_avg_sq"] / (1 - betas[1] ** t)).sqrt() + 1e-8) + o.weight_decay * p
    )


def normalised(p, g, s, o, run):
    s["mean"] = o.beta * s["mean"] + (1 - o.beta) * g if "mean" in s else g
    s["peak"] = torch.maximum(o.beta * s.get("peak", torch.full_like(g, 0.5)), g.abs())
    s["boost"] = 1 + o.beta ** s["step"]
    size, rate = p.abs().sum(), o.lr * min(1, s["step"] / max(1, o.warmup))
    u = (s["mean"].sign() if o.signed else s["mean"] / s["peak"]) * (g != 0)
    p -= rate * s["boost"] * u / s["mean"].norm().clamp(0.1, 2.0)
    p *= 1 - o.weight_decay / (1 + size)


def row_scaled(p, g, s, o, run):
    g = g + o.weight_decay * p
    s["rows"] = o.beta * s.get("rows", 0) + (1 - o.beta) * g.square().mean(1)
    u = g / s["rows"].sqrt()[:, None]
    p -= o.lr * math.sqrt(p.shape[1]) * u / u.abs().max()


def pooled(p, g, s, o, run):
    s["z"] = s.get("z", p) - o.lr * g / run.norm
    p.lerp_(s["z"], 1 - o.beta * run.calls / (run.calls + 1))


def counting(p, g, s, o, run):
    s["seen"] = s.get("seen", 1) + g.abs()
    p -= o.lr * g / s["seen"] + o.weight_decay * p


GROUPS = {
    ademamix: [{"lr": 0.01, "alpha_warmup": 0}, {"alpha_warmup": 6, "weight_decay": 0.1}],
    normalised: [{"warmup": 5}, {"signed": True, "beta": 0.5, "weight_decay": 0.1}],
    row_scaled: [{}, {"beta": 0.5, "weight_decay": 0.1}],
    pooled: [{}, {"beta": 0.5, "lr": 0.2}],
    counting: [{}, {"weight_decay": 0.1}],
}


def build(statement, params, **settings):
    first, second = GROUPS[statement]
    groups = [{"params": params[:3], **first}, {"params": params[3:], **second}]
    return ds.build(groups, {"type": statement.__name__, "lr": 0.05, **settings})


@pytest.mark.parametrize("clip", [None, 0.7])
@pytest.mark.parametrize("statement", GROUPS, ids=lambda statement: statement.__name__)
def test_two_groups_with_unequal_step_counts_and_a_resume(statement, clip, backend):
    ours, theirs = (make_params(SHAPES, torch.float64) for _ in "ab")
    settings = {"backend": backend, "clip": {"value": clip}}
    optimizer, states = build(statement, ours, **settings), defaultdict(dict)
    for step in range(12):
        for params in (ours, theirs):
            give_gradients(params, step)
            params[0].grad[0, 0] = 0
            for at in (1, 4):
                params[at].grad = params[at].grad if step % (at + 1) else None
        if step == 7:
            checkpoint = through_a_file(optimizer.state_dict())
            optimizer = build(statement, ours, **settings)
            optimizer.load_state_dict(checkpoint)
        optimizer.step()

        limit = clip or math.inf
        grads = {i: p.grad.clamp(-limit, limit) for i, p in enumerate(theirs) if p.grad is not None}
        norm = math.hypot(*(grad.norm() for grad in grads.values()))
        for at, grad in grads.items():
            states[at]["step"] = states[at].get("step", 0) + 1
            options = SimpleNamespace(**DEFAULTS | GROUPS[statement][at >= 3])
            run = SimpleNamespace(norm=norm, calls=step + 1)
            statement(theirs[at].data, grad, states[at], options, run)

    torch.testing.assert_close(ours, theirs, rtol=1e-10, atol=1e-12)
    for at, param in enumerate(ours):
        found = {key: value.double() for key, value in optimizer.state[param].items()}
        wanted = {key: torch.as_tensor(x, dtype=torch.float64) for key, x in states[at].items()}
        torch.testing.assert_close(found, wanted, rtol=1e-10, atol=1e-12)
    if statement is pooled:
        for group in optimizer.param_groups:
            assert (group["calls"], group["last_norm"]) == (12, pytest.approx(norm))
            assert "keep" not in group


def test_modes_swap_the_weights_and_come_back(backend):
    params = make_params(SHAPES, torch.float64)
    optimizer = build(pooled, params, backend=backend)
    give_gradients(params, 0)
    optimizer.step()
    training = clones(params)
    with optimizer.eval_weights():
        for param, before, beta in zip(params, training, [0.8] * 3 + [0.5] * 2, strict=True):
            torch.testing.assert_close(param, before.lerp(optimizer.state[param]["z"], beta))
    torch.testing.assert_close(params, training, rtol=0, atol=0)


def test_sparse_gradients_by_rows_and_made_dense(backend):
    sparse, dense = (make_params(SHAPES, torch.float64) for _ in "ab")
    optimizers = [build(counting, params, backend=backend) for params in (sparse, dense)]
    for step in range(4):
        give_gradients(dense, step)
        for param, other in zip(sparse, dense, strict=True):
            other.grad[step % 2 :: 2] = 0
            param.grad = other.grad.to_sparse(1)
        for optimizer in optimizers:
            optimizer.step()
    torch.testing.assert_close(sparse, dense, rtol=1e-12, atol=0)


def test_an_alias_and_a_rate_of_its_own():
    optimizer = ds.build(make_params(), {"type": "normalised", "smoothing": 0.5, "warmup": 4})
    give_gradients(params_of(optimizer), 0)
    optimizer.step()
    assert (optimizer.param_groups[0]["beta"], optimizer.last_rates) == (0.5, (0.05 / 4,))


def test_a_fallback_takes_the_vectors_and_an_objection_refuses_them():
    rows = ds.build(make_params(), "row_scaled").explain().rows
    assert [row.algorithm for row in rows] == ["row_scaled", "row_scaled", "sgd"]
    with pytest.raises(ds.ConfigError, match="row_scaled takes matrices only"):
        ds.build(make_params(), {"type": "row_scaled", "fallback": None})
