"""Checks one parameter, its gradient and its state, and makes them fit for a kernel."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from downslope.distributed.sharding import Sharding, is_dtensor, is_flat, local
from downslope.distributed.state import Placed, first_index, local_layout
from downslope.engine.groups import Group, GroupConfig, label
from downslope.errors import StepError
from downslope.state.conform import StateError
from downslope.state.layout import WEIGHT_DTYPES, Layout
from downslope.state.tensors import check_dense, is_dense, is_lazy, overlaps_itself, same_order


def check_flat(config: GroupConfig) -> str | None:
    """Why a group cannot work on pieces of its tensors."""
    if not config.algorithm.elementwise:
        return f"{config.algorithm.name} is not elementwise: it needs each tensor whole"
    if config.options.percentile_clipping < 100:
        return "percentile clipping needs each tensor's whole norm"
    if any(
        getattr(slot, "every", 1) > 1
        for slot in config.algorithm.slots(config.options, (1,)).values()
    ):
        return "sampled slots need each tensor whole"
    return None


def checked_layout(config: GroupConfig, param: Tensor, name: str) -> Layout:
    """The parameter's layout, if the algorithm can take it."""
    if param.dtype not in WEIGHT_DTYPES:
        allowed = ", ".join(str(dtype).removeprefix("torch.") for dtype in WEIGHT_DTYPES)
        raise StepError(f"{name} has dtype {param.dtype}; convert it to one of {allowed}")
    if param.is_complex() and config.algorithm.scratch:
        message = "works on real matrices; use another algorithm for it"
        raise StepError(f"{name} is complex, and {config.algorithm.name} {message}")
    if objection := config.algorithm.check_shape(config.options, tuple(param.shape)):
        raise StepError(f"{name} has shape {tuple(param.shape)}: {objection}")
    if (sharding := Sharding.of(param)) and (
        any(placement.is_partial() for placement in sharding.placements)
        or sharding.local_shape(param.shape) != local(param).shape
    ):
        raise StepError(f"{name} is placed as {sharding.placements}; use Shard and Replicate")
    if is_flat(param) and (objection := check_flat(config)):
        raise StepError(f"{name} is a flat shard, but {objection}. Use FSDP2 or zero")
    return local_layout(config.algorithm, config.options, param)


