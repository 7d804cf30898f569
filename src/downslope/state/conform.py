"""Brings a parameter's state into its layout, whatever a user or a checkpoint left there."""

from collections.abc import Callable, Mapping
from typing import Any, Literal

import torch
from torch import Tensor

from downslope.algorithms.base import Algorithm, Slot
from downslope.state import paging
from downslope.state.access import decode, encode
from downslope.state.choice import WEIGHT_STATE_KEYS, stored_keys, stored_quantizer
from downslope.state.codecs.base import Codec
from downslope.state.codecs.half import Stochastic
from downslope.state.layout import ROUNDING_SEED, Layout, Spec
from downslope.state.seed import checksum, rounding_seed
from downslope.state.tensors import (
    as_real,
    check_dense,
    is_dense,
    is_neg_or_conj,
    ordinary_tensors,
    same_order,
)
from downslope.transforms.ema import AVERAGE, TIME
from downslope.transforms.schedule_free import Z

TRAIN_WEIGHTS = "train_weights"
"""The key of the training weights, while the parameter holds evaluation weights."""
EXACT_COUNT = 2**24
"""float32 cannot count further, so from here on `step` is float64."""
_OPTIONAL_KEYS = frozenset([*WEIGHT_STATE_KEYS, ROUNDING_SEED, AVERAGE, TIME, Z])
"""Dropped with the option that needs them, since they would be stale if it came back."""

Taking = Literal["keep", "copy", "check"]
"""What becomes of given tensors that have the right form. "keep" moves only those that are in the
wrong place. "check" leaves all where they are, once it has found that there is room for each."""


class StateError(ValueError):
    """A value in the state is unusable. The caller adds the parameter's name."""


def checked(key: str, value: object, spec: Spec) -> Tensor:
    """`value`, if it is a tensor that can be converted to `spec`."""
    if not isinstance(value, Tensor):
        raise StateError(f"{key!r} must be a tensor, not {type(value).__name__}")
    if value.is_sparse:  # As torch's SGD keeps its buffer, when the gradients are.
        value = value.to_dense()
    if problem := check_dense(value):
        raise StateError(f"{key!r} {problem}")
    if value.shape != spec.shape:
        raise StateError(f"{key!r} has shape {tuple(value.shape)}, but needs {spec.shape}")
    kinds = [(t.is_floating_point, t.is_complex) for t in (value.dtype, spec.dtype)]
    if value.dtype != spec.dtype and (kinds[0] != kinds[1] or not any(kinds[0])):
        raise StateError(f"{key!r} has dtype {value.dtype}, but needs {spec.dtype}")
    return value


def slot_values(state: Mapping[str, Any], key: str, slot: Slot, layout: Layout) -> Tensor | None:
    """A slot's values as real floats, in whichever form the state has them. Floats win."""
    shape = layout.slot_shape(slot)
    if (value := state.get(key)) is not None:
        real = as_real(value) if isinstance(value, Tensor) else value
        if slot.every > 1 and isinstance(real, Tensor) and real.shape == layout.shape:
            real = real.reshape(-1)[:: slot.every]  # Shards keep a value for every weight.
        return checked(key, real, Spec(shape, torch.float32))
    if (codec := stored_quantizer(state, key, slot)) is None:
        return None
    specs = {it.key: Spec.of(it, shape) for it in codec.reads(key)}
    buffers = {
        name: checked(name, state.get(name), spec)
        for name, spec in specs.items()
        if name in state or not spec.optional
    }
    codes = next(iter(buffers.values()))
    for name in specs.keys() - buffers.keys():
        buffers[name] = codes.new_zeros(specs[name].shape, dtype=specs[name].dtype)
    return decode(codec, key, buffers, shape, codes.device)


def _is_like(value: object, spec: Spec) -> bool:
    return isinstance(value, Tensor) and (value.shape, value.dtype) == (spec.shape, spec.dtype)


