"""GaLore and APOLLO beside their authors' packages: groups, refreshes, seeds and storage."""

import pytest
import torch
from torch import nn

import downslope as ds
from downslope.testing.problem import assert_same_optimizer, through_a_file

from support.helpers import assert_equal, clones, make_params, train
from support.low_rank import entry_of

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning")
KEYS = {"rank": 3, "update_proj_gap": 4, "scale": 2.0, "proj_type": "std"}
RANDOM = KEYS | {"proj": "random", "scale_type": "channel"}
SVD = KEYS | {"proj": "svd", "scale_type": "tensor"}
WIDE = [(48, 160), (160, 48)]


def package(name):
    import apollo_torch
    import galore_torch

    return getattr(galore_torch if name.startswith("GaLore") else apollo_torch, name)


@pytest.mark.parametrize(
    ("name", "keys", "options"),
    [
        ("GaLoreAdamW", KEYS, {}),
        ("GaLoreAdamW", KEYS | {"proj_type": "full"}, {"correct_bias": False}),
        ("APOLLOAdamW", RANDOM, {"scale_front": True}),
        ("APOLLOAdamW", RANDOM | {"rank": 1, "scale_type": "tensor", "scale": 128.0}, {}),
        ("APOLLOAdamW", SVD | {"proj_type": "reverse_std"}, {}),
    ],
)
def test_a_script_for_the_authors_class_runs_the_same(name, keys, options):
    """The groups without a rank have matrices too, and shift the seeds of the others."""
    runs = []
    for kind in (getattr(ds, name), package(name)):
        params = make_params([(9, 20), (7,), (20, 7), (9, 20), (9, 20), (6, 6)], torch.float64)
        groups = [
            {"params": params[:2], "weight_decay": 0.3},
            {"params": params[2:5], "lr": 0.02, **keys},
            {"params": params[5:], "eps": 0.1},
        ]
        optimizer = kind(
            groups, 0.01, (0.8, 0.9), 1e-3, 0.1, no_deprecation_warning=True, **options
        )
        for step in range(11):  # The limit on APOLLO's norm acts at some steps only.
            train(optimizer, params, 1, step, scale=1 + step % 3)
        runs.append([{"weights": p, **entry_of(optimizer.state[p], p)} for p in params])
    for ours, theirs in zip(*runs, strict=True):
        theirs.pop("seed", None)  # What it draws is compared.
        assert ours.keys() == theirs.keys()
        for key, value in theirs.items():
            expected = torch.as_tensor(value).double().flatten()
            torch.testing.assert_close(
                ours[key].double().flatten(), expected, rtol=1e-8, atol=1e-10
            )


def test_the_8bit_class_adds_eps_as_adam_does():
    """Below 4,096 values its state is not quantized."""
    ours, theirs = (make_params([(9, 20)], torch.float64) for _ in "ab")
    with pytest.warns(UserWarning, match="in a group with a rank"):
        optimizer = ds.GaLoreAdamW8bit([{"params": ours}], weight_decay=0)
    train(optimizer, ours, 5, scale=1e-7)
    torch.testing.assert_close(ours, train(torch.optim.Adam(theirs), theirs, 5, scale=1e-7))


@pytest.mark.parametrize("kind", [ds.GaLore, ds.APOLLO])
def test_what_is_projected(kind):
    def types(params, **options):
        rows = kind(params, **options).param_groups
        return [(it.get("rank"), len(it["params"])) for it in rows]

    model = nn.Sequential(nn.Embedding(30, 8), nn.Linear(8, 8), nn.Linear(8, 8), nn.Linear(8, 30))
    a, b = model[1].weight, model[2].weight
    assert types(model) == [(128, 2), (None, 5)]
    assert types([a, b]) == [(128, 2)]
    assert types([{"params": [a]}, {"params": [b], "rank": 2}]) == [(None, 1), (2, 1)]
    assert types([{"params": [a]}, {"params": [b], "rank": 2}], rank=4) == [(4, 1), (2, 1)]
    with pytest.raises(ds.ConfigError, match=r"scale.*fallback"):
        kind([{"params": [a], "scale": 2.0}])


def test_projections_come_from_the_saved_seed_alone():
    params, recipe = make_params(WIDE), {"type": "apollo", **RANDOM}
    before = torch.get_rng_state()
    optimizer = ds.build(params, recipe)
    train(optimizer, params, 3)
    assert_equal(torch.get_rng_state(), before)
    resumed = ds.build(copies := clones(params), recipe)
    resumed.load_state_dict(through_a_file(optimizer.state_dict()))
    first = optimizer.state[params[0]]["left_basis"].clone()
    train(optimizer, params, 7, start=3)
    train(resumed, copies, 7, start=3)
    assert_same_optimizer(optimizer, resumed)
    assert not torch.equal(first, optimizer.state[params[0]]["left_basis"])


def test_a_first_gradient_of_zero_does_not_hold_apollo_back():
    (param,) = params = make_params([(9, 20)])
    optimizer, start = ds.APOLLO(params, rank=3), param.detach().clone()
    train(optimizer, params, 1, scale=0)
    train(optimizer, params, 1)
    assert (param - start).norm() > 1e-3


@pytest.mark.parametrize("name", ["galore", "apollo"])
def test_8bit_moments_are_codes_in_the_projections_shape(name):
    params = make_params(WIDE)
    optimizer = ds.build(params, {"type": f"{name}_8bit", "rank": 32})
    train(optimizer, params, 2)
    assert [optimizer.state[p]["exp_avg_codes"].shape for p in params] == [(32, 160), (160, 32)]
    wide = ds.build(copies := clones(params), {"type": name, "rank": 32})
    wide.load_state_dict(optimizer.state_dict(), convert=True)
    assert_equal(wide.state[copies[0]]["exp_avg"], optimizer.read_slot(params[0], "exp_avg"))
    with pytest.raises(ds.CheckpointError, match="rank"):
        ds.build(copies, {"type": f"{name}_8bit", "rank": 16}).load_state_dict(
            optimizer.state_dict(), options="recipe"
        )


def test_a_gradient_that_is_not_finite_does_not_stop_the_svd_in_mid_step():
    params = make_params([(9, 20), (9, 20)])
    params[0].grad, params[1].grad = torch.full((9, 20), torch.nan), torch.ones(9, 20)
    ds.GaLore(params).step()
    assert [bool(it.isfinite().all()) for it in params] == [False, True]


@pytest.mark.parametrize(
    ("options", "message"),
    [({"proj_type": "right"}, "shrinks its longer side"), ({"proj_type": "full"}, "proj_type")],
)
def test_what_apollo_torch_fails_on_is_refused(options, message):
    with pytest.raises(ds.ConfigError, match=message):
        ds.APOLLO(make_params([(9, 20)]), **options)
