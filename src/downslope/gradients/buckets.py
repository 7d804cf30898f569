"""Gradients are stepped in buckets, so that small tensors share a launch."""

from collections.abc import Container, Iterable, Sequence

from torch import Tensor

from downslope.config.groups import GroupConfig
from downslope.distributed.sharding import sharded_like


def bucket_elements(total: int) -> int:
    """The weights that fill a bucket, for an optimizer with `total` trainable ones."""
    return max(total // 64, 2**16)


def travelling_bytes(total: int) -> int:
    """The gradients that may be on their way to the host, for weights of `total` bytes."""
    return max(total // 32, 2**24)


def for_offload(
    params: Sequence[tuple[Tensor, GroupConfig]], aliased: Container[int] = ()
) -> list[list[Tensor]]:
    """The buckets that are stepped on the host in turn. All ranks have the same.

    Weights that share memory, whose `id`s are in `aliased`, stay together. So do the matrices of
    one shape that are multiplied as a stack, since their last bits depend on what else is in it.
    """
    units: dict[object, list[Tensor]] = {}
    for param, config in params:
        shape = tuple(param.shape)
        key = shape if config.algorithm.scratch_for(config.options, shape) else id(param)
        units.setdefault("aliased" if id(param) in aliased else key, []).append(param)
    capacity, elements = bucket_elements(sum(param.numel() for param, _ in params)), 0
    filled: list[list[Tensor]] = [[]]
    for unit in units.values():
        if elements >= capacity:
            filled, elements = [*filled, []], 0
        filled[-1] += unit
        elements += sum(param.numel() for param in unit)
    return filled


class GradientBucket:
    """Counts whole tensors rather than shards, so that all ranks fill theirs together."""

    def __init__(self, params: Iterable[Tensor]) -> None:
        self._capacity = bucket_elements(sum(it.numel() for it in params if it.requires_grad))
        self._params: list[Tensor] = []
        self._grads: list[Tensor] = []
        self._elements = 0

    def add(self, param: Tensor, part: Tensor) -> bool:
        """Put this rank's part of a gradient in, and return whether the bucket is now full."""
        self._params.append(param)
        self._grads.append(sharded_like(param, part))
        self._elements += param.numel()
        return self._elements >= self._capacity

    def take(self) -> tuple[list[Tensor], list[Tensor]]:
        """Empty the bucket, and return its parameters and their gradients."""
        taken = self._params, self._grads
        self._params, self._grads, self._elements = [], [], 0
        return taken
