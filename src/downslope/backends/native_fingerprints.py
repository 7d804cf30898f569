"""Takes fingerprints in a native loop, which asks Python's and torch's C interfaces.

In Python they take microseconds per tensor, which is more than a small tensor's update. The loop
is used once it has shown on samples that it gives the same answers.
"""

import ctypes
from collections.abc import Sequence
from functools import cache
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from downslope.backends.cpu import threads
from downslope.backends.cpu.records import API, OTHER_TYPE, Inspection
from downslope.backends.fingerprints import BYTES, DIGEST, VALUE_FORMATS, Inspector, Rows, describe

_INSPECTION = ctypes.c_int64 * len(Inspection)
_FOUND, _OTHERS = int(Inspection.FOUND), int(Inspection.OTHERS)
_ZEROS: list[Any] = [0] * (len(Inspection) - _FOUND)
_BYTE = ctypes.c_char
_GRAD = "grad"
_WORTH_THREADS = 256
_DESCRIPTOR_GETTER = 54
"""`Py_tp_descr_get`, of Python's stable interface."""


def _address(function: Any) -> int:
    return ctypes.cast(function, ctypes.c_void_p).value or 0


def _api() -> dict[str, int]:
    python, library = ctypes.pythonapi, ctypes.CDLL(torch._C.__file__)
    cdata = vars(torch._C.TensorBase)["_cdata"]
    slot = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_int)
    getters = "layout dtype dim sizes strides device_type device_index storage_offset storage_size"
    functions = {
        "list_item": python.PyList_GetItem,
        "set_item": python.PyList_SetItem,
        "dict_item": python.PyDict_GetItem,
        "dict_size": python.PyDict_Size,
        "attribute": python.PyObject_GetAttr,
        "retain": python.Py_IncRef,
        "type_of": python.PyObject_Type,
        "release": python.Py_DecRef,
        "as_pointer": python.PyLong_AsVoidPtr,
        "data_ptr": library.aoti_torch_get_data_ptr,
        "element_size": library.aoti_torch_dtype_element_size,
        # The C interface lacks these two, but they take the same handle.
        "is_neg": library["_ZN2at6native6is_negERKNS_6TensorE"],
        "is_conj": library["_ZN2at6native7is_conjERKNS_6TensorE"],
        **{name: library[f"aoti_torch_get_{name}"] for name in getters.split()},
    }
    return {name: _address(function) for name, function in functions.items()} | {
        "get": slot(("PyType_GetSlot", python))(type(cdata), _DESCRIPTOR_GETTER),
        "cdata": id(cdata),
        "dict": id(dict),
        "grad": id(_GRAD),
        "Tensor": id(Tensor),
        "Parameter": id(torch.nn.Parameter),
        "strided": library.aoti_torch_layout_strided(),
        "float32": library.aoti_torch_dtype_float32(),
        "cpu": library.aoti_torch_device_type_cpu(),
    }


class _Inspection:
    """A call of the native loop, which can be made again. It holds all that the call points to."""

    def __init__(
        self,
        inspector: "NativeInspector",
        lists: list[list[Any]],
        team: bool,
        entries: list[Any],
        keys: Sequence[str],
        known: Rows | None = None,
    ) -> None:
        self.lists, self._entries, self._keys, self._known = lists, entries, list(keys), known
        self.rows = rows = np.empty((len(lists), min(map(len, lists)), 4), np.int64)
        # Without a thread's number, the others could not tell that they do not hold the GIL.
        number = threads.thread_number() if team and rows.size > 4 * _WORTH_THREADS else 0
        self._routine, self._has_team = inspector.routine, bool(number)
        tables = _start_of(rows), ctypes.addressof(inspector.api)
        state = id(entries), id(self._keys), len(keys), 0 if known is None else _start_of(known)
        self._record = _INSPECTION(id(lists), *rows.shape[:2], *tables, number, *state)

    def run(self) -> list[int]:
        """Fill the rows. Returns how many `OTHERS`, `MISSES` and `CHANGES` there are."""
        record, team = self._record, torch.get_num_threads() if self._has_team else 1
        record[_FOUND:] = _ZEROS
        with torch._C.DisableTorchFunction():
            threads.run_with_gil(self._routine, record, team)
        return record[_OTHERS:]


