"""Brings a parameter's state into its layout, whatever a user or a checkpoint left there."""

import math
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from downslope.algorithms.base import Algorithm, Slot
from downslope.storage.layout import Layout, Spec
from downslope.storage.tensors import as_real, flaw, is_dense, is_lazy, same_order

ASIDE = "train_weights"
"""The key of the training weights, while the parameter holds evaluation weights."""
EXACT_COUNT = 2**24
"""float32 cannot count further, so from here on `step` is float64."""


class StateError(ValueError):
    """A value in the state is unusable. The caller adds the parameter's name."""


class Conformed:
    """A parameter's state as its layout wants it. What was given is never changed.

    Tensors that fit are kept, unless `copy` is set; the others are converted, and missing ones
    are made. Keys that the layout does not know pass through.
    """

    def __init__(
        self,
        algorithm: Algorithm[Any],
        layout: Layout,
        param: Tensor,
        given: Mapping[str, Any],
        *,
        copy: bool = False,
    ) -> None:
        self._layout, self._param, self._copy = layout, param, copy
        self.state = {key: value for key, value in given.items() if value is not None}
        self.new: set[str] = set()
        """The keys that were missing."""

        if "step" not in self.state and any(key in self.state for key in layout.tensors):
            if algorithm.uses_step_count:
                raise StateError("'step' is missing from the state; restore it")
            self.state["step"] = 1
        steps = self._scalar("step", 0)
        if steps < 0 or steps % 1:
            raise StateError(f"'step' is {steps}, but must be a whole number from 0")
        for key, initial in algorithm.scalars.items():
            self._scalar(key, initial)
        for key, slot, _ in layout.format.slots:
            self._slot(key, slot, started=steps > 0)
        for key, spec in layout.tensors.items():
            if key not in self.state:
                self.new.add(key)
                self.state[key] = self._allocate(spec).fill_(spec.initial)
            elif not spec.host or spec.shape:
                self.state[key] = self._adopt(key, spec)
        if ASIDE in self.state:
            self.state[ASIDE] = self._adopt(ASIDE, self._aside)

    @property
    def _aside(self) -> Spec:
        return Spec(tuple(self._param.shape), self._param.dtype)

    def set_weights_aside(self) -> None:
        """Add a copy of the weights to the state."""
        self.state[ASIDE] = self._allocate(self._aside).copy_(self._param.detach())

    def _scalar(self, key: str, initial: float) -> float:
        if key not in self.state:
            self.new.add(key)
        value = self.state.get(key, initial)
        is_tensor = isinstance(value, Tensor) and value.numel() == 1 and not flaw(value)
        number = value.item() if is_tensor else value
        if not isinstance(number, int | float) or not math.isfinite(number):
            raise StateError(f"{key!r} must be one finite number, not {value!r}")
        dtype = self._layout.tensors[key].dtype
        if key == "step" and number >= EXACT_COUNT:
            dtype = torch.float64
        if not (is_tensor and value.shape == () and self._fits(value, Spec((), dtype, host=True))):
            self.state[key] = torch.tensor(number, dtype=dtype, device="cpu")
        return number

    def _slot(self, key: str, slot: Slot, *, started: bool) -> None:
        """Fill a slot that does not start at zero."""
        # A copy of the weights is taken again at the first real step, as they may have changed.
        if slot.holds == "weights" and not (started and key in self.state):
            values = as_real(self._param.detach())
            values = values.reshape(-1)[:: slot.every] if slot.every > 1 else values
        elif slot.initial and key not in self.state:
            values = torch.tensor(slot.initial, dtype=self._layout.format.compute)
        else:
            return
        if key not in self.state:
            self.new.add(key)
        self.state[key] = self._allocate(self._layout.tensors[key])
        as_real(self.state[key]).copy_(values)

    def _device(self, spec: Spec) -> torch.device:
        return torch.device("cpu") if spec.host else self._param.device

    def _follows_param(self, spec: Spec) -> bool:
        like = spec.shape == self._param.shape and not spec.host
        return like and not self._layout.ordered and is_dense(self._param)

    def _fits(self, tensor: Tensor, spec: Spec) -> bool:
        follows = self._follows_param(spec)
        return (
            not self._copy
            and tensor.dtype == spec.dtype
            and tensor.device == self._device(spec)
            and (same_order(tensor, self._param) if follows else tensor.is_contiguous())
            and not is_lazy(tensor)
        )

    def _allocate(self, spec: Spec) -> Tensor:
        device = self._device(spec)
        if self._follows_param(spec):
            strides = self._param.stride()
            return torch.empty_strided(spec.shape, strides, dtype=spec.dtype, device=device)
        return torch.empty(spec.shape, dtype=spec.dtype, device=device)

    def _adopt(self, key: str, spec: Spec) -> Tensor:
        value = self.state[key]
        if isinstance(value, Tensor) and value.is_sparse:  # As torch's SGD keeps its buffer.
            value = value.to_dense()
        tensor = checked(key, value, spec)
        return tensor if self._fits(tensor, spec) else self._allocate(spec).copy_(tensor.detach())


def checked(key: str, value: object, spec: Spec) -> Tensor:
    """`value`, if it is a tensor that can be converted to `spec`."""
    if not isinstance(value, Tensor):
        raise StateError(f"{key!r} must be a tensor, not {type(value).__name__}")
    if problem := flaw(value):
        raise StateError(f"{key!r} {problem}")
    if value.shape != spec.shape:
        raise StateError(f"{key!r} has shape {tuple(value.shape)}, but needs {spec.shape}")
    kinds = [(t.is_floating_point, t.is_complex) for t in (value.dtype, spec.dtype)]
    if value.dtype != spec.dtype and (kinds[0] != kinds[1] or not any(kinds[0])):
        raise StateError(f"{key!r} has dtype {value.dtype}, but needs {spec.dtype}")
    return value
