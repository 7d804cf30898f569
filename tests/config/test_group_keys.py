"""Keys in a torch-style group that are not the algorithm's options."""

import pytest
import pytorch_optimizer
import torch

import downslope as ds

from support.helpers import clones, make_params, through_a_file

KEYS = {"rho": 0.05, "alpha": 0.4, "weight_decay_scale": 0.5, "base_momentum": 0.8, "note": "a"}


@pytest.mark.parametrize("kind", [ds.AdamW, ds.Muon, ds.SGD])
def test_they_are_kept_and_saved(kind):
    optimizer, other = (kind([{"params": make_params(), **keys}]) for keys in (KEYS, {}))
    other.load_state_dict(through_a_file(optimizer.state_dict()))
    for group in optimizer.param_groups + other.param_groups:
        assert KEYS.items() <= group.items()


@pytest.mark.parametrize(
    "key", ["weight_decai", "weightdecay", "weight_decay_", "weight_decay_rate", "beta1", "LR"]
)
def test_a_likely_typo_is_refused(key):
    with pytest.raises(ds.ConfigError, match=rf"\.{key}: unknown option.*Did you mean"):
        ds.AdamW([{"params": make_params(), key: 0.5}])


def test_another_algorithms_option_is_kept_with_a_warning():
    with pytest.warns(UserWarning, match=r"param_groups\[0\]: adamw has no option momentum"):
        optimizer = ds.AdamW([{"params": make_params(), "momentum": 0.5}])
    group = optimizer.param_groups[0]
    assert (group["momentum"], group["betas"]) == (0.5, (0.9, 0.999))


def sam_steps(optimizer, params):
    def closure():
        optimizer.zero_grad()
        sum((param - 1).pow(4).sum() for param in params).backward()

    for _ in range(3):
        closure()
        optimizer.step(closure)


@pytest.mark.parametrize(("name", "options"), [("AdamW", {}), ("SGD", {"momentum": 0.9})])
def test_sam_steps_and_resumes_as_over_torch(name, options):
    runs = []
    for library in (ds, torch.optim):
        params, saved = make_params(), None
        for _ in range(2):
            params = clones(params)
            sam = pytorch_optimizer.SAM(params, getattr(library, name), 0.5, lr=0.01, **options)
            if saved:
                sam.load_state_dict(saved)
            sam_steps(sam, params)
            saved = through_a_file(sam.state_dict())
        runs.append(params)
    torch.testing.assert_close(*runs)


@pytest.mark.parametrize(
    ("name", "flag", "wanted"), [("muon", False, "adamw"), ("adamw", True, "muon")]
)
def test_a_use_muon_key_that_is_not_followed_warns(name, flag, wanted):
    params = [torch.nn.Parameter(torch.ones(4, 4))]
    with pytest.warns(UserWarning, match=f"use_muon.*type: {wanted}"):
        ds.build([{"params": params, "use_muon": flag}], name)
    ds.build([{"params": params, "use_muon": flag, "type": wanted}], name)


@pytest.mark.parametrize(("key", "value"), [("layer_decay", 0.8), ("gradients", "release")])
def test_a_recipes_key_that_users_also_have_is_kept_with_a_warning(key, value):
    with pytest.warns(UserWarning, match=f"{key}: has no effect"):
        optimizer = ds.AdamW([{"params": [torch.nn.Parameter(torch.ones(4))], key: value}])
    assert optimizer.param_groups[0][key] == value
