"""The rates that schedules give, and how an optimizer keeps its place in them."""

import copy
import math
import pickle

import pytest
import torch
from torch.optim import lr_scheduler as torchs

import downslope as ds
from downslope.schedules import registry

from support.helpers import (
    assert_equal,
    assert_same_optimizer,
    by_torch,
    clones,
    give_gradients,
    make_params,
    params_of,
    through_a_file,
    train,
    unchanged,
)


def applied(schedule, steps=20, **lengths):
    """The rate of each step, read off the weight that it moves."""
    weight = torch.zeros(1, dtype=torch.float64, requires_grad=True)
    optimizer, rates = ds.SGD([weight], lr=1.0, schedule=schedule, **lengths), []
    for _ in range(steps):
        weight.data.zero_()
        weight.grad, announced = -torch.ones_like(weight), optimizer.scheduler.get_last_lr()
        optimizer.step()
        rates.append(weight.item())
        assert announced == rates[-1:]
    return rates


def by_transformers(name, **options):
    from transformers import get_scheduler

    return lambda optimizer: get_scheduler(name, optimizer, 4, 20, options)


WARMUP = {"warmup": {"type": "linear", "steps": 4}}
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


def test_torchs_schedulers_are_discovered(monkeypatch):
    assert set(torchs.__all__) - {"LRScheduler"} <= set(ds.schedule_types())
    monkeypatch.setattr(torchs, "FutureLR", type("FutureLR", (torchs.StepLR,), {}), raising=False)
    assert applied({"type": "FutureLR", "step_size": 1}, 2) == [1, 0.1]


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


def test_groups_have_their_own_rates_and_schedules_and_late_ones_join():
    recipe = {
        "optimizer": {"type": "sgd", "lr": torch.tensor(1.0)},
        "groups": [{"match": {"ndim": 1}, "schedule": {"type": "exponential", "gamma": 0.5}}],
        "schedule": "linear",
    }
    params = make_params()
    optimizer = ds.build(params, recipe, total_steps=8)
    train(optimizer, params, 2)
    optimizer.add_param_group({"params": make_params([(2, 2)]), "lr": 4.0})
    optimizer.add_param_group(
        {"params": make_params([(2, 2)]), "schedule": {"type": "step", "period": 2, "gamma": 0.125}}
    )
    assert optimizer.scheduler.get_last_lr() == [0.75, 0.25, 3.0, 0.125]
    optimizer.reset_state()
    assert optimizer.scheduler.get_last_lr() == [1, 1, 4, 1]


@pytest.mark.parametrize("way", ["checkpoint", "deepcopy", "pickle"])
@pytest.mark.parametrize("main", ["cosine", "CosineAnnealingLR"])
def test_resume_is_exact(main, way):
    params = make_params()
    optimizer = ds.AdamW(params, lr=0.1, schedule={"type": main, **WARMUP}, total_steps=20)
    train(optimizer, params, 7)
    if way == "checkpoint":
        resumed = ds.build(clones(params), optimizer.recipe)
        train(resumed, params_of(resumed), 15, scale=0)
        for twin, param in zip(params_of(resumed), params, strict=True):
            twin.data.copy_(param)
        resumed.load_state_dict(through_a_file(optimizer.state_dict()))
    else:
        resumed = (
            copy.deepcopy(optimizer) if way == "deepcopy" else pickle.loads(pickle.dumps(optimizer))
        )
    for each in (optimizer, resumed):
        train(each, params_of(each), 7)
    assert_same_optimizer(optimizer, resumed)


def test_torchs_checkpoint_joins_the_schedule_at_its_step():
    params = make_params()
    theirs, ours = (
        torch.optim.AdamW(params, lr=0.5),
        ds.AdamW(params, schedule="linear", total_steps=8),
    )
    train(theirs, params, 2)
    ours.load_state_dict(theirs.state_dict())
    assert (ours.scheduler.last_epoch, ours.scheduler.get_last_lr()) == (2, [0.375])