class Conformed:
    """A parameter's state as its layout wants it. What was given is never changed.

    Tensors that fit are treated as `taking` says; the others are converted, and missing ones
    are made. Keys that the layout does not know pass through.

    A new rounding seed comes from the parameter's `position` in its group. If the state is for a
    step that is about to be taken (`stepping`), and that is the first, the seed of stochastically
    rounded weights also takes in their `checksum`. Before then they may still be replaced.
    New scalars may depend on its `index` among the parameters of all groups.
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
        checksum: Callable[[Tensor], int] = checksum,
    ) -> None:
        self._layout, self._param, self._taking = layout, param, taking
        self._device = layout.device(param)
        self._done: set[str] = set()
        unused = _OPTIONAL_KEYS - layout.tensors.keys()
        self.state = {k: v for k, v in given.items() if v is not None and k not in unused}
        self.new: set[str] = set()
        """The slots and other keys that were missing."""

        if "step" not in self.state and any(key in self.state for key in layout.tensors):
            if algorithm.uses_step_count:
                raise StateError("'step' is missing from the state; restore it")
            self.state["step"] = 1
        steps = self._scalar("step", 0)
        if steps < 0 or steps % 1:
            raise StateError(f"'step' is {steps}, but must be a whole number from 0")
        for key, initial in {**layout.scalars, **algorithm.initial_scalars(index)}.items():
            self._scalar(key, initial)
        if ROUNDING_SEED in layout.tensors:
            seed = self._scalar(ROUNDING_SEED, rounding_seed(position, layout.whole_shape))
            if stepping and not steps and isinstance(layout.format.weight, Stochastic):
                fresh = rounding_seed(position, layout.whole_shape, checksum(param))
                if fresh != seed:
                    self.state[ROUNDING_SEED] = fresh
                    self._scalar(ROUNDING_SEED, fresh)
        self._decode_stale_ratios()
        for key, slot, codec in sorted(layout.format.slots, key=lambda it: bool(it[2].relative_to)):
            self._slot(key, slot, codec, started=steps > 0)
        for key, spec in layout.tensors.items():
            if key not in self.state:
                self.new.add(key)
                self.state[key] = self._allocate(spec).fill_(spec.initial)
            elif key not in self._done:
                self._adopt(key, spec)
        if TRAIN_WEIGHTS in self.state:
            self._adopt(TRAIN_WEIGHTS, self._train_weights)

    @property
    def _train_weights(self) -> Spec:
        is_paged = self._layout.page_folder is not None
        return Spec(tuple(self._param.shape), self._param.dtype, paged=is_paged)

    def set_weights_aside(self) -> None:
        """Add a copy of the weights to the state."""
        self.state[TRAIN_WEIGHTS] = self._allocate(self._train_weights).copy_(self._param.detach())

    def _scalar(self, key: str, initial: float) -> float:
        if key not in self.state:
            self.new.add(key)
        self._done.add(key)
        value = self.state.get(key, initial)
        is_tensor = isinstance(value, Tensor) and value.numel() == 1 and not check_dense(value)
        number = value.item() if is_tensor else value
        if not isinstance(number, int | float) or not abs(number) < 2**63:
            raise StateError(f"{key!r} must be one finite number, not {value!r}")
        dtype = self._layout.tensors[key].dtype
        if key == "step" and number >= EXACT_COUNT:
            dtype = torch.float64
        if not (is_tensor and value.shape == () and self._fits(value, Spec((), dtype, host=True))):
            with ordinary_tensors():
                self.state[key] = torch.scalar_tensor(number, dtype=dtype, device="cpu")
        return number

    def _is_stored_as(self, key: str, codec: Codec) -> bool:
        names = codec.keys(key)
        is_whole = stored_keys(key).intersection(self.state) == set(names)
        return is_whole and _is_like(self.state[names[0]], self._layout.tensors[names[0]])

    def _decode_stale_ratios(self) -> None:
        """Turn a ratio into floats, if the codes that it is relative to are about to change."""
        codecs = {key: codec for key, _, codec in self._layout.format.slots}
        for key, slot, _ in self._layout.format.slots:
            stored = slot.second_moment and stored_quantizer(self.state, key, slot)
            other = stored.relative_to if stored else None
            if other and not (other in codecs and self._is_stored_as(other, codecs[other])):
                self.state[key] = slot_values(self.state, key, slot, self._layout)

    def _slot(self, key: str, slot: Slot, codec: Codec, *, started: bool) -> None:
        """Fill a slot, unless it is there in the right form."""
        state, shape = self.state, self._layout.slot_shape(slot)
        names = codec.keys(key)
        present = stored_keys(key).intersection(state)
        if not present:
            self.new.add(key)
        values: Tensor | None
        # A copy of the weights is taken again at the first real step, as they may have changed.
        if slot.holds == "weights" and not (started and present):
            values = as_real(self._param.detach())
            values = values.reshape(-1)[:: slot.every] if slot.every > 1 else values
        elif self._is_stored_as(key, codec):
            return
        else:
            values = slot_values(state, key, slot, self._layout) if present else None
        if values is None and slot.initial:
            values = torch.full(
                shape, slot.initial, dtype=self._layout.format.compute, device=self._device
            )
        for name in present:
            del state[name]
        state.update({name: self._allocate(self._layout.tensors[name]) for name in names})
        self._done.update(names)
        if values is None:
            for name in names:
                state[name].zero_()
        elif codec.blocked:
            for it in codec.reads(key):  # Those of another slot may not have been looked at yet.
                if it.key not in self._done:
                    self._adopt(it.key, self._layout.tensors[it.key], is_read=True)
                    self._done.add(it.key)
            encode(codec, key, state, values.to(self._device))
        else:
            as_real(state[key]).copy_(values.detach())

    def _follows_param(self, spec: Spec) -> bool:
        like = spec.shape == self._param.shape and not spec.host
        return like and not self._layout.ordered and is_dense(self._param)

    def _is_in_place(self, tensor: Tensor, spec: Spec) -> bool:
        if spec.host:
            return tensor.is_cpu
        if spec.paged and (folder := self._layout.page_folder):
            return paging.is_paged(tensor, folder, self._device)
        return tensor.device == self._device and not paging.is_in_a_file(tensor)

    def _fits(self, tensor: Tensor, spec: Spec) -> bool:
        follows = self._follows_param(spec)
        return (
            self._taking == "keep"
            and tensor.dtype == spec.dtype
            and self._is_in_place(tensor, spec)
            and (same_order(tensor, self._param) if follows else tensor.is_contiguous())
            and not is_neg_or_conj(tensor)
            and not tensor.is_inference()
        )

    def _allocate(self, spec: Spec) -> Tensor:
        folder = self._layout.page_folder if spec.paged else None
        device = "cpu" if spec.host else "meta" if folder else self._device
        with ordinary_tensors():
            if self._follows_param(spec):
                strides = self._param.stride()
                new = torch.empty_strided(spec.shape, strides, dtype=spec.dtype, device=device)
            else:
                new = torch.empty(spec.shape, dtype=spec.dtype, device=device)
            return paging.allocate(new, folder, self._device) if folder else new

    def _adopt(self, key: str, spec: Spec, *, is_read: bool = False) -> None:
        tensor = self.state[key] = checked(key, self.state[key], spec)
        if not self._fits(tensor, spec):
            room = self._allocate(spec)
            if is_read or self._taking != "check":
                self.state[key] = room.copy_(tensor.detach())
