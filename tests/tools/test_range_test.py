"""The learning-rate range test."""

import math

import pytest
import torch
from torch import nn

import downslope as ds

from support.comparing import SGD


def test_the_range_test_finds_where_a_bowl_diverges_and_changes_nothing(untouched):
    """Gradient descent on 50 * w**2 is best at a rate of 0.01, and diverges above 0.02."""
    bowl = nn.ParameterDict({"weight": nn.Parameter(torch.ones(1, dtype=torch.float64))})
    task = ds.Task(bowl, [0], lambda model, _: 50 * model.weight.square().sum())
    found = ds.range_test(SGD | {"schedule": "cosine"}, task, low=1e-4, high=10, steps=51)
    assert found.rates[:11:10] == pytest.approx([1e-4, 1e-3])
    assert 0.02 < found.rates[-1] < 5
    assert 0.001 < found.suggestion < 0.003
    assert bowl.weight.item() == 1
    assert all(map(math.isfinite, ds.range_test("muon", untouched, steps=9).losses))
