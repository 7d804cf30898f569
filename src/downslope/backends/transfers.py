"""Moves small values and pages between the host and a device. Only `fetch` and `finish` wait."""

from collections.abc import Sequence
from itertools import accumulate
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from downslope.backends.launch import PerTensor


def has_streams(device: torch.device) -> bool:
    """Whether the device copies to and from pinned memory while the host goes on."""
    return device.type in ("cuda", "xpu")


def is_mps(device: torch.device) -> bool:
    """Whether it is Apple's GPU, which lacks float64 and most matrix decompositions."""
    return device.type == "mps"


def streams_of(device: torch.device) -> Any:
    """The module with the device's `Stream`, `stream` and `current_stream`."""
    return torch.get_device_module(device)


def current_stream(device: torch.device) -> Any:
    """The stream on which work for the device is now queued."""
    return streams_of(device).current_stream(device)


def finish(device: torch.device) -> None:
    """Wait for the work and the copies that have been queued."""
    if has_streams(device):
        current_stream(device).synchronize()


def is_remote(tensor: Tensor, device: torch.device) -> bool:
    """Whether a kernel on `device` needs a copy of the tensor, as it does of paged state."""
    return tensor.device != device


def memory_range(tensor: Tensor) -> tuple[tuple[str, int, int], int, int]:
    """A dense tensor's address space, and its first and end byte there. Spaces can be sorted.

    Only ranges in one space can overlap. On MPS, `data_ptr()` is the address of a buffer object
    plus an offset into that buffer, so each buffer is a space of its own.
    """
    device, start = tensor.device, tensor.data_ptr()
    buffer = start - int(tensor.storage_offset()) * tensor.itemsize if is_mps(device) else 0
    return (device.type, device.index or 0, buffer), start, start + tensor.nbytes


def widest_float(device: torch.device) -> torch.dtype:
    """float64, where the device has it."""
    return torch.float32 if is_mps(device) else torch.float64


def upload(values: NDArray[Any] | Tensor | float, device: torch.device) -> Tensor:
    """Values on `device`. Those from the host may be changed as soon as this returns."""
    tensor = values if isinstance(values, Tensor) else torch.from_numpy(np.array(values))
    if tensor.dtype == torch.float64:
        tensor = tensor.to(widest_float(device))
    if tensor.is_cpu and has_streams(device):
        return tensor.pin_memory().to(device, non_blocking=True)
    return tensor.to(device)


def copy_all(targets: Sequence[Tensor], sources: Sequence[Tensor], device: torch.device) -> None:
    """Copy between tensors, each of which is on `device` or is paged state for it."""
    torch._foreach_copy_(list(targets), list(sources), non_blocking=has_streams(device))


def stack(tensors: Sequence[Tensor], device: torch.device) -> Tensor:
    """Tensors of one shape, stacked on `device`. A lone one that is there already is not copied."""
    if not is_remote(tensors[0], device):
        return tensors[0].detach()[None] if len(tensors) == 1 else torch.stack(list(tensors))
    stacked = torch.empty(len(tensors), *tensors[0].shape, dtype=tensors[0].dtype, device=device)
    copy_all(stacked.unbind(), tensors, device)
    return stacked


def unstack(tensors: Sequence[Tensor], stacked: Tensor, device: torch.device) -> None:
    """The reverse of `stack`."""
    plain = stacked.dim() > 1 and stacked.is_contiguous() and stacked.dtype == tensors[0].dtype
    if len(tensors) == 1 or not (plain and stacked.is_cpu):
        copy_all(tensors, stacked.unbind(), device)
    else:
        # This makes no Python object for each part, which would cost more than copying it.
        sizes = [stacked.shape[1]] * len(tensors)
        torch.split_with_sizes_copy(stacked.flatten(0, 1), sizes, out=list(tensors))


def together(values: Sequence[Any]) -> list[Any]:
    """The values on one device if all are tensors, and else on the host."""
    if not all(isinstance(value, Tensor) for value in values):
        return fetch(values)
    if any(value.is_cpu != values[0].is_cpu for value in values):
        return fetch(values)
    return [value.to(values[0].device) for value in values]


def fetch(values: Sequence[PerTensor | Any]) -> list[Any]:
    """The values, with each tensor among them as a float64 array. It waits once for them all."""
    fetched = list(values)
    kinds: dict[str, list[int]] = {}
    for at, value in enumerate(values):
        if isinstance(value, Tensor):
            kinds.setdefault(value.device.type, []).append(at)
    for places in kinds.values():
        tensors: list[Any] = [values[at] for at in places]
        device = tensors[0].device
        joined = torch.cat([x.reshape(-1).to(device, widest_float(device)) for x in tensors])
        ends = list(accumulate(x.numel() for x in tensors))
        parts = np.split(joined.cpu().double().numpy(), ends[:-1])
        for at, tensor, part in zip(places, tensors, parts, strict=True):
            fetched[at] = part.reshape(tensor.shape)
    return fetched
