"""Held-out loss with narrow state, weights and gradients, beside float32, on the same batches."""

import argparse
import multiprocessing
import statistics
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace

import torch

import downslope as ds
from benchmarks.workloads import print_header, print_row
from downslope.tools.compare.task import Task, held_out_loss
from downslope.tools.compare.text_task import text_task

STEPS, WARMUP, BATCH, SEEDS, MICRO_BATCHES = 600, 40, 16, 3, 4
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
    "float32": {},
    "8-bit state": {"state_bits": 8},
    "4-bit state": {"state_bits": 4},
    "bfloat16 weights": {},
    "compress": {"gradients": "compress"},
}
PRETRAINED, TUNING_STEPS, TUNING_WARMUP, TUNING_CONTEXT = "distilgpt2", 30, 3, 32


def in_float32(model, windows):
    """The passes run in float32 on the stored weights, so that only the storage differs."""
    weights = {key: param.float() for key, param in model.named_parameters()}
    return torch.func.functional_call(model, weights, windows)


def tuning_task():
    """All of distilgpt2, without dropout, on Python's documentation."""
    from transformers import AutoModelForCausalLM, AutoTokenizer

    from examples.lora import data

    name = f"distilbert/{PRETRAINED}"
    training, held_out = (
        torch.stack([row["input_ids"] for row in rows]).view(-1, TUNING_CONTEXT)
        for rows in data(AutoTokenizer.from_pretrained(name))
    )

    def batches(seed):
        order = torch.randperm(len(training), generator=torch.Generator().manual_seed(seed))
        return iter(training[order].split(MICRO_BATCHES))

    return Task(
        lambda: AutoModelForCausalLM.from_pretrained(name).eval(),
        batches,
        lambda model, rows: model(rows, labels=rows).loss,
        held_out.split(8),
    )


def final_loss(name, form, seed):
    torch.set_num_threads(1)
    torch.manual_seed(seed)
    if name == PRETRAINED:
        task, steps, warmup = tuning_task(), TUNING_STEPS, TUNING_WARMUP
        recipe = {"type": "adamw", "lr": 1e-4}
    else:
        task, steps, warmup = replace(text_task(BATCH), loss=in_float32), STEPS, WARMUP
        recipe = {"type": name, **RECIPES[name]}
    model = task.model().to(torch.bfloat16 if form == "bfloat16 weights" else torch.float32)
    optimizer = ds.build(model, recipe | FORMS[form] | {"clip": {"global_norm": 1}})

    def rate(step):
        return 1 if "warmup_steps" in recipe else min((step + 1) / warmup, 1 - step / steps)

    schedule, batches = torch.optim.lr_scheduler.LambdaLR(optimizer, rate), task.data(seed)
    parts = MICRO_BATCHES if form == "compress" else 1
    for _ in range(steps):
        optimizer.zero_grad()
        for part in next(batches).chunk(parts):
            (task.loss(model, part) / parts).backward()
        optimizer.step()
        schedule.step()
    with optimizer.eval_weights():
        return held_out_loss(task, model)


def forms_of(name):
    if name == PRETRAINED:
        return ["float32", "4-bit state", "compress"]
    keeps_8_bits = name in ("lion", "muon")
    left_out = {"compress": name != "adamw", "4-bit state": keeps_8_bits}
    return [form for form in FORMS if not left_out.get(form)]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("rows", nargs="*", default=[*RECIPES, PRETRAINED])
    print_header("row", *FORMS, "spread of float32's seeds")
    with ProcessPoolExecutor(torch.get_num_threads(), multiprocessing.get_context("spawn")) as pool:
        for name in parser.parse_args().rows:
            runs = {
                form: [pool.submit(final_loss, name, form, seed) for seed in range(SEEDS)]
                for form in forms_of(name)
            }
            losses = {form: [run.result() for run in seeds] for form, seeds in runs.items()}
            means = {form: statistics.mean(seeds) for form, seeds in losses.items()}
            full, seeds = means.pop("float32"), losses["float32"]
            cells = {form: f"{loss:.4f} ({loss / full - 1:+.2%})" for form, loss in means.items()}
            narrow = (cells.get(form, "") for form in list(FORMS)[1:])
            print_row(name, f"{full:.4f}", *narrow, f"{(max(seeds) - min(seeds)) / full:.2%}")


if __name__ == "__main__":
    main()
