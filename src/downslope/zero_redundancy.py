"""ZeRO-1: each rank keeps the state of some of the parameters, and updates those."""

from typing import Any

import torch
import torch.distributed as dist
from torch.distributed.optim import ZeroRedundancyOptimizer

from downslope.distributed.collectives import objects_from
from downslope.distributed.sharding import is_dtensor, is_flat
from downslope.errors import ConfigError
from downslope.optimizer import Optimizer
from downslope.storage.tensors import moved


class Zero(ZeroRedundancyOptimizer):
    """torch's partition and broadcast, around an optimizer of ours. `zero` makes one.

    That optimizer, `optim`, lists all parameters and steps only this rank's. So names, rounding
    seeds and checkpoints are those of one process.
    """

    def __init__(self, whole: Optimizer, process_group: Any) -> None:
        params = [param for group in whole.param_groups for param in group["params"]]
        if whole.recipe.optimizer.algorithm.wraps:
            raise ConfigError.at("type", "lbfgs cannot be sharded; use another algorithm")
        if any(is_dtensor(param) or is_flat(param) for param in params):
            raise ConfigError.at("params", "are sharded already; use build in place of zero")
        if len(set(params)) < len(params):
            raise ConfigError.at("params", "has a parameter twice; list each once")
        groups: Any = [{"params": group["params"]} for group in whole.param_groups]
        constructor: Any = lambda _: whole  # noqa: E731
        super().__init__(groups, constructor, process_group)
        self.param_groups, self.defaults, self.state = (
            whole.param_groups,
            whole.defaults,
            whole.state,
        )
        self._gathered: dict[str, Any] | None = None
        self._take_a_share()

    def _take_a_share(self) -> None:
        own = self._partition_parameters()[self.rank]
        self.optim.partition(self.process_group, [p for group in own for p in group["params"]])

    def __getattr__(self, name: str) -> Any:
        if name in (
            "recipe",
            "last_step",
            "scheduler",
            "observe",
            "explain",
            "memory",
            "reset_state",
        ):
            return getattr(self.optim, name)
        raise AttributeError(name)

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        """Add parameters. All ranks must call it."""
        if not self.initialized:
            super().add_param_group(param_group)
            return
        self.optim.add_param_group(param_group)
        self._clear_cache()
        self._take_a_share()

    def _sync_params(self) -> None:
        self._gathered = None
        super()._sync_params()  # type: ignore[misc]
        torch.autograd.graph.increment_version([p for g in self.param_groups for p in g["params"]])

    def consolidate_state_dict(self, to: int = 0) -> None:
        """Gather the state on one rank, which can then call `state_dict` alone."""
        self._gathered = self._gather(to)

    def _gather(self, to: int | None, state_bits: int | None = None) -> dict[str, Any] | None:
        if any(objects_from(self.process_group, any(self.state.values()))):
            self.optim._engine.allocate(self.param_groups, self.state)
        own: dict[str, Any] = self.optim.state_dict(state_bits=state_bits)
        cpu = torch.device("cpu")
        part = {
            at: {k: moved(v, cpu) for k, v in entry.items()} for at, entry in own["state"].items()
        }
        parts: Any = [None] * self.world_size if to in (None, self.rank) else None
        if to is None:
            dist.all_gather_object(parts, part, group=self.process_group)
        else:
            dist.gather_object(part, parts, group=self.process_group, group_dst=to)
        if parts is None:
            return None
        return own | {"state": dict(sorted(item for part in parts for item in part.items()))}

    def state_dict(self, *, state_bits: int | None = None) -> dict[str, Any]:
        """The one-process checkpoint. All ranks must call it, unless it was just consolidated."""
        gathered = (not state_bits and self._gathered) or self._gather(None, state_bits)
        self._gathered = None
        assert gathered is not None
        return gathered

    def load_state_dict(self, state_dict: dict[str, Any], **options: bool) -> None:
        """Load a whole checkpoint, of which each rank keeps its share."""
        self._gathered = None
        self.optim.load_state_dict(state_dict, **options)

    def _set_mode(self, switch: Any) -> None:
        modes = [group.get("train_mode") for group in self.param_groups]
        switch()
        if modes != [group.get("train_mode") for group in self.param_groups]:
            self._sync_params()

    def train(self) -> None:
        """As `Optimizer.train`. All ranks must call it."""
        self._set_mode(self.optim.train)

    def eval(self) -> None:
        """As `Optimizer.eval`. All ranks must call it."""
        self._set_mode(self.optim.eval)

    eval_weights = Optimizer.eval_weights
