"""Runs an optimizer on a schedule."""

import torch

import downslope as ds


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


WARMUP = {"warmup": {"type": "linear", "steps": 4}}
