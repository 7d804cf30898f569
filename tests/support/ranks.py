"""Starts real processes over gloo on loopback, and gives them a model to shard."""

import datetime
import os
import time

import torch
import torch.distributed as dist
import torch.multiprocessing as mp
from torch import nn

from downslope.distributed.sharding import Sharding, whole


def _enter(rank, world_size, folder, function, args):
    os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo" if os.uname().sysname == "Linux" else "lo0")
    torch.set_num_threads(1)
    store = dist.FileStore(os.path.join(folder, f"store{world_size}"), world_size)
    limit = datetime.timedelta(seconds=120)
    dist.init_process_group("gloo", store=store, rank=rank, world_size=world_size, timeout=limit)
    function(*args)
    dist.barrier()
    dist.destroy_process_group()


def launch(world_size, folder, function, *args):
    context = mp.spawn(_enter, (world_size, str(folder), function, args), world_size, join=False)
    end = time.monotonic() + 400
    try:
        while not context.join(1):
            assert time.monotonic() < end, "the ranks hang"
    finally:
        for process in context.processes:
            process.kill()


def make_model(dtype=torch.float32):
    """Uneven shards for 2 and 3 ranks, and in the last layer fewer rows than ranks."""
    torch.manual_seed(0)
    return nn.Sequential(
        nn.Linear(35, 35), nn.Tanh(), nn.Linear(35, 35), nn.Tanh(), nn.Linear(35, 1)
    ).to(dtype)


def feed(optimizer, model, steps, leave_out=()):
    """The same whole gradients on every rank, cut like each parameter."""
    for step in steps:
        generator = torch.Generator().manual_seed(step)
        for name, param in model.named_parameters():
            mean = torch.linspace(-1, 1, param.numel()).view(param.shape)
            grad = (mean + torch.randn(param.shape, generator=generator)).to(param.dtype)
            if sharding := Sharding.of(param):
                grad = sharding.wrap(sharding.part(grad).contiguous(), grad.shape)
            param.grad = None if name in leave_out else grad
        optimizer.step()
    optimizer.zero_grad()
    return weights(model)


def weights(model):
    return torch.cat([whole(param.detach()).double().flatten() for param in model.parameters()])
