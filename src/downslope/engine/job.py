"""One batch's share of a step: prepared in full first, then run stage by stage."""

import weakref
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from downslope.algorithms.base import GlobalReduce, TorchStage, run_torch_stage
from downslope.backends import transfers
from downslope.backends.fingerprints import Inspector
from downslope.backends.launch import Column, Extent
from downslope.distributed.collectives import PartialSums
from downslope.distributed.exchange import sending_device
from downslope.distributed.factors import SUM_DTYPE, ShardedFactors, ShardSums
from downslope.distributed.matrices import StageTraffic, stage_traffic
from downslope.engine.cohorts import Cohorts, PassKey
from downslope.engine.kernels import Compiled, Kernels, missing_value
from downslope.engine.statistics import Squares
from downslope.engine.waves import Demand
from downslope.ir.graph import Program
from downslope.ir.tracing import SIZES
from downslope.state.codecs.base import rows_and_columns
from downslope.state.codecs.noise import FIRST, SEED, TICK
from downslope.state.layout import ROUNDING_SEED
from downslope.transforms.clipping import LIMIT, PEAK

_MOST_STAGES = 31


class Job:
    """The `Step` that a `TorchStage` sees. Nothing is written before `run`."""

    squares: Squares | None = None
    """Set in a monitored step."""

    def __init__(self, cohorts: Cohorts, kernels: Kernels, clipping: Mapping[str, Any]) -> None:
        self.cohorts, self.batch, self._kernels = cohorts, cohorts.batch, kernels
        first, kind = cohorts.each[0], cohorts.batch.kind
        self.t, self.shape, self.options = first.t, first.shape, first.options
        self.group, self.scalars, self.is_new = first.group, first.scalars, first.is_new
        self.keeps_gradients = first.keeps_gradients
        self.stages, self.device = first.stages, kind.device
        self.layout, self.algorithm = self.batch.bucket.form.layout, kind.algorithm
        for cohort in cohorts.each:  # A stage's closure may hold its cohort, and so the gradients.
            cohort.stages = ()
        self.sharding = kind.sharding if kind.sharding and kind.sharding.cuts else None
        self.values = first.values if cohorts.of_member is None else {}
        first.job = weakref.proxy(self)
        self.columns = dict(self.batch.columns)
        self.clipped_values: list[Any] = []
        """For each pass: whether it clipped a gradient value."""
        self._arguments = [
            compiled and self._arguments_of(at, compiled, clipping)
            for at, compiled in enumerate(kernels.stages)
        ]
        self._samples = {} if self.sharding else self._take_samples()
        self._scratch: dict[str, Tensor] = {}
        self._factors: ShardedFactors | None = None
        self.scratch_sizes: dict[str, Any] = dict.fromkeys(
            kind.format.scratch, self.batch.extent.counts
        )
        """The elements of each scratch buffer, for each parameter."""
        if self.layout.projected:
            self._projections = Extent([rows_and_columns(self.layout.projected)] * len(self.batch))
            for name in kind.algorithm.projected_scratch:
                self.scratch_sizes[name] = self._projections.counts
        if self.sharding and kernels.factors:
            shapes = [form.layout.shape for form in self.batch.bucket.forms]
            self._factors = ShardedFactors(self.sharding, shapes, kernels.factors)
        for name, per in kernels.factors.items():
            if name not in kind.keys:
                self.scratch_sizes[name] = self._of_factors(self.batch.extent, per).counts

    def _of_factors(self, extent: Extent, per: str) -> Extent:
        return self._factors.extents[per] if self._factors else extent.of_factors(per)

    def _take_samples(self) -> dict[int, tuple[Extent, dict[str, Column]]]:
        sampled = [it for it in self._kernels.stages if it and it.every > 1]
        read = {name for it in sampled for name in it.program.buffers}
        return {it.every: self.batch.sample(it.every, read) for it in sampled}

    def _keep_samples_for(self, later: Sequence[Compiled | None]) -> None:
        self._samples = {it.every: self._samples[it.every] for it in later if it and it.every > 1}

    def _arguments_of(
        self, at: int, stage: Compiled, clipping: Mapping[str, Any]
    ) -> dict[str, Any]:
        batch, cohorts, names = self.batch, self.cohorts, stage.program.arguments
        if stage.measuring:
            names += stage.measuring.program.arguments
        own, options = cohorts.each[0].numbers[at], cohorts.each[0].config.values.numbers
        arguments = {**options, **own, **clipping}
        if cohorts.of_member is not None:
            arguments |= {
                it: cohorts.argument(at, it) for it in names if it in own or it in options
            }
        if SEED in names:
            ticks = [(it.t * _MOST_STAGES + at) % 2**31 for it in cohorts.each]
            arguments[SEED] = batch.values(ROUNDING_SEED, np.int64) % 2**31
            arguments[TICK], arguments[FIRST] = (
                cohorts.per_member(ticks),
                batch.bucket.first_indices,
            )
            if stage.over == "projection" and self.sharding:
                whole_shape = (self.layout.of_whole or self.layout).projected or ()
                first_row = self.sharding.by_rows.box(whole_shape)[0].start
                arguments[FIRST] = first_row * rows_and_columns(whole_shape)[1] % 2**31
        if any(map(names.__contains__, SIZES.values())):
            whole = batch.bucket.whole_extent
            arguments |= zip(SIZES.values(), (whole.counts, *whole.matrices.T), strict=True)
        return arguments

    def scratch_bytes(self) -> int:
        """The size of the workspace that this job needs."""
        elements = sum(int(sizes.sum()) for sizes in self.scratch_sizes.values())
        return int(elements * self.batch.kind.format.compute.itemsize)

    def lay_out_scratch(self, workspace: Tensor) -> None:
        """Take the scratch buffers from the start of `workspace`, which other jobs use too."""
        room = workspace[: self.scratch_bytes()].view(self.batch.kind.format.compute)
        parts = room.split([int(sizes.sum()) for sizes in self.scratch_sizes.values()])
        for (name, sizes), part in zip(self.scratch_sizes.items(), parts, strict=True):
            self._scratch[name], self.columns[name] = part, Column.within(part, sizes)

    def drop_scratch(self) -> None:
        """Let go of the workspace."""
        for name in self._scratch:
            del self.columns[name]
        self._scratch = {}

    @property
    def pauses(self) -> bool:
        """Whether it goes on after a `GlobalReduce`."""
        return any(isinstance(it, GlobalReduce) for it in self.stages[:-1])

    def demand(self) -> Demand:
        """What it needs, if it is sharded."""
        assert self.sharding
        factors, passes = self._factors, filter(None, self._kernels.stages)
        sums = [factors.shared_count(it.program, it.over) for it in passes] if factors else []
        return Demand(
            self.sharding,
            self.algorithm,
            self.layout,
            self.device,
            sending_device(self.sharding, self.device),
            len(self.batch),
            sum(isinstance(it, TorchStage) for it in self.stages),
            self.batch.bucket.shares,
            self.scratch_bytes(),
            max(sums, default=0) * SUM_DTYPE.itemsize,
            self.pauses and bool(self.scratch_sizes),
        )

    def traffic(self) -> list[StageTraffic]:
        """What travels for each `TorchStage`, if it is sharded."""
        passes: list[list[Program]] = [[]]
        for stage, compiled in zip(self.stages, self._kernels.stages, strict=True):
            if isinstance(stage, TorchStage):
                passes.append([])
            elif compiled:
                passes[-1] += [it.program for it in (compiled, compiled.measuring) if it]
        return stage_traffic(passes, self.layout.arrays)

    def scratch(self, name: str) -> Tensor:
        is_projected = name in self.algorithm.projected_scratch
        shape = (is_projected and self.layout.projected) or self.shape
        return self._scratch[name].view(len(self.batch), *shape)

    def read(self, slot: str) -> Tensor:
        return transfers.stack(self.columns[slot].tensors, self.device)

    def write(self, slot: str, stacked: Tensor) -> None:
        transfers.unstack(self.columns[slot].tensors, stacked, self.device)

    def run(self) -> Iterator[GlobalReduce | TorchStage | ShardSums]:
        """Run the stages, and pause at each thing that needs other jobs or ranks."""
        if self.batch.bucket.in_turn:
            self.batch.stage_in()
        if self.squares:
            self.squares.before()
        if self.sharding:  # A shard's samples are as large as it is, so only one wave has any.
            self._samples = self._take_samples()
        for at, (stage, compiled) in enumerate(zip(self.stages, self._kernels.stages, strict=True)):
            if compiled:
                yield from self._launch(at, compiled)
                if self.sharding and compiled.every > 1:
                    self._keep_samples_for(self._kernels.stages[at + 1 :])
            elif isinstance(stage, TorchStage) and not self.sharding:
                run_torch_stage(stage, self, self.device)
            else:
                assert isinstance(stage, GlobalReduce | TorchStage)
                yield stage
        self.batch.stage_out()
        if self.squares:
            self.squares.after()

    def _launch(self, at: int, stage: Compiled) -> Iterator[ShardSums]:
        if stage.measuring:
            yield from self._launch(at, stage.measuring)
        extent, columns = self._samples.get(stage.every) or (self.batch.extent, self.columns)
        if stage.over == "projection":
            extent = self._projections
        elif stage.over != "element":
            extent = self._of_factors(self.batch.bucket.whole_extent, stage.over)
        for name in stage.program.sums if self._factors else ():
            self._scratch[name].zero_()  # No kernel visits an empty shard.
        arguments = (self._arguments[at] or {}) | self.values
        for name in stage.program.arguments:
            if name not in arguments:
                raise missing_value(PassKey(*self.cohorts.signature[at]).rule, name)
        results = stage.kernel(extent, columns, arguments)
        for name in stage.measuring.program.reductions if stage.measuring else ():
            del self.values[name]
        if self.squares:
            self.squares.take(results)
        if PEAK in results:
            self.clipped_values.append((results.pop(PEAK) > arguments[LIMIT]).any())
        if self.sharding and (results or stage.program.sums):
            sums = ShardSums(PartialSums(results))
            if self._factors:
                sums = self._factors.sums(stage.program, stage.over, results, self._scratch)
            yield sums
            results = sums.totals
        self.values.update(results)

    def drop_gradients_after(self, stage: GlobalReduce) -> None:
        """Free the gradients, unless a pass after this stage reads them."""
        later = self._kernels.stages[list(self.stages).index(stage) :]
        if not any(it and "g" in it.program.buffers for it in later):
            self._keep_samples_for(later)
            self.batch.odd_gradients.clear()
            del self.columns["g"], self.batch.columns["g"]

    def count(self, inspector: Inspector) -> None:
        """Write the step counts and the other scalars."""
        inspector.count(*self.batch.columns["step"])
        for key in (
            self.scalars if self._kernels.moves_weights else self.batch.kind.algorithm.scalars
        ):
            values = self.cohorts.per_member([it.scalars[key] for it in self.cohorts.each])
            inspector.write(*self.batch.columns[key], np.full(len(self.batch), values, np.float64))


def share_workspace(jobs: Sequence[Job]) -> None:
    """Jobs that run in turn share their device's workspace. Those that pause, and then go on,
    have their own. Sharded jobs get theirs from their wave."""
    users: dict[object, list[Job]] = {}
    for job in jobs:
        if job.scratch_sizes and not job.sharding:
            users.setdefault(job if job.pauses else job.device, []).append(job)
    for sharing in users.values():
        size = max(8, *(job.scratch_bytes() for job in sharing))
        workspace = torch.empty(size, dtype=torch.uint8, device=sharing[0].device)
        for job in sharing:
            job.lay_out_scratch(workspace)
