"""An outside algorithm may have a name that is built in."""

import copy
from unittest import mock

import pytest
import torch

import downslope as ds
from downslope import rules
from downslope.algorithms.registry import ALGORITHMS, OPTIMIZERS

from support.helpers import assert_equal, clones, make_params, through_a_file, train


class RateOnly(rules.Options):
    lr: rules.NonNegative = 0.25


def descend(state, hp):
    return state.g


class Outside(rules.Algorithm[RateOnly]):
    name = "adamw"
    options = RateOnly

    def slots(self, options, shape):
        return {}

    def stages(self, options, step):
        return [rules.Update(descend)]


@pytest.fixture(autouse=True)
def _forget_afterwards():
    OPTIMIZERS.clear()  # Other tests' fixtures may hold some.
    with mock.patch.dict(ALGORITHMS):
        yield


def take_the_name():
    with pytest.warns(UserWarning, match=r"now means .*Outside.*'builtin-adamw'") as caught:
        ds.register_optimizer(Outside)
    assert caught[0].filename == __file__


def result(make):
    params = make_params()
    return train(make(params), params, 3)


@pytest.mark.parametrize("spelled", ["adamw", "AdamW", "adamw_8bit"])
def test_it_wins_in_recipes(spelled):
    take_the_name()
    plain = result(lambda params: torch.optim.SGD(params, lr=0.25))
    torch.testing.assert_close(result(lambda params: ds.build(params, spelled)), plain)


@pytest.mark.parametrize(
    "make",
    [
        ds.AdamW,
        ds.Muon,
        lambda params: ds.Muon(params, fallback={"lr": 0.1}),
        lambda params: ds.build(params, "muon"),
        lambda params: ds.build(params, "builtin-adamw"),
        lambda params: ds.build(params, ds.AdamW(params).recipe.to_dict()),
    ],
)
def test_classes_and_default_fallbacks_keep_the_built_in_one(make):
    before = result(make)
    take_the_name()
    assert_equal(result(make), before)


def test_each_checkpoint_goes_to_its_own_algorithm():
    params = make_params()
    with mock.patch.dict(ALGORITHMS):
        take_the_name()
        optimizers = ds.build(params, "adamw"), ds.AdamW(params)
        for optimizer in optimizers:
            train(optimizer, params, 2)
        saved = [through_a_file(optimizer.state_dict()) for optimizer in optimizers]
        assert [it["param_groups"][0]["type"] for it in saved] == ["adamw", "builtin-adamw"]
        for optimizer, own, other in zip(optimizers, saved, saved[::-1], strict=True):
            optimizer.load_state_dict(own)
            with pytest.raises(ds.CheckpointError, match=r"builtin-adamw"):
                optimizer.load_state_dict(other)
    elsewhere = ds.AdamW(clones(params))  # As in a program without the outside algorithm.
    elsewhere.load_state_dict(saved[1])
    assert_equal(elsewhere.state_dict()["state"], saved[1]["state"])


def test_the_built_in_one_shows_its_other_name_and_still_loads_torchs_checkpoints():
    take_the_name()
    params = make_params()
    ours, theirs = ds.AdamW(params), torch.optim.AdamW(params)
    train(theirs, params, 2)
    ours.load_state_dict(theirs.state_dict())
    assert_equal(ours.state[params[0]]["exp_avg"], theirs.state[params[0]]["exp_avg"])
    assert {row.algorithm for row in ours.explain().rows} == {"builtin-adamw"}
    assert "optimizer.builtin-adamw" in ds.json_schema()["$defs"]


@pytest.mark.parametrize("make", [ds.AdamW, lambda params: copy.deepcopy(ds.Muon(params))])
def test_the_name_cannot_be_taken_from_a_living_optimizer(make):
    optimizer = make(make_params())
    with pytest.raises(ds.ConfigError, match="register before building it"):
        ds.register_optimizer(Outside)
    assert "builtin-adamw" not in ds.optimizer_types()
    del optimizer
    take_the_name()


def test_the_same_one_may_register_again_but_not_a_second():
    take_the_name()
    ds.register_optimizer(Outside)
    with pytest.raises(ds.ConfigError, match=f"is taken by {__name__}"):
        ds.register_optimizer(type("Second", (Outside,), {}))
