"""Sorts bindings into batches, each of which one kernel launch can serve."""

import ctypes
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from downslope.backends import transfers
from downslope.backends.launch import Column, Extent, Kernel
from downslope.engine.binding import Binding
from downslope.engine.groups import GroupConfig
from downslope.errors import StepError
from downslope.state.tensors import reach

SCRATCH_ELEMENTS = 2**21
"""A batch with scratch buffers is filled until any buffer, stacked, would pass this size.
That suits a CPU's cache. An accelerator needs more work in a launch, and takes 16 times as much."""


class Cells:
    """One-element CPU tensors, read and written together as one array.

    Going through torch would cost a microsecond for each. So this views all memory between the
    first and the last as an array, and indexes only the cells.
    """

    def __init__(self, tensors: Sequence[Tensor]) -> None:
        self._tensors, addresses = Column.of(tensors)
        dtype = tensors[0].detach().numpy().dtype
        low, high = int(addresses.min()), int(addresses.max())
        memory = (ctypes.c_char * (high - low + dtype.itemsize)).from_address(low)
        self._view = np.ndarray((high - low + 1,), dtype, memoryview(memory), strides=(1,))
        self._offsets = addresses - low

    def read(self) -> NDArray[Any]:
        """Every cell's value."""
        return self._view[self._offsets]

    def write(self, value: float) -> None:
        """Set every cell."""
        self._view[self._offsets] = value


class Batch:
    """Parameters of one group that agree in format, device and step count."""

    def __init__(self, bindings: Sequence[Binding], shares_memory: bool) -> None:
        first = bindings[0]
        self.bindings, self.shares_memory = bindings, shares_memory
        self.group, self.layout, self.new = first.group, first.layout, first.new
        self.device, self.grad_dtype = first.weight.device, first.grad_dtype
        self.sharding = first.sharding
        starts = np.array([binding.first_index for binding in bindings], np.int64)
        self.first_indices = starts.astype(np.int32) if first.sharding else 0
        self.extent = Extent([binding.size for binding in bindings])
        self.columns = {key: Column.of([b.buffers[key] for b in bindings]) for key in first.buffers}
        self.cells = {
            key: Cells([binding.state[key] for binding in bindings])
            for key, spec in first.layout.tensors.items()
            if spec.host and not spec.shape
        }
        self.kernels: dict[object, Kernel] = {}
        self.staged = [binding for binding in bindings if binding.is_staged]

    def scalars(self, keys: Sequence[str]) -> dict[str, float] | None:
        """The value of each scalar, or None if the parameters no longer agree on one."""
        scalars = {}
        for key in keys:
            cells = self.cells[key].read()
            memory = cells.tobytes()
            if memory != memory[: cells.itemsize] * len(cells):
                return None
            scalars[key] = cells.item(0)
        return scalars


def paging_devices(batches: Sequence[Batch]) -> set[torch.device]:
    """The devices that write these batches' paged state back while the host goes on."""
    paged = (batch.device for batch in batches if batch.layout.page_folder)
    return set(filter(transfers.has_streams, paged))


def _sharing_memory(bindings: Sequence[Binding]) -> set[int]:
    """The bindings whose weights overlap another's. State that overlaps anything is an error."""
    ranges = sorted(
        (tensor.get_device(), tensor.data_ptr(), reach(tensor), at, place)
        for at, binding in enumerate(bindings)
        for place, tensor in enumerate(binding.watched())
        if tensor.numel()
    )
    sharing: set[int] = set()
    end, owner = (-2, 0), (0, 0)
    for device, start, length, at, place in ranges:
        if (device, start) < end:
            if place or owner[1]:
                first, second = (
                    f"{['the weight', *map(repr, bindings[i].layout.tensors)][j]} "
                    f"of {bindings[i].name}"
                    for i, j in (owner, (at, place))
                )
                raise StepError(f"{first} and {second} share memory; give each its own tensor")
            sharing.update((at, owner[0]))
        if (device, start + length) > end:
            end, owner = (device, start + length), (at, place)
    return sharing


def make_batches(bindings: Sequence[Binding], configs: Sequence[GroupConfig]) -> list[Batch]:
    """Batch the bindings. Weights that share memory go alone, so that they are updated in turn."""
    sharing = _sharing_memory(bindings)
    kinds: dict[tuple[Any, ...], list[Binding]] = {}
    for at, binding in enumerate(bindings):
        algorithm, layout = configs[binding.group].algorithm, binding.layout
        key = (
            at if at in sharing else None,
            binding.group,
            layout.format,
            binding.grad_dtype,
            binding.weight.device,
            binding.new,
            layout.whole_shape if algorithm.scratch else None,
            binding.sharding,
            tuple(layout.tensors),
            *(binding.state[name].item() for name in ("step", *algorithm.scalars)),
        )
        kinds.setdefault(key, []).append(binding)
    batches = []
    for key, alike in kinds.items():
        most = len(alike)
        # Sharded batches all run at once, and must be the same on every rank.
        if configs[alike[0].group].algorithm.scratch and alike[0].sharding is None:
            largest = max(1, *(tensor.numel() for tensor in alike[0].buffers.values()))
            most = max(1, SCRATCH_ELEMENTS * (1 if alike[0].weight.is_cpu else 16) // largest)
        for start in range(0, len(alike), most):
            batches.append(Batch(alike[start : start + most], key[0] is not None))
    return batches
