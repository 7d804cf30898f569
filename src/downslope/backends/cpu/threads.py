"""Calls a kernel on several threads at once.

Where torch uses OpenMP, these are torch's own threads. A second pool would fight
them for the cores, because they keep spinning for a while after the backward pass.
"""

import ctypes
import os
from concurrent.futures import ThreadPoolExecutor, wait
from functools import cache
from typing import Any

import torch

_KERNEL = cache(ctypes.CFUNCTYPE(None, ctypes.c_void_p))
_KERNEL_WITH_GIL = cache(ctypes.PYFUNCTYPE(None, ctypes.c_void_p))
_FIRST_PROCESS = os.getpid()


def _of_torch(name: str, library: type[ctypes.CDLL] = ctypes.CDLL) -> Any:
    """A C function of torch or of a library that it links, or None."""
    try:
        return getattr(library(torch._C.__file__), name)
    except (OSError, AttributeError):
        return None


@cache
def _openmp(library: type[ctypes.CDLL] = ctypes.CDLL) -> Any:
    if (parallel := _of_torch("GOMP_parallel", library)) is None:
        return None
    parallel.argtypes = [ctypes.c_void_p, ctypes.c_void_p, ctypes.c_uint, ctypes.c_uint]
    parallel.restype = None
    return parallel


@cache
def thread_number() -> int:
    """The address of `omp_get_thread_num`, or 0 without OpenMP."""
    return ctypes.cast(_of_torch("omp_get_thread_num"), ctypes.c_void_p).value or 0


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


def run_with_gil(entry: int, header: Any, threads: int) -> None:
    """As `run`, but the calling thread keeps the GIL. Only OpenMP's threads can help it."""
    if threads > 1 and os.getpid() == _FIRST_PROCESS and (parallel := _openmp(ctypes.PyDLL)):
        parallel(entry, header, threads, 0)
    else:
        _KERNEL_WITH_GIL(entry)(header)
