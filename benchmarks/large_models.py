"""Memory and traffic of one rank for large models, computed without their weights.

The memory is `memory()`'s, on the meta device under torch's fake process group. The traffic is a
formula, which is first checked against the counted bytes of a small model on 2 to 4 real ranks.
"""

import argparse
import contextlib
import math
import tempfile
from typing import NamedTuple

import torch
import torch.distributed as dist
import torch.multiprocessing as mp
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Shard

import downslope as ds
from benchmarks.processes import (
    join_ranks,
)
from benchmarks.sharding import counting_collectives
from benchmarks.workloads import print_header, print_row
from downslope.distributed.exchange import shard_group
from downslope.distributed.sharding import Sharding, local, sharded_like
from downslope.engine import plan
from downslope.memory.scratch import Scratch
from downslope.memory.weights import list_weights


class Sizes(NamedTuple):
    """Of a decoder with grouped-query attention, a gated MLP and an untied head."""

    layers: int
    width: int
    keys: int
    hidden: int
    vocabulary: int


MODELS = {"8B": Sizes(32, 4096, 1024, 14336, 128256), "70B": Sizes(80, 8192, 1024, 28672, 128256)}
SMALL = Sizes(3, 192, 48, 480, 600)
WORLD_SIZES = 8, 64, 512
TYPES = "adamw", "adamw_8bit", "adafactor", "muon", "galore", "soap"
TRIPS = {"muon": (2, 0), "galore": (2, 2), "soap": (4, 0)}
"""How often a matrix travels, and its projection, in a step without a refresh."""


def sharded_model(sizes, device):
    """In float32, with each parameter cut into rows, as FSDP2 does."""
    layers, width, keys, hidden, vocabulary = sizes
    sides = [(width, n) for n in (width, keys, keys, width, hidden, hidden)] + [(hidden, width)]
    with torch.device("meta"):
        model = nn.Sequential(nn.Embedding(vocabulary, width))
        for _ in range(layers):
            linears = (nn.Linear(*it, bias=False) for it in sides)
            model.append(nn.Sequential(*linears, nn.RMSNorm(width), nn.RMSNorm(width)))
        model.extend([nn.RMSNorm(width), nn.Linear(width, vocabulary, bias=False)])
    sharding = Sharding(init_device_mesh("cpu", (dist.get_world_size(),)), (Shard(0),))
    for module in model.modules():
        for name, param in module.named_parameters(recurse=False):
            part = torch.randn(sharding.local_shape(param.shape), device=device)
            setattr(module, name, nn.Parameter(sharding.wrap(part, param.shape)))
    return model


def traffic(optimizer, device):
    """The bytes that this rank sends in a step, beside sums per tensor; and its all-to-alls."""
    engine, groups = optimizer._engine, optimizer.param_groups
    weights = list_weights(engine, groups, optimizer.state, lambda _: False, torch.device(device))
    sent = exchanges = 0
    for wave in Scratch(engine.backends).waves(weights):
        for at, job in wave.demands.items():
            ranks, whole = len(shard_group(job.sharding).members), job.layout.of_whole
            others = (ranks - 1) / ranks
            if at in wave.owners:
                matrices, projections = TRIPS[job.algorithm.name]
                arrays = sum(math.prod(whole.tensors[key].shape) for key in whole.arrays)
                trips = matrices * math.prod(whole.shape) + 2 * arrays
                trips += projections * math.prod(whole.projected or ())
                # Half of the trips lead to the owner, and half of them back.
                owned = wave.owned(at)
                sent += 4 * trips / 2 * ((job.length - owned) / ranks + owned * others)
            elif whole.factors:  # Each matrix's column sums, and the mean of its rows, in float64.
                sent += 2 * others * 8 * job.length * (whole.shape[-1] + 1)
        if wave.owners:
            exchanges += sum(TRIPS[job.algorithm.name])
    return sent, exchanges


def step(optimizer, model):
    for param in model.parameters():
        param.grad = sharded_like(param, torch.randn_like(local(param)))
    optimizer.step()


def check_traffic(name, sizes=SMALL):
    """On real ranks. Returns the bytes by the formula, and those that were counted."""
    model = sharded_model(sizes, "cpu")
    recipe = {"type": name, "rank": 12} if name == "galore" else name
    optimizer = ds.build(model, recipe)
    step(optimizer, model)
    with counting_collectives() as made:
        step(optimizer, model)
    (sent, exchanges), counted = traffic(optimizer, "cpu"), sum(it.sent for it in made)
    moved = [it.sent for it in made if "alltoall" in it.name]
    assert len(moved) == exchanges, (name, len(moved), exchanges)
    assert not moved or math.isclose(sum(moved), sent), (name, sum(moved), sent)
    small_sums = 4 * 8 * dist.get_world_size() * len(list(model.parameters()))
    assert 0 <= round(counted - sent) <= small_sums, (name, counted, sent)
    return sent, counted


def check_on(rank, world_size, folder):
    join_ranks(rank, world_size, folder)
    plan.SCRATCH_ELEMENTS = 2**16  # So that the small model takes several waves too.
    for name in TYPES:
        sent, counted = check_traffic(name)
        if rank == 0:
            print_row(name, world_size, f"{sent:,.0f}", f"{counted:,.0f}")
    dist.destroy_process_group()


@contextlib.contextmanager
def fake_world(world_size):
    """This process as rank 0, with collectives that move nothing."""
    from torch.testing._internal.distributed.fake_pg import FakeStore

    dist.init_process_group("fake", store=FakeStore(), rank=0, world_size=world_size)
    try:
        yield
    finally:
        dist.destroy_process_group()


def computed(sizes, world_size):
    with fake_world(world_size):
        model = sharded_model(sizes, "meta")
        for name in TYPES:
            optimizer = ds.build(model, name)
            memory = optimizer.memory(device="cuda")
            assert not memory.notes, memory.notes
            sent, exchanges = traffic(optimizer, "cuda")
            figures = memory.total_bytes, memory.scratch_bytes, memory.peak_bytes, sent
            yield *(f"{size / 1e9:.2f}" for size in figures), str(exchanges)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--check", type=int, nargs="*", default=[2, 3, 4], metavar="RANKS")
    checks = parser.parse_args().check
    print_header("type", "ranks", "bytes by the formula", "counted")
    for world_size in checks:
        with tempfile.TemporaryDirectory() as folder:
            mp.spawn(check_on, (world_size, folder), world_size)
    print(f"\nGB on rank 0 of {' / '.join(map(str, WORLD_SIZES))}\n")
    print_header("model", "type", "state", "scratch", "peak", "sent", "all-to-alls")
    for model, sizes in MODELS.items():
        worlds = [list(computed(sizes, world_size)) for world_size in WORLD_SIZES]
        for name, *rows in zip(TYPES, *worlds, strict=True):
            print_row(model, name, *map(" / ".join, zip(*rows, strict=True)))


if __name__ == "__main__":
    main()
