"""The host's copies of the weights, which the kernels step under `gradients: offload`."""

from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from downslope.backends.transfers import memory_range
from downslope.config.groups import Group, label, members
from downslope.distributed.sharding import local
from downslope.entries import check_weight
from downslope.state.paging import host_tensor
from downslope.state.tensors import ordinary_tensors, span_bytes


def _overlapping(params: Sequence[Tensor]) -> Iterator[list[Tensor]]:
    """Each parameter once, with those whose memory overlaps its own."""
    yield from ([it] for it in params if not local(it).numel())
    filled = ((at, it) for at, it in enumerate(map(local, params)) if it.numel())
    ranges = sorted((*memory_range(it)[:2], at) for at, it in filled)
    together: list[Tensor] = []
    furthest: Any = None
    for space, start, at in ranges:
        if together and (space, start) >= furthest:
            yield together
            together = []
        end = space, start + span_bytes(local(params[at]))
        furthest = max(furthest, end) if together else end
        together.append(params[at])
    if together:
        yield together


def _copies(weights: Sequence[Tensor], offsets: Sequence[int]) -> list[Tensor]:
    """Copies that overlap as the weights do."""
    device = weights[0].device
    if len(weights) == 1:
        return [host_tensor(torch.empty_like(weights[0], device="meta"), device)]
    pairs = list(zip(weights, offsets, strict=True))
    size = max(offset + span_bytes(weight) for weight, offset in pairs)
    memory = host_tensor(torch.empty(size, dtype=torch.uint8, device="meta"), device)
    return [
        torch.empty(0, dtype=it.dtype, device="cpu").set_(
            memory.untyped_storage(), offset // it.itemsize, it.shape, it.stride()
        )
        for it, offset in pairs
    ]


class HostWeights(dict[int, Tensor]):
    """Room for this rank's part of each parameter, by its `id`.

    Nothing relies on what a copy held before. Whoever uses one fills it first, since nothing tells
    us of an edit through `.data`.
    """

    def __init__(self) -> None:
        super().__init__()
        self._layouts: dict[int, object] = {}

    def follow(self, groups: Sequence[Group], params: Sequence[Tensor]) -> set[int]:
        """Make room for `params` as they lie now. Returns the `id`s of those that share memory."""
        wanted, kept = set(map(id, params)), set()
        for at, position, param in members(groups):
            if id(param) in wanted:
                check_weight(param, label(groups, at, position))
            if id(param) in wanted or param.requires_grad:
                kept.add(id(param))
        for key in self.keys() - kept:
            del self[key], self._layouts[key]
        sets = list(_overlapping(params))
        for together in sets:
            weights, keys = list(map(local, together)), list(map(id, together))
            offsets = [it.data_ptr() - weights[0].data_ptr() for it in weights]
            layout = keys, offsets, [(x.shape, x.stride(), x.dtype, x.device) for x in weights]
            if any(self._layouts.get(key) != layout for key in keys):
                with ordinary_tensors(), torch.no_grad():
                    self.update(zip(keys, _copies(weights, offsets), strict=True))
                self._layouts |= dict.fromkeys(keys, layout)
        return {id(param) for together in sets if len(together) > 1 for param in together}
