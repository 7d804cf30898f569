"""The rates of each schedule, against torch's and transformers'."""

import pytest
import torch
from torch.optim import lr_scheduler as torchs

import downslope as ds

from support.helpers import (
    by_torch,
    make_params,
    train,
)
from support.schedules import WARMUP, applied


def by_transformers(name, **options):
    from transformers import get_scheduler

    return lambda optimizer: get_scheduler(name, optimizer, 4, 20, options)


NATIVE = [
    ({"type": "constant", **WARMUP}, by_transformers("constant_with_warmup")),
    ({"type": "linear", **WARMUP}, by_transformers("linear")),
    (
        {"type": "linear", "start": 0.5, "end": 1, "steps": 7},
        lambda o: torchs.LinearLR(o, 0.5, 1, 7),
    ),
    ({"type": "cosine", "warmup": {"share": 0.2}}, by_transformers("cosine")),
    ({"type": "cosine", "end": 0.1}, lambda o: torchs.CosineAnnealingLR(o, 20, 0.1)),
    ({"type": "cosine", "period": "1 epoch"}, lambda o: torchs.CosineAnnealingWarmRestarts(o, 5)),
    (
        {"type": "cosine", "period": 1, "growth": 3},
        lambda o: torchs.CosineAnnealingWarmRestarts(o, 1, 3),
    ),
    (
        {"type": "polynomial", "power": 2, "end": 0.1, **WARMUP},
        by_transformers("polynomial", power=2, lr_end=0.1),
    ),
    ({"type": "polynomial", "power": 3, "epochs": 2}, lambda o: torchs.PolynomialLR(o, 10, 3)),
    ({"type": "exponential", "gamma": 0.81, "period": 2}, lambda o: torchs.ExponentialLR(o, 0.9)),
    ({"type": "step", "period": "15%"}, lambda o: torchs.StepLR(o, 3)),
    (
        {"type": "exponential", "gamma": 0.5, "interval": "epoch"},
        lambda o: torchs.StepLR(o, 5, 0.5),
    ),
    (
        {"type": "multi_step", "milestones": [3, "2 epochs", "90%"]},
        lambda o: torchs.MultiStepLR(o, [3, 10, 18]),
    ),
    ({"type": "inverse_sqrt", **WARMUP}, by_transformers("inverse_sqrt")),
    *(
        (
            {"type": "wsd", "decay": 6, "shape": ours, **WARMUP},
            by_transformers("warmup_stable_decay", num_decay_steps=6, decay_type=theirs),
        )
        for ours, theirs in [("linear", "linear"), ("cosine", "cosine"), ("sqrt", "1-sqrt")]
    ),
    ({"type": "one_cycle", "rise": 0.25}, lambda o: torchs.OneCycleLR(o, 1.0, 20, pct_start=0.25)),
    (
        {
            "type": "sequence",
            "phases": [{"type": "constant", "scale": 0.5, "epochs": 1}, "CosineAnnealingLR"],
        },
        lambda o: torchs.SequentialLR(
            o, [torchs.ConstantLR(o, 0.5, 99), torchs.CosineAnnealingLR(o, 15)], [5]
        ),
    ),
]


@pytest.mark.parametrize(("schedule", "theirs"), NATIVE, ids=[case[0]["type"] for case in NATIVE])
def test_native_rates(schedule, theirs):
    assert applied(schedule, total_steps=20, steps_per_epoch=5) == by_torch(theirs)


TORCHS = {
    "LambdaLR": {"lr_lambda": lambda step: 1 / (1 + step)},
    "MultiplicativeLR": {"lr_lambda": lambda step: 0.9},
    "StepLR": {"step_size": 3},
    "MultiStepLR": {"milestones": [2, 9], "gamma": 0.5},
    "ConstantLR": {"factor": 0.2},
    "LinearLR": {"total_iters": 9},
    "ExponentialLR": {"gamma": 0.9},
    "PolynomialLR": {"total_iters": 30},
    "CosineAnnealingLR": {"T_max": 7},
    "CosineAnnealingWarmRestarts": {"T_0": 3, "T_mult": 2},
    "CyclicLR": {"base_lr": 0.1, "max_lr": 0.5, "step_size_up": 3, "cycle_momentum": False},
    "OneCycleLR": {"max_lr": 0.5, "epochs": 4, "steps_per_epoch": 5, "cycle_momentum": False},
}


