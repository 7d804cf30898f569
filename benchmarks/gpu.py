"""Times `step()` on a GPU, from the call until the device is idle, beside its peers and a copy."""

import argparse
from functools import partial
from importlib.util import find_spec

import torch

import downslope as ds
from benchmarks.timing import ClippedAdamW, fused_adamw, median_times
from benchmarks.workloads import WORKLOADS, make_params, print_header, print_row


class Copy:
    """One device-to-device copy, which reads and writes `traffic` bytes for each weight."""

    def __init__(self, params, traffic):
        size = sum(param.numel() for param in params) * traffic // 2
        self._memory = torch.empty(2, size, dtype=torch.uint8, device=params[0].device)

    def step(self):
        self._memory[0].copy_(self._memory[1])


def rows():
    """The name, our recipe, the bytes moved per weight, the peer and the ratio that we aim for."""
    clipped = {"type": "adamw", "clip": {"global_norm": 1.0}}
    yield "adamw", {"type": "adamw"}, 28, "torch fused", fused_adamw, 1
    yield "adamw_clip", clipped, 32, "clip_grad_norm_ + fused", ClippedAdamW, 1.3
    if find_spec("bitsandbytes"):
        from bitsandbytes.optim import AdamW8bit

        yield "adamw_8bit", {"type": "adamw_8bit"}, 16, "bitsandbytes", AdamW8bit, 1.5
    else:
        yield "adamw_8bit", {"type": "adamw_8bit"}, 16, "torch fused, float32", fused_adamw, 1


def report(workloads, device, backend, seconds):
    print_header("row", "workload", "peer", "ours, ms", "peer, ms", "ratio", "target", "of a copy")
    for name, recipe, traffic, peer_name, peer, target in rows():
        for workload, shapes in workloads.items():
            ours = partial(ds.build, recipe=recipe | {"backend": backend})
            makers = [ours, peer, partial(Copy, traffic=traffic)]
            sets = [make_params(shapes, device=device) for _ in makers]
            contenders = [(params, make(params)) for params, make in zip(sets, makers, strict=True)]
            own, theirs, copy = median_times(contenders, seconds)
            cells = f"{own:.3f}", f"{theirs:.3f}", f"{theirs / own:.2f}x", f"{target}x"
            print_row(name, workload, peer_name, *cells, f"{copy / own:.0%}")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, default=3, help="least time for each line")
    args = parser.parse_args()
    if not torch.cuda.is_available():
        parser.exit(1, "torch sees no GPU\n")
    print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}", end="\n\n")
    times = min(10, torch.cuda.mem_get_info()[0] // 3_000_000_000)  # Each takes 2.5 GB.
    larger = {f"gpt x {times}": times * WORKLOADS["gpt"]} if times > 1 else {}
    report(WORKLOADS | larger, "cuda", "triton", args.seconds)


if __name__ == "__main__":
    main()
