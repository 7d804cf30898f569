"""Peak memory of whole training steps on bfloat16 weights, beside the peers. Linux only."""

import argparse
import gc
from contextlib import nullcontext
from functools import partial
from typing import NamedTuple

import torch
from torch import nn

import downslope as ds
from benchmarks.processes import (
    in_new_process,
    reset_peak,
    resident_bytes,
    return_freed_memory,
)
from benchmarks.workloads import hardware, print_header, print_row

SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"
STEPS, TOKENS = 3, 4
NORM = {"clip": {"global_norm": 1.0}}


class Residual(nn.Sequential):
    def forward(self, x):
        return x + super().forward(x)


def synthetic(layers=28, width=768, device="cpu"):
    """A model and its loss. By default, 99M weights in 56 matrices."""
    like = {"dtype": torch.bfloat16, "device": device}
    model = nn.Sequential()
    for _ in range(layers):
        up, down = nn.Linear(width, 3 * width, **like), nn.Linear(3 * width, width, **like)
        model.append(Residual(nn.LayerNorm(width, **like), up, nn.GELU(), down))
    return model, lambda: model(torch.randn(TOKENS, width, **like)).square().mean()


def smollm2(layers=30):
    """Its embedding is also its head, and has a fifth of the weights."""
    import transformers

    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    model = transformers.AutoModelForCausalLM.from_pretrained(
        SMOLLM2, dtype=torch.bfloat16, num_hidden_layers=layers, use_cache=False
    )
    tokens = torch.randint(model.config.vocab_size, (1, TOKENS))
    return model.train(), lambda: model(tokens, labels=tokens).loss


MODELS = {"synthetic": synthetic, "smollm2": smollm2}


def ours(model, loss, recipe, micro_batches=1):
    """Like each peer's function, it returns a training step and the predicted peak."""
    optimizer = ds.build(model, recipe)

    def step():
        for left in reversed(range(micro_batches)):
            with optimizer.accumulating() if left else nullcontext():
                optimizer.backward(loss())
        optimizer.step()
        optimizer.zero_grad()

    return step, optimizer.memory(accumulating=micro_batches > 1).peak_bytes


def _plain_step(optimizer, loss):
    loss().backward()
    optimizer.step()
    optimizer.zero_grad()


def torch_fused(model, loss):
    optimizer = torch.optim.AdamW(model.parameters(), fused=True)
    return partial(_plain_step, optimizer, loss), None


def optimi_release(model, loss):
    import optimi

    optimizer = optimi.AdamW(model.parameters(), lr=1e-3, gradient_release=True)

    def step():
        optimi.prepare_for_gradient_release(model, optimizer)
        _plain_step(optimizer, loss)
        optimi.remove_gradient_release(model)  # Its hooks would keep the first model alive.

    return step, None


def bitsandbytes_8bit(model, loss):
    import bitsandbytes

    optimizer = bitsandbytes.optim.AdamW8bit(model.parameters())
    return partial(_plain_step, optimizer, loss), None


def _row(name, gradients="keep", micro_batches=1, **more):
    recipe = {"type": name, "gradients": gradients, **more}
    return partial(ours, recipe=recipe, micro_batches=micro_batches)


ROWS = {
    "torch fused AdamW": torch_fused,
    "optimi AdamW, gradient release": optimi_release,
    "bitsandbytes 8-bit AdamW": bitsandbytes_8bit,
    "adamw_8bit": _row("adamw_8bit"),
    "adamw_8bit, release": _row("adamw_8bit", "release"),
    "adamw_4bit, compress, global norm, 4 micro-batches": _row("adamw_4bit", "compress", 4, **NORM),
    "adamw_4bit, release, global norm": _row("adamw_4bit", "release", **NORM),
    "adafactor, release": _row("adafactor", "release"),
}


def train(make, row):
    """Returns the number of weights, and the predicted peak if the optimizer is ours."""
    torch.manual_seed(0)
    model, loss = make()
    step, predicted = ROWS[row](model, loss)
    for _ in range(STEPS):
        step()
    return sum(param.numel() for param in model.parameters()), predicted


class Peak(NamedTuple):
    weights: int
    predicted: int | None
    measured: int
    """What the high-water mark adds to `fixed`."""
    fixed: int
    """The process before it has the model: Python, the libraries and any compiled kernels."""


def measure(model, row):
    train(partial(MODELS[model], layers=1), row)  # This loads all the code that the run needs.
    gc.collect()
    reset_peak()
    fixed = resident_bytes("VmRSS")
    weights, predicted = train(MODELS[model], row)
    return Peak(weights, predicted, resident_bytes("VmHWM") - fixed, fixed)


def _cells(model, row):
    peak = in_new_process(measure, model, row)
    predicted = "" if peak.predicted is None else f"{peak.predicted / peak.weights:.2f}"
    sizes = (f"{size / 1e6:.0f}" for size in (peak.measured, peak.fixed))
    return f"{peak.measured / peak.weights:.2f}", predicted, *sizes


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", choices=MODELS, help="by default both")
    parser.add_argument("--only", default="", metavar="TEXT", help="the rows whose name has this")
    args = parser.parse_args()
    if not (rows := [row for row in ROWS if args.only in row]):
        parser.error(f"no row's name contains {args.only!r}")
    return_freed_memory()
    print(hardware())
    for model in [args.model] if args.model else MODELS:
        print()
        print_header(f"on {model}", "bytes per weight", "predicted", "peak, MB", "fixed, MB")
        for row in rows:
            print_row(row, *_cells(model, row))


if __name__ == "__main__":
    main()
