"""Runs the jobs of a step in rounds, so that what they need from other ranks comes together."""

from collections.abc import Sequence
from types import SimpleNamespace
from typing import Any

from downslope.algorithms.base import Call, Joint
from downslope.distributed.collectives import Ranks, from_all_shards
from downslope.engine.groups import Setup
from downslope.engine.job import Job, PartialSums
from downslope.engine.owners import run_calls, share_out


class Rounds:
    """Making one allocates what sharded calls need. Only `run` writes."""

    def __init__(
        self,
        jobs: Sequence[Job],
        ranks: Ranks | None = None,
        groups: Sequence[tuple[Setup, dict[str, Any]]] = (),
    ) -> None:
        self._jobs, self._ranks, self._groups = jobs, ranks or Ranks(), groups
        self._shares = share_out(jobs)

    def run(self) -> None:
        """Run all jobs to their end."""
        jobs = self._jobs
        while True:
            waiting = self._to_next_joint(jobs)
            if not self._meet(waiting):
                return
            jobs = [job for job, _ in waiting]

    def _to_next_joint(self, jobs: Sequence[Job]) -> list[tuple[Job, Joint]]:
        waiting = []
        while jobs:
            stops = [(job, job.run()) for job in jobs]
            waiting += [(job, stop) for job, stop in stops if isinstance(stop, Joint)]
            jobs = [job for job, stop in stops if isinstance(stop, Call | PartialSums)]
            sums = [
                (job, *item)
                for job, stop in stops
                if isinstance(stop, PartialSums)
                for item in stop.items()
            ]
            if sums:
                tables = from_all_shards([(job.sharding, values) for job, _, values in sums])
                for (job, name, _), table in zip(sums, tables, strict=True):
                    job.values[name] = table.sum(0)
            if calls := [(job, stop) for job, stop in stops if isinstance(stop, Call)]:
                run_calls(calls, self._shares)
        return waiting

    def _meet(self, waiting: list[tuple[Job, Joint]]) -> bool:
        """Call each joint stage with its jobs, and with stand-ins for those of a partition."""
        own = [(joint, job.batch.group, job.values) for job, joint in waiting]
        by_rank = self._ranks.each(own)
        by_rank[self._ranks.place()] = own  # Not its copy: the stage adds to these values.
        arrived: dict[Joint, list[Any]] = {}
        for joint, at, values in (entry for rank in by_rank for entry in rank):
            setup, group = self._groups[at]
            step = SimpleNamespace(options=setup.options, group=group, values=values)
            arrived.setdefault(joint, []).append(step)
        for joint, steps in arrived.items():
            joint.function(steps)
        return bool(arrived)
