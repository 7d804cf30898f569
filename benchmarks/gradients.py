"""Times whole training steps of GPT-2 under each way of handling gradients."""

import argparse
import statistics
import time

import torch
from transformers import GPT2Config, GPT2LMHeadModel

import downslope as ds
from benchmarks.workloads import hardware, print_header, print_row

NORM = {"clip": {"global_norm": 1.0}}
ROWS = {
    "release": ("release", {}),
    "release_norm": ("release", NORM),
    "compress": ("compress", {}),
    "compress_norm": ("compress", NORM),
}


def seconds(model, optimizer, tokens):
    """Forward, backward and step."""
    start = time.perf_counter()
    optimizer.backward(model(tokens, labels=tokens).loss)
    optimizer.step()
    optimizer.zero_grad()
    return time.perf_counter() - start


def measure(mode, options, rounds):
    """The two take turns, each on a model of its own."""
    runs = []
    for gradients in ("keep", mode):
        torch.manual_seed(0)
        model = GPT2LMHeadModel(GPT2Config())
        runs.append((model, ds.AdamW(model, lr=1e-5, gradients=gradients, **options), []))
    for _ in range(1 + rounds):
        tokens = torch.randint(50_000, (1, 512))
        for model, optimizer, record in runs:
            record.append(seconds(model, optimizer, tokens))
    return [statistics.median(record[1:]) for _, _, record in runs]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("rows", nargs="*", default=ROWS, help=", ".join(ROWS))
    parser.add_argument("--rounds", type=int, default=5)
    arguments = parser.parse_args()
    print(hardware(), end="\n\n")
    print_header("row", "keep, s", "this mode, s", "ratio")
    for name in arguments.rows:
        keep, ours = measure(*ROWS[name], arguments.rounds)
        print_row(name, f"{keep:.2f}", f"{ours:.2f}", f"{keep / ours:.2f}x")


if __name__ == "__main__":
    main()
