"""Resident memory that saving and loading take beside the state, on two ranks. Linux only."""

import os
import tempfile
from functools import partial

import torch
import torch.distributed as dist
import torch.multiprocessing as mp
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Shard, distribute_tensor

import downslope as ds
from benchmarks.processes import (
    join_ranks,
    reset_peak,
    resident_bytes,
    return_freed_memory,
)
from benchmarks.workloads import print_header, print_row
from downslope.distributed.collectives import all_gather_objects

SHAPE, RANKS = (1024, 1024), 2


def extra(function):
    """Each rank's high-water mark during the call, in MB over what it held before."""
    reset_peak()
    before = resident_bytes("VmRSS")
    function()
    return all_gather_objects(None, (resident_bytes("VmHWM") - before) / 1e6)


def row(way, count, mesh, path):
    weights = [torch.ones(SHAPE) for _ in range(count)]
    if way == "shards":
        weights = [distribute_tensor(it, mesh, [Shard(0)], src_data_rank=None) for it in weights]
    params = [torch.nn.Parameter(it) for it in weights]
    optimizer = (ds.zero if way == "zero" else ds.build)(params, "adamw")
    for param in params:
        param.grad = param.detach()
    optimizer.step()
    saving = extra(partial(ds.save, optimizer, path))
    loading = extra(partial(ds.load, optimizer, path))
    saved = torch.load(path)["optimizer"]
    in_memory = extra(partial(optimizer.load_state_dict, saved))
    return [os.path.getsize(path) / 1e6, *saving, max(loading), max(in_memory)]


def measure(rank, folder):
    join_ranks(rank, RANKS, folder)
    mesh, path = init_device_mesh("cpu", (RANKS,)), f"{folder}/run.pt"
    if rank == 0:
        print_header(
            "way", "whole state", "`save`, writer", "`save`, other", "`load`", "`load_state_dict`"
        )
    for way in ("shards", "zero"):
        row(way, RANKS, mesh, path)  # What a first call imports is not counted.
        for count in (8, 32):
            figures = row(way, count, mesh, path)
            if rank == 0:
                print_row(way, *(f"{it:.1f}" for it in figures))
    dist.destroy_process_group()


def main():
    return_freed_memory()
    with tempfile.TemporaryDirectory() as folder:
        mp.spawn(measure, (folder,), RANKS)


if __name__ == "__main__":
    main()