class Binding:
    """The tensors that kernels use for one parameter. Making one changes nothing.

    Kernels walk all of a parameter's buffers in step, so each must be dense and in the same
    order. A weight or a gradient that is not is staged: a copy stands in for it.
    """

    def __init__(
        self,
        configs: Sequence[GroupConfig],
        groups: Sequence[Group],
        place: tuple[int, int],
        given: Mapping[str, Any],
        grad: Tensor | None = None,
    ) -> None:
        self.group, position = place
        config, name = configs[self.group], label(groups, *place)
        param: Tensor = groups[self.group]["params"][position]
        self.param, self.name, self.sharding = param, name, Sharding.of(param)
        self.layout = checked_layout(config, param, name)
        self.first_index = first_index(param, self.layout.whole_shape)
        self.weight = param = local(param)
        if problem := check_dense(param):
            raise StepError(f"{name} {problem}")
        if overlaps_itself(param):
            raise StepError(f"{name} has elements that share memory; clone it first")
        try:
            placed = Placed(
                config.algorithm,
                self.layout,
                self.param,
                given,
                position=position,
                stepping=grad is not None,
            )
        except StateError as error:
            remedy = "Mend it, or call reset_state()"
            raise StepError(f"the state of {name} is unusable: {error}. {remedy}") from None
        self.set_weights_aside = placed.set_weights_aside
        self.state, self.parts, self.new = placed.state, placed.parts, frozenset(placed.new)
        self.settled = self.holds(given)
        """Whether the optimizer's state is this one already."""

        tensors = self.layout.tensors
        self.buffers = {key: self.parts[key] for key in tensors if not tensors[key].host}
        self.buffers["p"] = param
        self.size = self.layout.size
        self._homes: dict[str, Tensor] = {}
        self._rows: Tensor | None = None
        if grad is not None:
            grad = self._strided(config, grad)
        usable = param.is_contiguous() if self.layout.ordered else is_dense(param)
        if self._rows is None and (not usable or is_lazy(param)):
            order = torch.preserve_format if usable else torch.contiguous_format
            self._homes["p"], self.buffers["p"] = (
                param,
                torch.empty_like(param, memory_format=order),
            )
        self.stage_in()

        self.grad_dtype = (param if grad is None else grad).dtype.to_real()
        self.staged_grad: Tensor | None = None
        weight = self.buffers["p"]
        if grad is not None and (is_lazy(grad) or not same_order(grad, weight)):
            self.staged_grad = torch.empty_like(weight, dtype=grad.dtype).copy_(grad)
        elif grad is not None and grad is not local(self.param.grad):
            self.staged_grad = grad

    def _strided(self, config: GroupConfig, grad: Tensor) -> Tensor:
        """The gradient as a strided tensor. A sparse one may narrow the binding to its rows."""
        param, name = self.weight, self.name
        if self.sharding is not None:
            if is_dtensor(grad) and Sharding.of(grad) != self.sharding:  # Partial sums, mostly.
                grad = grad.redistribute(placements=self.sharding.placements)  # type: ignore[attr-defined]
            grad = self.sharding.part(grad)
            grad = grad.wait() if hasattr(grad, "trigger_wait") else grad  # type: ignore[attr-defined]
        if grad._is_zerotensor():  # Autograd's zeros, which have no memory.
            grad = torch.zeros(grad.shape, dtype=grad.dtype, device=grad.device)
        if grad.layout is torch.strided and (problem := check_dense(grad)):
            raise StepError(f"the gradient of {name} {problem}")
        same_kind = grad.dtype in WEIGHT_DTYPES and grad.is_complex() == param.is_complex()
        if grad.shape != param.shape or grad.device != param.device or not same_kind:
            ours, theirs = (f"{tuple(t.shape)}, {t.dtype}, {t.device}" for t in (grad, param))
            raise StepError(
                f"the gradient of {name} ({ours}) does not match it ({theirs}); "
                "call zero_grad() after changing a parameter"
            )
        if grad.layout is torch.strided:
            return grad
        way = config.algorithm.sparse(config.options)
        if way is None:
            raise StepError(
                f"{name} has a sparse gradient, which {config.algorithm.name} does not take; "
                "use sgd or adagrad for it, or make its layer with sparse=False"
            )
        if way == "dense" or not grad.is_sparse or grad.sparse_dim() != 1 or grad.dim() < 2:
            return grad.to_dense()
        grad = grad.coalesce()
        self._rows, self._homes = grad.indices()[0], dict(self.buffers)
        for key, home in self._homes.items():
            shape = (len(self._rows), *home.shape[1:])
            self.buffers[key] = torch.empty(shape, dtype=home.dtype, device=home.device)
        self.size = len(self._rows), self.size[1]
        return grad.values()

    def holds(self, state: Mapping[str, Any]) -> bool:
        """Whether `state` has exactly the binding's objects."""
        ours = self.state
        return len(state) == len(ours) and all(state.get(key) is ours[key] for key in ours)

    @property
    def is_staged(self) -> bool:
        """Whether kernels write to stand-ins."""
        return bool(self._homes)

    @property
    def reusable(self) -> bool:
        """Whether the next step may use this binding too, if no tensor has changed."""
        return self.settled and not self.is_staged and self.staged_grad is None

    def watched(self) -> list[Tensor]:
        """The weight and the state, whose memory must stay as it is for the binding to hold."""
        return [self.weight, *(self.parts[key] for key in self.layout.tensors)]

    def stage_in(self) -> None:
        """Fill the stand-ins."""
        for key, home in self._homes.items():
            rows = self._rows
            self.buffers[key].copy_(home if rows is None else home[rows.to(home.device)])

    def stage_out(self) -> None:
        """Write the stand-ins back."""
        for key, home in self._homes.items():
            if self._rows is None:
                home.copy_(self.buffers[key])
            else:
                home.index_copy_(0, self._rows.to(home.device), self.buffers[key])
