"""How far narrow state takes algorithms with slow averages from float32, on the same gradients."""

from dataclasses import replace

import torch

import downslope as ds
from benchmarks.workloads import print_header, print_row
from downslope.algorithms.registry import BUILT_IN

SHAPE, STEPS, WIDTHS = (16, 256), 10_000, (16, 8, 4)


def without_least_widths(name):
    """Registers the algorithm again, with every slot as narrow as `state_bits` says."""
    original = BUILT_IN[name]

    def slots(self, options, shape):
        return {key: replace(it, min_bits=0) for key, it in original.slots(options, shape).items()}

    members = {"name": f"{name}_all_narrow", "slots": slots, "__module__": __name__}
    return ds.register_optimizer(type(f"{name}_all_narrow", (type(original),), members)).name


def drifts(name):
    """For each width, on plain and on spread gradients: the distance from float32's weights, as a
    share of the distance moved."""
    generator = torch.Generator().manual_seed(0)
    mean, spread = torch.randn(2, *SHAPE, generator=generator)
    scales = torch.stack([torch.ones(SHAPE), torch.exp(1.5 * spread)])
    grads, runs = torch.empty_like(scales), {}
    for bits in (32, *WIDTHS):
        runs[bits] = [torch.zeros(SHAPE, requires_grad=True) for _ in grads]
        for weight, grad in zip(runs[bits], grads, strict=True):
            weight.grad = grad
    groups = [{"params": weights, "state_bits": bits} for bits, weights in runs.items()]
    optimizer = ds.build(groups, {"type": name, "weight_decay": 0})
    for _ in range(STEPS):
        torch.mul(0.3 * mean + torch.randn(SHAPE, generator=generator), scales, out=grads)
        optimizer.step()
    return [
        [(a - b).norm() / b.norm() for a, b in zip(runs[bits], runs[32], strict=True)]
        for bits in WIDTHS
    ]


def main():
    torch.set_num_threads(1)
    print_header("algorithm", *(f"{bits}-bit" for bits in WIDTHS))
    names = ["ademamix", without_least_widths("ademamix"), "adopt", without_least_widths("adopt")]
    for name in (*names, "stable_adamw", "came"):
        print_row(name, *(" / ".join(f"{x:.3f}" for x in pair) for pair in drifts(name)))


if __name__ == "__main__":
    main()
