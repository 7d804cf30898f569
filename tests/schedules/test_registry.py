"""Finding, checking and registering schedule types."""

import inspect

import pytest
import torch
from torch.optim import lr_scheduler as torchs

import downslope as ds
from downslope.schedules import registry

from support.helpers import (
    make_params,
)
from support.schedules import applied


def test_torchs_schedulers_are_discovered(monkeypatch):
    assert set(torchs.__all__) - {"LRScheduler"} <= set(ds.schedule_types())
    monkeypatch.setattr(torchs, "FutureLR", type("FutureLR", (torchs.StepLR,), {}), raising=False)
    assert applied({"type": "FutureLR", "step_size": 1}, 2) == [1, 0.1]


@pytest.mark.parametrize(
    ("schedule", "words"),
    [
        ("cosine", "schedule: needs the length of the run; give total_steps"),
        ({"type": "constant", "warmup": {"share": 0.1}}, "give total_steps"),
        ({"type": "multi_step", "milestones": [5, "3 epochs"]}, "give steps_per_epoch"),
        ({"type": "StepLR", "step_size": 1, "interval": "epoch"}, "give steps_per_epoch"),
        (
            {"type": "sequence", "phases": [{"type": "constant", "steps": 5}, "linear"]},
            r"phases\[1\]: needs",
        ),
        ({"type": "sequence", "phases": ["constant", "linear"]}, r"phases\[0\]: never ends"),
        (
            {"type": "sequence", "phases": [{"type": "linear", "ned": 1}]},
            r"^schedule.phases\[0\].ned.*'end'",
        ),
        ("cosin", "Did you mean 'cosine'"),
        ({"type": "StepLR"}, "step_size: is missing"),
        ({"type": "StepLR", "step_size": 0}, "StepLR|fails at step"),
        ({"type": "LinearLR", "start_factor": 2}, "LinearLR refuses"),
        ({"type": "LambdaLR", "lr_lambda": "os.system"}, "a Python function"),
        ({"type": "step", "period": 0}, "period: got 0"),
        ({"type": "linear", "steps": 1, "share": 1}, "sets the length"),
        ({"type": "constant", "warmup": {"step": 5}}, r"warmup.step: unknown.*'steps'"),
        ({"type": "constant", "warmup": {"type": "linear"}}, "warmup.steps: is missing"),
        ({"type": "one_cycle", "steps": 5, "momentum": [0.8, 0.9]}, "cycles the momentum"),
    ],
)
def test_a_bad_schedule(schedule, words):
    with pytest.raises(ds.ConfigError, match=words):
        ds.Adagrad(make_params(), schedule=schedule)


def test_registering_schedules(monkeypatch):
    monkeypatch.setattr(registry, "_REGISTERED", dict(registry._REGISTERED))

    @ds.register_schedule
    class Harmonic(ds.Schedule):
        name = "harmonic"
        offset: float = 1.0

        def factor(self, tick, span):
            return 1 / (tick + self.offset)

    @ds.register_schedule
    class Halving(torchs.LRScheduler):
        def __init__(self, optimizer, first, last_epoch=-1):
            self.first = first
            super().__init__(optimizer, last_epoch)

        def get_lr(self):
            return [base * self.first / 2**self.last_epoch for base in self.base_lrs]

    assert applied({"type": "harmonic", "offset": 2}, 3) == [1 / 2, 1 / 3, 1 / 4]
    assert applied({"type": "Halving", "first": 4}, 3) == [4, 2, 1]
    assert {"schedule.harmonic", "schedule.Halving"} <= set(ds.json_schema()["$defs"])
    with pytest.raises(ds.ConfigError, match="taken"):
        ds.register_schedule(type("Cosine", (Halving,), {}))


def test_a_schedulers_arguments_may_have_the_names_of_shared_keys(monkeypatch):
    monkeypatch.setattr(registry, "_REGISTERED", dict(registry._REGISTERED))

    @ds.register_schedule
    class Ramp(torchs.LambdaLR):
        def __init__(self, optimizer, warmup: int, steps: int = 1, plateau: int = 0):
            def factor(tick):
                return min(1, (tick + 1) / warmup) / 2 ** (max(0, tick - plateau) // steps)

            super().__init__(optimizer, factor)

    schedule = {"type": "Ramp", "warmup": 2, "steps": 2, "plateau": 1}
    assert applied(schedule, 6) == [0.5, 1, 1, 0.5, 0.5, 0.25]
    assert ds.json_schema()["$defs"]["schedule.Ramp"]["properties"]["warmup"]["type"] == "integer"


@pytest.mark.parametrize(
    "key", ["name", "scheduler", "arguments", "instance", "reductions", "curve"]
)
def test_a_schedulers_argument_may_have_the_name_of_a_schedules_attribute(monkeypatch, key):
    monkeypatch.setattr(registry, "_REGISTERED", dict(registry._REGISTERED))

    @ds.register_schedule
    class Falling(torchs.ExponentialLR):
        __signature__ = inspect.Signature(
            parameters=[inspect.Parameter(key, inspect.Parameter.KEYWORD_ONLY, default=0.25)]
        )

        def __init__(self, optimizer, **given):
            super().__init__(optimizer, given.get(key, 0.25))

    schedule = {"type": "Falling", key: 0.5}
    assert applied(schedule, 3) == [1, 0.5, 0.25]
    assert applied({"type": "Falling"}, 3) == [1, 0.25, 0.0625]
    optimizer = ds.build(torch.nn.Linear(2, 2), {"optimizer": "sgd", "schedule": schedule})
    assert optimizer.recipe.schedule.as_data() == schedule
