"""Runs jobs in rounds, so that what they need from other jobs and ranks comes together."""

from collections.abc import Iterator, Sequence
from typing import Any

from downslope.algorithms.base import GlobalReduce, TorchStage
from downslope.backends import transfers
from downslope.config.groups import GroupConfig
from downslope.distributed.collectives import PartialSums, Ranks, add_across_shards
from downslope.distributed.matrices import WholeMatrices, assign_matrices, run_on_owners
from downslope.distributed.reductions import reduce_globally
from downslope.engine.job import Job, share_workspace

Run = tuple[Job, Iterator[Any]]


class Rounds:
    """The jobs of one step. Those that reach a `GlobalReduce` wait until `finish`."""

    def __init__(self) -> None:
        self._wholes: dict[Job, WholeMatrices] = {}
        self._waiting: list[tuple[Run, GlobalReduce]] = []
        self._finished: list[Job] = []

    def drop_used_gradients(self) -> None:
        """Let the waiting jobs free the gradients that they will not read again."""
        for (job, _), stage in self._waiting:
            if "g" in job.columns:
                job.drop_gradients_after(stage)

    def take_finished(self) -> list[Job]:
        """The jobs that have come to their end since the last call."""
        finished, self._finished = self._finished, []
        for job in finished:
            self._wholes.pop(job, None)
        return finished

    def allocate(self, jobs: Sequence[Job]) -> None:
        """Make the room that these jobs need. Only running them writes."""
        share_workspace(jobs)
        self._wholes |= assign_matrices([job for job in jobs if job.sharding])

    def start(self, jobs: Sequence[Job]) -> None:
        """Run jobs to their end, or to their first `GlobalReduce`."""
        self._advance([(job, job.run()) for job in jobs])

    def _advance(self, runs: list[Run]) -> None:
        while runs:
            stops = [(run, next(run[1], None)) for run in runs]
            self._finished += [job for (job, _), stop in stops if stop is None]
            if not (stops := [(run, stop) for run, stop in stops if stop is not None]):
                return
            self._waiting += [(run, stop) for run, stop in stops if isinstance(stop, GlobalReduce)]
            runs = [run for run, stop in stops if not isinstance(stop, GlobalReduce)]
            sums = [(job, stop) for (job, _), stop in stops if isinstance(stop, PartialSums)]
            stages = {job: stop for (job, _), stop in stops if isinstance(stop, TorchStage)}
            given = run_on_owners([(self._wholes[job], stage) for job, stage in stages.items()])
            sums += zip(stages, given, strict=True)
            add_across_shards([(job.sharding, values) for job, values in sums])
            for job, values in zip(stages, given, strict=True):
                job.values.update(values)

    def finish(
        self, ranks: Ranks, configs: Sequence[GroupConfig], group_states: Sequence[dict[str, Any]]
    ) -> None:
        """Call each `GlobalReduce` with all its cohorts, on all ranks, and run what follows it."""
        others_may = ranks.partition is not None and any(it.algorithm.joint for it in configs)
        while self._waiting or others_may:
            waiting, self._waiting = self._waiting, []
            tensors = [(job.values, name) for (job, _), _ in waiting for name in job.values]
            fetched = transfers.fetch([values[name] for values, name in tensors])
            for (values, name), value in zip(tensors, fetched, strict=True):
                values[name] = value
            parts = {job: job.cohorts.split(job.values) for (job, _), _ in waiting}
            own = [
                (stage, cohort.group_number, values)
                for (job, _), stage in waiting
                for cohort, values in zip(job.cohorts.each, parts[job], strict=True)
            ]
            if not reduce_globally(own, ranks, configs, group_states):
                return
            for job, its_parts in parts.items():
                job.values.update(job.cohorts.join(its_parts))
            self._advance([run for run, _ in waiting])
