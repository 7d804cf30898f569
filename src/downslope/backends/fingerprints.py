"""Describes tensors fast enough to ask at every step, and writes their step counts.

A fingerprint is a row of four words: the address, the bytes from there to the end of the last
element, a digest, and the value of a CPU scalar. The digest covers the type, dtype, device, sizes,
strides, and a pending negation or conjugation. It is 0 for anything that is not a strided tensor
inside its storage.
"""

import struct
from collections.abc import Sequence
from operator import itemgetter
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from downslope.backends.cpu.records import Fingerprint

ADDRESS, BYTES, DIGEST, VALUE = map(int, Fingerprint)
Rows = NDArray[np.int64]
VALUE_FORMATS = {torch.float32: "d", torch.float64: "d", torch.int64: "q"}


def describe(tensor: Any) -> tuple[int, int, int, int]:
    """One object's fingerprint."""
    dispatch = getattr(type(tensor), "__torch_dispatch__", None)
    if dispatch is not Tensor.__torch_dispatch__ or tensor.layout is not torch.strided:
        return 0, 0, 0, 0
    if tensor.is_nested:
        return 0, 0, 0, 0
    sides = zip(tensor.shape, tensor.stride(), strict=True)
    steps = [(size, stride * (size > 1)) for size, stride in sides]
    lazy = tensor.is_neg(), tensor.is_conj()
    digest = hash((type(tensor), tensor.dtype, tensor.device, *lazy, *steps)) | 1
    if not tensor.numel():
        return 0, 0, digest, 0
    size = (1 + sum((size - 1) * stride for size, stride in steps)) * tensor.itemsize
    fits = tensor.storage_offset() * tensor.itemsize + size <= tensor.untyped_storage().nbytes()
    if not (address := fits and tensor.data_ptr()):
        return 0, 0, 0, 0
    form = not steps and tensor.is_cpu and VALUE_FORMATS.get(tensor.dtype)
    value = struct.unpack("q", struct.pack(form, tensor.item()))[0] if form else 0
    return address, size, digest, value


def state_lists(entries: list[Any], keys: Sequence[str]) -> list[list[Any]]:
    """For each key, what the entries hold. It raises KeyError if one lacks it."""
    if not {dict}.issuperset(map(type, entries)):  # A defaultdict would make a value up.
        entries = list(map(dict, entries))
    return [list(map(itemgetter(key), entries)) for key in keys]


class Inspector:
    """The plain form, which compiles nothing."""

    def __init__(self, slow_because: str | None = None) -> None:
        self.slow_because = slow_because
        """Why the native form is not in use, if it is not."""

    def read(self, lists: list[list[Any]], team: bool = False) -> Rows:
        """The fingerprints of the objects in some lists of one length, which is not 0.

        Set `team` if torch's threads may help, because they are about to be woken anyway.
        """
        with torch._C.DisableTorchFunction():
            return np.array([list(map(describe, objects)) for objects in lists], np.int64)

    def read_with_state(
        self, lists: list[list[Any]], entries: list[Any], keys: Sequence[str], team: bool = False
    ) -> tuple[list[list[Any]], Rows]:
        """As `read`, with `state_lists` put in after the first list. It returns all lists too."""
        lists = [lists[0], *state_lists(entries, keys), *lists[1:]]
        return lists, self.read(lists, team)

    def count(self, counters: Sequence[Tensor], addresses: Rows) -> None:
        """Add 1 to each of these CPU scalars, which have one dtype."""
        torch._foreach_add_(list(counters), 1)

    def write(self, scalars: Sequence[Tensor], addresses: Rows, values: NDArray[Any]) -> None:
        """Set these float64 CPU scalars."""
        torch._foreach_copy_(list(scalars), torch.from_numpy(values).unbind())
