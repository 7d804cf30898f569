"""Held-out loss of the demo's model with 8-bit state and with bfloat16 weights, beside float32."""

import argparse
import multiprocessing
import statistics
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace

import torch

import downslope as ds
from benchmarks.workloads import print_header, print_row
from downslope.tools.compare.task import held_out_loss
from downslope.tools.compare.text_task import text_task

STEPS, WARMUP, BATCH, SEEDS = 600, 40, 16, 3
RECIPES = {
    "adamw": {"lr": 3e-3, "betas": (0.9, 0.95), "weight_decay": 0.1},
    "lion": {"lr": 6e-4, "weight_decay": 0.5},
    "prodigy": {
        "betas": (0.9, 0.95),
        "weight_decay": 0.1,
        "use_bias_correction": True,
        "safeguard_warmup": True,
    },
    "muon": {"lr": 0.02, "fallback": {"lr": 3e-3}, "precision": "full"},
    "schedule_free_adamw": {"lr": 5e-3, "warmup_steps": WARMUP},
}
FORMS = {
    "float32": (torch.float32, {}),
    "8-bit state": (torch.float32, {"state_bits": 8}),
    "bfloat16 weights": (torch.bfloat16, {}),
}


def in_float32(model, windows):
    """The passes run in float32 on the stored weights, so that only the storage differs."""
    weights = {key: param.float() for key, param in model.named_parameters()}
    return torch.func.functional_call(model, weights, windows)


def final_loss(name, form, seed):
    torch.set_num_threads(1)
    torch.manual_seed(seed)
    dtype, storage = FORMS[form]
    task = replace(text_task(BATCH), loss=in_float32)
    model = task.model().to(dtype)
    optimizer = ds.build(
        model, {"type": name, **RECIPES[name], **storage, "clip": {"global_norm": 1}}
    )

    def rate(step):
        return 1 if "warmup_steps" in RECIPES[name] else min((step + 1) / WARMUP, 1 - step / STEPS)

    schedule, windows = (
        torch.optim.lr_scheduler.LambdaLR(optimizer, rate),
        task.data(seed),
    )
    for _ in range(STEPS):
        optimizer.zero_grad()
        in_float32(model, next(windows)).backward()
        optimizer.step()
        schedule.step()
    with optimizer.eval_weights():
        return held_out_loss(task, model)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("types", nargs="*", default=list(RECIPES))
    print_header("type", *FORMS, "spread of float32's seeds")
    with ProcessPoolExecutor(torch.get_num_threads(), multiprocessing.get_context("spawn")) as pool:
        for name in parser.parse_args().types:
            runs = [[pool.submit(final_loss, name, f, s) for s in range(SEEDS)] for f in FORMS]
            losses = [[run.result() for run in seeds] for seeds in runs]
            full, *narrow = map(statistics.mean, losses)
            cells = (f"{loss:.4f} ({loss / full - 1:+.2%})" for loss in narrow)
            print_row(
                name, f"{full:.4f}", *cells, f"{(max(losses[0]) - min(losses[0])) / full:.2%}"
            )


if __name__ == "__main__":
    main()
