"""Fine-tunes all of SmolLM2-135M on Python's documentation in the least memory, and then with
torch's AdamW. Each run has a process of its own, so that its peak is its own."""

import argparse
import multiprocessing
import os
import resource
import sys
from concurrent.futures import ProcessPoolExecutor
from typing import NamedTuple

import torch
from tqdm import tqdm
from transformers import AutoModelForCausalLM, AutoTokenizer, get_linear_schedule_with_warmup

import downslope as ds
from downslope.algorithms.newton_schulz import has_fast_bfloat16
from examples.cpu_matmul import multiply_in_float32
from examples.lora import data

PRESET = "preset:finetune_low_memory"


def with_downslope(model, steps):
    optimizer = ds.build(model, PRESET, total_steps=steps)

    def step(loss):
        optimizer.backward(loss)  # It clips and updates as the gradients come, and frees them.
        optimizer.step()
        optimizer.zero_grad()

    return step


def with_torch(model, steps):
    """The preset's rate, schedule and clipping."""
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4, weight_decay=0, fused=True)
    scheduler = get_linear_schedule_with_warmup(optimizer, round(0.05 * steps), steps)

    def step(loss):
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        scheduler.step()
        optimizer.zero_grad()

    return step


RUNS = [
    (f"{PRESET}, bfloat16", with_downslope, torch.bfloat16),
    ("torch's AdamW, bfloat16", with_torch, torch.bfloat16),  # It rounds small updates away.
    ("torch's AdamW, float32", with_torch, torch.float32),
]


class Result(NamedTuple):
    first_loss: float
    loss: float
    peak_bytes: int
    before_model: int
    """What Python and the libraries took before that."""


def peak_bytes(device):
    """The most that torch has held on a GPU, or that this process has held on the CPU."""
    if device != "cpu":
        return torch.accelerator.max_memory_allocated(device)
    unit = 1 if sys.platform == "darwin" else 1024
    return unit * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss


def loss_of(model, row):
    tokens = row["input_ids"][None].to(model.device)
    return model(tokens, labels=tokens, use_cache=False).loss


@torch.no_grad()
def held_out_loss(model, rows):
    model.eval()
    return sum(loss_of(model, row).item() for row in rows) / len(rows)


def run(trainer, dtype, args):
    torch.manual_seed(0)
    training, held_out = data(AutoTokenizer.from_pretrained(args.model))
    order = torch.randint(len(training), (args.steps,)).tolist()
    before = peak_bytes(args.device)
    model = AutoModelForCausalLM.from_pretrained(args.model, dtype=dtype).to(args.device)
    if dtype == torch.bfloat16 and args.device == "cpu" and not has_fast_bfloat16(model.device):
        multiply_in_float32(model)
    first_loss = held_out_loss(model, held_out)
    step = trainer(model.train(), args.steps)
    for at in tqdm(order, desc=trainer.__name__.replace("_", " "), mininterval=0.5):
        step(loss_of(model, training[at]))
    loss = held_out_loss(model, held_out)
    return Result(first_loss, loss, peak_bytes(args.device), before)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    default = "HuggingFaceTB/SmolLM2-135M-Instruct"
    parser.add_argument("--model", default=default, help="a hub's name or a folder")
    parser.add_argument("--steps", type=int, default=40, help="of 64 tokens each")
    parser.add_argument("--device", default="cpu", help="such as cuda")
    args = parser.parse_args()

    os.environ["MALLOC_MMAP_THRESHOLD_"] = "65536"  # So that glibc gives freed tensors back.
    for name, trainer, dtype in RUNS:
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
            result = process.submit(run, trainer, dtype, args).result()
        peak, before = result.peak_bytes / 1e6, result.before_model / 1e6
        print(
            f"{name}: peak memory {peak:.0f} MB ({before:.0f} before the model was loaded), "
            f"held-out loss {result.loss:.3f}, from {result.first_loss:.3f}"
        )


if __name__ == "__main__":
    main()
