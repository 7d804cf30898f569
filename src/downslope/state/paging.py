"""Where paged state lives: in mapped files for CPU parameters, else in pinned host memory.

A file is unlinked as soon as it is mapped. So its space returns to the disk when its tensors are
gone, even if the process is killed. That space is reserved first, because writing to a mapping on
a full disk would end the process with a bus error.
"""

import os
import tempfile
import threading
import weakref
from contextlib import suppress
from pathlib import Path
from typing import cast

import torch
from torch import Tensor, UntypedStorage

from downslope.backends.disk_cache import cache_folder
from downslope.errors import StepError

_SHARED_FILE = 2**20
"""Tensors below this many bytes share files of this size, as a process has only so many maps."""
_MARK = "_downslope_page"
_open_file = threading.local()


class PagingError(StepError):
    """A page file could not be made."""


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


def _in_a_file(folder: Path, size: int) -> UntypedStorage:
    if size >= _SHARED_FILE:
        return _map(folder, size)
    mark, file, used = getattr(_open_file, "latest", (None, lambda: None, 0))
    whole = file()
    if whole is None or mark != _mark(folder) or used + size > _SHARED_FILE:
        whole, used = _map(folder, _SHARED_FILE), 0
    _open_file.latest = _mark(folder), weakref.ref(whole), used + -(-size // 64) * 64
    part: UntypedStorage = whole[used : used + size]
    return part


def uses_files(device: torch.device) -> bool:
    """Whether parameters on this device have their paged state in files."""
    return device.type == "cpu"


def allocate(like: Tensor, folder: Path, device: torch.device) -> Tensor:
    """Paged memory for a parameter on `device`, in the dense layout of the meta tensor `like`."""
    shape, strides = like.shape, like.stride()
    if not uses_files(device) or not like.numel():
        pin = device.type in ("cuda", "xpu")
        return torch.empty_strided(shape, strides, dtype=like.dtype, device="cpu", pin_memory=pin)
    storage = _in_a_file(folder, like.nbytes)
    setattr(storage, _MARK, _mark(folder))
    return torch.empty(0, dtype=like.dtype, device="cpu").set_(storage, 0, shape, strides)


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
