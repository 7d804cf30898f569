"""One optimizer step, from its beginning to its end."""

from collections.abc import Callable, Iterable, Sequence
from operator import attrgetter
from typing import Any, NamedTuple

import torch
from torch import Tensor

from downslope.config.groups import Group, GroupConfig, State, ids_in
from downslope.distributed.collectives import Ranks
from downslope.engine.agreement import Agreement
from downslope.engine.base import Engine
from downslope.engine.batch import Batch
from downslope.engine.clipping import Clipper, Scaling
from downslope.engine.cohorts import Cohorts, cohorts_of
from downslope.engine.group_states import GroupStates
from downslope.engine.guards import Guards, Subset
from downslope.engine.job import Job
from downslope.engine.kernels import Compiler
from downslope.engine.monitor import Monitor, Part
from downslope.engine.outcome import Outcome
from downslope.engine.plan import Bucket
from downslope.engine.rosters import Listing
from downslope.engine.rounds import Rounds
from downslope.engine.skips import describe, find_fault, warn_of_skip
from downslope.engine.statistics import Squares
from downslope.errors import NonFiniteError, StepError
from downslope.interrupts import Uninterrupted
from downslope.schedules import scheduler

NewEntries = Iterable[tuple[Tensor, GroupConfig, dict[str, Any]]]
_ALONE = Ranks()
_group_and_count = attrgetter("group_number", "t")


class Prepared(NamedTuple):
    """All that it takes to update a subset."""

    jobs: list[Job]
    scalings: list[Scaling]
    params: list[Tensor]
    new_entries: NewEntries = ()


