"""Step 2: the step's time at a billion weights, beside its peers and under each register cap."""

import gc
import os
import statistics
import time
from functools import partial
from importlib import import_module
from importlib.util import find_spec
from itertools import cycle
from math import prod
from typing import NamedTuple

import torch

import downslope as ds
from benchmarks.gpu.runner import Skip
from benchmarks.timing import ClippedAdamW, fused_adamw
from benchmarks.workloads import WORKLOADS

PARALLEL = False


class Row(NamedTuple):
    recipe: dict
    dtype: torch.dtype
    traffic: int
    """The bytes that our step must read and write for each weight."""


ROWS = {
    "adamw": Row({"type": "adamw"}, torch.float32, 28),
    "adamw_clip": Row({"type": "adamw", "clip": {"global_norm": 1.0}}, torch.float32, 32),
    "adamw_bf16": Row({"type": "adamw", "state_bits": 16}, torch.bfloat16, 14),
    "adamw_8bit": Row({"type": "adamw_8bit"}, torch.float32, 16),
    "adamw_8bit_bf16": Row({"type": "adamw_8bit"}, torch.bfloat16, 10),
    "adamw_4bit_bf16": Row({"type": "adamw_4bit"}, torch.bfloat16, 8),
}


def _peer(path, params, **options):
    module, _, name = path.rpartition(".")
    return getattr(import_module(module), name)(params, **options)


_BITSANDBYTES = partial(_peer, "bitsandbytes.optim.AdamW8bit")
_FLASH = partial(_peer, "flashoptim.FlashAdamW")
PEERS = {
    "torch": dict.fromkeys(ROWS, fused_adamw) | {"adamw_clip": ClippedAdamW},
    "bitsandbytes": {"adamw_8bit": _BITSANDBYTES, "adamw_8bit_bf16": _BITSANDBYTES},
    "flashoptim": {
        "adamw_8bit": partial(_FLASH, master_weight_bits=None),
        "adamw_8bit_bf16": partial(_FLASH, master_weight_bits=24),
    },
    "torchao": {
        "adamw_8bit": partial(_peer, "torchao.optim.AdamW8bit"),
        "adamw_4bit_bf16": partial(_peer, "torchao.optim.AdamW4bit", bf16_stochastic_round=True),
        "adamw_bf16": partial(_peer, "torchao.optim._AdamW", bf16_stochastic_round=True),
    },
}
"""By package, what each row is timed beside."""

CAPS = 64, 80, 96, 128, 255
SWEPT_ROWS = "adamw", "adamw_bf16", "adamw_8bit", "adamw_8bit_bf16", "adamw_4bit_bf16"

_LAYER = [*4 * [(2048, 2048)], *2 * [(5632, 2048)], (2048, 5632), (2048,), (2048,)]
_BYTES_PER_WEIGHT = 24
"""Weights, two sets of gradients, two moments and some room."""


def workloads(setup):
    """A transformer of a billion weights, or of as many layers as fit; and LoRA's adapters."""
    if setup.dry:
        return {"large": [(4, 40)], "lora": [(2, 8), (8, 2)]}
    fit = torch.cuda.mem_get_info()[0] // (_BYTES_PER_WEIGHT * sum(map(prod, _LAYER)))
    return {"large": max(1, min(20, fit)) * _LAYER, "lora": WORKLOADS["lora"]}


class _HostEvent:
    """What a dry run has in place of a device event."""

    def record(self):
        self._at = time.perf_counter()

    def synchronize(self):
        pass

    def elapsed_time(self, end):
        return 1e3 * (end._at - self._at)


def milliseconds(setup, work, prepare=lambda: None):
    """The median time of `work` between two device events, after a round of warm-up.

    A round's calls are queued without waiting, so the host's time counts where the device idles.
    """
    event = _HostEvent if setup.dry else partial(torch.cuda.Event, enable_timing=True)

    def one_round():
        pairs = [(event(), event()) for _ in range(1 if setup.dry else 5)]
        for start, end in pairs:
            prepare()
            start.record()
            work()
            end.record()
        pairs[-1][1].synchronize()
        return [start.elapsed_time(end) for start, end in pairs]

    one_round()
    until, times = time.perf_counter() + setup.seconds, one_round()
    while time.perf_counter() < until:
        times += one_round()
    return statistics.median(times)


def copy_rate(setup):
    """GB/s of a copy on the device, counting what it reads and what it writes."""
    memory = torch.zeros(2, 2**10 if setup.dry else 2**29, dtype=torch.uint8, device=setup.device)
    return memory.numel() / milliseconds(setup, partial(memory[0].copy_, memory[1])) / 1e6


