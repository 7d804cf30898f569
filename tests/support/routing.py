"""A model with a parameter of each role, and where its parameters went."""

import torch
from torch import nn


def model():
    torch.manual_seed(0)
    return nn.Sequential(nn.Embedding(9, 6), nn.Linear(6, 6), nn.LayerNorm(6), nn.Linear(6, 9))


def held(optimizer, *keys):
    """These keys of each parameter's group, by its name."""
    return {
        name: tuple(group.get(key) for key in keys)
        for group in optimizer.param_groups
        for name in group["param_names"]
    }
