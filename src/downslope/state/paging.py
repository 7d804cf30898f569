"""Where paged state lives: in mapped files for CPU parameters, else in pinned host memory.

A file is unlinked as soon as it is mapped. So its space returns to the disk when its tensors are
gone, even if the process is killed. That space is reserved first, because writing to a mapping on
a full disk would end the process with a bus error.
"""

import os
import tempfile
import threading
import weakref
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import cast

import torch
from torch import Tensor, UntypedStorage

from downslope.backends.disk_cache import cache_folder
from downslope.errors import StepError
from downslope.state.pinned import pinned_storage

_SHARED_FILE = 2**20
"""Tensors below this many bytes share files of this size, as a process has only so many maps."""
_SHARED_PINNED, _LARGEST_SHARER = 2**23, 2**18
"""Likewise for pinned memory, where what is left at the end of a block must be a small share."""
_MARK = "_downslope_page"
_open_blocks = threading.local()


class PagingError(StepError):
    """Memory for paged state could not be had."""


def page_folder(chosen: str | None) -> Path:
    """The chosen folder, or one in the cache. The temporary folder is often held in memory."""
    return Path(chosen).expanduser() if chosen else cache_folder() / "pages"


def _reserve(descriptor: int, size: int) -> None:
    if hasattr(os, "posix_fallocate"):
        os.posix_fallocate(descriptor, 0, size)
        return
    while size > 0:
        size -= os.write(descriptor, bytes(min(size, _SHARED_FILE)))


def _remove(path: str) -> None:
    with suppress(OSError):
        os.unlink(path)


def _map(folder: Path, size: int) -> UntypedStorage:
    path = ""
    try:
        folder.mkdir(parents=True, exist_ok=True)
        descriptor, path = tempfile.mkstemp(dir=folder, prefix="downslope-")
        try:
            _reserve(descriptor, size)
        finally:
            os.close(descriptor)
        storage = cast(UntypedStorage, UntypedStorage.from_file(path, shared=True, nbytes=size))
    except (OSError, RuntimeError) as error:
        raise PagingError(
            f"cannot put {size:,} bytes of paged state in {folder}: {error}. "
            "Free some space there, or set page_dir to another folder"
        ) from error
    finally:
        _remove(path)
    if os.path.exists(path):  # Windows keeps a file while it is mapped.
        weakref.finalize(storage, _remove, path)
    return storage


def _mark(folder: Path) -> tuple[int, Path]:
    """A forked child shares its parent's maps, so it must not take them for its own."""
    return os.getpid(), folder


def _pin(device: torch.device, size: int) -> UntypedStorage:
    try:
        return pinned_storage(size, device)
    except OSError as error:
        raise PagingError(
            f"cannot pin {size:,} bytes of host memory for paging or offload: {error}. "
            "Free some memory, lower state_bits, or page fewer groups"
        ) from error


def _part_of_a_block(
    home: Path | torch.device, size: int, new_block: Callable[[], UntypedStorage]
) -> UntypedStorage:
    """`size` bytes of the latest block in `home`, or of a new one. Its last part frees a block."""
    latest = vars(_open_blocks).setdefault(f"process {os.getpid()}", {})
    reference, used = latest.get(home, (lambda: None, 0))
    block = reference()
    if block is None or used + size > block.nbytes():
        block, used = new_block(), 0
    latest[home] = weakref.ref(block), used + size + -size % 64
    part: UntypedStorage = block[used : used + size]
    return part


def _in_a_file(folder: Path, size: int) -> UntypedStorage:
    if size >= _SHARED_FILE:
        return _map(folder, size)
    return _part_of_a_block(folder, size, partial(_map, folder, _SHARED_FILE))


def _in_pinned_memory(device: torch.device, size: int) -> UntypedStorage:
    if size > _LARGEST_SHARER:
        return _pin(device, size)
    return _part_of_a_block(device, size, partial(_pin, device, _SHARED_PINNED))


def uses_files(device: torch.device) -> bool:
    """Whether parameters on this device have their paged state in files."""
    return device.type == "cpu"


def allocate(like: Tensor, folder: Path, device: torch.device) -> Tensor:
    """Paged memory for a parameter on `device`, in the dense layout of the meta tensor `like`."""
    if not (like.numel() and uses_files(device)):
        return host_tensor(like, device)
    storage = _in_a_file(folder, like.nbytes)
    setattr(storage, _MARK, _mark(folder))
    return _over(storage, like)


def host_tensor(like: Tensor, device: torch.device) -> Tensor:
    """Host memory in that layout, which is pinned if `device` can make use of that."""
    if like.numel() and device.type == "cuda":
        return _over(_in_pinned_memory(device, like.nbytes), like)
    shape, strides, pin = like.shape, like.stride(), device.type == "xpu"
    return torch.empty_strided(shape, strides, dtype=like.dtype, device="cpu", pin_memory=pin)


def _over(storage: UntypedStorage, like: Tensor) -> Tensor:
    empty = torch.empty(0, dtype=like.dtype, device="cpu")
    return empty.set_(storage, 0, like.shape, like.stride())


def is_paged(tensor: Tensor, folder: Path, device: torch.device) -> bool:
    """Whether `allocate` could have given this tensor."""
    if not tensor.is_cpu or not tensor.numel():
        return tensor.is_cpu
    if uses_files(device):
        return getattr(tensor.untyped_storage(), _MARK, None) == _mark(folder)
    return device.type not in ("cuda", "xpu") or tensor.is_pinned()


def is_in_a_file(tensor: Tensor) -> bool:
    """Whether a tensor lies in any page file."""
    return hasattr(tensor.untyped_storage(), _MARK)
