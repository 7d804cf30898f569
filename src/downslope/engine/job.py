"""One batch's share of a step: prepared in full first, then run stage by stage."""

import math
from collections import deque
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from downslope.algorithms.base import GlobalReduce, Pass, Stage, Step, TorchStage, Update
from downslope.backends import transfers
from downslope.backends.launch import Column, Extent, Kernel, PerTensor
from downslope.backends.selection import Backends
from downslope.engine.binding import Binding
from downslope.engine.groups import GroupConfig
from downslope.engine.plan import Work
from downslope.engine.program import context
from downslope.ir.tracing import Transform, Values, trace
from downslope.state.codecs.noise import FIRST, SEED, TICK
from downslope.state.layout import ROUNDING_SEED
from downslope.state.tensors import as_real
from downslope.transforms.clipping import LIMIT, PEAK, SCALE, ClipNorm, ClipValue
from downslope.transforms.decay import WeightDecay
from downslope.transforms.maximize import Maximize

_MOST_STAGES = 31


class _Launch(NamedTuple):
    kernel: Kernel
    extent: Extent
    columns: Mapping[str, Column]
    numbers: dict[str, Any]


class PartialSums(dict[str, PerTensor]):
    """The sums of a pass over this rank's shards."""


def call(stage: TorchStage, step: Step, device: torch.device) -> None:
    """Run a stage of torch code, at the precision that it asks for."""
    expected = {*step.values, *stage.gives}
    with torch.autocast(device.type, enabled=False):
        stage.function(step)
    if odd := expected ^ step.values.keys():
        raise TypeError(
            f"a TorchStage's `gives` must list just what it adds to `values`; see {odd}"
        )


