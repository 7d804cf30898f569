"""ZeRO-1: each rank keeps the state of some of the parameters, and updates those."""

from typing import Any

import torch
import torch.distributed as dist
from torch.distributed.optim import ZeroRedundancyOptimizer

from downslope.checkpoint.leaves import Leaves
from downslope.checkpoint.matching import other_state
from downslope.checkpoint.save import bound_for_host
from downslope.config.groups import entries_in, label, members
from downslope.config.parameters import Params
from downslope.config.recipe import RecipeSource
from downslope.distributed.collectives import all_gather_objects
from downslope.distributed.gathering import failing_together, send_or_broadcast
from downslope.distributed.sharding import is_dtensor, is_flat
from downslope.errors import CheckpointError, ConfigError
from downslope.optimizer import Optimizer, build
from downslope.state.tensors import moved

_DELEGATED = {"recipe", "last_step", "last_rates", "scheduler", "observe", "explain", "memory"}
_DELEGATED |= {"to", "backward", "accumulating", "stats", "stats_history", "plot_stats"}


class Zero(ZeroRedundancyOptimizer):
    """torch's partition and broadcast, around an optimizer of ours. `zero` makes one.

    That optimizer, `optim`, lists all parameters and steps only this rank's. So names, rounding
    seeds and checkpoints are those of one process.
    """

    def __init__(self, whole: Optimizer, process_group: Any) -> None:
        params = [param for group in whole.param_groups for param in group["params"]]
        if any(is_dtensor(param) or is_flat(param) for param in params):
            raise ConfigError.at("params", "are sharded already; use downslope.build, not zero")
        if len(set(params)) < len(params):
            raise ConfigError.at("params", "has a parameter twice; list each once")
        whole.partition(process_group)
        groups: Any = [{"params": group["params"]} for group in whole.param_groups]
        constructor: Any = lambda _: whole  # noqa: E731
        super().__init__(groups, constructor, process_group)
        self.param_groups, self.defaults = whole.param_groups, whole.defaults
        self._gathered: dict[Any, Any] | None = None
        self._gathered_on: int | None = None
        self._partition_state()

    @property
    def state(self) -> Any:
        """This rank's share of the state."""
        return self.optim.state

    @state.setter
    def state(self, state: Any) -> None:
        if "optim" in vars(self):
            self.optim.state = state

    def _partition_state(self) -> None:
        own = self._partition_parameters()[self.rank]
        self.optim.partition(self.process_group, [p for group in own for p in group["params"]])

    def _verify_same_dense_param_type(self) -> None:
        """Dtypes may differ, as nothing is put into buckets."""

    def __getattr__(self, name: str) -> Any:
        if name in _DELEGATED:
            return getattr(self.optim, name)
        raise AttributeError(f"the optimizer of downslope.zero has no attribute {name!r}")

    def _forget_consolidated(self) -> None:
        self._gathered = self._gathered_on = None

    def _note_change(self) -> None:
        self._forget_consolidated()
        # torch.distributed.checkpoint steps an optimizer with no entries, which all ranks or none
        # must do. So a rank whose share has no state keeps an empty one.
        vars(self.optim)["state"].setdefault(self._all_params[0], {})

    def reset_state(self) -> None:
        """As `Optimizer.reset_state`. All ranks must call it."""
        self._forget_consolidated()
        self.optim.reset_state()

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        """Add parameters. All ranks must call it."""
        if not self.initialized:
            super().add_param_group(param_group)
            return
        self.optim.add_param_group(param_group)
        self._forget_consolidated()
        self._clear_cache()
        self._partition_state()

    def _sync_params(self) -> None:
        self._note_change()
        super()._sync_params()  # type: ignore[misc]
        torch.autograd.graph.increment_version([p for g in self.param_groups for p in g["params"]])

    def consolidate_state_dict(self, to: int = 0) -> None:
        """Gather the state on one rank, which alone may call `state_dict` until the next step."""
        gathered = self.gathered_on(to)
        self._gathered, self._gathered_on = gathered and gathered["state"], to

    def gathered_on(self, to: int | None, state_bits: int | None = None) -> Any:
        """The one-process checkpoint on rank `to`, or on all; None on the others."""
        group, engine, is_here = self.process_group, self.optim._engine, to in (None, self.rank)
        has_stepped = any(all_gather_objects(group, bool(entries_in(self.state))))
        with failing_together(group), bound_for_host(engine):
            if has_stepped:
                engine.allocate(self.param_groups, self.state)
            own = self.optim.state_dict(state_bits=state_bits)
            other = other_state(own["param_groups"], own["state"])
            leaves = Leaves({at: it for at, it in own["state"].items() if at not in other and it})
        outlines = all_gather_objects(group, leaves.outline())
        with failing_together(group):  # So that a host without room stops all ranks.
            cpu, home = torch.device("cpu"), self._all_params[0].device.type
            arrived = [
                [moved(it, cpu) for it in leaves.values] if rank == self.rank else outline.rooms()
                for rank, outline in enumerate(outlines if is_here else [])
            ]
        for rank in range(self.world_size):
            if rank != to and (is_here or rank == self.rank):
                for it in leaves.values if rank == self.rank else arrived[rank]:
                    if isinstance(it, torch.Tensor):
                        send_or_broadcast(it, group, home, rank, to)
        if not is_here:
            return None
        parts = (it.replaced(values) for it, values in zip(outlines, arrived, strict=True))
        return own | {"state": dict(sorted(it for part in parts for it in part.items())) | other}

    def state_dict(self) -> dict[str, Any]:
        """The one-process checkpoint. All ranks must call it, unless it is consolidated."""
        if self._gathered_on is None:
            return dict(self.gathered_on(None))
        if self._gathered is None:
            raise CheckpointError(
                f"the state is consolidated on rank {self._gathered_on}; call state_dict() there"
            )
        with bound_for_host(self.optim._engine):
            return dict(self.optim.state_dict(), state=self._gathered)

    def load_state_dict(self, state_dict: dict[str, Any], **options: Any) -> None:
        """Load a whole checkpoint, of which each rank keeps its share."""
        self.optim.load_state_dict(state_dict, **options)
        self._forget_consolidated()
        if state_dict["state"]:
            self._note_change()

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

    def ema_weights(self) -> dict[str, torch.Tensor]:
        """As `Optimizer.ema_weights`. All ranks must call it, and each gets all the averages."""
        groups, own, averages = self.param_groups, self.optim.ema_weights(), {}
        configs = self.optim._engine.configs(groups)
        for at, position, param in members(groups):
            if "ema" in configs[at].stateful:
                name = label(groups, at, position)
                wide = torch.promote_types(param.dtype, torch.float32)
                average = own.pop(name) if name in own else torch.empty_like(param, dtype=wide)
                averages[name] = average.contiguous()
                owner = self._param_to_rank[param]
                dist.broadcast(averages[name], group=self.process_group, group_src=owner)
        return averages


def zero(
    params: Params,
    recipe: RecipeSource,
    process_group: Any = None,
    *,
    total_steps: int | None = None,
    steps_per_epoch: int | None = None,
) -> Zero:
    """As `build`, for a DDP model, with the state shared out among the ranks (ZeRO-1).

    The result is a ZeroRedundancyOptimizer, whose steps and checkpoints are those of one process.
    """
    whole = build(params, recipe, total_steps=total_steps, steps_per_epoch=steps_per_epoch)
    return Zero(whole, process_group)
