"""Pinned host memory of just the size that is asked for.

torch rounds each pinned allocation up to a power of two, and keeps it after it is freed. So we map
ordinary pages, and have CUDA pin them for as long as a tensor uses them.
"""

import mmap
import os
import sys
from typing import Any

import torch
from torch import UntypedStorage

_FOR_ALL_DEVICES = 1  # cudaHostRegisterPortable


def _runtime() -> Any:
    return torch.cuda.cudart()


class _Pages(mmap.mmap):
    """Anonymous memory, which is unpinned before it goes back to the system."""

    _pinned: tuple[int, int, torch.device] | None = None

    def pin(self, address: int, device: torch.device) -> None:
        with torch.cuda.device(device):
            if code := int(_runtime().cudaHostRegister(address, len(self), _FOR_ALL_DEVICES)):
                raise OSError(f"cudaHostRegister failed with error {code}")
        self._pinned = os.getpid(), address, device

    def __del__(self) -> None:
        if self._pinned is None or sys.is_finalizing():
            return
        process, address, device = self._pinned
        if process == os.getpid():  # A forked child cannot use CUDA.
            with torch.cuda.device(device):
                torch.cuda.synchronize(device)  # A copy may still be under way.
                _runtime().cudaHostUnregister(address)


def pinned_storage(size: int, device: torch.device) -> UntypedStorage:
    """`size` bytes that a CUDA device can copy to and from without the host waiting."""
    pages = _Pages(-1, size + -size % mmap.PAGESIZE)
    storage = torch.frombuffer(pages, dtype=torch.uint8, count=size).untyped_storage()
    pages.pin(storage.data_ptr(), device)
    return storage
