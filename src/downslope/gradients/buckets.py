"""Gradients are stepped in buckets, so that small tensors share a launch."""

from collections.abc import Iterable

from torch import Tensor

from downslope.distributed.sharding import sharded_like


def bucket_elements(total: int) -> int:
    """The weights that fill a bucket, for an optimizer with `total` trainable ones."""
    return max(total // 64, 2**16)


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
