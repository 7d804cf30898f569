"""Runs steps on the GPU, each within a time limit, and writes a file of findings for each."""

import argparse
import os
import signal
import sys
from importlib import import_module
from pathlib import Path

import torch

from benchmarks.gpu.runner import Setup, run_step

STEPS = "kernels", "speed", "systems", "contract"
"""Each is a module with `cases(setup)`, and `PARALLEL`: whether cases may share the device."""


def parse_arguments():
    parser = argparse.ArgumentParser(prog="python -m benchmarks.gpu", description=__doc__)
    add = parser.add_argument
    add("steps", nargs="*", metavar="STEP", help=f"of {', '.join(STEPS)}; all by default")
    add("--out", type=Path, default="gpu_findings", help="the folder for the findings")
    add("--only", action="append", metavar="TEXT", help="run the cases whose name contains this")
    add("--limit", type=float, default=280, help="seconds for each step; a case may take half")
    add("--jobs", type=int, default=min(16, os.cpu_count() or 1), help="cases at a time")
    add("--seconds", type=float, default=0.3, help="least time for each timing")
    add("--dry-run", action="store_true", help="small sizes, on the CPU, in Triton's interpreter")
    args = parser.parse_args()
    if unknown := [step for step in args.steps if step not in STEPS]:
        parser.error(f"there is no step {unknown[0]!r}; choose from {', '.join(STEPS)}")
    if args.jobs < 1 or args.limit <= 0:
        parser.error("--jobs and --limit must be positive")
    if not (args.dry_run or torch.cuda.is_available()):
        parser.error("torch sees no GPU; --dry-run tries the steps without one")
    return parser, args


def main():
    parser, args = parse_arguments()
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(143))  # The runner then ends its cases.
    os.environ["HF_HUB_OFFLINE"] = "1"  # bitsandbytes would look for kernels there.
    if args.dry_run:
        os.environ.update(TRITON_INTERPRET="1", CUDA_VISIBLE_DEVICES="")
    setup, chosen = Setup(args.dry_run, args.seconds, args.jobs), {}
    texts = args.only or [""]
    for name in args.steps or STEPS:
        step = import_module(f"benchmarks.gpu.{name}")
        cases = step.cases(setup)
        if cases := {key: cases[key] for key in cases if any(text in key for text in texts)}:
            chosen[name] = cases, args.jobs if step.PARALLEL else 1
    if not chosen:
        parser.error(f"no case's name contains {' or '.join(map(repr, texts))}")

    args.out.mkdir(parents=True, exist_ok=True)
    passed = [
        run_step(cases, setup, args.out / f"{name}.jsonl", jobs, args.limit)
        for name, (cases, jobs) in chosen.items()
    ]
    sys.exit(not all(passed))


if __name__ == "__main__":
    main()
