"""The engine of LBFGS, which is torch's own optimizer working on our group and state."""

import inspect
from collections.abc import Iterable, Mapping, Sequence
from copy import deepcopy
from typing import Any

from torch import Tensor

from downslope.config.groups import Group, GroupConfig, Place, State
from downslope.distributed.sharding import is_dtensor, is_flat
from downslope.engine.base import Closure, Engine
from downslope.entries import Entries
from downslope.errors import ConfigError, StepError
from downslope.schedules import scheduler
from downslope.state.conform import StateError, Taking
from downslope.state.layout import Spec
from downslope.state.tensors import as_real, moved

_VECTORS = ("d", "prev_flat_grad", "old_dirs", "old_stps")


def _distinct(group: Group) -> list[Tensor]:
    return list(dict.fromkeys(group["params"]))


class _LBFGSEntries(Entries):
    """All the state stands under the first parameter."""

    def specs(self, config: GroupConfig, param: Tensor, name: str) -> Mapping[str, Spec]:
        history = (vars(config.options)["history_size"], *param.shape)
        shapes = 2 * [tuple(param.shape)] + 2 * [history]
        return {key: Spec(shape, param.dtype) for key, shape in zip(_VECTORS, shapes, strict=True)}

    def describe(
        self, config: GroupConfig, param: Tensor, name: str, backend: str
    ) -> tuple[str, str]:
        return "torch's own", "torch.optim"

    def export_entry(
        self, config: GroupConfig, groups: Sequence[Group], place: Place, entry: Any, convert: bool
    ) -> tuple[dict[str, Any], set[str]]:
        return dict(entry), set()

    def import_entry(
        self,
        config: GroupConfig,
        groups: Sequence[Group],
        place: Place,
        entry: Any,
        pending: Any,
        taking: Taking,
    ) -> dict[str, Any]:
        params = [as_real(param) for param in _distinct(groups[0])]
        count = sum(param.numel() for param in params)

        def placed(key: str, value: Any) -> Any:
            if isinstance(value, list):
                return [placed(key, item) for item in value]
            if key in _VECTORS and not (isinstance(value, Tensor) and value.shape == (count,)):
                raise StateError(f"{key!r} is not a vector of {count} values, one for each weight")
            if not isinstance(value, Tensor):
                return deepcopy(value)
            copy = value.to(params[0], copy=taking != "keep")
            return value if taking == "check" else copy

        needed = ("n_iter", "func_evals", *(_VECTORS if entry.get("n_iter") else ()))
        if missing := [key for key in needed if key not in entry]:
            raise StateError(f"{missing[0]!r} is missing")
        return {key: placed(key, value) for key, value in entry.items()}


class LBFGSEngine(Engine):
    """It takes one group and a closure."""

    entries = _LBFGSEntries()

    def share_with(self, process_group: Any, others: Iterable[Tensor]) -> None:
        raise ConfigError.at("type", "lbfgs cannot be sharded; use another algorithm")

    def set_experts(self, process_group: Any, params: Iterable[Tensor]) -> None:
        self.share_with(process_group, params)

    def step(
        self, groups: Sequence[Group], state: State, closure: Closure | None, amp: Sequence[Any]
    ) -> Any:
        """One step, which calls `closure` as often as it needs to."""
        next_rates = self.scheduler.before_step(groups)
        (group,), (config,) = groups, self.configs(groups)
        algorithm, kind = config.algorithm, config.algorithm.wraps
        if kind is None:
            raise ConfigError.at("type", "cannot change from lbfgs; build another optimizer")
        for param in group["params"]:
            if is_dtensor(param) or is_flat(param):
                raise StepError("lbfgs cannot take sharded parameters; use another algorithm")
            if entry := state.get(param):  # `to` may have moved it.
                entry.update({key: moved(value, param.device) for key, value in entry.items()})
        if closure is None:
            raise StepError(
                f"{algorithm.name} evaluates the loss several times per step; pass step() a "
                "closure that zeroes the gradients, runs backward and returns the loss"
            )
        options = {name: getattr(config.options, name) for name in config.options.offered()}
        inner = kind(_distinct(group), **options)
        inner.state, group["max_eval"] = state, inner.defaults["max_eval"]
        # Without torch's hook wrapper, which has already run around our own step.
        loss = inspect.unwrap(kind.step, stop=lambda f: not hasattr(f, "hooked"))(inner, closure)
        scheduler.apply(next_rates)
        self.rates = (algorithm.rate(config.options, 1, {}),)
        return loss

    def allocate(self, groups: Sequence[Group], state: State) -> None:
        """torch makes the state as it goes."""
