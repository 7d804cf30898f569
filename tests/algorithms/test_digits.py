"""Every algorithm learns real data, and resumes on the way without a trace."""

import pytest
import torch
from sklearn.datasets import load_digits
from torch import nn

import downslope as ds

from support.helpers import assert_equal, through_a_file

RATES = {
    "sgd": 0.3,
    "adagrad": 0.05,
    "lion": 1e-3,
    "lamb": 0.02,
    "lars": 2.0,
    "muon": 0.02,
    "radam": 0.03,
    "schedule_free_adamw": 0.02,
    "schedule_free_radam": 0.05,
    "rmsprop": 3e-3,
    "adam": 5e-3,
    "adamw": 5e-3,
    "adamax": 0.01,
    "nadam": 5e-3,
}


@pytest.fixture(scope="module")
def digits():
    images, labels = load_digits(return_X_y=True)
    order = torch.randperm(len(labels), generator=torch.Generator().manual_seed(0))
    return torch.tensor(images / 16, dtype=torch.float32)[order], torch.tensor(labels)[order]


def start(name):
    model = nn.Sequential(
        nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 10)
    )
    options = {"lr": RATES[name]} if name in RATES else {}
    if name == "lbfgs":
        options = {"max_iter": 2, "max_eval": 10, "line_search_fn": "strong_wolfe"}
    return model, ds.build(model, {"type": name, **options})


def learn(model, optimizer, digits, steps):
    for step in steps:
        rows = slice(0, 1500) if "max_iter" in optimizer.defaults else slice(step % 15, 1500, 15)

        def closure(rows=rows):
            optimizer.zero_grad()
            loss = nn.functional.cross_entropy(model(digits[0][rows]), digits[1][rows])
            loss.backward()
            return loss

        optimizer.step(closure)


@pytest.mark.parametrize("name", ds.optimizer_types())
def test_it_learns_and_resumes(name, digits):
    (model, optimizer), (twin, resumed) = start(name), start(name)
    half = 25 if name == "lbfgs" else 150
    learn(model, optimizer, digits, range(half))
    twin.load_state_dict(model.state_dict())
    resumed.load_state_dict(through_a_file(optimizer.state_dict()))
    learn(model, optimizer, digits, range(half, 2 * half))
    learn(twin, resumed, digits, range(half, 2 * half))
    assert_equal(twin.state_dict(), model.state_dict())
    with optimizer.eval_weights():
        assert (model(digits[0][1500:]).argmax(1) == digits[1][1500:]).float().mean() > 0.9
