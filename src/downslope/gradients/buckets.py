"""Gradients are stepped in buckets, so that small tensors share a launch."""

from collections import Counter
from collections.abc import Callable, Container, Iterable, Iterator, Sequence
from itertools import chain
from typing import Any, TypeVar

from torch import Tensor

from downslope.config.groups import GroupConfig
from downslope.distributed.sharding import sharded_like

T = TypeVar("T")


def bucket_elements(total: int) -> int:
    """The weights that fill a bucket, for an optimizer with `total` trainable ones."""
    return max(total // 64, 2**16)


def in_flight_bytes(total: int) -> int:
    """The gradients that may be on their way to the host, for weights of `total` bytes."""
    return max(total // 32, 2**24)


def in_buckets(items: Iterable[T], size: Callable[[T], int], total: int) -> Iterator[list[T]]:
    """Each bucket once it is full, and then what is left, which may be nothing."""
    capacity, bucket, elements = bucket_elements(total), list[T](), 0
    for item in items:
        bucket.append(item)
        elements += size(item)
        if elements >= capacity:
            yield bucket
            bucket, elements = [], 0
    yield bucket


def for_offload(
    params: Sequence[tuple[Tensor, GroupConfig]], aliased: Container[int] = ()
) -> list[list[Tensor]]:
    """The buckets that are stepped on the host in turn. All ranks have the same.

    Weights that share memory, whose `id`s are in `aliased`, stay together. So do the matrices of
    one shape that are multiplied as a stack, since their last bits depend on what else is in it.
    """
    by_mesh: dict[Any, list[tuple[Tensor, GroupConfig]]] = {}
    for pair in params:
        by_mesh.setdefault(getattr(pair[0], "device_mesh", None), []).append(pair)
    if len(by_mesh) > 1:  # As in a `GradientBucket`.
        return [bucket for alike in by_mesh.values() for bucket in for_offload(alike, aliased)]
    units: dict[object, list[Tensor]] = {}
    for param, config in params:
        shape = tuple(param.shape)
        key = shape if config.algorithm.scratch_for(config.options, shape) else id(param)
        units.setdefault("aliased" if id(param) in aliased else key, []).append(param)
    total = sum(param.numel() for param, _ in params)
    filled = in_buckets(units.values(), lambda unit: sum(it.numel() for it in unit), total)
    return [list(chain(*bucket)) for bucket in filled if bucket] or [[]]


class _MeshBucket:
    def __init__(self, total: int) -> None:
        self.capacity, self.elements = bucket_elements(total), 0
        self.params: list[Tensor] = []
        self.grads: list[Tensor] = []


class GradientBucket:
    """Counts whole tensors rather than shards, so that all ranks fill theirs together.

    Each mesh's tensors count apart, and so do plain ones: an expert may have a gradient on one
    rank, and none on another.
    """

    def __init__(self, params: Iterable[Tensor]) -> None:
        self._totals = Counter[Any]()
        for it in params:
            self._totals[getattr(it, "device_mesh", None)] += it.numel() * it.requires_grad
        self._by_mesh: dict[Any, _MeshBucket] = {}

    def add(self, param: Tensor, part: Tensor) -> bool:
        """Put this rank's part of a gradient in, and return whether the bucket is now full."""
        mesh = getattr(param, "device_mesh", None)
        own = self._by_mesh.get(mesh) or self._by_mesh.setdefault(
            mesh, _MeshBucket(self._totals[mesh])
        )
        own.params.append(param)
        own.grads.append(sharded_like(param, part))
        own.elements += param.numel()
        return own.elements >= own.capacity

    def take(self) -> tuple[list[Tensor], list[Tensor]]:
        """Take out what has filled the bucket, or else all: the parameters and their gradients."""
        full = [mesh for mesh, it in self._by_mesh.items() if it.elements >= it.capacity]
        taken = [self._by_mesh.pop(mesh) for mesh in full or list(self._by_mesh)]
        return [x for it in taken for x in it.params], [x for it in taken for x in it.grads]
