"""What a prediction needs to know of each parameter."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.parameter import is_lazy

from downslope.config.groups import Group, GroupConfig, State, entries_in, label, members
from downslope.distributed.sharding import local
from downslope.distributed.state import local_layout
from downslope.engine.base import Engine
from downslope.errors import StepError
from downslope.state.layout import Layout, Spec


def nbytes(value: Any) -> int:
    """This rank's bytes of a tensor, a spec or a list of them."""
    if isinstance(value, Spec):
        return value.nbytes
    if isinstance(value, list):
        return sum(map(nbytes, value))
    return local(value).nbytes if isinstance(value, Tensor) and not value.is_sparse else 0


class Weight(NamedTuple):
    """One parameter."""

    param: Tensor
    config: GroupConfig
    device: torch.device
    """Where it is stepped."""
    state: Mapping[str, Any]
    """The specs of its state if this rank steps it, and else any tensors that it still has."""
    layout: Layout | None
    """Set if this rank steps it."""
    is_tied: bool
    home: torch.device
    """Where it lies."""

    @property
    def is_offloaded(self) -> bool:
        """Whether it is stepped on another device, as under `gradients: offload`."""
        return self.home != self.device

    @property
    def numel(self) -> int:
        """Of this rank's part."""
        return int(local(self.param).numel())

    @property
    def gradient_dtype(self) -> torch.dtype:
        """Its own, unless the parameter or its gradient says otherwise."""
        param = self.param
        stated = param.grad_dtype if param.is_leaf else None
        held = param.grad.dtype if param.grad is not None else None
        return stated or held or param.dtype

    @property
    def gradient_bytes(self) -> int:
        """Of this rank's part of a dense gradient."""
        return self.numel * self.gradient_dtype.itemsize if self.param.requires_grad else 0

    @property
    def state_bytes(self) -> int:
        """Of all its state."""
        return sum(map(nbytes, self.state.values()))

    @property
    def paged_bytes(self) -> int:
        """The part of its state that is paged."""
        specs = self.layout.tensors.values() if self.layout else ()
        return sum(spec.nbytes for spec in specs if spec.paged)


def list_weights(
    engine: Engine,
    groups: Sequence[Group],
    state: State,
    is_tied: Callable[[Tensor], bool],
    device: torch.device | None,
) -> list[Weight]:
    """Each parameter once. Those on the meta device count as the CPU's, unless `device` is set."""
    configs, has_stepped, weights = engine.configs(groups), bool(entries_in(state)), []
    for at, position, param in members(groups):
        config, layout = configs[at], None
        its_state: Mapping[str, Any] = state.get(param, {})
        if param.requires_grad and id(param) not in engine.others:
            try:
                its_state = engine.entries.specs(config, param, label(groups, at, position))
                layout = local_layout(config.algorithm, config.options, param)
            except StepError:
                if not has_stepped:  # Otherwise, steps have done without this parameter.
                    raise
        if not is_lazy(param):
            home = device or (torch.device("cpu") if param.is_meta else param.device)
            stepped = engine.device_for(home)
            weights.append(Weight(param, config, stepped, its_state, layout, is_tied(param), home))
    return weights
