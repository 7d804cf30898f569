"""Starts real processes over gloo on loopback, and gives them a model to shard."""

import datetime
import gc
import os
import sys
import tempfile
import time
import traceback
from multiprocessing.connection import wait

import pytest
import torch
import torch.distributed as dist
import torch.multiprocessing as mp
from torch import nn

from downslope.backends.cpu import machine
from downslope.distributed.sharding import Sharding, whole

ON_ONE_WORKER = pytest.mark.xdist_group("ranks")
"""With `--dist loadgroup`, keeps each of pytest's workers from starting ranks of its own."""
_PRELOAD = [
    "pytest",
    "torch._dynamo",
    "torch.distributed.checkpoint.state_dict",
    "torch.distributed.fsdp",
    "torch.distributed.tensor.parallel",
]


def _context():
    """Where forking is safe, one server imports torch for all ranks."""
    if sys.platform != "linux":
        return mp.get_context("spawn")
    context = mp.get_context("forkserver")
    context.set_forkserver_preload(_PRELOAD)
    return context


def _compile_in_turn(lock):
    """All ranks want the same kernel at once. So one compiles it, and the rest find it on disk."""
    entry_point = machine.entry_point

    def in_turn(*args):
        with lock:
            return entry_point(*args)

    machine.entry_point = in_turn


def _serve(rank, world_size, path, pipe, lock):
    gc.freeze()
    _compile_in_turn(lock)
    os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo" if sys.platform == "linux" else "lo0")
    torch.set_num_threads(1)
    store, limit = dist.FileStore(path, world_size), datetime.timedelta(seconds=120)
    dist.init_process_group("gloo", store=store, rank=rank, world_size=world_size, timeout=limit)
    while True:
        gc.collect()
        gc.freeze()
        try:
            function, args, options = pipe.recv()
            function(*args, **options)
            dist.barrier()
        except BaseException:  # pytest's own failures are not Exceptions.
            pipe.send(f"rank {rank} failed:\n{traceback.format_exc()}")
        else:
            pipe.send(None)


class Ranks:
    """Processes that run one function after another. After a failure, new ones take over."""

    def __init__(self, world_size, folder):
        self._world_size, self._folder, self._processes = world_size, folder, {}

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self._stop()

    def _start(self):
        context = _context()
        self._lock = context.Lock()
        store = os.path.join(tempfile.mkdtemp(dir=self._folder), "store")
        for rank in range(self._world_size):
            ours, theirs = context.Pipe()
            args = rank, self._world_size, store, theirs, self._lock
            self._processes[ours] = context.Process(target=_serve, args=args, daemon=True)
            self._processes[ours].start()
            theirs.close()

    def _stop(self):
        while self._processes:
            _, process = self._processes.popitem()
            process.kill()
            process.join()

    def run(self, function, /, *args, **options):
        """Call a module's function on every rank, and fail if it fails on any."""
        if not self._processes:
            self._start()
        try:
            busy, end = set(self._processes), time.monotonic() + 400
            for pipe in busy:
                pipe.send((function, args, options))
            while busy:
                done = wait(busy, end - time.monotonic())
                assert done, "the ranks hang"
                failures = [failure for pipe in done if (failure := pipe.recv())]
                assert not failures, "\n".join(failures)
                busy.difference_update(done)
        except BaseException:
            self._stop()  # The others may be waiting in a collective.
            raise


def make_model(dtype=torch.float32, inputs=35):
    """Uneven shards for 2 and 3 ranks, and in the last layer fewer rows than ranks.

    The first matrix can keep 4-bit state if `inputs` is even.
    """
    torch.manual_seed(0)
    return nn.Sequential(
        nn.Linear(inputs, 35), nn.Tanh(), nn.Linear(35, 35), nn.Tanh(), nn.Linear(35, 1)
    ).to(dtype)


def whole_gradients(model, step):
    generator = torch.Generator().manual_seed(step)
    for param in model.parameters():
        mean = torch.linspace(-1, 1, param.numel()).view(param.shape)
        yield (mean + torch.randn(param.shape, generator=generator)).to(param.dtype)


def feed(optimizer, model, steps, leave_out=()):
    """The same whole gradients on every rank, cut like each parameter."""
    for step in steps:
        grads = whole_gradients(model, step)
        for (name, param), grad in zip(model.named_parameters(), grads, strict=True):
            if sharding := Sharding.of(param):
                grad = sharding.wrap(sharding.part(grad).contiguous(), grad.shape)
            param.grad = None if name in leave_out else grad
        optimizer.step()
    optimizer.zero_grad()
    return weights(model)


def weights(model):
    return torch.cat([whole(param.detach()).double().flatten() for param in model.parameters()])
