"""Steps and restores LBFGS, which is torch's own optimizer working on our group and state."""

import inspect
from collections.abc import Callable, Mapping
from copy import deepcopy
from typing import Any

from torch import Tensor

from downslope.distributed.sharding import is_dtensor, is_flat
from downslope.engine.groups import Group, GroupConfig
from downslope.engine.plan import State
from downslope.errors import ConfigError, StepError
from downslope.state.conform import StateError
from downslope.state.tensors import as_real, moved

_VECTORS = ("d", "prev_flat_grad", "old_dirs", "old_stps")


def _distinct(group: Group) -> list[Tensor]:
    return list(dict.fromkeys(group["params"]))


def step_wrapped(
    config: GroupConfig, group: Group, state: State, closure: Callable[[], Any] | None
) -> Any:
    """One step, which calls `closure` as often as it needs to."""
    kind = config.algorithm.wraps
    if kind is None:
        raise ConfigError.at("type", "cannot change from lbfgs; build another optimizer")
    for param in group["params"]:
        if is_dtensor(param) or is_flat(param):
            raise StepError("lbfgs cannot take sharded parameters; use another algorithm")
        if entry := state.get(param):  # `to` may have moved it.
            entry.update({key: moved(value, param.device) for key, value in entry.items()})
    if closure is None:
        raise StepError(
            f"{config.algorithm.name} evaluates the loss several times per step; "
            "pass step() a closure that zeroes the gradients, runs backward and returns the loss"
        )
    options = {name: getattr(config.options, name) for name in config.options.offered()}
    inner = kind(_distinct(group), **options)
    inner.state, group["max_eval"] = state, inner.defaults["max_eval"]
    # Without torch's hook wrapper, which has already run around our own step.
    return inspect.unwrap(kind.step, stop=lambda f: not hasattr(f, "hooked"))(inner, closure)


def restore_wrapped(group: Group, entry: Mapping[str, Any]) -> dict[str, Any]:
    """A copy of the saved state, all of which stands under the first parameter."""
    params = [as_real(param) for param in _distinct(group)]
    count = sum(param.numel() for param in params)

    def placed(key: str, value: Any) -> Any:
        if isinstance(value, list):
            return [placed(key, item) for item in value]
        if key in _VECTORS and not (isinstance(value, Tensor) and value.shape == (count,)):
            raise StateError(f"{key!r} is not a vector of {count} values, one for each weight")
        return value.to(params[0], copy=True) if isinstance(value, Tensor) else deepcopy(value)

    needed = ("n_iter", "func_evals", *(_VECTORS if entry.get("n_iter") else ()))
    if missing := [key for key in needed if key not in entry]:
        raise StateError(f"{missing[0]!r} is missing")
    return {key: placed(key, value) for key, value in entry.items()}
