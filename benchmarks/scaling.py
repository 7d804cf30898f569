"""How a step's time and memory grow with the size and the number of tensors."""

import resource
import statistics
import time

import torch

import downslope as ds
from benchmarks.processes import in_new_process
from benchmarks.workloads import WORKLOADS, hardware, make_params, print_header, print_row

SIZES = {
    "gpt": WORKLOADS["gpt"],
    "gpt x 10": 10 * WORKLOADS["gpt"],
    "2,000 of (8, 96)": 2000 * [(8, 96)],
    "20,000 of (8, 96)": 20_000 * [(8, 96)],
}


def _peak():
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024


def steps(params):
    optimizer, times = ds.AdamW(params, clip={"global_norm": 1.0}), []
    for _ in range(12):
        start = time.perf_counter()
        optimizer.step()
        times.append(time.perf_counter() - start)
    return times, optimizer.memory().total_bytes


def measure(name):
    """In a process of its own, so that the peak is its own."""
    small, params = make_params([(9,)]), make_params(SIZES[name])
    for param in (*small, *params):
        param.grad = torch.full_like(param, 0.01)
    steps(small)
    before = _peak()
    times, state = steps(params)
    beyond = _peak() - before - state
    cells = f"{times[0]:.2f}", f"{1e3 * statistics.median(times[2:]):.1f}", f"{state / 1e6:.0f}"
    return name, *cells, f"{beyond / 1e6:.0f}"


def main():
    print(hardware(), end="\n\n")
    print_header(
        "AdamW with clipping", "first step, s", "step, ms", "state, MB", "peak beyond it, MB"
    )
    for name in SIZES:
        print_row(*in_new_process(measure, name))


if __name__ == "__main__":
    main()
