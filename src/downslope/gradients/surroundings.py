"""Finds what else acts on the gradients. torch tells an optimizer of none of it."""

import gc
from collections.abc import Iterable, Iterator
from itertools import islice
from typing import TypeVar

import torch
from torch import Tensor
from torch.amp.grad_scaler import GradScaler
from torch.nn.parallel import DistributedDataParallel

T = TypeVar("T")


def _with_subclasses(kind: type) -> Iterator[type]:
    yield kind
    subclasses: list[type] = kind.__subclasses__()
    for subclass in subclasses:
        yield from _with_subclasses(subclass)


def instances_of(kind: type[T], params: Iterable[Tensor]) -> list[T]:
    """All that are alive. This reads the whole heap, so it is not for every step.

    `gc.freeze()` hides objects from the search. If it has hidden the first of `params`, it may
    have hidden the model's wrappers too, so it is undone for a moment.
    """
    kinds, first = list(_with_subclasses(kind)), list(islice(params, 1))
    found = gc.get_referrers(*kinds, *map(type, first))
    if first and id(first[0]) not in map(id, found) and gc.get_freeze_count():
        gc.collect()  # Garbage would be frozen for good.
        gc.unfreeze()
        try:
            found = gc.get_referrers(*kinds)
        finally:
            gc.freeze()
    return [it for it in found if issubclass(type(it), kind)]


def retaining_tensors() -> list[Tensor]:
    """All that are alive and were told to `retain_grad`. This too reads the whole heap."""
    return [it for it in gc.get_referrers(Tensor) if type(it) is Tensor and it.retains_grad]


def ddp_modules(params: Iterable[Tensor]) -> list[DistributedDataParallel]:
    """All that are alive."""
    if not (torch.distributed.is_available() and torch.distributed.is_initialized()):
        return []
    return instances_of(DistributedDataParallel, params)


def ddp_parameters(params: Iterable[Tensor]) -> set[int]:
    """The `id` of each parameter whose gradient DistributedDataParallel averages."""
    return {id(param) for ddp in ddp_modules(params) for param in ddp.parameters()}


class Scalers:
    """Recognises a loss that comes straight from `GradScaler.scale`."""

    def __init__(self) -> None:
        self._known: list[GradScaler] | None = None

    def scale_of(self, loss: Tensor, params: Iterable[Tensor]) -> float | None:
        """What a scaler has multiplied the loss by, if one has."""
        if loss.grad_fn is None or loss.grad_fn.name() != "MulBackward0":
            return None
        factor = loss.grad_fn._saved_other  # type: ignore[attr-defined]
        if factor is None or factor.dim() or factor.requires_grad or factor.dtype != torch.float32:
            return None
        if self._known is None or (self._known and not self._has_scale(factor)):
            self._known = [it for it in instances_of(GradScaler, params) if it.is_enabled()]
        return float(factor) if self._has_scale(factor) else None

    def _has_scale(self, factor: Tensor) -> bool:
        return any(scaler.get_scale() == float(factor) for scaler in self._known or ())
