"""KL-Shampoo against HeavyBall's."""

import pytest
import torch

import downslope as ds

from support.helpers import give_gradients, make_params, train

SHAPES = [(6, 8), (8, 5), (5, 3, 2), (1, 6)]


@pytest.fixture
def heavyball(monkeypatch):
    heavyball = pytest.importorskip("heavyball")
    monkeypatch.setattr(heavyball.utils, "compile_mode", None)
    return heavyball


@pytest.mark.parametrize(
    ("options", "shapes"),
    [
        ({}, SHAPES),
        ({"lr": 0.01, "betas": (0.5, 0.95), "shampoo_beta": 0.8, "eps": 0.1}, SHAPES[:1]),
        ({"precondition_frequency": 4, "max_precond_dim": 7, "weight_decay": 0.2}, SHAPES[:2]),
        ({"init_factor": 1.0, "cautious_weight_decay": True}, SHAPES[:1]),
        ({"caution": True}, SHAPES[:1]),
        ({"init_factor": 0.0}, [(5, 5)]),  # Rounding picks the basis of a singular Gram matrix.
    ],
)
def test_it_matches_heavyballs(heavyball, options, shapes):
    for shape in shapes:
        (a,), (b,), (first,) = (make_params([shape], torch.float64) for _ in range(3))
        ours = ds.KLShampoo([a], **options)
        theirs = heavyball.KLShampoo([b], dampening=0, storage_dtype="float64", **options)
        train(ours, [a], 20)
        train(theirs, [b], 20)
        assert (a - b).norm() < 1e-6 * (b - first).norm()
        state = {key.rpartition("_")[0]: it for key, it in theirs.state[b][0].items()}
        torch.testing.assert_close(
            ours.state[a]["exp_avg"].flatten(), state["scale_by_kl_shampoo_exp_avg"].flatten()
        )
        for dim, gram in enumerate(state["scale_by_kl_shampoo_GG"]):
            found = ours.state[a].get(f"gram_{dim}")
            torch.testing.assert_close(found, gram if gram is None else gram[0], rtol=0, atol=1e-5)


def test_heavyballs_experiments_are_refused():
    with pytest.raises(ds.ConfigError, match="mars: got True, which is not supported"):
        ds.KLShampoo(make_params(SHAPES), mars=True)


def test_heavyballs_noise_is_as_small_as_rounding(heavyball):
    (a,), (b,), (first,) = (make_params([(24, 40)]) for _ in range(3))
    train(ds.KLShampoo([a]), [a], 20)
    with torch.random.fork_rng():
        torch.manual_seed(0)
        train(heavyball.KLShampoo([b]), [b], 20)
    assert (a - b).norm() < 1e-3 * (b - first).norm()


@pytest.mark.parametrize("shape", [(6, 8), (4, 3, 2)])
def test_steps_do_not_depend_on_the_gradients_size(shape):
    moves = []
    for size in (1, 1e-3):
        (param,) = make_params([shape], torch.float64)
        options = {"merge_dims": False, "init_factor": 0.1 * size ** (2 / len(shape))}
        optimizer = ds.KLShampoo([param], **options)
        for step in range(10):
            give_gradients([param], step)[0].mul_(size)
            optimizer.step()
        moves.append(param)
    torch.testing.assert_close(*moves)


def test_it_goes_on_after_a_long_run_of_zero_gradients():
    (param,) = make_params([(6, 8)])
    optimizer = ds.KLShampoo([param], shampoo_beta=0.01, betas=(0.0, 0.9))
    param.grad = torch.zeros_like(param)
    for _ in range(40):
        optimizer.step()
    train(optimizer, [param], 6)
    assert all(it.isfinite().all() for it in (param, *optimizer.state[param].values()))
    basis = optimizer.state[param]["basis_1"]
    torch.testing.assert_close(basis.T @ basis, torch.eye(8))


def test_a_matrix_that_would_get_plain_momentum_is_refused():
    with pytest.raises(ds.ConfigError, match=r"max_precond_dim=4 .* raise it to 6"):
        ds.KLShampoo(make_params([(6, 8)]), max_precond_dim=4)
