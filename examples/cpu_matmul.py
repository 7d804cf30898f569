"""On a CPU without bfloat16 instructions, torch multiplies such matrices very slowly. This has
linear layers multiply in float32, a few rows at a time. Weights and gradients stay bfloat16."""

from functools import partial

import torch

ROWS = 1024


class Linear(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, weight):
        ctx.save_for_backward(x, weight)
        wide = x.float()
        return torch.cat([(wide @ rows.float().T).to(x.dtype) for rows in weight.split(ROWS)], -1)

    @staticmethod
    def backward(ctx, grad):
        x, weight = ctx.saved_tensors
        wide, grad = x.float().flatten(0, -2), grad.flatten(0, -2)
        of_x, of_weight = torch.zeros_like(wide), torch.empty_like(weight)
        for start in range(0, len(weight), ROWS):
            rows = slice(start, start + ROWS)
            part = grad[:, rows].float()
            of_x.addmm_(part, weight[rows].float())
            of_weight[rows] = part.T @ wide
        return of_x.to(x.dtype).view(x.shape), of_weight


def _forward(layer, x):
    product = Linear.apply(x, layer.weight)
    return product if layer.bias is None else product + layer.bias


def multiply_in_float32(model):
    for layer in model.modules():
        if isinstance(layer, torch.nn.Linear):
            layer.forward = partial(_forward, layer)
