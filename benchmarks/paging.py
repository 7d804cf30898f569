"""The anonymous resident memory that state adds, which the system cannot evict. Linux only."""

import multiprocessing
import re
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import torch

import downslope as ds
from benchmarks.timing import median_times
from benchmarks.workloads import WORKLOADS, hardware, make_params, print_header, print_row


def anonymous_bytes():
    return 1024 * int(re.search(r"RssAnon:\s*(\d+)", Path("/proc/self/status").read_text())[1])


def stepped(params, name):
    optimizer = ds.build(params, name)
    for _ in range(3):
        optimizer.step()
    return optimizer


def measure(name):
    small, params = make_params([(64, 64), (8,)]), make_params(WORKLOADS["gpt"])
    for param in small + params:
        param.grad = torch.randn_like(param)
    stepped(small, name)  # The compiler's memory is not the state's.
    before = anonymous_bytes()
    optimizer = stepped(params, name)
    added, state = anonymous_bytes() - before, optimizer.memory().total_bytes
    (time,) = median_times([(params, optimizer)], seconds=5)
    per_weight = state / sum(param.numel() for param in params)
    return f"{state / 1e6:.1f}", f"{per_weight:.3f}", f"{added / 1e6:.1f}", f"{time:.1f}"


def main():
    print(hardware(), end="\n\n")
    print_header("type, on gpt", "state, MB", "bytes per weight", "anonymous, MB", "step, ms")
    adamws = [f"{paged}adamw{bits}" for bits in ("", "_8bit", "_4bit") for paged in ("", "paged_")]
    for name in (*adamws, "lion_8bit"):
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
            print_row(name, *process.submit(measure, name).result())


if __name__ == "__main__":
    main()
