"""Questions about one tensor's memory."""

from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor


def as_real(tensor: Tensor) -> Tensor:
    """A complex tensor as pairs of real numbers; any other as it is."""
    return torch.view_as_real(tensor.resolve_conj()) if tensor.is_complex() else tensor


def ordinary_tensors() -> AbstractContextManager[Any]:
    """A block for making state. A tensor from inference mode could not be written outside it."""
    return torch.inference_mode(False) if torch.is_inference_mode_enabled() else nullcontext()


def moved(value: Any, device: torch.device) -> Any:
    """A value of the state, with any tensors in it on `device`."""
    if isinstance(value, list):
        return [moved(item, device) for item in value]
    with ordinary_tensors():
        return value.to(device) if isinstance(value, Tensor) else value


def _steps(tensor: Tensor) -> list[tuple[int, int]]:
    return sorted(
        (stride, size)
        for stride, size in zip(tensor.stride(), tensor.shape, strict=True)
        if size > 1
    )


def is_dense(tensor: Tensor) -> bool:
    """Whether the elements fill one stretch of memory, in whatever order."""
    if tensor.is_contiguous():
        return True
    filled = 1
    for stride, size in _steps(tensor):
        if stride != filled:
            return False
        filled *= size
    return True


def span_bytes(tensor: Tensor) -> int:
    """Bytes from the first element to the end of the last."""
    if tensor.is_contiguous():
        return tensor.nbytes
    return (1 + sum(stride * (size - 1) for stride, size in _steps(tensor))) * tensor.itemsize


def overlaps_itself(tensor: Tensor) -> bool:
    """Whether several elements share an address, as in an expanded tensor."""
    if tensor.is_contiguous():
        return False
    return span_bytes(tensor) < tensor.nbytes or any(stride == 0 for stride, _ in _steps(tensor))


def same_order(a: Tensor, b: Tensor) -> bool:
    """Whether two tensors of one shape are laid out alike."""
    if a.is_contiguous() and b.is_contiguous():
        return True
    return all(n == 1 or x == y for n, x, y in zip(a.shape, a.stride(), b.stride(), strict=True))


def is_neg_or_conj(tensor: Tensor) -> bool:
    """Whether torch has yet to negate or conjugate what the memory holds."""
    return tensor.is_neg() or tensor.is_conj()


def _has_its_memory(tensor: Tensor) -> bool:
    end = int(tensor.storage_offset()) * tensor.itemsize + span_bytes(tensor)
    return end <= tensor.untyped_storage().nbytes() and tensor.data_ptr() != 0


def check_dense(tensor: Tensor) -> str | None:
    """Why a tensor's values cannot be read from memory, or None if they can."""
    if type(tensor).__torch_dispatch__ is not Tensor.__torch_dispatch__:
        return f"is a {type(tensor).__name__}, which is not supported here; use plain tensors"
    if tensor.layout is not torch.strided or tensor.is_nested or tensor.is_quantized:
        return "is not an ordinary dense tensor; convert it to one"
    if tensor.is_meta:
        return "is on the meta device; give it real memory first"
    if tensor.numel() and not _has_its_memory(tensor):
        return "has had its storage freed or shrunk; restore it first"
    return None


def is_in_order_of(weight: Tensor, grad: Tensor) -> bool:
    """Whether kernels can walk the gradient in step with the weight."""
    return same_order(grad, weight) and not is_neg_or_conj(grad)
