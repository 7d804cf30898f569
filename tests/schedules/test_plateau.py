"""Reduce on plateau, against torch's."""

import math

import pytest
import torch
from torch.optim import lr_scheduler as torchs

import downslope as ds

from support.helpers import (
    make_params,
    through_a_file,
    train,
)
from support.schedules import WARMUP

METRICS = [5, 4, 4, 4, 4, 4, math.nan, 3, 3, 3, 3, 3, 3, 3, 3]


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"mode": "max", "cooldown": 2},
        {"threshold": 1.5, "threshold_mode": "abs", "min_lr": 0.2},
    ],
)
@pytest.mark.parametrize("by_name", [False, True])
def test_plateau_composes_with_a_warmup_and_survives_a_resume(options, by_name):
    options = {"factor": 0.5, "patience": 1, **options}
    schedule = (
        {"type": "ReduceLROnPlateau", **options}
        if by_name
        else {"type": "constant", "plateau": options}
    )
    params, other = make_params(), torch.optim.SGD(make_params(), lr=1.0)
    ours, theirs = (
        ds.SGD(params, lr=1.0, schedule=schedule | WARMUP),
        torchs.ReduceLROnPlateau(other, **options),
    )
    for step, metric in enumerate(METRICS, 1):
        train(ours, params, 1)
        ours.observe(torch.tensor(metric))
        theirs.step(metric)
        checkpoint, ours = through_a_file(ours.state_dict()), ds.build(params, ours.recipe)
        ours.load_state_dict(checkpoint)
        assert ours.param_groups[0]["lr"] == pytest.approx(
            min(1, step / 4) * other.param_groups[0]["lr"]
        )
    assert other.param_groups[0]["lr"] < 0.5


def test_plateau_stops_at_its_most_reductions():
    optimizer = ds.SGD(
        make_params(),
        lr=1,
        schedule={"type": "constant", "plateau": {"patience": 0, "max_reductions": 2}},
    )
    for _ in range(9):
        optimizer.observe(1.0)
    assert optimizer.param_groups[0]["lr"] == pytest.approx(0.01)
