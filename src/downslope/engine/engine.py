"""The order of a step: check, measure, compile and allocate, and only then write."""

import math
import os
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from downslope.config.recipe import Recipe
from downslope.distributed.collectives import Ranks
from downslope.distributed.sharding import Sharding, local
from downslope.engine import clipping
from downslope.engine.binding import Binding
from downslope.engine.groups import Group, Setup, label, members, read_setups
from downslope.engine.interrupts import Uninterrupted
from downslope.engine.job import Job, share_workspace
from downslope.engine.plan import Plan, State, Work
from downslope.engine.program import LIMIT
from downslope.engine.rounds import Rounds
from downslope.errors import ConfigError, NonFiniteError, StepError
from downslope.kernels.backends import Backends
from downslope.schedules import pace
from downslope.storage.tensors import flaw
from downslope.validation import plain

SKIPS_BEFORE_WARNING = 20


@dataclass(frozen=True)
class StepInfo:
    """What the last step did with the gradients."""

    grad_norm: float | None = None
    """The norm of all gradients before clipping, or None if nothing needed it."""
    clipped: bool = False
    """Whether any stage of clipping changed a gradient."""
    skipped: bool = False
    """Whether the step changed nothing, because a gradient was not finite."""


class Engine:
    """Steps an optimizer's groups and state. It holds nothing that a checkpoint needs."""

    def __init__(self, recipe: Recipe) -> None:
        self._clip, self._nonfinite = recipe.clip, recipe.settings.nonfinite
        self.backends = Backends(recipe.settings.backend)
        self.pace = pace.Pace(recipe.settings)
        self.last_step = StepInfo()
        self.owners: dict[Tensor, str] = {}
        """The algorithm that each parameter's state belongs to."""
        self.partition: Any = None
        """The process group whose ranks each step weights of their own, if there is one."""
        self.others: set[Tensor] = set()
        """The listed parameters that other ranks of the partition step."""
        self._torn = False
        self._skips = 0
        self._process = os.getpid()
        self._setups: list[Setup] = []
        self._plan: Plan | None = None

    def __getstate__(self) -> dict[str, Any]:
        return self.__dict__ | {"_setups": [], "_plan": None}

    def restart(self, owners: dict[Tensor, str]) -> None:
        """Forget the old state, all of which has been replaced."""
        self.owners, self.last_step = owners, StepInfo()
        self._torn, self._skips, self._plan = False, 0, None

    def let_go(self) -> None:
        """Drop the references to the state's tensors, so that replaced ones are freed."""
        self._plan = None

    def require_whole(self) -> None:
        """Refuse to go on from a step that failed midway."""
        if self._torn:
            raise StepError(
                "an earlier step failed midway, so some weights are updated and others are not; "
                "load a checkpoint of both model and optimizer, or call reset_state()"
            )

    def setups(self, groups: Sequence[Group]) -> list[Setup]:
        """The groups' algorithms and options, checked."""
        self._setups = read_setups(groups, self._setups)
        return self._setups

    def check_owners(self, groups: Sequence[Group], state: State) -> None:
        """Refuse state that another algorithm made."""
        setups = self.setups(groups)
        for at, position, param in members(groups):
            name = setups[at].algorithm.name
            if (owner := self.owners.get(param, name)) != name and state.get(param):
                raise ConfigError.at(
                    ("param_groups", at, "type"),
                    f"is {name!r}, but the state of {label(groups, at, position)} belongs to "
                    f"{owner!r}; change it back, or call reset_state() to start afresh",
                )

    @contextmanager
    def writing(self) -> Iterator[None]:
        """A block that must run to its end for weights and state to agree."""
        with Uninterrupted():
            self._torn = True
            yield
            self._torn = False

    def step(self, groups: Sequence[Group], state: State) -> None:
        """Clip and update."""
        self.require_whole()
        if not all(group.get("train_mode", True) for group in groups):
            raise StepError("the parameters hold evaluation weights; call train() before step()")
        if self._only_asks_for_state(groups, state):
            self.allocate(groups, state, having_grads=True)
            return
        moves = self.pace.before_step(groups)
        setups = self.setups(groups)
        if self._process != os.getpid():  # Paged state is still mapped to the parent's files.
            self._process, self._plan = os.getpid(), None
        work = self._plan.work(groups, setups, state) if self._plan else None
        plan, unsettled = self._plan, []
        if plan is None or work is None:
            self.check_owners(groups, state)
            plan = Plan(groups, setups, state, plan, self.others)
            work = plan.first_work()
            unsettled = [b for b in plan.bindings if not b.settled or b.param not in self.owners]
        try:
            self._update(groups, state, plan, work, unsettled, moves)
        finally:
            self._plan = plan.without_leftovers()

    def _update(
        self,
        groups: Sequence[Group],
        state: State,
        plan: Plan,
        work: list[Work],
        unsettled: list[Binding],
        moves: pace.Moves,
    ) -> None:
        setups, clip = self._setups, self._clip
        clips_norm = clip.global_norm is not None or clip.tensor_norm is not None
        clips_norm |= any(setup.options.percentile_clipping < 100 for setup in setups)
        nonfinite = self._nonfinite or ("skip" if clips_norm else "propagate")
        norm, ranks = None, Ranks(plan.meshes, self.partition)
        scalings = [clipping.Scaling()] * len(work)
        if plan.has_flat and (clips_norm or nonfinite != "propagate"):
            self._require_partition("gradient norms")
        if plan.has_flat and clip.tensor_norm is not None:
            raise StepError("tensor_norm needs whole tensors, and these are flat shards; use FSDP2")
        if clips_norm or nonfinite != "propagate":
            measured = clipping.measure(work, clip, self.backends, ranks)
            norm = measured.overall
            if not math.isfinite(norm) and nonfinite != "propagate":
                self._refuse(work, measured, nonfinite)
                return
            scalings = clipping.scalings(work, setups, clip, measured, self.backends)

        running = _advance(groups, setups)
        jobs = [Job(item, setups[item.batch.group], running[item.batch.group]) for item in work]
        for job, scaling in zip(jobs, scalings, strict=True):
            setup = setups[job.batch.group]
            arguments = clipping.scale_arguments(scaling.factor, setup.options.maximize)
            if clip.value is not None:
                arguments[LIMIT] = clip.value
            job.prepare(setup.algorithm.stages(setup.options, job), arguments, self.backends)
        if plan.has_flat and any(job.has_joints() for job in jobs):
            self._require_partition("sums over all weights")
        share_workspace(jobs)
        rounds = Rounds(jobs, ranks, list(zip(setups, running, strict=True)))

        with self.writing():
            self.settle(unsettled, state)
            torch.autograd.graph.increment_version(plan.params)
            rounds.run()
            for job, scaling in zip(jobs, scalings, strict=True):
                job.count()
                scaling.remember()
            for group, setup, values in zip(groups, setups, running, strict=True):
                group.update({key: values[key] for key in setup.running})
            pace.apply(moves)
            scaled = any(scaling.acts for scaling in scalings)
            clipped = scaled or any(job.limited for job in jobs)
            by_rank = clip.value or (self.partition and clips_norm)
            self.last_step = StepInfo(norm, ranks.any(clipped) if by_rank else clipped)
            self._skips = 0

    def settle(self, bindings: Sequence[Binding], state: State) -> None:
        """Make the bindings' state the optimizer's."""
        for binding in bindings:
            entry = state.setdefault(binding.param, {})
            entry.clear()
            entry.update(binding.state)
            self.owners[binding.param] = self._setups[binding.group].algorithm.name

    def allocate(
        self, groups: Sequence[Group], state: State, *, having_grads: bool = False
    ) -> None:
        """Give state, at step 0, to the trainable parameters that have none."""
        setups = self.setups(groups)
        bindings = [
            Binding(setups, groups, (at, position), {})
            for at, position, param in members(groups)
            if (param.grad is not None if having_grads else param.requires_grad)
            and not (state.get(param) or param in self.others or setups[at].algorithm.wraps)
        ]
        self.settle(bindings, state)

    def _require_partition(self, needs: str) -> None:
        if self.partition is None:
            raise StepError(
                f"the parameters are flat shards, and {needs} must span their ranks; "
                "call optimizer.partition(process_group) with the group that they are sharded over"
            )

    def _only_asks_for_state(self, groups: Sequence[Group], state: State) -> bool:
        """Whether this is torch.distributed.checkpoint's call to make a fresh optimizer allocate.

        All three signs are needed, since a real warmup also starts at a rate of 0. One rank's
        share can show them by chance, so the ranks must agree.
        """
        if not all(_is_zero(group.get("lr")) for group in groups):
            return False
        params = [param for _, _, param in members(groups) if param.grad is not None]
        grads = (local(param.grad) for param in params)
        is_real = any(state.values()) or any(flaw(grad) or grad.any() for grad in grads)
        meshes = dict.fromkeys(it.mesh for it in map(Sharding.of, params) if it)
        return not Ranks(list(meshes), self.partition).any(is_real)

    def _refuse(self, work: Sequence[Work], measured: clipping.Measured, nonfinite: str) -> None:
        culprits = (
            item.batch.bindings[at].name
            for item, norms in zip(work, measured.norms, strict=True)
            for at in np.flatnonzero(~np.isfinite(norms)).tolist()
        )
        problem = f"the gradient of {next(culprits, 'all parameters together')} is not finite"
        self.last_step = StepInfo(measured.overall, skipped=True)
        if nonfinite == "raise":
            raise NonFiniteError(f"{problem}; nothing changed. nonfinite='skip' skips such steps")
        self._skips += 1
        if self._skips % SKIPS_BEFORE_WARNING == 0:
            message = f"{self._skips} steps in a row were skipped: {problem}"
            warnings.warn(f"{message}. Check the loss, the data and the rate.", stacklevel=2)


def _advance(groups: Sequence[Group], setups: Sequence[Setup]) -> list[dict[str, Any]]:
    """Copies of the groups' running values, moved on to this step."""
    running = []
    kin: dict[Any, list[Any]] = {}
    for group, setup in zip(groups, setups, strict=True):
        running.append({key: group.get(key, start) for key, start in setup.running.items()})
        kin.setdefault(setup.algorithm, []).append((setup.options, running[-1]))
    for algorithm, theirs in kin.items():
        algorithm.advance(theirs)
    return running


def _is_zero(rate: object) -> bool:
    return isinstance(rate := plain(rate), int | float) and rate == 0
