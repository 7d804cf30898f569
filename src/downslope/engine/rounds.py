"""Runs the jobs of a step in rounds, so that what they need from other ranks comes together."""

from collections.abc import Sequence
from types import SimpleNamespace
from typing import Any

from downslope.algorithms.base import GlobalReduce, TorchStage
from downslope.backends import transfers
from downslope.distributed.collectives import Ranks, from_all_shards
from downslope.engine.groups import GroupConfig
from downslope.engine.job import Job, PartialSums
from downslope.engine.owners import run_calls, share_out


def _fetch_values(jobs: Sequence[Job], others: Sequence[Any]) -> list[Any]:
    """Bring the jobs' values to the host, and return `others` there, in one wait."""
    places = [(job.values, name) for job in jobs for name in job.values]
    fetched = transfers.fetch([*(values[name] for values, name in places), *others])
    for (values, name), value in zip(places, fetched, strict=False):
        values[name] = value
    return fetched[len(places) :]


class Rounds:
    """Making one allocates what sharded calls need. Only running it writes."""

    def __init__(
        self,
        jobs: Sequence[Job],
        ranks: Ranks | None = None,
        groups: Sequence[tuple[GroupConfig, dict[str, Any]]] = (),
    ) -> None:
        self._jobs, self._ranks, self._groups = jobs, ranks or Ranks(), groups
        self._shares = share_out(jobs)

    def run(self) -> None:
        """Run all jobs to their end."""
        waiting = self._to_next_joint(self._jobs)
        while self._meet(waiting):
            waiting = self._to_next_joint([job for job, _ in waiting])

    def _to_next_joint(self, jobs: Sequence[Job]) -> list[tuple[Job, GlobalReduce]]:
        waiting = []
        while jobs:
            stops = [(job, job.run()) for job in jobs]
            waiting += [(job, stop) for job, stop in stops if isinstance(stop, GlobalReduce)]
            jobs = [job for job, stop in stops if isinstance(stop, TorchStage | PartialSums)]
            partial = [(job, stop) for job, stop in stops if isinstance(stop, PartialSums)]
            if calls := [(job, stop) for job, stop in stops if isinstance(stop, TorchStage)]:
                partial += zip(dict(calls), run_calls(calls, self._shares), strict=True)
            if sums := [(job, *item) for job, parts in partial for item in parts.items()]:
                tables = from_all_shards([(job.sharding, values) for job, _, values in sums])
                for (job, name, _), table in zip(sums, tables, strict=True):
                    job.values[name] = table.sum(0)
        return waiting

    def _meet(self, waiting: list[tuple[Job, GlobalReduce]]) -> bool:
        """Call each joint stage with its jobs, and with stand-ins for those of a partition."""
        others_may = self._ranks.partition and any(s.algorithm.joint for s, _ in self._groups)
        if not (waiting or others_may):
            return False
        _fetch_values([job for job, _ in waiting], ())
        own = [(joint, job.batch.group, job.values) for job, joint in waiting]
        by_rank = self._ranks.each(own)
        by_rank[self._ranks.place()] = own  # Not its copy: the stage adds to these values.
        arrived: dict[GlobalReduce, list[Any]] = {}
        for joint, at, values in (entry for rank in by_rank for entry in rank):
            config, group = self._groups[at]
            step = SimpleNamespace(options=config.options, group=group, values=values)
            arrived.setdefault(joint, []).append(step)
        for joint, steps in arrived.items():
            joint.function(steps)
        return bool(arrived)