class Rereader(_Inspection):
    """Reads some parameters with their state and gradients again, into the same lists and rows."""

    def __init__(self, inspector: "NativeInspector", known: Rows, keys: Sequence[str], team: bool):
        self._empty = empty = [None] * known.shape[1]
        super().__init__(inspector, [[*empty] for _ in known], team, [*empty], keys, known.copy())
        self.rows[:] = known

    def matches(self, params: Sequence[Tensor], entries: Sequence[Any]) -> bool:
        """Whether only values differ from those known, and the addresses of the gradients."""
        self.lists[0][:], self._entries[:] = params, entries
        return not any(self.run())

    def release(self) -> None:
        """Let go of the objects."""
        for objects in (self._entries, *self.lists):
            objects[:] = self._empty


def _start_of(rows: Rows) -> int:
    return ctypes.addressof(_BYTE.from_buffer(rows.data))  # It is quicker than `rows.ctypes`.


class NativeInspector(Inspector):
    """The compiled form."""

    def __init__(self) -> None:
        from downslope.backends.cpu import routines

        super().__init__()
        self.api = (ctypes.c_int64 * len(API))(*map(_api().__getitem__, API))
        self.routine = routines.address("inspector", "inspect")
        signature = ctypes.PYFUNCTYPE(ctypes.c_int64, *4 * [ctypes.c_void_p])
        self._count = signature(routines.address("inspector", "count"))

    def read(self, lists: list[list[Any]], team: bool = False) -> Rows:
        return self._read(lists, team, [], ())[0]

    def read_with_state(
        self, lists: list[list[Any]], entries: list[Any], keys: Sequence[str], team: bool = False
    ) -> tuple[list[list[Any]], Rows]:
        filled = [lists[0], *[[None] * len(entries) for _ in keys], *lists[1:]]
        rows, misses = self._read(filled, team, entries, keys)
        return super().read_with_state(lists, entries, keys, team) if misses else (filled, rows)

    def _read(
        self, lists: list[list[Any]], team: bool, entries: list[Any], keys: Sequence[str]
    ) -> tuple[Rows, int]:
        inspection = _Inspection(self, lists, team, entries, keys)
        (others, misses, _), rows = inspection.run(), inspection.rows
        if others:
            with torch._C.DisableTorchFunction():
                for which, at in np.argwhere(rows[..., BYTES] == OTHER_TYPE).tolist():
                    rows[which, at] = describe(lists[which][at])
        return rows, misses

    def count(self, counters: Sequence[Tensor], addresses: Rows) -> None:
        self._count(len(counters), addresses.tobytes(), None, counters[0].itemsize)

    def write(self, scalars: Sequence[Tensor], addresses: Rows, values: NDArray[Any]) -> None:
        self._count(len(scalars), addresses.tobytes(), values.astype(np.float64).tobytes(), 8)


def _agrees(inspector: Inspector) -> bool:
    base, short = torch.zeros(4, 4, dtype=torch.float32), torch.zeros(4, dtype=torch.float32)
    short.untyped_storage().resize_(15)
    pairs = base.view(torch.complex64)
    views = [base, base.clone(), base.t(), base[1:], base[:0], base.view(torch.int32), pairs]
    scalars = [torch.tensor(3, dtype=dtype) for dtype in VALUE_FORMATS]
    odd = [torch._neg_view(base), pairs.conj(), short, base.to_sparse(), None]
    samples = [*views, *scalars, *odd, torch.nn.Parameter(base)]
    ours, theirs = Inspector().read([samples])[0], inspector.read([samples])[0]
    alike = [rows[:, None, DIGEST] == rows[None, :, DIGEST] for rows in (ours, theirs)]
    for rows in (ours, theirs):
        rows[:, DIGEST] = rows[:, DIGEST] != 0
    return np.array_equal(ours, theirs) and np.array_equal(*alike)


@cache
def fastest_inspector() -> Inspector:
    """The native form, if it builds here and is right."""
    try:
        if _agrees(inspector := NativeInspector()):
            return inspector
        return Inspector("the native form gives wrong answers with this torch")
    except Exception as error:
        return Inspector(f"the native form did not build ({type(error).__name__}: {error})")
