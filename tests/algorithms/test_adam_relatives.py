"""AdEMAMix, StableAdamW, ADOPT and CAME: what their hosts and their own libraries do with them."""

from functools import partial

import bitsandbytes
import came_pytorch
import optimi
import pytest
import torch

import downslope as ds

from support.helpers import clones, make_params, through_a_file, train

AXOLOTL = {"base_model": "x", "learning_rate": 0.01}
MIX = {"betas": (0.8, 0.9, 0.99), "alpha": 3.0, "t_alpha": 7, "t_beta3": 6, "weight_decay": 0.1}
STABLE = {"lr": 0.01, "betas": (0.8, 0.9), "decouple_lr": True, "weight_decay": 1e-4}
STABLE |= {"triton": False}


@pytest.mark.parametrize(
    ("name", "theirs", "options", "tolerance"),
    [
        ("AdEMAMix", bitsandbytes.optim.AdEMAMix, MIX, 1e-3),
        ("AdEMAMix", bitsandbytes.optim.AdEMAMix8bit, MIX, 0.1),
        ("StableAdamW", optimi.StableAdamW, STABLE, 1e-3),
        ("CAME", came_pytorch.CAME, {"lr": 0.01, "betas": (0.8, 0.9, 0.99)}, 1e-3),
    ],
)
def test_a_run_goes_on_from_the_other_librarys_checkpoint(name, theirs, options, tolerance):
    params = make_params([(65, 67), (9,), (4, 3, 1, 1), (2, 5, 1), (1, 6)])
    other = theirs(params, **options)
    start = clones(train(other, params, 4))
    ours = clones(start)
    optimizer = getattr(ds, name)(ours)
    optimizer.load_state_dict(through_a_file(other.state_dict()), options="checkpoint")
    runs = zip(start, train(optimizer, ours, 5, 4), train(other, params, 5, 4), strict=True)
    for first, a, b in runs:
        assert (a - b).norm() < tolerance * (b - first).norm()
    with pytest.raises(ds.CheckpointError, match=f"is from {optimizer.type_name}"):
        ds.AdamW(ours).load_state_dict(other.state_dict())


def test_came_on_matrices_of_one_row_or_column():
    runs = [make_params([(4, 3, 1, 1), (2, 5, 1), (1, 6)], torch.float64) for _ in "ab"]
    for params, kind in zip(runs, (ds.CAME, came_pytorch.CAME), strict=True):
        train(kind(params, 0.01, (0.1, 0.2), 0.5, (0.8, 0.9, 0.99), 0.1), params, 20)
    torch.testing.assert_close(*runs, rtol=1e-9, atol=0)


def test_decay_apart_from_the_rate_is_relative_to_the_top_rate():
    runs = [make_params([(4, 5), (9,)], torch.float64) for _ in "ab"]
    for (a, b), kind in zip(runs, (ds.StableAdamW, optimi.StableAdamW), strict=True):
        optimizer = kind([{"params": [a]}, {"params": [b], "lr": 0.1}], **STABLE)
        scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)
        for step in range(3):
            train(optimizer, [a, b], 1, step)
            scheduler.step()
    torch.testing.assert_close(*runs, rtol=1e-10, atol=0)
    with pytest.raises(ds.ConfigError, match="max_lr: is needed"):
        ds.StableAdamW(runs[0], 0.0, decouple_lr=True)


def test_a_spike_lowers_stable_adamws_rate():
    runs = [make_params([(4, 5)], torch.float64) for _ in "abc"]
    kinds = ds.StableAdamW, partial(optimi.StableAdamW, triton=False), ds.AdamW
    for (param,), kind in zip(runs, kinds, strict=True):
        optimizer = kind([param], 0.01, (0.9, 0.99))
        for size in [1.0] * 30 + [100.0]:
            before, param.grad = param.detach().clone(), torch.full_like(param, size)
            optimizer.step()
        param.data -= before
    torch.testing.assert_close(runs[0], runs[1], rtol=1e-8, atol=0)
    assert runs[0][0].norm() < runs[2][0].norm() / 4


