"""The optimizer that users hold: torch's interface, over the engine."""

import os
import warnings
import weakref
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import partial
from typing import Any, Self, TypeVar, overload

import torch
from torch import Tensor, nn
from torch._compile import _disable_dynamo

from downslope.algorithms.registry import OPTIMIZERS
from downslope.backends.selection import check_backend
from downslope.checkpoint.options import OptionSource, Stated, note_moved, stated_for
from downslope.checkpoint.regrouping import REGROUPED, Regrouping, groups_for
from downslope.checkpoint.restore import replace_state, restore
from downslope.checkpoint.save import finish
from downslope.config.blocks import parse_block
from downslope.config.groups import entries_in, steps_taken
from downslope.config.option_schedules import idle_schedules
from downslope.config.parameters import Params, as_groups, read_group
from downslope.config.parsing import LBFGS_ALONE
from downslope.config.reasons import Reasons
from downslope.config.recipe import Recipe, RecipeSource
from downslope.config.routing import Router
from downslope.config.transforms import idle_transforms, transforms_in
from downslope.distributed.collectives import RankGroup, ranks_of_mesh
from downslope.distributed.sharding import Sharding, fsdp_modules
from downslope.ema_weights import ema_weights
from downslope.engine.base import Engine
from downslope.engine.engine import KernelEngine
from downslope.engine.group_states import forget_transforms_that_are_off
from downslope.engine.outcome import StepInfo
from downslope.errors import ConfigError, StepError
from downslope.eval_weights import set_mode
from downslope.explanation import Explanation, explain
from downslope.gradients.base import GradientMode
from downslope.gradients.modes import MODES
from downslope.interrupts import Uninterrupted
from downslope.lbfgs import LBFGSEngine
from downslope.memory import Memory, memory
from downslope.monitoring.heat_map import draw
from downslope.monitoring.history import History, require
from downslope.monitoring.stats import NormName, Stats
from downslope.new_groups import new_groups
from downslope.schedules import scheduler
from downslope.schedules.bound import write
from downslope.schedules.torch_interface import PassiveScheduler, as_metric
from downslope.slots import master_weights, move_state, read_slot, write_slot
from downslope.step_hooks import with_hooks
from downslope.validation import plain
from downslope.wrappers import (
    USE_ZERO,
    enclosing_zero,
    unwrapped,
    warn_of_stages,
    zero_groups_checked,
)

Loss = TypeVar("Loss")


