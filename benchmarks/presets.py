"""The presets as they ship, beside a tuned AdamW on the text task, and on a pre-trained model."""

import argparse

import torch

import downslope as ds
from benchmarks.workloads import hardware, print_header, print_row

STEPS, SHARE, SEEDS = 600, 0.7, 3
TUNED_ADAMW = {
    "optimizer": {"type": "adamw", "lr": 5e-3, "betas": (0.7, 0.99), "weight_decay": 0.1},
    "schedule": {"type": "wsd", "decay": "30%", "warmup": {"share": 0.2}},
    "clip": {"global_norm": 1.0},
}


def report(recipes, steps, task=None, sweep=(1,), seeds=SEEDS):
    found = ds.compare(
        recipes, task, steps=steps, sweep=sweep, seeds=seeds, evaluations=1, output=None
    )
    for entry in (entry for sweep in found.sweeps().values() for entry in sweep):
        losses = ", ".join(run.failure or f"{run.losses[-1]:.3f}" for run in entry.runs)
        costs = f"{entry.curve('seconds')[-1]:.1f}", f"{entry.state_bytes / 1e6:.2f}"
        print_row(entry.name, entry.runs[0].rate, steps, f"{entry.loss:.3f}", losses, *costs)
    return found


def from_scratch():
    report({"tuned adamw": TUNED_ADAMW}, STEPS, sweep=(0.5, 1, 2))
    report(["preset:pretrain", "preset:low_memory"], round(SHARE * STEPS))
    report(["preset:no_tuning"], STEPS)


def fine_tuning():
    from transformers import AutoModelForCausalLM, AutoTokenizer

    from examples.lora import data

    name = "distilbert/distilgpt2"
    parts = data(AutoTokenizer.from_pretrained(name))
    rows, held_out = (torch.stack([row["labels"] for row in part]) for part in parts)
    task = ds.Task(
        AutoModelForCausalLM.from_pretrained(name),
        torch.utils.data.DataLoader(rows, 4, shuffle=True),
        lambda model, batch: model(batch, labels=batch).loss,
        held_out.split(8),
    )
    found = report(["preset:finetune"], 30, task, sweep=(1 / 3, 1, 3), seeds=1)
    print(f"\nBefore any step, the loss is {found.runs[0].losses[0]:.3f}.")


def main():
    parts = {"scratch": from_scratch, "finetune": fine_tuning}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", nargs="?", choices=parts, help="by default both")
    chosen = parser.parse_args().part
    print(hardware(), end="\n\n")
    print_header("recipe", "rate", "steps", "held-out loss", "by seed", "seconds", "state, MB")
    for name, part in parts.items():
        if chosen in (None, name):
            part()


if __name__ == "__main__":
    main()
