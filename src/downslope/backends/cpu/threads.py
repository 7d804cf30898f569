"""Calls a kernel on several threads at once.

Where torch uses OpenMP, these are torch's own threads. A second pool would fight
them for the cores, because they keep spinning for a while after the backward pass.
"""

import ctypes
import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor, wait
from functools import cache

import torch

_KERNEL = cache(ctypes.CFUNCTYPE(None, ctypes.c_void_p))
_FIRST_PROCESS = os.getpid()


@cache
def _openmp() -> Callable[[int, int, int, int], None] | None:
    try:
        parallel = ctypes.CDLL(torch._C.__file__).GOMP_parallel
    except (OSError, AttributeError):
        return None
    parallel.argtypes = [ctypes.c_void_p, ctypes.c_void_p, ctypes.c_uint, ctypes.c_uint]
    parallel.restype = None
    return parallel


@cache
def _pool(process: int) -> ThreadPoolExecutor:
    """Threads do not survive a fork, so each process has its own."""
    return ThreadPoolExecutor(os.cpu_count(), f"downslope-{process}")


def run(entry: int, header: int, threads: int) -> None:
    """Call the function at `entry` with `header` on `threads` threads, and wait for them all."""
    if threads == 1:
        _KERNEL(entry)(header)
    # GNU OpenMP hangs in a forked child, waiting for its parent's threads.
    elif (parallel := _openmp()) and os.getpid() == _FIRST_PROCESS:
        parallel(entry, header, threads, 0)
    else:
        kernel = _KERNEL(entry)
        helpers = []
        try:
            for _ in range(threads - 1):
                helpers.append(_pool(os.getpid()).submit(kernel, header))
            kernel(header)
        finally:
            wait(helpers)