class Optimizer(torch.optim.Optimizer):
    """A `torch.optim.Optimizer` that follows a recipe. See `build`, and the named classes."""

    _regroupings: tuple[Regrouping, ...] = ()
    _resumes_with: OptionSource | None = None
    """The `options` of a load that names none, for trainers that make that call themselves."""
    _is_in_torchs_zero = _has_looked_for_stages = False

    def __init__(self, params: Params, recipe: RecipeSource) -> None:
        self._itself = weakref.ref(self)
        self.recipe = Recipe.load(recipe)
        is_lbfgs = self.recipe.optimizer.algorithm.wraps
        self._engine: Engine = (LBFGSEngine if is_lbfgs else KernelEngine)(self.recipe)
        model = params if isinstance(params, nn.Module) else None
        for part in () if model is None else fsdp_modules(model):
            part.reshard()  # After an evaluation it may list gathered copies, which never train.
        self._router = Router(self.recipe, model)
        self._reasons = Reasons()
        self._stated: list[Stated] = []
        self._fused = False
        self._gradients = GradientMode(self, self._engine)
        with zero_groups_checked(zero := enclosing_zero(), self):
            super().__init__(as_groups(params), self.recipe.optimizer.values())
            self._router.check_every_rule_was_used()
        if zero is not None:
            self.partition(zero.process_group)
            self._is_in_torchs_zero = True
        self._router.warn()
        idle = idle_schedules(self.recipe, self._engine.scheduler, self.param_groups)
        for message in (*idle, *idle_transforms(self.param_groups)):
            warnings.warn(message, stacklevel=2)
        self._register()

    def _register(self) -> None:
        self._gradients = MODES[self.recipe.settings.gradients](self, self._engine)
        self._gradients.attach()
        OPTIMIZERS.add(self)

    @property
    def _step_supports_amp_scaling(self) -> bool:
        """Tells GradScaler to leave the unscaling to `step`, as it must for float16 gradients.

        Trainers treat such an optimizer differently, so this holds only where it is needed.
        """
        params = (param for group in self.param_groups for param in group["params"])
        return self._fused and any(p.dtype == torch.float16 and p.requires_grad for p in params)

    @property
    @_disable_dynamo  # torch 2.11 traces `__dict__["state"]` back into this property, without end.
    @unwrapped
    def state(self) -> defaultdict[Tensor, Any]:
        """Each parameter's state. Asking for it waits for any pages that a GPU is writing back."""
        self._engine.wait_for_pages()
        state: defaultdict[Tensor, Any] = self.__dict__["state"]
        return state

    @state.setter
    @unwrapped
    def state(self, state: defaultdict[Tensor, Any]) -> None:
        self.__dict__["state"] = state

    @property
    def last_step(self) -> StepInfo:
        """The last step's `grad_norm`, whether it was `clipped` or `skipped`, and its `culprit`."""
        return self._engine.outcome.fetch()

    @property
    def last_rates(self) -> tuple[float, ...]:
        """Each group's rate in the last step taken, with an algorithm's own warmup or estimate."""
        return self._engine.rates

    @overload
    def step(self, closure: None = None) -> None: ...

    @overload
    def step(self, closure: Callable[[], Loss]) -> Loss: ...

    @with_hooks
    def step(self, closure: Callable[[], Loss] | None = None) -> Loss | None:
        """Clip and update. A `closure` is called first, and its result is returned."""
        if not self._has_looked_for_stages:
            self._look_for_stages()
        own = vars(self)
        amp = own.get("grad_scale"), own.get("found_inf")
        loss: Loss | None = self._gradients.step(closure, amp)
        return loss

    @_disable_dynamo
    def _look_for_stages(self) -> None:
        warn_of_stages(self._engine, self.param_groups)
        self._has_looked_for_stages = True

    def backward(self, loss: Tensor) -> None:
        """`loss.backward()`, done as the recipe needs. It is always right to call this instead.

        With `gradients: release` and a global norm, or a loss from `GradScaler.scale`, it runs
        backward twice: once to measure the gradients, and once to update the weights.
        """
        self._gradients.backward(loss)

    def accumulating(self) -> AbstractContextManager[None]:
        """A `with` block for backward passes that must not update, like DDP's `no_sync`."""
        return self._gradients.accumulating()

    @_disable_dynamo
    def zero_grad(self, set_to_none: bool = True) -> None:
        """Clear the gradients, or the sums that stand for them."""
        self._gradients.before_zero_grad(set_to_none)
        super().zero_grad(set_to_none)

    @_disable_dynamo
    @unwrapped
    def add_param_group(self, param_group: dict[str, Any]) -> None:
        """Add parameters, with any options of their own."""
        self._engine.require_between_steps()
        path = ("param_groups", len(self.param_groups))
        main = self.recipe.optimizer
        edited = {
            k: self.defaults[k]
            for k, v in main.values().items()
            if k in self.defaults and plain(self.defaults[k]) != plain(v)
        }
        added = set(transforms_in(self.defaults, type(main.options))) - main.given.keys()
        edited |= {name: self.defaults[name] for name in added}
        given = read_group(param_group, parse_block(edited, ("defaults",), main), path)
        taken = {id(param) for group in self.param_groups for param in group["params"]}
        for at, param in enumerate(given.params):
            check_backend(self.recipe.settings.backend, self._engine.device_for(param.device))
            if id(param) in taken:
                message = "some parameters appear in more than one parameter group; list each once"
                raise ConfigError.at((*path, "params", at), message)
        wrapped = [block.algorithm.wraps for block in (given.block, self.recipe.optimizer)]
        if any(wrapped) and (self.param_groups or not all(wrapped)):
            raise ConfigError.at(path, LBFGS_ALONE)
        routed = self._router.route(given, path)
        make = partial(new_groups, self.recipe, self._engine.scheduler, given)
        steps = steps_taken(self.param_groups, self.state)
        new = make(routed, self.param_groups, steps)
        if before := self._router.route_as_before(given, path):
            way = Regrouping.of(len(self.param_groups), new, make(before, self.param_groups, steps))
            self._regroupings += (way,) if way else ()
        self._stated = [*stated_for(self.param_groups, self._stated), *map(Stated.of, new)]
        self._reasons.add(self.param_groups, routed)
        self.param_groups += new
        self._engine.listed += tuple(given.names or ())
        self._fused |= main.fused or given.block.fused
        # Schedulers that cycle momentum look here for the one key that they write to all groups.
        if "betas" in self.defaults and not all("betas" in group for group in self.param_groups):
            self.defaults["momentum"] = self.defaults.pop("betas")[0]
        self._engine.is_mixture = "betas" not in self.defaults
        if self in OPTIMIZERS:  # It has been built.
            self._gradients.attach()
            self._router.warn()

    @property
    def scheduler(self) -> torch.optim.lr_scheduler.LRScheduler:
        """For frameworks that insist on a scheduler. It reports the rates, and changes nothing."""
        return PassiveScheduler(self)

    def observe(self, metric: float | Tensor) -> None:
        """Report a metric to the schedules that have a `plateau`. Harmless without one."""
        self._engine.require_between_steps()
        scheduler.apply(self._engine.scheduler.observed(self.param_groups, as_metric(metric)))

    def explain(self) -> Explanation:
        """What each group does, and each parameter's algorithm, storage and back end, and why."""
        reasons = self._reasons.follow(self.param_groups)
        return explain(self._engine, self.param_groups, reasons, self._gradients.notes())

    def memory(
        self, *, device: torch.device | str | None = None, accumulating: bool = False
    ) -> Memory:
        """Bytes of state by slot, and `total_bytes`. Before the first step, it is a prediction.

        It also predicts the weights, gradients, scratch and peak of a training step: on `device`,
        or by default where the parameters are. It is for several micro-batches if `accumulating`
        or the recipe's `accumulation_steps` says so.
        """
        place = None if device is None else torch.device(device)
        accumulating = accumulating or self.recipe.accumulation_steps > 1
        groups, is_tied = self.param_groups, self._router.ties()
        return memory(self._gradients, groups, self.state, is_tied, place, accumulating)

    def stats(self) -> Stats:
        """Each parameter's gradient, weight and update norms in the last monitored step."""
        return require(self._engine.monitor).stats()

    def stats_history(self) -> History:
        """The `stats()` of the last monitored steps, with their `spikes` and the `skips`."""
        return require(self._engine.monitor).history()

    def plot_stats(
        self,
        path: str | os.PathLike[str] | None = None,
        norm: NormName = "grad_norm",
        *,
        relative: bool = True,
    ) -> Any:
        """A matplotlib figure of layers against steps, saved if there is a `path`.

        The colour is one of the norms of `stats()`: over each row's median if `relative`.
        """
        return draw(self.stats_history(), path, norm, relative=relative)

    def read_slot(self, param: Tensor, slot: str) -> Tensor:
        """A copy of one slot, such as `exp_avg`, as floats, however it is stored."""
        with torch.no_grad():
            return read_slot(self._engine, self.param_groups, self.state, param, slot)

    def write_slot(self, param: Tensor, slot: str, values: Tensor) -> None:
        """Set one slot from floats, however it is stored."""
        self._engine.require_between_steps()
        with torch.no_grad():
            write_slot(self._engine, self.param_groups, self.state, param, slot, values)

    def master_weights(self) -> dict[str, Tensor]:
        """Float32 copies of the weights by name, with what `master` or `kahan` rounding keeps."""
        configs = self._engine.configs(self.param_groups)
        with torch.no_grad():
            return master_weights(self.param_groups, configs, self.state)

    def ema_weights(self) -> dict[str, Tensor]:
        """Float32 copies of the `ema` averages by name, for the groups that have that option."""
        self._engine.require_whole()
        with torch.no_grad():
            return ema_weights(self._engine, self.param_groups, self.state)

    def to(self, device: torch.device | str | int) -> Self:
        """Move the state, unless it is paged or offloaded. A step brings it back to its weights."""
        self._engine.require_between_steps()
        configs = self._engine.configs(self.param_groups)
        move_state(self.param_groups, configs, self.state, torch.device(device))
        return self

    def partition(self, process_group: Any, own: Iterable[Tensor] | None = None) -> None:
        """Say that each rank of a process group steps weights of its own.

        That is so for pipeline stages and flat shards. The global norm, the skip decision and
        Prodigy's sums then span the group. With `own`, this rank steps only those of the listed
        parameters.
        """
        listed = {param for group in self.param_groups for param in group["params"]}
        others = set() if own is None else listed - set(own)
        self._engine.share_with(process_group or torch.distributed.group.WORLD, others)
        self._engine.shares_list = own is not None

    def partition_experts(self, process_group: Any, experts: Iterable[Tensor]) -> None:
        """Say that each rank of a process group has other parameters in place of `experts`.

        The global norm, the skip decision and Prodigy's sums then count every rank's experts, and
        the other parameters once. Experts that are DTensors over that group need no such call.
        """
        self._engine.require_between_steps()
        given = [experts] if isinstance(experts, Tensor) else list(experts)
        listed = {id(param) for group in self.param_groups for param in group["params"]}
        process_group = process_group or torch.distributed.group.WORLD
        ranks = RankGroup.of(process_group).ranks
        for at, param in enumerate(given):
            if (it := Sharding.of(param)) and len(ranks_of_mesh(it.mesh) & ranks) > 1:
                message = "is a DTensor over ranks of that group, so it is known; leave it out"
                raise ConfigError.at(("experts", at), message)
            if id(param) not in listed and getattr(param, "requires_grad", True):
                message = "is no parameter of this optimizer; take them from the sharded model"
                raise ConfigError.at(("experts", at), message)
        self._engine.set_experts(process_group, given)

    def train(self) -> None:
        """Put the training weights back after `eval`. Harmless for any algorithm."""
        self._set_mode(training=True)

    def eval(self) -> None:
        """Swap in the average of `ema` or of schedule-free training. Harmless without one."""
        self._set_mode(training=False)

    @contextmanager
    def eval_weights(self) -> Iterator[None]:
        """Hold the evaluation weights for a `with` block, then return to the earlier mode."""
        was_training = all(group.get("train_mode", True) for group in self.param_groups)
        self.eval()
        try:
            yield
        finally:
            self.train() if was_training else self.eval()

    @_disable_dynamo
    @unwrapped
    def _set_mode(self, *, training: bool) -> None:
        if self._is_in_torchs_zero and not training:
            configs = self._engine.configs(self.param_groups)
            if any(it.modes or it.stateful for it in configs):
                raise StepError(f"eval() would swap in this rank's share alone; {USE_ZERO}")
        with torch.inference_mode(False), torch.no_grad():
            set_mode(self._engine, self.param_groups, self.state, training)

    def state_dict(self, *, state_bits: int | None = None) -> dict[str, Any]:
        """The state and the groups, in torch's form. The tensors are the live ones.

        Where those lie on a device and on the host, as beside paged state, some are copies.

        With `state_bits`, the slots are converted to that width: 32 for torch.optim to load them,
        or fewer for a smaller file.
        """
        self._engine.require_whole()
        self._engine.check_types(self.param_groups, self.state)
        if entries_in(self.state):  # Distributed checkpoints need every parameter's keys.
            self._engine.allocate(self.param_groups, self.state)

        def complete(_: Any, packed: dict[str, Any]) -> None:
            groups, engine = self.param_groups, self._engine
            finish(packed, groups, engine, self.state, state_bits)
            # A fresh optimizer's state dict tells a distributed checkpoint which keys to load.
            if engine.rates or steps_taken(groups, self.state):
                note_moved(packed["param_groups"], groups, self._stated, engine.scheduler)

        # As the first hook, so that the user's own see the finished state dict.
        with self.register_state_dict_post_hook(complete, prepend=True):
            return super().state_dict()

    @_disable_dynamo
    @unwrapped
    def load_state_dict(
        self,
        state_dict: dict[str, Any],
        *,
        convert: bool = False,
        strict: bool = True,
        options: OptionSource | None = None,
    ) -> None:
        """Take a copy of a checkpoint of ours, or of the optimizer that this one replaces.

        One that does not fit raises CheckpointError, and changes nothing. That includes one of
        ours with other storage widths, unless `convert` is set. Without `strict`, parameters that
        do not match by name or shape start afresh, and a warning lists them.

        The rate and the other options come from the checkpoint, with a warning if its run had
        another recipe. `options="recipe"` keeps those that this optimizer was built with, and
        `options="checkpoint"` takes the checkpoint's without a warning.
        """
        state_dict = dict(state_dict) if isinstance(state_dict, dict) else state_dict
        for before in self._optimizer_load_state_dict_pre_hooks.values():
            changed = before(self, state_dict)
            state_dict = state_dict if changed is None else changed
        with torch.inference_mode(False), torch.no_grad():
            groups = groups_for(state_dict, self.param_groups, self._regroupings)
            regrouped = groups is not self.param_groups
            restored = restore(
                groups,
                self.state,
                state_dict,
                self._engine,
                [] if regrouped else self._stated,
                convert=convert,
                strict=strict,
                options=options or self._resumes_with,
            )
            for message in [REGROUPED] * regrouped + restored.warnings:
                warnings.warn(message, stacklevel=5)  # Past the decorators.
            with Uninterrupted():
                self._stated = restored.stated
                if regrouped:
                    self._reasons.regroup(self.param_groups, groups, "its checkpoint")
                    self.param_groups[:] = groups
                _replace_groups(self.param_groups, restored.groups)
                scheduler.apply([(group, {}) for group in self.param_groups])
                replace_state(self.state, restored, self._engine)
                self._gradients.restart()
        for after in self._optimizer_load_state_dict_post_hooks.values():
            after(self)

    def reset_state(self) -> None:
        """Forget all that was learned and restart the schedule. Weights and options stay."""
        for group, config in zip(
            self.param_groups, self._engine.configs(self.param_groups), strict=True
        ):
            group.update(config.initial_state)
            forget_transforms_that_are_off(group, config, self.state)
        self._engine.scheduler.restart(self.param_groups)
        self.state.clear()
        self._engine.restart([])
        self._gradients.restart()

    @unwrapped
    def __getstate__(self) -> dict[str, Any]:
        self._engine.require_whole()
        names = "recipe", "_engine", "_router", "_stated", "_fused", "_regroupings"
        reasons = self._reasons.follow(self.param_groups)
        ids = [id(param) for group in self.param_groups for param in group["params"]]
        own = {name: getattr(self, name) for name in names}
        return super().__getstate__() | own | {"_routes": reasons, "_ids": ids}

    def __setstate__(self, state: dict[str, Any]) -> None:
        state = dict(state)
        old_ids, reasons = state.pop("_ids", None), state.pop("_routes", {})
        super().__setstate__(state)
        if old_ids is not None:
            self._itself = weakref.ref(self)
            self._register()
            self._reasons = Reasons(self.param_groups, map(reasons.get, old_ids))


def _replace_groups(groups: list[dict[str, Any]], restored: list[dict[str, Any]]) -> None:
    """A tensor rate is filled, unless the groups that share it are no longer at one rate."""
    filled: dict[int, Any] = {}
    for group, new in zip(groups, restored, strict=True):
        rate, wanted = group.get("lr"), plain(new.get("lr"))
        group.clear()
        group["lr"] = rate
        if isinstance(rate, Tensor) and filled.setdefault(id(rate), wanted) != wanted:
            group["lr"] = rate.detach().clone()
        write(group, new)


def build(
    params: Params,
    recipe: RecipeSource,
    *,
    total_steps: int | None = None,
    steps_per_epoch: int | None = None,
) -> Optimizer:
    """The optimizer that a recipe describes.

    `params` is a module, parameters, named parameters or torch-style groups. `recipe` is a type
    name, a mapping, the path of a file, or a `Recipe`. The lengths count optimizer steps, and are
    for schedules that need them.
    """
    return Optimizer(params, Recipe.load(recipe).with_length(total_steps, steps_per_epoch))
