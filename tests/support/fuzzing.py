"""Damages data and bytes at random."""

import copy
import math
import random

import pytest

ROUNDS = pytest.mark.parametrize("rounds", [300, pytest.param(20_000, marks=pytest.mark.full)])
ODD = [
    *(None, True, False, 0, 1, -1, 2, 7, 0.5, -0.5, 1e-320, 1e308, 2**63, 10**400, math.inf),
    *(math.nan, "", "x", "2e-5", "10%", "3 epochs", "none", "cosine", "muon", "lbfgs", "epoch"),
    *("(", "\0", "\ud800", b"x", [], [0], [0.5, 0.5], [[1]], ["x", None]),
    *({}, {1: 2}, {"type": "linear"}, {"steps": 0}),
]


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
