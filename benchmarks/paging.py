"""The anonymous resident memory that state adds, which the system cannot evict. Linux only."""

import torch

import downslope as ds
from benchmarks.processes import in_new_process, resident_bytes
from benchmarks.timing import median_times
from benchmarks.workloads import WORKLOADS, hardware, make_params, print_header, print_row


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
    before = resident_bytes("RssAnon")
    optimizer = stepped(params, name)
    added, state = resident_bytes("RssAnon") - before, optimizer.memory().total_bytes
    (time,) = median_times([(params, optimizer)], seconds=5)
    per_weight = state / sum(param.numel() for param in params)
    return f"{state / 1e6:.1f}", f"{per_weight:.3f}", f"{added / 1e6:.1f}", f"{time:.1f}"


def main():
    print(hardware(), end="\n\n")
    print_header("type, on gpt", "state, MB", "bytes per weight", "anonymous, MB", "step, ms")
    adamws = [f"{paged}adamw{bits}" for bits in ("", "_8bit", "_4bit") for paged in ("", "paged_")]
    for name in (*adamws, "lion_8bit"):
        print_row(name, *in_new_process(measure, name))


if __name__ == "__main__":
    main()
