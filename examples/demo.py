"""Trains a small transformer from a recipe, and times the step beside torch's."""

import argparse
import copy
import statistics
import time
from pathlib import Path

import torch
from tqdm import trange

import downslope as ds
from downslope.tools.compare.task import held_out_loss
from downslope.tools.compare.text_task import text_task


def train(model, windows, step, steps, title):
    """Returns the median milliseconds of `step`."""
    times = []
    for _ in (bar := trange(steps, desc=title, mininterval=0.5)):
        model.zero_grad()
        loss = model(next(windows))
        loss.backward()
        start = time.perf_counter()
        step()
        times.append(time.perf_counter() - start)
        bar.set_postfix(loss=f"{loss.item():.3f}", refresh=False)
    return 1e3 * statistics.median(times)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("recipe", nargs="?", default=Path(__file__).with_suffix(".yaml"))
    parser.add_argument("--steps", type=int, default=600)
    args = parser.parse_args()

    torch.manual_seed(0)
    task = text_task(batch_size=32)
    windows, model = task.data(0), task.model()
    twin, before = copy.deepcopy(model), held_out_loss(task, model)
    optimizer = ds.build(model, args.recipe)
    ours = train(model, windows, optimizer.step, args.steps, "downslope")

    peer = torch.optim.AdamW(twin.parameters(), fused=True)
    limit = optimizer.recipe.clip.global_norm

    def torch_step():
        if limit:
            torch.nn.utils.clip_grad_norm_(twin.parameters(), limit)
        peer.step()

    theirs = train(twin, windows, torch_step, max(1, args.steps // 10), "timing torch")
    print(f"held-out loss: {held_out_loss(task, model):.3f} nats per byte, from {before:.3f}")
    peer_name = "clip_grad_norm_ and fused AdamW" if limit else "fused AdamW"
    print(f"step time: {ours:.2f} ms, beside {theirs:.2f} ms for torch's {peer_name}")


if __name__ == "__main__":
    main()
