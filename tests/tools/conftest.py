"""Checks that the tools leave a task as it was."""

import copy
import random

import pytest
import torch

from support.comparing import make_task
from support.helpers import assert_equal


@pytest.fixture
def untouched():
    """A task whose model, gradients and generators must be as they were when the test ends."""
    task = make_task()
    task.loss(task.model, task.held_out[0]).backward()
    task.model.eval()

    def look():
        grads = [param.grad for param in task.model.parameters()]
        generators = torch.get_rng_state(), task.data.generator.get_state()
        return task.model.state_dict(), grads, generators, random.getstate(), task.model.training

    before = copy.deepcopy(look())
    yield task
    assert_equal(look(), before)