class Job:
    """The `Step` that an algorithm sees. Nothing is written before `run`."""

    def __init__(
        self, work: Work, config: GroupConfig, group: dict[str, Any], *, for_show: bool = False
    ) -> None:
        self._for_show = for_show
        self.batch, self._config = work.batch, config
        self.algorithm, self.options, self.group = config.algorithm, config.options, group
        self.scalars = dict(work.scalars)
        self.t = int(self.scalars.pop("step")) + 1
        self.shape, sharding = self.batch.layout.whole_shape, self.batch.sharding
        self.sharding = sharding if sharding and sharding.cuts else None
        self._started = False
        self.values: dict[str, Any] = {}
        self._columns = self.batch.columns | {"g": work.grads}
        self._scratch: dict[str, Tensor] = {}
        self._stages: deque[_Launch | TorchStage | GlobalReduce] = deque()
        self.limited: list[Any] = []
        """For each pass: whether it clipped a gradient value."""

    def is_new(self, slot: str) -> bool:
        return self.t == 1 or slot in self.batch.new

    def scratch(self, name: str) -> Tensor:
        return self._scratch[name].view(len(self.batch.bindings), *self.shape)

    def read(self, slot: str) -> Tensor:
        return transfers.stack(self._columns[slot].tensors, self.batch.device)

    def write(self, slot: str, stacked: Tensor) -> None:
        transfers.unstack(self._columns[slot].tensors, stacked, self.batch.device)

    def parts(self, key: str) -> Sequence[Tensor]:
        """Each parameter's own memory for a scratch buffer or a slot."""
        return self._columns[key].tensors

    def has_calls(self) -> bool:
        """Whether any `TorchStage` is still to come."""
        return any(isinstance(stage, TorchStage) for stage in self._stages)

    def has_joints(self) -> bool:
        """Whether any `GlobalReduce` is still to come."""
        return any(isinstance(stage, GlobalReduce) for stage in self._stages)

    def scratch_bytes(self) -> int:
        """The size of the workspace that this job needs."""
        elements = len(self.algorithm.scratch) * int(self.batch.extent.counts.sum())
        return elements * self.batch.layout.format.compute.itemsize

    def lay_out_scratch(self, workspace: Tensor) -> None:
        """Take the scratch buffers from the start of `workspace`, which other jobs use too."""
        names, count = self.algorithm.scratch, len(self.batch.bindings)
        room = workspace[: self.scratch_bytes()].view(self.batch.layout.format.compute)
        tables = room.view(len(names), count, math.prod(self.batch.layout.shape))
        for name, table in zip(names, tables, strict=True):
            self._scratch[name] = table
            addresses = table.data_ptr() + np.arange(count) * table[0].nbytes
            self._columns[name] = Column(table, addresses)

    def prepare(
        self, stages: Sequence[Stage], clipping: dict[str, Any], backends: Backends
    ) -> None:
        """Compile every kernel of the step."""
        for stage in stages:
            if isinstance(stage, GlobalReduce) and not self.algorithm.joint:
                raise TypeError(
                    f"{self.algorithm.name} has a GlobalReduce stage; set joint = True on it"
                )
            if isinstance(stage, TorchStage | GlobalReduce):
                self._stages.append(stage)
                continue
            every, inner = (1, stage) if isinstance(stage, Pass) else (stage.every, stage.inner)
            values = Values.of(inner.values).over(self._config.values)
            values.numbers.update(clipping)
            if seeds := self.batch.cells.get(ROUNDING_SEED):
                tick = self.t * _MOST_STAGES + len(self._stages)
                values.numbers.update({SEED: seeds.read() % 2**31, TICK: tick % 2**31})
                values.numbers[FIRST] = self.batch.first_indices
            transforms: list[Transform] = [ClipNorm()] * (SCALE in clipping)
            transforms += [Maximize()] * self.options.maximize + [ClipValue()] * (LIMIT in clipping)
            if np.any(values.numbers.get("weight_decay")):
                transforms.append(WeightDecay(self.algorithm.decay_mode(self.options)))
            transforms += self.algorithm.update_transforms
            kernel = self._compile(inner, values, every, tuple(transforms), backends)
            extent, columns = (
                self._sample(every) if every > 1 else (self.batch.extent, self._columns)
            )
            self._stages.append(_Launch(kernel, extent, columns, values.numbers))

    def _compile(
        self, stage: Pass, values: Values, every: int, transforms: Any, backends: Backends
    ) -> Kernel:
        batch, rule, every = self.batch, stage.rule, 1 if self.sharding else every
        where = batch.layout.format, batch.grad_dtype, self.algorithm.scratch, every, self._for_show
        program = trace(rule, values.flags, context(*where, transforms, isinstance(stage, Update)))[
            0
        ]
        # An earlier stage may supply any coefficient.
        if not self._stages and (missing := {*program.arguments} - values.numbers.keys()):
            message = f"{rule.__name__} uses k.{min(missing)}, which nothing supplies"
            raise AttributeError(f"{message}; make it an option, or give it to the Pass")
        return backends.kernel(program, batch.device)

    def _sample(self, every: int) -> tuple[Extent, dict[str, Column]]:
        """Copies of every so-many-th weight and gradient, beside the slots of that size."""
        columns, device = dict(self._columns), self.batch.device
        keys = {"g", *self.batch.layout.format.weight.keys("p")}

        def here(key: str) -> Iterator[Tensor]:
            return (as_real(transfers.stack([x], device)[0]) for x in columns[key].tensors)

        if self.sharding:  # The slots are full-size, and what is not in the sample is zeroed.
            masks = [_in_sample(binding, every) for binding in self.batch.bindings]
            for key in keys:
                pairs = zip(here(key), masks, strict=True)
                columns[key] = Column.of([x.where(mask, 0) for x, mask in pairs])
            return self.batch.extent, columns
        for key in keys:
            columns[key] = Column.of([x.view(-1)[::every].contiguous() for x in here(key)])
        return Extent([(1, len(tensor)) for tensor in columns["g"].tensors]), columns

    def run(self) -> GlobalReduce | TorchStage | PartialSums | None:
        """Run stages up to one that needs other jobs or ranks, and return that; or else finish."""
        for binding in self.batch.staged if self.batch.shares_memory and not self._started else ():
            binding.stage_in()
        self._started = True
        while self._stages:
            stage = self._stages.popleft()
            if isinstance(stage, GlobalReduce) or (isinstance(stage, TorchStage) and self.sharding):
                return stage
            if isinstance(stage, TorchStage):
                call(stage, self, self.batch.device)
                continue
            results = stage.kernel(stage.extent, stage.columns, stage.numbers | self.values)
            if PEAK in results:
                self.limited.append((results.pop(PEAK) > stage.numbers[LIMIT]).any())
            if results and self.sharding:
                return PartialSums(results)
            self.values.update(results)
        for binding in self.batch.staged:
            binding.stage_out()
        return None

    def count(self) -> None:
        """Write the step count and the other scalars."""
        for key, value in {**self.scalars, "step": self.t}.items():
            self.batch.cells[key].write(value)


def _in_sample(binding: Binding, every: int) -> Tensor:
    """Which of a shard's elements have an index in the whole that `every` divides."""
    shape, device = binding.layout.whole_shape, binding.weight.device
    index = torch.zeros((), dtype=torch.int64, device=device)
    assert binding.sharding is not None
    for size, side in zip(shape, binding.sharding.box(shape), strict=True):
        index = index[..., None] * size + torch.arange(side.start, side.stop, device=device)
    return index % every == 0


def share_workspace(jobs: Sequence[Job]) -> None:
    """Jobs that run in turn share their device's workspace. Sharded ones run at once."""
    users: dict[object, list[Job]] = {}
    for job in jobs:
        if job.algorithm.scratch:
            alone = job.sharding or job.has_joints()
            users.setdefault(job if alone else job.batch.device, []).append(job)
    for sharing in users.values():
        size = max(8, *(job.scratch_bytes() for job in sharing))
        workspace = torch.empty(size, dtype=torch.uint8, device=sharing[0].batch.device)
        for job in sharing:
            job.lay_out_scratch(workspace)
