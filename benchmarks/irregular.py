"""Times steps that differ from one to the next, interleaved with torch's in one process."""

import argparse
import random
import statistics
import time

import torch

import downslope as ds
from benchmarks.timing import COMPARISON, add_arguments, comparison, in_runs
from benchmarks.workloads import WORKLOADS, hardware, make_params, print_header, print_row

WARM_UP = 200
"""Steps before timing starts, in which the step counts drift apart."""


class Case:
    """`change` gives new gradients, and makes whatever edit the case is about."""

    name: str
    shapes = WORKLOADS["lora"]
    peer_name = "torch fused"

    def __init__(self, library):
        self.params, self.random = make_params(self.shapes), random.Random(0)
        self.pool = self.gradients()
        self.optimizer = self.build(library, {"fused": True} if library is torch.optim else {})

    def gradients(self):
        return [0.01 * torch.randn_like(param) for param in self.params]

    def build(self, library, flags):
        return library.AdamW(self.params, **flags)

    def change(self):
        for param, values in zip(self.params, self.pool, strict=True):
            param.grad = values.clone()


class Experts(Case):
    name = "2,000 tensors, a random half with gradients"
    shapes = 2000 * [(32, 64)]

    def change(self):
        for param, values in zip(self.params, self.pool, strict=True):
            param.grad = values.clone() if self.random.random() < 0.5 else None


class Missing(Case):
    name = "400 tensors, a random one without a gradient"

    def change(self):
        super().change()
        self.random.choice(self.params).grad = None


class Transposed(Case):
    name = "400 tensors, a random gradient transposed"

    def change(self):
        super().change()
        param = self.random.choice(self.params)
        param.grad = param.grad.t().contiguous().t()


class Groups(Case):
    name = "300 groups of two tensors, each with new betas and decay"
    shapes = 300 * WORKLOADS["lora"][:2]

    def build(self, library, flags):
        return library.AdamW(
            [{"params": self.params[at : at + 2]} for at in range(0, 600, 2)], **flags
        )

    def change(self):
        super().change()
        for group in self.optimizer.param_groups:
            group["betas"] = self.random.uniform(0.85, 0.95), self.random.uniform(0.95, 0.999)
            group["weight_decay"] = self.random.uniform(0.01, 0.1)


class Tables(Case):
    name = "26 sparse tables, SGD"
    shapes = 26 * [(50_000, 64)]
    peer_name = "torch"

    def gradients(self):
        return torch.randn(2048, 64)

    def build(self, library, flags):
        return library.SGD(self.params, lr=0.01)

    def change(self):
        for param in self.params:
            param.grad, rows = None, torch.randint(len(param), (len(self.pool),))
            torch.nn.functional.embedding(rows, param, sparse=True).backward(self.pool.clone())


CASES = {case.__name__.lower(): case for case in Case.__subclasses__()}


def _time(case):
    case.change()
    start = time.perf_counter()
    case.optimizer.step()
    return time.perf_counter() - start


def measure(kind, seconds):
    """The median milliseconds of our step and of torch's."""
    cases, times = [kind(ds), kind(torch.optim)], []
    for _ in range(WARM_UP if kind is Experts else 3):
        list(map(_time, cases))
    end = time.perf_counter() + seconds
    while time.perf_counter() < end:
        times.append(list(map(_time, cases)))
    return [1e3 * statistics.median(each) for each in zip(*times, strict=True)]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", help=f"any of {', '.join(CASES)}; by default all")
    add_arguments(parser)
    args = parser.parse_args()
    if unknown := set(args.cases) - CASES.keys():
        parser.error(f"no case is called {min(unknown)}")
    print(hardware(), end="\n\n")
    print_header("step", "peer", *COMPARISON)
    kinds = [CASES[name] for name in args.cases or CASES]
    for kind, runs in in_runs(kinds, lambda kind: measure(kind, args.seconds), args.runs):
        print_row(kind.name, kind.peer_name, *comparison(*zip(*runs, strict=True)))


if __name__ == "__main__":
    main()
