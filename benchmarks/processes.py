"""Fresh processes and ranks for measurements, and the memory that they hold."""

import multiprocessing
import os
import re
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import torch
import torch.distributed as dist


def in_new_process(function, *args):
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        return process.submit(function, *args).result()


def join_ranks(rank, world_size, folder):
    torch.set_num_threads(1)
    store = dist.FileStore(f"{folder}/store", world_size)
    dist.init_process_group("gloo", store=store, rank=rank, world_size=world_size)


def return_freed_memory():
    """Makes glibc give freed tensors back to the system, in processes that start from now on."""
    os.environ["MALLOC_MMAP_THRESHOLD_"] = "65536"


def resident_bytes(field):
    """VmRSS is the memory held now, VmHWM its peak, and RssAnon its anonymous part. Linux only."""
    return 1024 * int(re.search(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[1])


def reset_peak():
    Path("/proc/self/clear_refs").write_text("5")
