"""Trains a small transformer from a recipe, and times the step beside torch's."""

import argparse
import copy
import statistics
import time
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import torch
from tqdm import trange

import downslope as ds
from downslope.tools.compare.task import held_out_loss
from downslope.tools.compare.text_task import text_task

RECIPE = Path(__file__).with_suffix(".yaml")


class Result(NamedTuple):
    backend: str
    first_loss: float
    loss: float
    step_ms: float
    peer: str
    peer_ms: float


def task_on(device):
    task = text_task(batch_size=32)
    return replace(
        task,
        model=lambda: task.model().to(device),
        loss=lambda model, windows: model(windows.to(device)),
    )


def clock(device):
    """The time, once the device has done its work."""
    if device.type != "cpu":
        torch.accelerator.synchronize(device)
    return time.perf_counter()


def train(task, model, step, steps, title):
    """Returns the median milliseconds of `step`."""
    windows, times = task.data(0), []
    for _ in (bar := trange(steps, desc=title, mininterval=0.5)):
        model.zero_grad()
        loss = task.loss(model, next(windows))
        loss.backward()
        start = clock(loss.device)
        step()
        times.append(clock(loss.device) - start)
        bar.set_postfix(loss=f"{loss.item():.3f}", refresh=False)
    return 1e3 * statistics.median(times)


def run(task, recipe, steps):
    torch.manual_seed(0)
    model = task.model()
    twin, first_loss = copy.deepcopy(model), held_out_loss(task, model)
    optimizer = ds.build(model, recipe)
    ours = train(task, model, optimizer.step, steps, "downslope")
    backends = sorted({row.backend for row in optimizer.explain().rows if row.storage != "frozen"})

    peer = torch.optim.AdamW(twin.parameters(), fused=True)
    limit = optimizer.recipe.clip.global_norm

    def torch_step():
        if limit:
            torch.nn.utils.clip_grad_norm_(twin.parameters(), limit)
        peer.step()

    theirs = train(task, twin, torch_step, max(1, steps // 10), "timing torch")
    name = "clip_grad_norm_ and fused AdamW" if limit else "fused AdamW"
    return Result(", ".join(backends), first_loss, held_out_loss(task, model), ours, name, theirs)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("recipe", nargs="?", default=RECIPE)
    parser.add_argument("--steps", type=int, default=600)
    parser.add_argument("--device", default="cpu", help="such as cuda")
    args = parser.parse_args()

    result = run(task_on(args.device), args.recipe, args.steps)
    fused = " (fused kernels)" if result.backend in ("cpu", "triton") else ""
    print(f"back end: {result.backend}{fused}")
    print(f"held-out loss: {result.loss:.3f} nats per byte, from {result.first_loss:.3f}")
    print(
        f"step time: {result.step_ms:.2f} ms, "
        f"beside {result.peer_ms:.2f} ms for torch's {result.peer}"
    )


if __name__ == "__main__":
    main()
