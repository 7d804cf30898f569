"""Runs jobs in rounds, so that what they need from other jobs and ranks comes together."""

from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from downslope.algorithms.base import GlobalReduce, TorchStage
from downslope.backends import transfers
from downslope.distributed.factors import ShardSums, add_up
from downslope.distributed.matrices import WholeMatrices, run_on_owners
from downslope.distributed.reductions import Arrival
from downslope.engine.job import Job, share_workspace
from downslope.engine.waves import Planner, Wave, region_sizes

Run = tuple[Job, Iterator[Any]]


class _Room(NamedTuple):
    """The memory of one wave."""

    number: int
    """Its turn among all waves of the step."""
    shard_dims: Any
    lane: Hashable
    buffers: dict[Hashable, Tensor]


def _overlap(waves: Iterable[tuple[Hashable, Iterator[None]]]) -> None:
    """Take turns among waves, each of which starts once its lane is free.

    The newest goes first, so that its matrices travel while the one before it is worked on.
    """
    under_way: dict[Hashable, Iterator[None]] = {}

    def turn() -> None:
        for lane, wave in reversed([*under_way.items()]):
            if next(wave, wave) is wave:
                del under_way[lane]

    for lane, wave in waves:
        while lane in under_way:
            turn()
        under_way[lane] = wave
        turn()
    while under_way:
        turn()


class Rounds:
    """The jobs of one step. Those that reach a `GlobalReduce` wait until `finish`."""

    def __init__(self) -> None:
        self._planner: Planner | None = None
        self._wave_count = 0
        self._rooms: dict[Job, _Room] = {}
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
        return finished

    def allocate(self, jobs: Sequence[Job]) -> None:
        """Make the room that these jobs need. Only running them writes."""
        share_workspace(jobs)
        if sharded := [job for job in jobs if job.sharding]:
            self._planner = self._planner or Planner()
            self._allocate_waves(sharded, self._planner.waves([job.demand() for job in sharded]))

    def _allocate_waves(self, jobs: Sequence[Job], waves: Sequence[Wave]) -> None:
        places = [list(wave.places()) for wave in waves]
        regions = {
            region: torch.empty(size, dtype=torch.uint8, device=region[1])
            for region, size in region_sizes(it for some in places for it in some).items()
        }
        for wave, its_places in zip(waves, places, strict=True):
            buffers = {use: regions[region][start:end] for use, region, start, end in its_places}
            self._wave_count += 1
            for at, demand in wave.demands.items():
                job, scratch = jobs[at], buffers.pop(("scratch", at))
                shard_dims = demand.sharding.shard_dims
                self._rooms[job] = _Room(self._wave_count, shard_dims, wave.lane, buffers)
                if job.scratch_sizes:
                    job.lay_out_scratch(scratch)
                if at in wave.owners:
                    whole = WholeMatrices(job, demand.buffers, wave.owners[at], job.traffic())
                    for key in whole.buffers:
                        whole.lay_out(key, buffers.pop((at, key)).view(job.layout.format.compute))
                    self._wholes[job] = whole

    def start(self, jobs: Sequence[Job]) -> None:
        """Run jobs to their end, or to their first `GlobalReduce`."""
        self._advance([(job, job.run()) for job in jobs])

    def _advance(self, runs: list[Run]) -> None:
        by_shards: dict[Any, dict[int, list[Run]]] = {}
        for run in runs:
            if room := self._rooms.get(run[0]):
                by_shards.setdefault(room.shard_dims, {}).setdefault(room.number, []).append(run)
            else:
                self._next_stop(run)
        for waves in by_shards.values():  # One shard group at a time: other ranks may be in others.
            in_order = (waves[number] for number in sorted(waves))
            _overlap((self._rooms[it[0][0]].lane, self._run_wave(it)) for it in in_order)

    def _next_stop(self, run: Run) -> ShardSums | TorchStage | None:
        """Run a job until it needs the other shards; or else, put it aside."""
        job, stop = run[0], next(run[1], None)
        if stop is None:
            self._finished.append(job)
        elif isinstance(stop, GlobalReduce):
            self._waiting.append((run, stop))
        else:
            return stop  # type: ignore[no-any-return]
        if job.sharding and (stop is None or not job.pauses):
            self._rooms.pop(job, None)
            self._wholes.pop(job, None)
            job.drop_scratch()
        elif job.sharding and not job.scratch_sizes:
            self._rooms[job] = self._rooms[job]._replace(number=0, lane=0, buffers={})
        return None

    def _run_wave(self, runs: list[Run]) -> Iterator[None]:
        """It pauses while matrices are in flight."""
        first, stages = runs[0][0], dict[Run, TorchStage]()
        buffers, dtype = self._rooms[first].buffers, first.layout.format.compute
        assert first.sharding
        while runs:
            stops = {run: self._next_stop(run) for run in runs}
            sums = {run: stop for run, stop in stops.items() if isinstance(stop, ShardSums)}
            stages |= {run: stop for run, stop in stops.items() if isinstance(stop, TorchStage)}
            add_up(first.sharding, list(sums.values()), buffers.get("sums"))
            if not (runs := list(sums)) and stages:  # Now no job is using its scratch.
                wholes = [(self._wholes[job], stage) for (job, _), stage in stages.items()]
                near, far = (buffers[name].view(dtype) for name in ("near", "far"))
                yield from run_on_owners(wholes, near, far)
                runs, stages = list(stages), {}

    def finish(self, reduce: Callable[[list[Arrival]], bool], *, others_may: bool) -> None:
        """`reduce` the cohorts that wait, and run what follows, while any rank's do."""
        while self._waiting or others_may:
            waiting, self._waiting = self._waiting, []
            tensors = [(job.values, name) for (job, _), _ in waiting for name in job.values]
            fetched = transfers.fetch([values[name] for values, name in tensors])
            for (values, name), value in zip(tensors, fetched, strict=True):
                values[name] = value
            parts = {job: job.cohorts.split(job.values) for (job, _), _ in waiting}
            own = [
                Arrival(stage, cohort.group_number, values, job.batch.kind.is_expert)
                for (job, _), stage in waiting
                for cohort, values in zip(job.cohorts.each, parts[job], strict=True)
            ]
            if not reduce(own):
                return
            for job, its_parts in parts.items():
                job.values.update(job.cohorts.join(its_parts))
            self._advance([run for run, _ in waiting])
