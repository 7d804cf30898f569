"""A small language model with the weights that trouble gradient hooks, and a loop to train it."""

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import downslope as ds


class Model(nn.Module):
    """Tied, shared, frozen and unused weights. Each matrix fills a gradient bucket."""

    def __init__(self, reentrant=None, dtype=torch.float32):
        super().__init__()
        torch.manual_seed(0)
        self.reentrant = reentrant
        self.embed = nn.Embedding(260, 256)
        self.first, self.shared, self.frozen, self.unused = (nn.Linear(256, 256) for _ in "abcd")
        self.head = nn.Linear(256, 260, bias=False)
        self.head.weight = self.embed.weight
        self.frozen.requires_grad_(False)
        self.to(dtype)

    def forward(self, tokens):
        x = self.embed(tokens)
        for layer in (self.first, self.shared, self.frozen, self.shared):
            if self.reentrant is None:
                x = layer(x).tanh()
            else:
                x = checkpoint(layer, x, use_reentrant=self.reentrant).tanh()
        return nn.functional.cross_entropy(self.head(x).float() / 8, tokens.roll(1))


def batch(number):
    return torch.randint(260, (6,), generator=torch.Generator().manual_seed(number))


def build(mode, recipe=None, **options):
    model = Model(**options)
    return model, ds.build(model, {"type": "adamw", **(recipe or {}), "gradients": mode})


def one_step(model, optimizer, number, micro_batches=1, plain=False):
    backward = torch.Tensor.backward if plain else optimizer.backward
    for part in range(1, micro_batches):
        with optimizer.accumulating():
            backward(model(batch(100 * part + number)))
    backward(model(batch(number)))
    optimizer.step()
    optimizer.zero_grad()


def trained(mode, recipe=None, *, steps=3, micro_batches=1, plain=False, **options):
    model, optimizer = build(mode, recipe, **options)
    for number in range(steps):
        one_step(model, optimizer, number, micro_batches, plain)
    return optimizer
