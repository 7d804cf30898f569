"""How far narrow storage strays from float32, on the same gradients."""

from functools import partial

import torch

import downslope as ds
from benchmarks.workloads import print_header, print_row

SHAPE, STEPS = (64, 256), 3000
STREAMS = ["plain", "spread", "outlier", "shift", "tiny", "rare"]


def gradients(stream, seed):
    generator = torch.Generator().manual_seed(seed)
    mean, scale = 0.3 * torch.randn(SHAPE, generator=generator), torch.ones(SHAPE)
    if stream == "spread":
        scale = torch.exp(1.5 * torch.randn(SHAPE, generator=generator))
    elif stream == "outlier":
        scale[:, 0] = 1000
    elif stream == "tiny":
        scale *= 1e-7
    for step in range(STEPS):
        if stream == "shift" and step == 500:
            scale[:, ::2] = 0.1
        grad = (mean + torch.randn(SHAPE, generator=generator)) * scale
        yield grad * (torch.rand(SHAPE, generator=generator) >= 0.98) if stream == "rare" else grad


def drifts(stream, makers, seed=0):
    """Each optimizer's distance from torch's float32 Adam, as a share of the distance moved."""
    weights = [torch.zeros(SHAPE, requires_grad=True) for _ in range(1 + len(makers))]
    optimizers = [make([w]) for make, w in zip([torch.optim.Adam, *makers], weights, strict=True)]
    for grad in gradients(stream, seed):
        for weight, optimizer in zip(weights, optimizers, strict=True):
            weight.grad = grad.clone()
            optimizer.step()
    exact, *others = (weight.detach() for weight in weights)
    return [((other - exact).norm() / exact.norm()).item() for other in others]


def distance_moved(make, dtype):
    """The mean way that weights from N(0, 1) go along their gradient in 1,000 steps at 1e-5.

    The weights are taken with what `kahan` and `master` keep beside them.
    """
    generator = torch.Generator().manual_seed(0)
    start = torch.randn(256, 256, generator=generator).bfloat16().float()
    weight = start.to(dtype, copy=True).requires_grad_()
    optimizer = make([weight], lr=1e-5)
    for _ in range(1000):
        weight.grad = (1 + torch.randn(weight.shape, generator=generator)).to(dtype)
        optimizer.step()
    if isinstance(optimizer, ds.Optimizer):
        (weight,) = optimizer.master_weights().values()
    return (start - weight.detach().float()).mean().item()


def main():
    import bitsandbytes
    import torchao.optim

    makers = {
        "16-bit": partial(ds.Adam, state_bits=16),
        "8-bit": partial(ds.Adam, state_bits=8),
        "bitsandbytes 8-bit": bitsandbytes.optim.Adam8bit,
        "4-bit": partial(ds.Adam, state_bits=4),
        "torchao 4-bit": torchao.optim.Adam4bit,
    }
    print_header("stream", *makers)
    for stream in STREAMS:
        print_row(stream, *(f"{x:.3f}" for x in drifts(stream, makers.values())))

    print()
    print_header("bfloat16 weights", "share of float32's distance")
    full = distance_moved(torch.optim.AdamW, torch.float32)
    for rounding in ("stochastic", "kahan", "master", "nearest"):
        moved = distance_moved(partial(ds.AdamW, rounding=rounding), torch.bfloat16)
        print_row(rounding, f"{moved / full:.1%}")
    print_row("torch's AdamW", f"{distance_moved(torch.optim.AdamW, torch.bfloat16) / full:.1%}")


if __name__ == "__main__":
    main()
