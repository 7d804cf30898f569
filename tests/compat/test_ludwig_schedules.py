"""Ludwig's schedules, against rates that were recorded from Ludwig itself."""

import copy
import math

import pytest

import downslope as ds

from support.helpers import give_gradients
from support.ludwig import CASES, build, close, notes


def run(case, steps=None):
    """The rate and the momentum of each update."""
    per_epoch, rates, momenta = case["steps_per_epoch"], [], []
    optimizer = build(case["trainer"], steps_per_epoch=per_epoch)
    for step in range(steps or len(case["rates"])):
        group = optimizer.param_groups[0]
        rates.append(group["lr"])
        momenta.append(group["betas"][0] if "betas" in group else group.get("momentum"))
        give_gradients(group["params"], step)
        optimizer.step()
        if "metrics" in case and (step + 1) % per_epoch == 0:
            optimizer.observe(case["metrics"][step // per_epoch])
    return rates, momenta


@pytest.mark.parametrize("name", [name for name in CASES if not name.startswith("fault")])
def test_the_rates_are_ludwigs(name):
    rates, momenta = run(CASES[name])
    assert rates == close(CASES[name]["rates"])
    assert momenta == close(CASES[name].get("momenta", [0.9] * len(rates)))
    recipe = ds.Recipe.load({"trainer": CASES[name]["trainer"]})
    assert ds.Recipe.load(recipe.to_dict()) == recipe


@pytest.mark.parametrize(
    ("name", "expected", "note"),
    [
        (
            "polynomial, whole warmup",
            [0.1 * t / 6 for t in range(6)] + [0.09 * (1 - s / 12) ** 2 + 0.01 for s in range(12)],
            "subtracts the warmup twice",
        ),
        (
            "polynomial, fractional warmup",
            [t / 36 for t in range(4)] + [0.09 * (1 - s / 14.4) ** 2 + 0.01 for s in range(14)],
            "subtracts the warmup twice",
        ),
        (
            "one_cycle without max_lr",
            CASES["one_cycle without max_lr, built once"]["rates"],
            "peaks at the learning rate",
        ),
        ("second plateau", [0.1] * 6 + [0.05] * 4 + [0.025] * 8, "Each reduction counts once"),
    ],
)
def test_a_known_bug_in_the_rates_is_not_reproduced(name, expected, note):
    case = CASES[f"fault: {name}"]
    assert run(case)[0] == close(expected)
    assert case["rates"] != close(expected)
    assert note in notes(**case["trainer"])


def test_a_length_given_to_build_wins():
    trainer = {"learning_rate_scheduler": {"decay": "linear"}, "gradient_accumulation_steps": 2}
    optimizer = build(trainer | {"train_steps": 1001}, total_steps=5)
    assert optimizer.param_groups[0]["lr"] == close(0.001 * 9 / 10)


@pytest.mark.parametrize(
    ("scheduler", "trainer", "factor"),
    [
        ({"decay": "exponential"}, {}, lambda t: 0.96 ** (1 + t / 10_000)),
        ({"decay": "cosine", "t_0": 5}, {}, lambda t: (1 + math.cos(math.pi * (t % 5) / 5)) / 2),
        ({"decay": "linear"}, {"train_steps": 10}, lambda t: max(0, 1 - t / 10)),
        ({"warmup_evaluations": 1}, {"steps_per_checkpoint": 10}, lambda t: min(1, t / 10)),
    ],
)
def test_only_the_lengths_in_use_are_needed(scheduler, trainer, factor):
    case = {"trainer": trainer | {"learning_rate_scheduler": scheduler}, "steps_per_epoch": None}
    assert run(case, steps=12)[0] == close([0.001 * factor(t) for t in range(12)])


@pytest.mark.parametrize("scheduler", [{"decay": "cosine"}, {"warmup_fraction": 0.1}])
def test_a_missing_length_is_named(scheduler):
    with pytest.raises(ds.ConfigError, match="steps_per_epoch"):
        build({"learning_rate_scheduler": scheduler})


def test_one_cycle_takes_an_optimizer_without_momentum():
    case = copy.deepcopy(CASES["one_cycle"])
    case["trainer"]["optimizer"] = {"type": "adagrad"}
    assert run(case) == (close(case["rates"]), [None] * 18)
