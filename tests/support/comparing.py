"""A small task to compare recipes on."""

import torch
from torch import nn

import downslope as ds

SGD = {"type": "sgd", "lr": 0.05}


def make_task(**changes):
    generator = torch.Generator().manual_seed(0)
    x = torch.randn(96, 6, generator=generator)
    data = torch.utils.data.TensorDataset(x, x[:, :2] * x[:, 2:4])
    parts = {
        "model": nn.Sequential(nn.Linear(6, 16), nn.Dropout(0.1), nn.ReLU(), nn.Linear(16, 2)),
        "data": torch.utils.data.DataLoader(data, 16, shuffle=True, generator=generator),
        "loss": lambda model, batch: (model(batch[0]) - batch[1]).square().mean(),
        "held_out": [data[:32], data[32:64]],
    }
    return ds.Task(**parts | changes)


def compare(recipes, task=None, **options):
    defaults = {"steps": 12, "evaluations": 3, "output": None, "progress": False}
    return ds.compare(recipes, task or make_task(), **defaults | options)