@pytest.mark.parametrize("name", TORCHS)
def test_torchs_schedulers_by_name(name):
    block, expected = (
        {"type": name, **TORCHS[name]},
        by_torch(lambda o: getattr(torchs, name)(o, **TORCHS[name])),
    )
    assert applied(block) == expected
    assert by_torch(lambda o: ds.build_scheduler(block, optimizer=o)).expected == expected
    assert type(ds.build_scheduler(block, optimizer=ds.SGD(make_params()))) is getattr(torchs, name)


@pytest.mark.parametrize("name", ["SequentialLR", "ChainedScheduler"])
def test_nested_schedulers(name):
    extra = {"milestones": [4]} if name == "SequentialLR" else {}
    parts = [{"type": "ConstantLR", "factor": 0.5}, {"type": "ExponentialLR", "gamma": 0.9}]

    def theirs(o):
        both = [torchs.ConstantLR(o, 0.5), torchs.ExponentialLR(o, 0.9)]
        return getattr(torchs, name)(optimizer=o, schedulers=both, **extra)

    assert applied({"type": name, "schedulers": parts, **extra}) == by_torch(theirs)


@pytest.mark.parametrize("name", ["SGD", "AdamW"])
@pytest.mark.parametrize(
    "schedule",
    [
        {"type": "OneCycleLR", "max_lr": 0.1},
        {"type": "one_cycle", "peak": 0.1, "momentum": [0.85, 0.95]},
    ],
)
def test_one_cycle_cycles_the_momentum_and_holds_past_its_end(name, schedule):
    ours, theirs = make_params(), make_params()
    optimizer = getattr(ds, name)(ours, schedule=schedule, total_steps=12)
    other = getattr(torch.optim, name)(theirs)
    scheduler = torchs.OneCycleLR(other, 0.1, total_steps=12)
    for step in range(12):
        train(other, theirs, 1, step)
        scheduler.step()
    torch.testing.assert_close(train(optimizer, ours, 12), theirs)
    train(optimizer, ours, 3)
    assert optimizer.param_groups[0]["lr"] == pytest.approx(0.1 / 25 / 1e4)


@pytest.mark.parametrize(
    ("warmup", "expected"),
    [
        ({"type": "constant", "steps": 2}, [0.1, 0.1, 1, 0.5]),
        ({"type": "linear", "steps": 2, "ratio": 0.5}, [0.5, 0.75, 1, 0.5]),
        ({"type": "exponential", "steps": 2, "ratio": 0.01}, [0.01, 0.1, 1, 0.5]),
        ({"type": "linear", "steps": 2, "overlap": True}, [0, 0.25, 0.25, 0.125]),
        ({"steps": 0}, [1, 0.5, 0.25, 0.125]),
    ],
)
@pytest.mark.parametrize("main", ["exponential", "ExponentialLR"])
def test_warmups(main, warmup, expected):
    assert applied({"type": main, "gamma": 0.5, "warmup": warmup}, 4) == pytest.approx(expected)


@pytest.mark.parametrize("name", ["cosine", "linear", "polynomial", "wsd", "CosineAnnealingLR"])
@pytest.mark.filterwarnings("ignore:.*never reached")
def test_a_warmup_that_outlasts_the_run_still_rises(name):
    assert applied({"type": name, "warmup": {"steps": 8}}, 3, total_steps=3) == [0, 1 / 8, 2 / 8]


def test_a_warmup_by_epoch_wastes_no_epoch():
    schedule = {"type": "constant", "interval": "epoch", "warmup": {"epochs": 1}}
    assert applied(schedule, 3, steps_per_epoch=2) == [0.5, 0.5, 1]


def test_a_default_t_max_ends_with_its_stretch():
    assert applied("CosineAnnealingLR", 5, total_steps=2) == pytest.approx([1, 0.5, 0, 0, 0])
    both = {"type": "SequentialLR", "milestones": [2], "schedulers": 2 * ["CosineAnnealingLR"]}
    assert applied(both, 5, total_steps=4) == pytest.approx([1, 0.5, 1, 0.5, 0])
