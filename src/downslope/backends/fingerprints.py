"""Tells whether tensors and dicts have changed, fast enough to ask at every step.

A fingerprint is an address and a digest of dtype, device, sizes, strides and dispatch keys, which
show a pending negation or conjugation. The address is `UNUSABLE` if the tensor is not strided or
reaches beyond its storage.

In Python this takes over a microsecond per tensor, which is more than a small tensor's update.
So a native loop asks torch's stable C interface instead, once it has shown on samples that it
gives the same answers.
"""

import ctypes
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import cache
from itertools import chain
from operator import is_
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

UNUSABLE = -1
_END = object()
_HOLDING_THE_GIL = ctypes.PYFUNCTYPE(None, ctypes.c_void_p)
_HEADER = ctypes.c_int64 * 7
_Reader = Callable[[NDArray[np.object_]], NDArray[np.int64]]
_C_FUNCTIONS = (
    "get_layout get_dtype get_dim get_sizes get_strides get_device_type get_device_index "
    "get_storage_offset get_storage_size get_data_ptr dtype_element_size"
)


def _keys(tensor: Tensor) -> int:
    keys: Any = torch._C._dispatch_keys(tensor)
    return int(keys.raw_repr())


def describe(tensor: Tensor) -> tuple[int, int]:
    """One tensor's fingerprint."""
    if tensor.layout is not torch.strided:
        return UNUSABLE, 0
    steps = [
        (size, stride * (size > 1))
        for size, stride in zip(tensor.shape, tensor.stride(), strict=True)
    ]
    digest = hash((tensor.dtype, tensor.device, _keys(tensor), *steps))
    if not tensor.numel():
        return 0, digest
    reach = tensor.storage_offset() + 1 + sum((size - 1) * stride for size, stride in steps)
    fits = reach * tensor.element_size() <= tensor.untyped_storage().nbytes()
    return (fits and tensor.data_ptr()) or UNUSABLE, digest


def _in_python(tensors: NDArray[np.object_]) -> NDArray[np.int64]:
    return np.array([describe(tensor) for tensor in tensors], np.int64).reshape(-1, 2)


def _compile() -> str:
    from downslope.backends.cpu.inspector import compile_inspector

    return compile_inspector()


def _native() -> _Reader:
    from downslope.backends.cpu.machine import entry_point

    library = ctypes.CDLL(torch._C.__file__)
    functions = [getattr(library, f"aoti_torch_{name}") for name in _C_FUNCTIONS.split()]
    api = np.array([ctypes.cast(f, ctypes.c_void_p).value for f in functions], np.int64)
    strided = library.aoti_torch_layout_strided()
    # The C interface takes the address of the C++ tensor, which lies inside the Python object.
    sample = torch.empty(1)
    words: Any = (ctypes.c_int64 * (Tensor.__basicsize__ // 8)).from_address(id(sample))
    handle_offset = 8 * list(words).index(sample._cdata)
    words = (ctypes.c_uint64 * 32).from_address(sample._cdata)
    keys_at = next(at for at in range(len(words)) if words[at] == _keys(sample))
    inspect = _HOLDING_THE_GIL(entry_point("inspector", _compile))

    def read(tensors: NDArray[np.object_]) -> NDArray[np.int64]:
        rows = np.empty((len(tensors), 2), np.int64)
        inspect(
            _HEADER(
                len(rows),
                tensors.ctypes.data,
                rows.ctypes.data,
                handle_offset,
                strided,
                keys_at,
                api.ctypes.data,
            )
        )
        return rows

    return read


def _agrees(read: _Reader) -> bool:
    base, short = torch.zeros(4, 4, dtype=torch.float32), torch.zeros(4, dtype=torch.float32)
    short.untyped_storage().resize_(15)
    views = [base, base.clone(), base.t(), base[1:], base[0, 0], base[:0], base.view(torch.int32)]
    samples = pack([*views, torch._neg_view(base), short, base.to_sparse()])
    ours, theirs = _in_python(samples), read(samples)
    alike = [rows[:, None, 1] == rows[None, :, 1] for rows in (ours, theirs)]
    return np.array_equal(ours[:, 0], theirs[:, 0]) and np.array_equal(*alike)


@cache
def _reader() -> _Reader:
    with suppress(Exception), torch.device("cpu"):
        if _agrees(read := _native()):
            return read
    return _in_python


def _compile_lister() -> str:
    from downslope.backends.cpu.inspector import compile_lister

    return compile_lister()


@cache
def _lister() -> Callable[[object], None] | None:
    with suppress(Exception):
        from downslope.backends.cpu.machine import entry_point

        return _HOLDING_THE_GIL(entry_point("lister", _compile_lister))
    return None


class Contents:
    """The very objects that some dicts held when this was made."""

    def __init__(self, dicts: Sequence[dict[Any, Any]]) -> None:
        self._dicts = pack(dicts)
        self._held = self._items()  # While they are held, no other object can take their address.
        self._table = np.zeros(len(self._held) + 2, np.int64)
        self._place = np.zeros(1, np.int64)
        next_item = ctypes.cast(ctypes.pythonapi.PyDict_Next, ctypes.c_void_p).value or 0
        header = (len(dicts), self._dicts.ctypes.data, self._table.ctypes.data, len(self._table))
        self._header = (ctypes.c_int64 * 6)(*header, next_item, self._place.ctypes.data)
        addresses = [0 if item is _END else id(item) for item in self._held]
        self._expected = np.array([*addresses, 0, 0], np.int64).tobytes()

    def _items(self) -> list[object]:
        return [x for items in self._dicts for x in (*chain.from_iterable(items.items()), _END)]

    def unchanged(self) -> bool:
        """Whether each dict still has the same keys and values."""
        if lister := _lister():
            self._table.fill(0)
            lister(self._header)
            return self._table.tobytes() == self._expected
        return identical(self._items(), self._held)


def identical(now: Sequence[object], before: Sequence[object]) -> bool:
    """Whether two sequences have the same objects, not just equal ones."""
    return len(now) == len(before) and all(map(is_, now, before))


def pack(tensors: Sequence[object]) -> NDArray[np.object_]:
    """Objects as an array of their addresses, which keeps them alive."""
    return np.fromiter(tensors, object, len(tensors))


def fingerprints(packed: NDArray[np.object_]) -> NDArray[np.int64]:
    """One row of address and digest for each of `pack(tensors)`. It takes tensors only."""
    return _reader()(packed)
