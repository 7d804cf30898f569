"""The state of a sharded parameter: DTensors, whose own parts the kernels work on."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from downslope.algorithms.base import Algorithm
from downslope.algorithms.options import Options
from downslope.distributed.collectives import all_gather_by_shard
from downslope.distributed.factors import factor_sharding
from downslope.distributed.sharding import Sharding, local, whole
from downslope.state.choice import stored_keys, stored_quantizer
from downslope.state.codecs.base import Shape
from downslope.state.conform import TRAIN_WEIGHTS, Conformed, StateError, Taking, slot_values
from downslope.state.layout import Layout, layout_of
from downslope.state.seed import checksum
from downslope.state.tensors import ordinary_tensors


def _sharding_of(key: str, layout: Layout, sharding: Sharding) -> Sharding:
    if per := layout.factors.get(key):
        return factor_sharding(sharding, len(layout.whole_shape), per)
    projected = (stored_keys(name) for name, slot, _ in layout.format.slots if slot.shape)
    has_own_shape = key in layout.arrays or any(key in keys for keys in projected)
    return sharding.by_rows if has_own_shape else sharding


def local_layout(algorithm: Algorithm[Any], options: Options, param: Tensor) -> Layout:
    """The layout of this rank's part. All choices follow from the whole shape."""
    sharding = Sharding.of(param)
    if sharding is None:
        return layout_of(algorithm, options, param.shape, param.dtype)
    layout = layout_of(
        algorithm, options, param.shape, param.dtype, cut=[dim for _, dim in sharding.cuts]
    )
    tensors = {
        key: spec
        if spec.host
        else spec._replace(shape=_sharding_of(key, layout, sharding).local_shape(spec.shape))
        for key, spec in layout.tensors.items()
    }
    return layout._replace(
        shape=sharding.local_shape(layout.shape),
        tensors=tensors,
        ordered=True,
        projected=layout.projected and sharding.by_rows.local_shape(layout.projected),
        of_whole=layout,
    )


def first_index(param: Tensor, shape: Shape) -> int:
    """Where this rank's elements start, if all shards are laid end to end.

    For shards of whole rows, that is their true index, so rounding is as in one process.
    """
    if (sharding := Sharding.of(param)) is None:
        return 0
    box, own = sharding.box(shape), sharding.local_shape(shape)
    return sum(
        side.start * math.prod(own[:at]) * math.prod(shape[at + 1 :]) for at, side in enumerate(box)
    )


def sampled(tensor: Tensor, every: int, sharding: Sharding, shape: Shape) -> Tensor:
    """A shard's share of every so-many-th element of a tensor of `shape`.

    Such samples would be uneven, so it keeps its size, with zeros for the other elements.
    """
    index = torch.zeros((), dtype=torch.int64, device=tensor.device)
    for size, side in zip(shape, sharding.box(shape), strict=True):
        index = index[..., None] * size + torch.arange(side.start, side.stop, device=tensor.device)
    return tensor.where(index % every == 0, 0)


class Placed:
    """`Conformed`, for a parameter that may be a DTensor. `state` is what the optimizer shows, and
    `parts` has this rank's local tensors.

    The given state may be whole tensors, or DTensors that are cut in any way. When `stepping`, all
    ranks of a sharded parameter must make one, as its first rounding seed takes a collective.
    """

    def __init__(
        self,
        algorithm: Algorithm[Any],
        layout: Layout,
        param: Tensor,
        given: Mapping[str, Any],
        *,
        position: int,
        index: int = 0,
        taking: Taking = "keep",
        stepping: bool = False,
    ) -> None:
        self._sharding, self._whole = Sharding.of(param), layout.of_whole or layout
        self._shapes: dict[str, Shape] = {}
        self._keeps = taking == "keep"
        if self._sharding is not None:
            given = self._decoded(given)
            self._shapes = {
                key: it.shape or self._whole.shape for key, it, _ in layout.format.slots
            }
            self._shapes |= {
                key: it.shape for key, it in self._whole.tensors.items() if not it.host
            }
            self._shapes[TRAIN_WEIGHTS] = tuple(param.shape)
        parts = {key: self._part(key, value) for key, value in given.items()}
        self._conformed = Conformed(
            algorithm,
            layout,
            local(param),
            parts,
            position=position,
            index=index,
            taking=taking,
            stepping=stepping,
            checksum=self._checksum,
        )
        self.parts, self.new = self._conformed.state, self._conformed.new
        self.state = {key: self._wrapped(key, given.get(key)) for key in self.parts}

    def _checksum(self, weights: Tensor) -> int:
        """The whole parameter's, from this rank's weights."""
        if self._sharding is None:
            return checksum(weights)
        own = checksum(weights, [side.start for side in self._sharding.box(self._whole.shape)])
        return int(all_gather_by_shard([(self._sharding, np.array([own], np.float64))])[0].sum())

    def _decoded(self, given: Mapping[str, Any]) -> dict[str, Any]:
        """Codes that the layout has no use for become floats, before shards cut their blocks."""
        state = dict(given)
        for key, slot, codec in self._whole.format.slots:
            stored = stored_quantizer(state, key, slot)
            if stored is not None and stored != codec and key not in state:
                codes = {it.key: whole(given.get(it.key)) for it in stored.reads(key)}
                state = {name: x for name, x in state.items() if name not in stored.keys(key)}
                state[key] = slot_values(codes, key, slot, self._whole)
            every, value = self._whole.sampled.get(key, 1), state.get(key)
            count = math.prod(self._whole.shape)
            if every > 1 and type(value) is Tensor and value.shape == (-(-count // every),):
                # A single process has saved the sample alone.
                state[key] = value.new_zeros(self._whole.shape)
                state[key].view(-1)[::every] = value
        return state

    def _part(self, key: str, value: Any) -> Any:
        if self._sharding is None or key not in self._shapes or not isinstance(value, Tensor):
            return value
        shape = self._shapes[key]
        if value.shape != shape[: value.dim() if value.is_complex() else None]:
            raise StateError(f"{key!r} has shape {tuple(value.shape)}, but needs {shape}")
        part = _sharding_of(key, self._whole, self._sharding).part(value)
        # A view would keep the whole alive.
        return part.clone() if self._keeps and part is not local(value) else part

    def _wrapped(self, key: str, given: Any) -> Any:
        part = self.parts[key]
        if self._sharding is None or key not in self._shapes:
            return part
        if part is not given and part is local(given) and not given.is_inference():
            return given
        with ordinary_tensors():
            return _sharding_of(key, self._whole, self._sharding).wrap(part, self._shapes[key])

    def set_weights_aside(self) -> None:
        """Add a copy of the weights to the state."""
        self._conformed.set_weights_aside()
        self.state[TRAIN_WEIGHTS] = self._wrapped(TRAIN_WEIGHTS, None)
