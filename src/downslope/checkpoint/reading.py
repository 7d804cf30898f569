"""Reads a checkpoint file, and leaves each parameter's state there until it is wanted.

`torch.load(mmap=True)` would not do. It maps the whole file as private memory, which the system
refuses for a file that is larger than the memory that it has, or allows the process.
"""

import errno
import mmap
import struct
import sys
import zipfile
from collections import UserDict
from collections.abc import Mapping
from functools import cached_property
from typing import Any, BinaryIO

import torch
from torch import Tensor, UntypedStorage

from downslope.checkpoint.leaves import Leaves
from downslope.errors import CheckpointError
from downslope.state.tensors import is_neg_or_conj

_LOCAL_HEADER = struct.Struct("<26xHH")
"""What precedes a record of a zip file: it ends in the lengths of the two fields that follow."""


def _place(tensor: Tensor) -> tuple[Any, int]:
    """Where in its file the storage lies, of a tensor that was loaded to the meta device."""
    storage = tensor.untyped_storage()
    return getattr(storage, "_checkpoint_offset", None), storage.nbytes()


def _storage(file: BinaryIO, start: int, size: int, *, mapped: bool) -> UntypedStorage:
    if mapped and size >= mmap.ALLOCATIONGRANULARITY:
        lead = start % mmap.ALLOCATIONGRANULARITY
        pages = mmap.mmap(file.fileno(), lead + size, access=mmap.ACCESS_COPY, offset=start - lead)
        return torch.frombuffer(pages, dtype=torch.uint8, offset=lead).untyped_storage()
    data = torch.empty(size, dtype=torch.uint8, device="cpu")
    file.seek(start if size else 0)
    if file.readinto(data.numpy()) != size:  # type: ignore[attr-defined]
        raise CheckpointError(f"{file.name} changed while it was read. Load it again")
    return data.untyped_storage()


def _filled(file: BinaryIO, outline: Any, *, mapped: bool = False) -> Any:
    """`outline` with the file's values in place of its meta tensors."""
    leaves, tensors = Leaves(outline), []
    places = dict.fromkeys(map(_place, leaves.values))
    storages = {place: _storage(file, *place, mapped=mapped) for place in places}
    for like in leaves.values:
        tensor = torch.empty(0, dtype=like.dtype, device="cpu")
        tensor.set_(storages[_place(like)], like.storage_offset(), like.shape, like.stride())
        tensor = tensor if type(like) is Tensor else torch.nn.Parameter(tensor, False)
        tensors.append(tensor.requires_grad_(like.requires_grad))
    return leaves.replaced(tensors)


class StoredEntry(UserDict[str, Any]):
    """A parameter's state in an open file. Once used as a dict, as by a hook, it is in memory."""

    def __init__(self, file: BinaryIO, outline: Any) -> None:
        self._file, self._outline = file, outline

    @cached_property
    def data(self) -> dict[str, Any]:  # type: ignore[override]
        """What it holds."""
        return dict(_filled(self._file, self._outline))

    def copy(self) -> Any:
        """An ordinary dict."""
        return dict(self)

    __copy__ = copy

    def __reduce__(self) -> tuple[Any, ...]:
        return dict, (self.data,)


def opened(entry: Mapping[str, Any]) -> Mapping[str, Any]:
    """An entry's values, which take memory only for as long as the result is held."""
    if isinstance(entry, StoredEntry) and "data" not in vars(entry):
        return dict(_filled(entry._file, entry._outline, mapped=True))
    return entry


def _torch_load(file: BinaryIO, device: str) -> Any:
    file.seek(0)
    return torch.load(file, map_location=device, weights_only=True, mmap=False)


def _records(file: BinaryIO) -> set[tuple[int, int]]:
    """The start and size of each record whose bytes can be used as they lie, once all are sound."""
    if not zipfile.is_zipfile(file):
        return set()
    archive, places = zipfile.ZipFile(file), set()
    # torch does not read its checksums, and after `set_crc32_options(False)` writes none.
    if any(it.CRC for it in archive.infolist()) and (name := archive.testzip()):
        raise zipfile.BadZipFile(name)
    for record in archive.infolist():
        file.seek(record.header_offset)
        start = sum(_LOCAL_HEADER.unpack(file.read(_LOCAL_HEADER.size))) + file.tell()
        if record.compress_type != zipfile.ZIP_STORED:
            return set()
        if record.filename.endswith("/byteorder"):
            file.seek(start)
            if file.read(record.file_size) != sys.byteorder.encode():
                return set()
        places.add((start, record.file_size))
    return places


def _is_plain(leaf: Any, records: set[tuple[int, int]]) -> bool:
    return (
        type(leaf) in (Tensor, torch.nn.Parameter)
        and leaf.layout is torch.strided
        and not (leaf.is_nested or leaf.is_quantized or is_neg_or_conj(leaf) or vars(leaf))
        and (_place(leaf) in records or not _place(leaf)[1])
    )


def _outline(file: BinaryIO) -> Any:
    """The content with meta tensors, or None if it has any that only torch can rebuild."""
    if not (records := _records(file)):
        return None
    try:
        outline = _torch_load(file, "meta")
        return outline if all(_is_plain(it, records) for it in Leaves(outline).values) else None
    except Exception:  # Not every kind of tensor can be on that device. Damage will show again.
        return None


def _is_system_error(error: Exception) -> bool:
    if isinstance(error, OSError):
        return error.errno not in (None, errno.EINVAL)  # Damage can ask for a place before 0.
    return isinstance(error, MemoryError) or "DefaultCPUAllocator" in str(error)


def read(file: BinaryIO, *, lazily: bool) -> Any:
    """What `torch.save` wrote. If `lazily`, each parameter's state is a `StoredEntry`."""
    try:
        if (outline := _outline(file)) is None or not lazily:
            return _torch_load(file, "cpu")
    except Exception as error:
        if _is_system_error(error):
            raise
        message = f"{file.name} is damaged, or holds more than plain data ({type(error).__name__})"
        raise CheckpointError(f"{message}. Use another checkpoint") from error
    state, later = outline, {}
    for key in ("optimizer", "state"):
        state = state.get(key, state) if isinstance(state, dict) else {}
    if isinstance(state, dict):
        later = {key: it for key, it in state.items() if type(key) is int and type(it) is dict}
        state.update(dict.fromkeys(later))
    content, state = _filled(file, (outline, state))
    for at, entry in later.items():
        state[at] = StoredEntry(file, entry)
    return content
