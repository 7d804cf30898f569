"""State per rank and collectives per step, as the world grows. The ranks run on this CPU."""

import contextlib
import tempfile
from typing import NamedTuple

import torch
import torch.distributed as dist
import torch.multiprocessing as mp
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Shard, distribute_tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import downslope as ds
from benchmarks.processes import (
    join_ranks,
)
from benchmarks.workloads import WORKLOADS, make_params, print_header, print_row
from downslope.distributed.collectives import all_gather_objects

CASES = [
    ("adamw", "shards"),
    ("adamw_8bit", "shards"),
    ("prodigy", "shards"),
    ("lamb", "shards"),
    ("adafactor", "shards"),
    ("muon", "shards"),
    ("soap", "shards"),
    ("adamw", "zero"),
]


class Collective(NamedTuple):
    name: str
    ranks: int
    sent: float
    """The bytes that this rank sends to others, if reductions and gathers go round a ring."""


def _collective(name, args):
    boxed = next(it for it in args if isinstance(it, torch.ScriptObject))
    group = dist.ProcessGroup.unbox(boxed)
    ranks = group.size()
    if "alltoall" in name:
        sent = args[1].nbytes - args[4][group.rank()] * args[1].itemsize
    elif "allgather" in name:
        sent = (ranks - 1) * sum(it.nbytes for it in tree_leaves(args[1]))
    else:
        rounds = 2 * (ranks - 1) / ranks if "allreduce" in name else 1
        sent = rounds * sum(it.nbytes for it in tree_leaves(args[0]))
    return Collective(name, ranks, sent)


@contextlib.contextmanager
def counting_collectives():
    made = []

    class Counter(TorchDispatchMode):
        def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
            if operation.namespace == "c10d":
                made.append(_collective(operation.name(), args))
            return operation(*args, **kwargs or {})

    with Counter():
        yield made


def measure(rank, world_size, folder, results):
    join_ranks(rank, world_size, folder)
    mesh = init_device_mesh("cpu", (world_size,))
    for name, way in CASES:
        params = make_params(
            [tuple(max(1, n // 4) for n in shape) for shape in WORKLOADS["gpt"][1:]]
        )
        if way == "shards":
            params = [
                torch.nn.Parameter(distribute_tensor(p.data, mesh, [Shard(0)])) for p in params
            ]
        make = ds.zero if way == "zero" else ds.build
        optimizer = make(params, {"type": name, "clip": {"global_norm": 1.0}})
        for param in params:
            param.grad = torch.ones_like(param)
        optimizer.step()
        with counting_collectives() as made:
            optimizer.step()
        most = max(all_gather_objects(None, optimizer.memory().total_bytes))
        if rank == 0:
            results.put(((name, way), most, len(made)))
    dist.destroy_process_group()


def main():
    rows = {case: [] for case in CASES}
    results = mp.get_context("spawn").SimpleQueue()
    for world_size in (1, 2, 4):
        with tempfile.TemporaryDirectory() as folder:
            mp.spawn(measure, (world_size, folder, results), world_size)
        while not results.empty():
            case, *figures = results.get()
            rows[case].append(figures)
    print_header("type", "way", "MB on 1 rank", "on 2", "on 4", "collectives on 4")
    for case, figures in rows.items():
        print_row(*case, *(f"{size / 1e6:.2f}" for size, _ in figures), figures[-1][1])


if __name__ == "__main__":
    main()
