"""The order of a step: check, measure, compile and allocate, and only then write."""

import os
import warnings
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from downslope.backends import transfers
from downslope.backends.selection import Backends
from downslope.config.recipe import Recipe
from downslope.distributed.collectives import Ranks
from downslope.distributed.sharding import Sharding, local
from downslope.engine.binding import Binding
from downslope.engine.groups import Group, GroupConfig, label, members, read_configs
from downslope.engine.interrupts import Uninterrupted
from downslope.engine.outcome import Outcome
from downslope.engine.plan import Plan, State
from downslope.engine.update import Update
from downslope.errors import ConfigError, NonFiniteError, StepError
from downslope.schedules import scheduler
from downslope.state.tensors import check_dense
from downslope.validation import plain

SKIPS_BEFORE_WARNING = 20


class Engine:
    """Steps an optimizer's groups and state. It holds nothing that a checkpoint needs."""

    def __init__(self, recipe: Recipe) -> None:
        self._recipe = recipe
        self.backends = Backends(recipe.settings.backend)
        self.scheduler = scheduler.Scheduler(recipe.settings)
        self.outcome = Outcome()
        self.rates: tuple[float, ...] = ()
        self.owners: dict[Tensor, str] = {}
        """The algorithm that each parameter's state belongs to."""
        self.partition: Any = None
        """The process group whose ranks each step weights of their own, if there is one."""
        self.others: set[Tensor] = set()
        """The listed parameters that other ranks of the partition step."""
        self._partially_updated = False
        self._skips = 0
        self._process = os.getpid()
        self._configs: list[GroupConfig] = []
        self._plan: Plan | None = None
        self._in_flight: list[Any] = []

    def __getstate__(self) -> dict[str, Any]:
        return self.__dict__ | {"_configs": [], "_plan": None, "_in_flight": []}

    def wait_for_pages(self) -> None:
        """Wait until the devices have written paged state back, so that the host may use it."""
        while self._in_flight:
            self._in_flight[-1].synchronize()
            self._in_flight.pop()

    def restart(self, owners: dict[Tensor, str]) -> None:
        """Forget the old state, all of which has been replaced."""
        self.owners, self.outcome, self.rates = owners, Outcome(), ()
        self._partially_updated, self._skips, self._plan = False, 0, None

    def invalidate_plan(self) -> None:
        """Drop the references to the state's tensors, so that replaced ones are freed."""
        self._plan = None

    def require_whole(self) -> None:
        """Refuse to go on from a step that failed midway."""
        if self._partially_updated:
            raise StepError(
                "an earlier step failed midway, so some weights are updated and others are not; "
                "load a checkpoint of both model and optimizer, or call reset_state()"
            )

    def configs(self, groups: Sequence[Group]) -> list[GroupConfig]:
        """The groups' algorithms and options, checked."""
        self._configs = read_configs(groups, self._configs)
        return self._configs

    def check_owners(self, groups: Sequence[Group], state: State) -> None:
        """Refuse state that another algorithm made."""
        configs = self.configs(groups)
        for at, position, param in members(groups):
            name = configs[at].algorithm.name
            if (owner := self.owners.get(param, name)) != name and state.get(param):
                raise ConfigError.at(
                    ("param_groups", at, "type"),
                    f"is {name!r}, but the state of {label(groups, at, position)} belongs to "
                    f"{owner!r}; change it back, or call reset_state() to start afresh",
                )

    @contextmanager
    def writing(self, paging_devices: Iterable[torch.device] = ()) -> Iterator[None]:
        """A block that must run to its end for weights and state to agree."""
        with Uninterrupted():
            self._partially_updated = True
            yield
            self._in_flight = [
                transfers.streams_of(device).current_stream(device).record_event()
                for device in paging_devices
            ]
            self._partially_updated = False

    def step(self, groups: Sequence[Group], state: State) -> None:
        """Clip and update."""
        self.require_whole()
        if torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing():
            raise StepError("a CUDA graph would freeze the rate and step count; step outside it")
        if self._only_asks_for_state(groups, state):
            self.allocate(groups, state, having_grads=True)
            return
        if not all(group.get("train_mode", True) for group in groups):
            raise StepError("the parameters hold evaluation weights; call train() before step()")
        moves = self.scheduler.before_step(groups)
        configs = self.configs(groups)
        if self._process != os.getpid():  # Paged state is still mapped to the parent's files.
            self._process, self._plan = os.getpid(), None
        work = self._plan.work(groups, configs, state) if self._plan else None
        plan, unsettled = self._plan, []
        if plan is None or work is None:
            self.wait_for_pages()
            self.check_owners(groups, state)
            plan = Plan(groups, configs, state, plan, self.others)
            work = plan.first_work()
            unsettled = [b for b in plan.bindings if not b.settled or b.param not in self.owners]
        try:
            update = Update(
                groups, configs, plan, work, self._recipe, self.backends, self.partition
            )
            self._take(update, state, unsettled, moves)
        finally:
            self._plan = plan.without_leftovers()

    def _take(
        self,
        update: Update,
        state: State,
        unsettled: Sequence[Binding],
        moves: scheduler.GroupUpdates,
    ) -> None:
        if update.prepare():
            with self.writing(update.plan.paging_devices):
                self.commit_state(unsettled, state)
                self.outcome, self.rates, self._skips = update.run(), update.rates(), 0
                scheduler.apply(moves)
                return
        self.outcome = Outcome(update.grad_norm, skipped=True)
        problem = f"the gradient of {update.culprit()} is not finite"
        if update.nonfinite == "raise":
            raise NonFiniteError(f"{problem}; nothing changed. nonfinite='skip' skips such steps")
        self._skips += 1
        if self._skips % SKIPS_BEFORE_WARNING == 0:
            message = f"{self._skips} steps in a row were skipped: {problem}"
            warnings.warn(f"{message}. Check the loss, the data and the rate.", stacklevel=2)

    def commit_state(self, bindings: Sequence[Binding], state: State) -> None:
        """Make the bindings' state the optimizer's."""
        for binding in bindings:
            entry = state.setdefault(binding.param, {})
            entry.clear()
            entry.update(binding.state)
            self.owners[binding.param] = self._configs[binding.group].algorithm.name

    def allocate(
        self, groups: Sequence[Group], state: State, *, having_grads: bool = False
    ) -> None:
        """Give state, at step 0, to the trainable parameters that have none."""
        configs = self.configs(groups)
        bindings = [
            Binding(configs, groups, (at, position), {})
            for at, position, param in members(groups)
            if (param.grad is not None if having_grads else param.requires_grad)
            and not (state.get(param) or param in self.others or configs[at].algorithm.wraps)
        ]
        self.commit_state(bindings, state)

    def _only_asks_for_state(self, groups: Sequence[Group], state: State) -> bool:
        """Whether this is torch.distributed.checkpoint's call to make a fresh optimizer allocate.

        All three signs are needed, since a real warmup also starts at a rate of 0. One rank's
        share can show them by chance, so the ranks must agree.
        """
        if not all(_is_zero(group.get("lr")) for group in groups):
            return False
        params = [param for _, _, param in members(groups) if param.grad is not None]
        grads = (local(param.grad) for param in params)
        is_real = any(state.values()) or any(check_dense(grad) or grad.any() for grad in grads)
        meshes = dict.fromkeys(it.mesh for it in map(Sharding.of, params) if it)
        return not Ranks(list(meshes), self.partition).any(is_real)


def _is_zero(rate: object) -> bool:
    return isinstance(rate := plain(rate), int | float) and rate == 0