def time_step(setup, make, shapes, dtype):
    """Two sets of gradients take turns, as a backward pass brings new ones."""
    gc.collect()  # The last optimizer may be in a cycle, with all its state.

    def draw():
        return [0.02 * torch.randn(shape, dtype=dtype, device=setup.device) for shape in shapes]

    def give_gradients():
        for param, grad in zip(params, next(gradients), strict=True):
            param.grad = grad

    params, gradients = [torch.nn.Parameter(values) for values in draw()], cycle([draw(), draw()])
    first = params[0].detach().clone()
    taken = milliseconds(setup, make(params).step, give_gradients)
    assert all(param.isfinite().all() for param in params), "a weight is not finite"
    assert not params[0].equal(first), "the weights did not move"
    return taken


def time_ours(setup, row, shapes, copy):
    recipe, dtype, traffic = ROWS[row]
    make = partial(ds.build, recipe=recipe | {"backend": "triton"})
    taken, weights = time_step(setup, make, shapes, dtype), sum(map(prod, shapes))
    share = weights * traffic / taken / 1e6 / copy
    return {"row": row, "weights": weights, "ms": taken, "share_of_a_copy": share}


def beside(setup, package):
    if not find_spec(package):
        raise Skip(f"{package} is not installed")
    if setup.dry and package == "flashoptim":
        raise Skip("flashoptim needs a GPU")
    setup.note({"copy_gb_per_s": (copy := copy_rate(setup))})
    for workload, shapes in workloads(setup).items():
        for row, peer in PEERS[package].items():
            ours = time_ours(setup, row, shapes, copy)
            theirs = time_step(setup, peer, shapes, ROWS[row].dtype)
            setup.note(
                {"workload": workload} | ours | {"peer_ms": theirs, "ratio": theirs / ours["ms"]}
            )


def _torchao_offload(params):
    return _peer("torchao.optim.CPUOffloadOptimizer", params, offload_gradients=True)


def _ours(params, name="adamw", **keys):
    return ds.build(params, {"type": name, **keys})


ON_THE_HOST = {
    "paged": partial(_ours, paged=True, backend="triton"),
    "offload": partial(_ours, gradients="offload"),
    "offload_clip": partial(_ours, gradients="offload", clip={"global_norm": 1.0}),
    "paged_8bit": partial(_ours, name="adamw_8bit", paged=True, backend="triton"),
    "offload_8bit": partial(_ours, name="adamw_8bit", gradients="offload"),
    "torchao": _torchao_offload,
}
"""The ways to keep AdamW's state on the host."""


def on_the_host(setup, way):
    """Times forward, backward and step together, since offload's copies overlap with backward."""
    if way == "torchao" and (setup.dry or not find_spec("torchao")):
        raise Skip("torchao's offload needs torchao and a GPU")
    if not setup.dry:
        torch.set_num_threads(len(os.sched_getaffinity(0)))
    shapes, tokens = workloads(setup)["large"], 2 if setup.dry else 2048
    draw = partial(torch.randn, device=setup.device)
    params = [torch.nn.Parameter(0.02 * draw(shape)) for shape in shapes]
    inputs = {size: draw(tokens, size) for size in {shape[-1] for shape in shapes}}
    first, optimizer = params[0].detach().clone(), ON_THE_HOST[way](params)

    def train():
        sum(torch.inner(inputs[it.shape[-1]], it).square().mean() for it in params).backward()
        optimizer.step()
        optimizer.zero_grad()

    taken = milliseconds(setup, train)
    peak = None if setup.dry else torch.cuda.max_memory_allocated() / 1e6
    assert all(param.isfinite().all() for param in params), "a weight is not finite"
    assert not params[0].equal(first), "the weights did not move"
    sizes = {"weights": sum(map(prod, shapes)), "tokens": tokens, "peak_mb": peak}
    setup.note({"on_the_host": way, "ms": taken, "threads": torch.get_num_threads()} | sizes)


def under_a_cap(setup, cap):
    os.environ["DOWNSLOPE_MAX_REGISTERS"] = str(cap)
    from downslope.backends.triton import source

    assert cap == source.MAX_REGISTERS, "the cap was read before it was set"
    shapes, copy = workloads(setup)["large"], copy_rate(setup)
    for row in SWEPT_ROWS:
        setup.note({"registers": cap} | time_ours(setup, row, shapes, copy))


def cases(setup):
    """torchao is last, as it compiles for each shape and may use up the time."""
    peers = {f"beside {package}": partial(beside, package=package) for package in PEERS}
    caps = CAPS[:1] if setup.dry else CAPS
    sweep = {f"{cap} registers": partial(under_a_cap, cap=cap) for cap in caps}
    host = {f"host {way}": partial(on_the_host, way=way) for way in ON_THE_HOST}
    if setup.dry:
        host = {key: host[key] for key in ("host paged", "host offload", "host torchao")}
    return {"beside torch": peers.pop("beside torch")} | sweep | host | peers
