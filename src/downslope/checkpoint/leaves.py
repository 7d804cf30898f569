"""Finds and replaces values at any depth of a checkpoint.

It walks by pickling, as `torch.save` does. So it reaches all that would be saved, and containers
keep their types and attributes, such as the `_metadata` of a model's state dict.
"""

import io
import pickle
from collections.abc import Sequence
from copy import copy
from typing import Any, NamedTuple, Self

import numpy as np
import torch

from downslope.distributed.gathering import empty_on_host

_LEAVES = (torch.Tensor, torch.UntypedStorage, torch.TypedStorage, np.generic)


class _TensorSpec(NamedTuple):
    shape: tuple[int, ...]
    dtype: torch.dtype


class _LeafPickler(pickle.Pickler):
    def __init__(self, file: io.BytesIO) -> None:
        super().__init__(file)
        self.found: dict[int, tuple[int, Any]] = {}

    def persistent_id(self, obj: Any) -> int | None:
        if isinstance(obj, _LEAVES):
            return self.found.setdefault(id(obj), (len(self.found), obj))[0]
        return None


class _LeafUnpickler(pickle.Unpickler):
    leaves: Sequence[Any]

    def persistent_load(self, pid: Any) -> Any:
        return self.leaves[pid]


class Leaves:
    """The tensors, storages and NumPy scalars in a value, each once, as `values`."""

    def __init__(self, value: Any) -> None:
        file = io.BytesIO()
        pickler = _LeafPickler(file)
        pickler.dump(value)
        self._rest = file.getvalue()
        self.values = [leaf for _, leaf in pickler.found.values()]

    def outline(self) -> Self:
        """These with only the shape and dtype of each tensor, to tell another rank what comes."""
        outline = copy(self)
        outline.values = [
            _TensorSpec(tuple(it.shape), it.dtype) if isinstance(it, torch.Tensor) else it
            for it in self.values
        ]
        return outline

    def rooms(self) -> list[Any]:
        """An outline's values, with an empty tensor on the host for each that is to come."""
        return [empty_on_host(*it) if isinstance(it, _TensorSpec) else it for it in self.values]

    def replaced(self, leaves: Sequence[Any]) -> Any:
        """A copy of the value, with these in their places."""
        unpickler = _LeafUnpickler(io.BytesIO(self._rest))
        unpickler.leaves = leaves
        return unpickler.load()
