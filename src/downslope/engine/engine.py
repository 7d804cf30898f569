"""The order of a step: check, measure, compile and allocate, and only then write."""

import math
import os
import warnings
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from torch import Tensor

from downslope.algorithms.base import Joint, Stage
from downslope.config.recipe import Recipe
from downslope.distributed.collectives import Ranks
from downslope.distributed.sharding import Sharding, local
from downslope.engine import clipping
from downslope.engine.binding import Binding
from downslope.engine.groups import Group, Setup, label, members, read_setups
from downslope.engine.interrupts import Uninterrupted
from downslope.engine.job import Job, can_run_ahead, share_workspace
from downslope.engine.outcome import Outcome
from downslope.engine.plan import Plan, State, Work
from downslope.engine.program import GATE, LIMIT
from downslope.engine.rounds import Rounds
from downslope.errors import ConfigError, NonFiniteError, StepError
from downslope.kernels import transfers
from downslope.kernels.backends import Backends
from downslope.schedules import pace
from downslope.storage.tensors import flaw
from downslope.validation import plain

SKIPS_BEFORE_WARNING = 20


class Engine:
    """Steps an optimizer's groups and state. It holds nothing that a checkpoint needs."""

    def __init__(self, recipe: Recipe) -> None:
        self._clip, self._nonfinite = recipe.clip, recipe.settings.nonfinite
        self.backends = Backends(recipe.settings.backend)
        self.pace = pace.Pace(recipe.settings)
        self.outcome = Outcome()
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
        self._in_flight: list[Any] = []

    def __getstate__(self) -> dict[str, Any]:
        return self.__dict__ | {"_setups": [], "_plan": None, "_in_flight": []}

    def wait_for_pages(self) -> None:
        """Wait until the devices have written paged state back, so that the host may use it."""
        while self._in_flight:
            self._in_flight[-1].synchronize()
            self._in_flight.pop()

    def restart(self, owners: dict[Tensor, str]) -> None:
        """Forget the old state, all of which has been replaced."""
        self.owners, self.outcome = owners, Outcome()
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
    def writing(self, paging_devices: Iterable[torch.device] = ()) -> Iterator[None]:
        """A block that must run to its end for weights and state to agree."""
        with Uninterrupted():
            self._torn = True
            yield
            self._in_flight = [
                transfers.streams_of(device).current_stream(device).record_event()
                for device in paging_devices
            ]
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
            self.wait_for_pages()
            self.check_owners(groups, state)
            plan = Plan(groups, setups, state, plan, self.others)
            work = plan.first_work()
            unsettled = [b for b in plan.bindings if not b.settled or b.param not in self.owners]
        if plan.has_cuda and torch.cuda.is_current_stream_capturing():
            raise StepError(
                "a CUDA graph would freeze the rate and the step count; step outside it"
            )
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
        by_percentile = clipping.has_percentile(setups)
        clips_norm = by_percentile or clip.global_norm is not None or clip.tensor_norm is not None
        nonfinite = self._nonfinite or ("skip" if clips_norm else "propagate")
        decides, ranks = nonfinite != "propagate", Ranks(plan.meshes, self.partition)
        running = _advance(groups, setups)
        jobs = [Job(item, setups[item.batch.group], running[item.batch.group]) for item in work]
        stages = [job.algorithm.stages(job.options, job) for job in jobs]
        if plan.has_flat:
            self._check_flat(clips_norm or decides, stages)

        measured, scalings, gate = None, [clipping.Scaling()] * len(work), {}
        if clips_norm or decides:
            # Where a joint stage must wait for the device anyway, the decision comes with its sums.
            wait = by_percentile or (decides and not any(map(can_run_ahead, stages)))
            measured = clipping.measure(work, setups, clip, self.backends, ranks, wait=wait)
            if decides and isinstance(measured.overall, Tensor):
                gate = {GATE: measured.overall.isfinite()}
            elif decides and self._refuses(work, measured, nonfinite):
                return
            scalings = clipping.scalings(work, setups, clip, measured)
        shared = gate | ({} if clip.value is None else {LIMIT: clip.value})
        for job, its_stages, scaling in zip(jobs, stages, scalings, strict=True):
            arguments = clipping.scale_arguments(scaling.factor, job.options.maximize)
            job.prepare(its_stages, arguments | shared, self.backends)
        share_workspace(jobs)
        rounds = Rounds(jobs, ranks, list(zip(setups, running, strict=True)))

        with self.writing(plan.paging_devices):
            if measured and gate:
                overall, *norms = rounds.run_ahead([measured.overall, *measured.norms])
                measured = clipping.Measured(float(overall), norms, [])
            if not (measured and gate) or math.isfinite(measured.overall):
                self.settle(unsettled, state)
                torch.autograd.graph.increment_version(plan.params)
                rounds.run()
                for job, scaling in zip(jobs, scalings, strict=True):
                    job.count()
                    scaling.remember()
                for group, setup, values in zip(groups, setups, running, strict=True):
                    group.update({key: values[key] for key in setup.running})
                pace.apply(moves)
                acts = [it.acts for it in scalings] + [it for job in jobs for it in job.limited]
                by_rank = clip.value or (self.partition and clips_norm)
                self.outcome = Outcome.of(
                    measured and measured.overall, acts, ranks if by_rank else None
                )
                self._skips = 0
                return
        self._refuses(work, measured, nonfinite)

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

    def _check_flat(self, measures: bool, stages: Sequence[Sequence[Stage]]) -> None:
        joins = any(isinstance(stage, Joint) for its_stages in stages for stage in its_stages)
        if self.partition is None and (measures or joins):
            needs = "gradient norms" if measures else "sums over all weights"
            raise StepError(
                f"the parameters are flat shards, and {needs} must span their ranks; "
                "call optimizer.partition(process_group) with the group that they are sharded over"
            )
        if self._clip.tensor_norm is not None:
            raise StepError("tensor_norm needs whole tensors, and these are flat shards; use FSDP2")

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

    def _refuses(self, work: Sequence[Work], measured: clipping.Measured, nonfinite: str) -> bool:
        """Record a skipped step, or raise, if a gradient is not finite."""
        if math.isfinite(measured.overall):
            return False
        culprits = (
            item.batch.bindings[at].name
            for item, norms in zip(work, measured.norms, strict=True)
            for at in np.flatnonzero(~np.isfinite(norms)).tolist()
        )
        problem = f"the gradient of {next(culprits, 'all parameters together')} is not finite"
        self.outcome = Outcome(measured.overall, skipped=True)
        if nonfinite == "raise":
            raise NonFiniteError(f"{problem}; nothing changed. nonfinite='skip' skips such steps")
        self._skips += 1
        if self._skips % SKIPS_BEFORE_WARNING == 0:
            message = f"{self._skips} steps in a row were skipped: {problem}"
            warnings.warn(f"{message}. Check the loss, the data and the rate.", stacklevel=2)
        return True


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
