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


def run(name, cache):
    environment = os.environ | {"DOWNSLOPE_CACHE_DIR": cache}
    environment.pop("PYTHONDONTWRITEBYTECODE", None)  # An installed package has its bytecode.
    output = subprocess.check_output([sys.executable, "-c", _SCRIPT, name], env=environment)
    return [float(word) for word in output.split()]


def main():
    print(hardware(), end="\n\n")
    print_header("type, with clipping", "import, s", "cold first step, s", "warm first step, s")
    for name in TYPES:
        with tempfile.TemporaryDirectory() as cache:
            (_, cold), *warm = (run(name, cache) for _ in range(4))
        imported, step = map(statistics.median, zip(*warm, strict=True))
        print_row(name, f"{imported:.2f}", f"{cold:.2f}", f"{step:.2f}")


if __name__ == "__main__":
    main()
