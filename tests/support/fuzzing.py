"""Damages data and bytes at random."""

import copy
import math
import random

import pytest

import downslope as ds

ODD = [
    *(None, True, False, 0, 1, -1, 2, 7, 0.5, -0.5, 1e-320, 1e308, 2**63, 10**400, math.inf),
    *(math.nan, "", "x", "2e-5", "10%", "3 epochs", "none", "cosine", "muon", "lbfgs", "epoch"),
    *("(", "\0", "\ud800", b"x", [], [0], [0.5, 0.5], [[1]], ["x", None]),
    *({}, {1: 2}, {"type": "linear"}, {"steps": 0}),
    *(4, 16, "release", "true", {"decay": 0.5}, {"every": 2}, {"from": 1, "to": 0}),
]
TRANSFORMS = {
    "cautious": [True, False],
    "cautious_decay": [True, False],
    "update_clip": [0.5, None],
    "ema": [{"decay": 0.5}, {"bits": 16, "warmup": True, "interval": 2, "start": 2}, None, False],
    "schedule_free": [True, {"decay_at_y": True, "r": 1.0}, None, False],
}
"""Some values of each, with one that turns it on first."""
OPTION_SCHEDULES = {
    "weight_decay": {"type": "linear", "from": 0.1, "to": 0, "steps": 6},
    "betas[0]": {"type": "cosine", "from": 0.5, "to": 0.9},
    "momentum": {"type": "linear", "end": 0.5},
    "update_clip": {"type": "linear", "end": 0.5, "steps": 9},
}


def _with_valid(recipe, key, value):
    """The flat recipe with this key too, unless its algorithm refuses that."""
    try:
        ds.Recipe.load(recipe | {key: value, "total_steps": 99})
    except ds.ConfigError:
        return recipe
    return recipe | {key: copy.deepcopy(value)}


def with_features(recipe, transforms, option_schedules):
    """The flat recipe with those of them that its algorithm takes."""
    recipe = recipe | ({"weight_decay": 0.1} if "cautious_decay" in transforms else {})
    for key, value in transforms.items():
        recipe = _with_valid(recipe, key, value)
    for key, value in option_schedules.items():
        schedules = recipe.get("option_schedules", {}) | {key: value}
        recipe = _with_valid(recipe, "option_schedules", schedules)
    return recipe


def with_rounds(quick):
    return pytest.mark.parametrize("rounds", [quick, pytest.param(10_000, marks=pytest.mark.full)])


def places(data):
    """Every container in `data`, with each of its keys."""
    if isinstance(data, dict | list):
        for key in list(data) if isinstance(data, dict) else range(len(data)):
            yield data, key
            yield from places(data[key])


def damage(data, rng, values, keys):
    """Make one change in place, and return the key that it was at."""
    everywhere = list(places(data))
    if not everywhere:
        return None
    container, key = rng.choice(everywhere)
    donor, given = rng.choice(everywhere)
    value = copy.deepcopy(rng.choice([donor[given], *rng.choices(values(container[key]), k=4)]))
    kind = rng.choice(["replace"] * 3 + ["delete", "add"])
    if kind == "delete":
        del container[key]
    elif kind == "add" and isinstance(container, dict):
        container[key := rng.choice(keys)] = value
    else:
        container[key] = value
    return key


def outcomes(attempt, rounds, refusal):
    """Run `attempt` under each seed. A fair share must be accepted, and a fair share refused."""
    refused = 0
    for seed in range(rounds):
        try:
            attempt(random.Random(seed))
        except refusal:
            refused += 1
        except Exception as error:
            error.add_note(f"The seed is {seed}.")
            raise
    assert 0.02 < refused / rounds < 0.98


def spoil(content, rng, scraps):
    start = rng.randrange(len(content))
    end = start + rng.choice([0, 1, 1, 5, len(content)])
    return (
        content[:start]
        + rng.choice([rng.randbytes(1), content[start:end][::-1], *scraps])
        + content[end:]
    )
