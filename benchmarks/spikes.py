"""Counts the spikes that `monitor` reports on the built-in text task, healthy and with faults."""

import argparse

import torch

import downslope as ds
from benchmarks.workloads import print_header, print_row
from downslope.tools.compare.text_task import text_task

COSINE = {"type": "cosine", "warmup": 50}
RUNS = [
    ({"type": "adamw", "lr": 3e-3, "schedule": COSINE, "clip": 1.0}, 16),
    ({"type": "adamw", "lr": 1e-3}, 2),
    ({"type": "muon", "lr": 3e-3, "clip": 1.0}, 4),
    ({"type": "lion", "lr": 3e-4}, 4),
    ({"type": "sgd", "lr": 0.1, "momentum": 0.9}, 4),
]
"""Each recipe with its batch size."""
FAULT = 30
"""What a fault multiplies the gradient of one linear layer's output by."""


def run(recipe, batch_size, steps, seed):
    """The healthy steps' spikes; then, with a fault in each layer, those found and placed."""
    task = text_task(batch_size)
    torch.manual_seed(seed)
    model, batches = task.model(), task.data(seed)
    optimizer = ds.build(model, recipe | {"monitor": True}, total_steps=2 * steps)

    def step():
        model(next(batches)).backward()
        optimizer.step()
        optimizer.zero_grad()
        return optimizer.last_step.culprit

    def amplify(module, inputs, output):
        output.register_hook(lambda grad: grad * FAULT)

    alarms, found = sum(step() is not None for _ in range(steps)), {}
    for name, layer in model.named_modules():
        if isinstance(layer, torch.nn.Linear):
            with layer.register_forward_hook(amplify):
                found[name] = step() or ""
            for _ in range(8):
                step()
    placed = sum(culprit.startswith(f"{name}.") for name, culprit in found.items())
    return alarms, len(found), sum(map(bool, found.values())), placed


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=500)
    parser.add_argument("--seed", type=int, default=1)
    args = parser.parse_args()
    print_header("type", "batch", "false alarms", "faults", "found", "right layer")
    for recipe, size in RUNS:
        print_row(recipe["type"], size, *run(recipe, size, args.steps, args.seed))


if __name__ == "__main__":
    main()
