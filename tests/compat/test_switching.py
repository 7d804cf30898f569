"""Checkpoints of other libraries, so that a run can switch midway."""

import bitsandbytes as bnb
import pytest
import torch

import downslope as ds

from support.helpers import clones, make_params, params_of, through_a_file, train, unchanged
from support.references import reference

BNB = [
    ("AdamW", "adamw", {}),
    ("Adam", "adam", {"weight_decay": 0.1}),
    ("Lion", "lion", {}),
    ("SGD", "sgd", {"lr": 0.01, "momentum": 0.9}),
    ("RMSprop", "rmsprop", {"alpha": 0.9}),
    ("Adagrad", "adagrad", {}),
]


@pytest.mark.parametrize(("kind", "name", "options"), BNB)
@pytest.mark.parametrize(("bits", "tolerance"), [("", 1e-4), ("8bit", 0.1)])
def test_bitsandbytes(kind, name, options, bits, tolerance):
    params = make_params([(70, 70), (9,)])
    theirs = getattr(bnb.optim, kind + bits)(params, **options)
    start = clones(train(theirs, params, 10))
    ours = ds.build(clones(params), name)
    ours.load_state_dict(through_a_file(theirs.state_dict()))
    runs = [train(each, params_of(each), 1, start=10) for each in (ours, theirs)]
    for a, b, first in zip(*runs, start, strict=True):
        assert (a - b).norm() <= tolerance * (b - first).norm()
    other = ds.build(params, "lion" if name != "lion" else "sgd")
    with unchanged(other), pytest.raises(ds.CheckpointError, match=name):
        other.load_state_dict(theirs.state_dict())


@pytest.mark.parametrize(
    "recipe",
    [
        {"type": "prodigy"},
        {"type": "prodigy", "slice_p": 3},
        {"type": "schedule_free_adamw"},
        {"type": "schedule_free_radam"},
        {"type": "schedule_free_sgd"},
        {"type": "adafactor"},
    ],
)
def test_prodigyopt_schedulefree_and_transformers(recipe):
    params = make_params(dtype=torch.float64)
    params[1].data.zero_()
    theirs = reference(params, recipe)
    ours = ds.build(clones(train(theirs, params, 10)), recipe["type"])
    ours.load_state_dict(through_a_file(theirs.state_dict()))
    torch.testing.assert_close(
        *(train(each, params_of(each), 10, start=10) for each in (ours, theirs))
    )


def test_schedulefree_in_evaluation_mode():
    params = make_params()
    theirs = reference(params, {"type": "schedule_free_adamw"})
    before = clones(train(theirs, params, 10))
    theirs.eval()
    ours = ds.ScheduleFreeAdamW(params)
    ours.load_state_dict(theirs.state_dict())
    with pytest.warns(UserWarning, match="not exact"):
        ours.train()
    torch.testing.assert_close(params, before)


def test_torch_takes_our_8_bit_state_at_32_bits():
    params = make_params([(64, 64)])
    ours = ds.build(params, "adamw_8bit")
    theirs, wide = (library.AdamW(clones(train(ours, params, 5))) for library in (torch.optim, ds))
    params_of(theirs)[0].data.copy_(params[0])
    with unchanged(ours):
        for each in (theirs, wide):
            each.load_state_dict(ours.state_dict(state_bits=32))
    runs = [train(each, params_of(each), 1) for each in (ours, theirs, wide)]
    torch.testing.assert_close(runs[1:], 2 * runs[:1])


@pytest.mark.parametrize(("name", "slot"), [("lamb", "exp_avg"), ("lars", "momentum_buffer")])
def test_bitsandbytes_trust_ratio_state(name, slot):
    params = make_params([(70, 70)])
    options = {"lr": 0.1, "momentum": 0.8} if name == "lars" else {}
    theirs, ours = getattr(bnb.optim, name.upper())(params, **options), ds.build(params, name)
    train(theirs, params, 3)
    ours.load_state_dict(theirs.state_dict())
    torch.testing.assert_close(ours.state[params[0]][slot], theirs.state[params[0]]["state1"])
    assert options.items() <= ours.param_groups[0].items()
