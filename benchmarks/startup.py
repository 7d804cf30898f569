"""Times the import and the first step in new processes, with a cold and a warm kernel cache."""

import os
import statistics
import subprocess
import sys
import tempfile

from benchmarks.workloads import hardware, print_header, print_row

_SCRIPT = """
import sys, time, torch
start = time.perf_counter()
import downslope as ds
imported = time.perf_counter() - start
from benchmarks.workloads import WORKLOADS, make_params
params = make_params(WORKLOADS["gpt"])
for param in params:
    param.grad = torch.randn_like(param)
optimizer = ds.build(params, {"type": sys.argv[1], "clip": {"global_norm": 1.0}})
start = time.perf_counter()
optimizer.step()
print(imported, time.perf_counter() - start)
"""
TYPES = ["adamw", "prodigy"]
RUNS = 5


def run(name, cache):
    environment = os.environ | {"DOWNSLOPE_CACHE_DIR": cache}
    environment.pop("PYTHONDONTWRITEBYTECODE", None)  # An installed package has its bytecode.
    output = subprocess.check_output([sys.executable, "-c", _SCRIPT, name], env=environment)
    return [float(word) for word in output.split()]


def cold_then_warm(name):
    with tempfile.TemporaryDirectory() as cache:
        _, cold = run(name, cache)
        imported, warm = run(name, cache)
    return imported, cold, warm


def median_and_range(seconds):
    return f"{statistics.median(seconds):.2f} ({min(seconds):.2f}-{max(seconds):.2f})"


def main():
    print(hardware(), end="\n\n")
    print_header("type, with clipping", "import, s", "cold first step, s", "warm first step, s")
    for name in TYPES:
        columns = zip(*(cold_then_warm(name) for _ in range(RUNS)), strict=True)
        print_row(name, *map(median_and_range, columns))


if __name__ == "__main__":
    main()