@pytest.mark.parametrize("betas", [(0.0, 0.9, 0.99), (0.9, 0.9, 0.5), (0.9, 0.9, 0.0)])
def test_the_slow_momentums_warmup_takes_any_betas(betas):
    (param,) = make_params([(3,)])
    optimizer = ds.AdEMAMix([param], betas=betas, t_beta3=2)
    train(optimizer, [param], 1)
    beta = 0.99**2 if betas[0] == 0 else betas[2]  # Half of the half-life, or no warmup at all.
    torch.testing.assert_close(optimizer.state[param]["exp_avg_slow"], (1 - beta) * param.grad)


@pytest.mark.parametrize(
    ("keys", "meant"),
    [
        (
            {"optimizer": "came_pytorch", "adam_beta3": 0.99, "adam_epsilon2": "1e-12"},
            {"betas": (0.9, 0.999, 0.99), "eps": (1e-30, 1e-12)},
        ),
        (
            {"optimizer": "came_pytorch", "adam_epsilon": 1e-8, "optim_args": "clip_threshold=2"},
            {"eps": (1e-8, 1e-16), "clip_threshold": 2},
        ),
        (
            {"optimizer": "adopt_adamw"},
            {"betas": (0.9, 0.9999), "eps": 1e-6, "clip_exp": 0.25, "decoupled": True},
        ),
        (
            {"optimizer": "adopt_adamw", "adam_beta1": 0.9, "adam_beta2": 0.999},
            {"betas": (0.9, 0.999)},
        ),
        ({"optimizer": "adopt"}, {"betas": (0.9, 0.9999), "clip_exp": 0.333, "decoupled": False}),
        ({"optimizer": "ademamix"}, {"betas": (0.9, 0.999, 0.9999), "weight_decay": 0}),
        (
            {"optimizer": "stable_adamw", "optim_args": {"kahan_sum": True}},
            {"betas": (0.9, 0.999), "eps": 1e-8, "weight_decay": 0, "rounding": "kahan"},
        ),
    ],
)
def test_a_hosts_keys_reach_the_options(keys, meant):
    assert meant.items() <= ds.Recipe.load(AXOLOTL | keys).optimizer.values().items()


@pytest.mark.parametrize(
    ("keys", "words"),
    [
        ({"optimizer": "ademamix", "adam_beta3": 0.99}, "adam_beta3: is not used"),
        ({"optimizer": "ademamix", "optim_args": "beta_3=0.9"}, "beta_3: is not used"),
        ({"optimizer": "adopt_adamw", "adam_beta2": 0.999}, "adam_beta2: is not used"),
        ({"optimizer": "stable_adamw", "optim_args": "decouple_lr=False"}, "is read as false here"),
    ],
)
def test_a_key_that_the_host_does_not_follow_is_warned_about(keys, words):
    with pytest.warns(UserWarning, match=words):
        ds.Recipe.load(AXOLOTL | keys)


@pytest.mark.parametrize(
    ("name", "given"),
    [("ademamix", "beta3=1"), ("ademamix", "t_alpha=x"), ("stable_adamw", "kahan_sum=x")],
)
def test_a_bad_value_is_reported_at_its_key(name, given):
    with pytest.raises(ds.ConfigError, match=f"optim_args.*{given.partition('=')[2]}"):
        ds.Recipe.load(AXOLOTL | {"optimizer": name, "optim_args": given})


@pytest.mark.parametrize(
    ("name", "slot"),
    [("ademamix", "exp_avg_slow"), pytest.param("adopt", "exp_avg_sq", marks=pytest.mark.full)],
)
def test_a_slow_average_follows_float32_under_narrow_state(name, slot):
    params = [torch.zeros(16, 256, requires_grad=True) for _ in range(3)]
    groups = [{"params": [p], "state_bits": n} for p, n in zip(params, (32, 8, 4), strict=True)]
    optimizer, generator = ds.build(groups, name), torch.Generator().manual_seed(0)
    mean, spread = torch.randn(2, 16, 256, generator=generator)
    for _ in range(500):
        grad = (mean + torch.randn(16, 256, generator=generator)) * spread.exp()
        for param in params:
            param.grad = grad
        optimizer.step()
    exact, *others = (optimizer.state[p][slot].float() for p in params)
    for other in others:
        assert ((other - exact) / exact).abs().median() < 0.03