def test_skipped_steps_do_not_count():
    params = make_params()
    optimizer = ds.AdamW(params, schedule="linear", total_steps=8, nonfinite="skip")
    scaler = torch.amp.GradScaler("cpu")
    train(optimizer, params, 2)
    with unchanged(optimizer):
        train(optimizer, params, 1, scale=math.nan)
        scaler.scale(math.inf * params[0].sum()).backward()
        scaler.step(optimizer)


@pytest.mark.parametrize("first_rate", [0, 0.5])
def test_asking_for_state_uses_no_step_of_the_schedule(first_rate):
    from torch.distributed.checkpoint.state_dict import get_optimizer_state_dict

    runs = []
    for ask in (False, True):
        model = torch.nn.ParameterList(make_params())
        schedule = {"type": "cosine", "warmup": {"steps": 2, "ratio": first_rate}}
        runs.append(ds.AdamW(model, weight_decay=0.5, schedule=schedule, total_steps=9))
        if ask:
            get_optimizer_state_dict(model, runs[-1])
        train(runs[-1], list(model), 4)
    assert_same_optimizer(*runs)


def test_an_outside_scheduler_is_reported_and_the_passive_one_is_not():
    params = make_params()
    optimizer = ds.SGD(params, lr=1, schedule="linear", total_steps=4)
    assert isinstance(optimizer.scheduler, torchs.LRScheduler)
    optimizer.scheduler.step()
    optimizer.param_groups[0]["initial_lr"] = 2
    before = clones(train(optimizer, params, 1))
    assert optimizer.param_groups[0]["lr"] == 1.5
    torchs.ConstantLR(optimizer, 0.5)
    with pytest.raises(ds.ConfigError, match="outside scheduler"):
        optimizer.step()
    assert_equal(params, before)
    with pytest.raises(ds.ConfigError, match="schedule of its own"):
        ds.build_scheduler("constant", optimizer=optimizer)


def test_lbfgs_follows_a_schedule():
    params = make_params()
    optimizer = ds.LBFGS(params, max_iter=1, schedule="linear", total_steps=4)
    optimizer.step(lambda: give_gradients(params, 0) or 1.0)
    assert optimizer.param_groups[0]["lr"] == 0.75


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
        ({"type": "linear", "steps": 1, "share": 1}, "again"),
        ({"type": "constant", "warmup": {"step": 5}}, r"warmup.step: unknown.*'steps'"),
        ({"type": "constant", "warmup": {"type": "linear"}}, "warmup.steps: is missing"),
        ({"type": "one_cycle", "steps": 5, "momentum": [0.8, 0.9]}, "cycles the momentum"),
    ],
)
def test_a_bad_schedule(schedule, words):
    with pytest.raises(ds.ConfigError, match=words):
        ds.Adagrad(make_params(), schedule=schedule)


def test_adafactors_own_rate_takes_no_schedule():
    with pytest.raises(ds.ConfigError, match="relative_step"):
        ds.Recipe.load({"type": "adafactor", "schedule": "constant"})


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


@pytest.mark.parametrize("name", ["cosine", "linear", "polynomial", "wsd", "CosineAnnealingLR"])
def test_a_warmup_that_outlasts_the_run_still_rises(name):
    assert applied({"type": name, "warmup": {"steps": 8}}, 3, total_steps=3) == [0, 1 / 8, 2 / 8]


def test_a_warmup_by_epoch_wastes_no_epoch():
    schedule = {"type": "constant", "interval": "epoch", "warmup": {"epochs": 1}}
    assert applied(schedule, 3, steps_per_epoch=2) == [0.5, 0.5, 1]


def test_a_default_t_max_ends_with_its_stretch():
    assert applied("CosineAnnealingLR", 5, total_steps=2) == pytest.approx([1, 0.5, 0, 0, 0])
    both = {"type": "SequentialLR", "milestones": [2], "schedulers": 2 * ["CosineAnnealingLR"]}
    assert applied(both, 5, total_steps=4) == pytest.approx([1, 0.5, 1, 0.5, 0])


def test_losing_the_schedule_in_a_resume_warns():
    checkpoint = ds.SGD(make_params(), schedule={"type": "constant", **WARMUP}).state_dict()
    with pytest.warns(UserWarning, match="stays at 0"):
        ds.SGD(make_params()).load_state_dict(checkpoint)