class Step:
    """Each call costs in proportion to the parameters that it is given.

    Where clipping or `nonfinite` needs the norm of all gradients, either `apply` gets them all at
    once, or `measure` has seen them all before. Unless the ranks' `agreement` is closed already,
    they compare each part before they use it.
    """

    def __init__(
        self,
        engine: Engine,
        guards: Guards,
        compiler: Compiler,
        groups: Sequence[Group],
        configs: Sequence[GroupConfig],
        state: State,
        next_rates: scheduler.GroupUpdates,
        clipper: Clipper,
        agreement: Agreement | None = None,
    ) -> None:
        self._engine, self._guards, self._compiler, self._state = engine, guards, compiler, state
        self._groups, self._configs, self._next_rates = groups, configs, next_rates
        self._clipper, self._agreement, self._rounds = clipper, agreement, Rounds()
        self._ranks = agreement.ranks if agreement else _ALONE
        self._states = GroupStates(groups, configs, state)
        self._states.move_on(self._ranks if agreement and self._has_other_groups() else None)
        self._group_states = self._states.own
        self._has_measured = False
        self._applied: set[int] = set()
        self._updated: list[Bucket] = []
        self._counts: dict[int, int] = {}
        self._clipped: list[Any] = []
        is_due = engine.monitor and engine.monitor.is_due(
            groups, state, agreement.facts.taken if agreement else None
        )
        self._parts: list[Part] | None = [] if is_due else None
        """The sums of the finished jobs, if the step is monitored."""

    @property
    def needs_all_gradients(self) -> bool:
        """Whether a step in parts must `measure` them all first."""
        return self._clipper.needs_all

    def skips(self) -> bool:
        """Whether the step will change nothing, once all gradients have been measured."""
        self._agree()
        return self._clipper.skips()

    def _has_other_groups(self) -> bool:
        """Whether other ranks are known to have joint groups that this one may lack."""
        it = self._agreement
        if it is None or not (it.is_closed and it.facts.is_joint):
            return False
        return it.ranks.is_split and not it.has_same_list

    def _agree(self, params: Sequence[Tensor] = (), *, is_last: bool = True) -> None:
        if self._agreement and not self._agreement.is_closed:
            self._agreement.check(params, is_last=is_last)
            if self._has_other_groups():
                self._states.move_on(self._ranks)

    def check(self, params: list[Tensor], grads: list[Any]) -> None:
        """Refuse now what `apply` would, before another part is written. No gradient is read."""
        self._batches(self._subset(params, grads))

    def measure(self, params: list[Tensor], grads: list[Any] | None = None) -> None:
        """Add the gradients of these parameters to the global norm. They may then be freed."""
        self._agree(params, is_last=False)
        subset, self._has_measured = self._subset(params, grads), True
        self._clipper.measure([it.batch for it in self._cohorts(self._batches(subset))])

    def apply(self, params: list[Tensor], grads: list[Any] | None = None) -> None:
        """Update these parameters, with `grads` or else with their own. Those may then be freed."""
        prepared = self.prepare(params, grads, more_follow=True)
        with Uninterrupted():
            self._applied.update(map(id, params) if prepared else ())
            self.write(prepared)
            self._rounds.drop_used_gradients()

    def _subset(self, params: list[Tensor], grads: list[Any] | None) -> Subset:
        if grads is None:
            grads = [param.grad for param in params]
            if any(grad is None for grad in grads):
                raise StepError("a parameter has no gradient; leave it out, or run backward first")
        return Subset(params, grads, self._groups, self._configs, self._state)

    def _batches(self, subset: Subset) -> list[Batch]:
        return self._guards.batches(subset, self._engine.wait_for_pages)

    def _cohorts(self, batches: Sequence[Batch]) -> list[Cohorts]:
        found: list[Cohorts] = []
        keeps = self._engine.recipe.settings.gradients == "keep"
        for batch in batches:
            if batch.kind.is_flat:
                self._check_flat()
            for staged in batch.staged(self._engine.backends, clips=self._clipper.reads_gradients):
                found += cohorts_of(
                    staged, self._configs, self._group_states, keeps_gradients=keeps
                )
        return found

    def prepare(
        self,
        params: list[Tensor],
        grads: list[Any] | None = None,
        *,
        more_follow: bool = False,
        among: list[Tensor] | None = None,
    ) -> Prepared | None:
        """The first half of `apply`: check, measure, compile and allocate. None means a skip.

        If they are all that have gradients `among` those listed, their batches may be kept.
        """
        if self._has_measured:
            self._agree()
        elif self._agreement:
            self._agree(params, is_last=not more_follow or self.needs_all_gradients)
        subset = self._subset(params, grads)
        if self._applied and not self._applied.isdisjoint(ids_in(subset.identity)):
            raise StepError("a parameter was updated twice in one step; call step() in between")
        batches = self._batches(subset)
        if among and not self._agreement:
            self._guards.keep(batches, among, self._state)
        return self.prepare_batches(batches, params, subset.new_entries(), more_follow=more_follow)

    def prepare_batches(
        self,
        batches: Sequence[Batch],
        params: list[Tensor],
        new_entries: NewEntries = (),
        *,
        more_follow: bool = False,
    ) -> Prepared | None:
        """`prepare`, for parameters that are checked and in batches already."""
        cohorts, clipper = self._cohorts(batches), self._clipper
        scalings = clipper.scalings([it.batch for it in cohorts], more_follow=more_follow)
        if scalings is None:
            return None
        jobs, monitors = [], self._parts is not None
        for it, scaling in zip(cohorts, scalings, strict=True):
            kernels = self._compiler.kernels(it, clipper.transforms, monitors=monitors)
            jobs.append(Job(it, kernels, scaling.arguments))
            if monitors:
                jobs[-1].squares = Squares(it.batch, kernels, self._engine.backends)
        self._rounds.allocate(jobs)
        return Prepared(jobs, scalings, params, new_entries)

    def write(self, prepared: Prepared | None) -> None:
        """The second half of `apply`."""
        if prepared is None:
            return
        jobs, scalings, params, new_entries = prepared
        self._engine.partially_updated = True
        commit_state(self._engine, self._state, new_entries)
        torch.autograd.graph.increment_version(params)
        self._rounds.start(jobs)
        for job, scaling in zip(jobs, scalings, strict=True):
            scaling.remember()
            self._clipped += [scaling.acts]
            self._counts.update(map(_group_and_count, job.cohorts.each))
        self._count(self._rounds.take_finished())

    def take_updated(self) -> list[Tensor]:
        """The parameters whose update has been completed since the last call."""
        buckets, self._updated = self._updated, []
        places = (it.place(member) for it in buckets for member in range(len(it.rows)))
        return [self._groups[at]["params"][position] for at, position in places]

    def _count(self, jobs: Iterable[Job]) -> None:
        for job in jobs:
            self._clipped += job.clipped_values
            job.count(self._guards.inspector)
            self._updated.append(job.batch.bucket)
            if job.squares and self._parts is not None:
                self._parts.append((job.batch.bucket.rows, job.sharding, job.squares.sums))
            if job.batch.kind.is_paged:
                self._engine.note_pages_in_flight(job.device)

    def end(self) -> None:
        """Run what has waited for all parameters, and move the groups and the schedule on."""
        engine, clipper = self._engine, self._clipper
        if self.skips():
            self._skip()
            return
        engine.partially_updated = True
        is_joint = bool(self._agreement and self._agreement.facts.is_joint)
        self._rounds.finish(
            lambda own: self._states.joint(self._ranks).reduce(own),
            others_may=is_joint and self._ranks.is_split,
        )
        self._count(self._rounds.take_finished())
        self._states.write()
        rates = [
            config.algorithm.rate(config.options, self._counts.get(at, 1), self._group_states[at])
            for at, config in enumerate(self._configs)
        ]
        scheduler.apply(self._next_rates)
        differs = engine.recipe.clip.value or (self._ranks.is_split and clipper.clips_norm)
        ranks, culprit = (
            self._ranks if differs else None,
            engine.monitor and self._record(engine.monitor),
        )
        engine.outcome = Outcome.of(clipper.total, self._clipped, ranks, culprit)
        engine.rates, engine.skips, engine.partially_updated = tuple(rates), 0, False
        if engine.partition is not None and not self._state:
            # torch.distributed.checkpoint steps an optimizer with no entries, which all ranks or
            # none must do. So a stage that is frozen keeps an empty one.
            for param in [it for group in self._groups for it in group["params"]][:1]:
                self._state[param] = {}

    def _listing(self) -> Listing:
        engine, it = self._engine, self._agreement
        is_whole = it is None or it.has_same_list or not it.ranks.is_split
        return Listing(self._groups, engine.listed, engine.experts, engine.others, is_whole)

    def _record(self, monitor: Monitor) -> Callable[[], str | None] | None:
        """Count the step. If it is monitored, returns what finds its culprit."""
        number = monitor.count()
        if self._parts is None:
            return None
        monitor.follow(self._guards.places, self._listing(), self._ranks)
        monitor.record(number, self._parts, self._clipper.loss_scale, self._ranks)
        return monitor.culprit

    def _skip(self) -> None:
        engine, clipper, groups = self._engine, self._clipper, self._groups
        fault, count = find_fault(self._listing(), clipper.finite_gradients(), self._ranks)
        engine.note_skip(groups, self._state, clipper.total, fault.name if fault else None)
        problem = describe(fault, count)
        if clipper.nonfinite == "raise":
            raise NonFiniteError(f"{problem}; nothing changed. nonfinite='skip' skips such steps")
        engine.skips += 1
        is_first = not (engine.has_warned_of_skip or clipper.expects_overflows)
        engine.has_warned_of_skip |= is_first
        warn_of_skip(problem, engine.skips, is_first=is_first)

    def _check_flat(self) -> None:
        measures, reduces = self._clipper.measures, any(it.algorithm.joint for it in self._configs)
        if self._ranks.partition is None and (measures or reduces):
            needs = "gradient norms" if measures else "sums over all weights"
            raise StepError(
                f"the parameters are flat shards, and {needs} must span their ranks; "
                "call optimizer.partition(process_group) with the group that they are sharded over"
            )
        if self._engine.recipe.clip.tensor_norm is not None:
            raise StepError("tensor_norm needs whole tensors, and these are flat shards; use FSDP2")


def commit_state(engine: Engine, state: State, new: NewEntries) -> None:
    """Give parameters new state, in the dicts that they have."""
    for param, config, values in new:
        if (entry := state.setdefault(param, values)) is not values:
            entry.clear()
            entry.update(values)
        engine.made_by[values["step"]] = config.algorithm.name
