"""Asks the algorithm for its stages, once for each group and step count in a batch."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from downslope.algorithms.base import GlobalReduce, Pass, Sample, Stage, TorchStage, Update
from downslope.engine.batch import Batch
from downslope.engine.groups import GroupConfig
from downslope.ir.tracing import Flags, Rule, Values
from downslope.transforms.decay import DecayMode

_NOTHING: frozenset[str] = frozenset()


class PassKey(NamedTuple):
    """What decides the kernel of a pass, beside the batch's kind and the clipping."""

    type: type[Pass]
    rule: Rule
    flags: Flags
    every: int
    decay: DecayMode | None
    supplied: tuple[str, ...]
    """The names of the numbers that the pass adds to the options."""


class Cohort:
    """The `Step` that an algorithm sees: parameters that it could not tell apart."""

    def __init__(
        self, batch: Batch, member: int, config: GroupConfig, group_state: dict[str, Any]
    ) -> None:
        self.config, self.options, self.group = config, config.options, group_state
        self.group_number = batch.bucket.groups[member]
        self.t = int(batch.counts[member]) + 1
        self.shape = batch.bucket.forms[member].layout.whole_shape
        self.scalars = {key: batch.values(key).item(member) for key in config.algorithm.scalars}
        self.values: dict[str, Any] = {}
        self._new = batch.new.get(member, _NOTHING)
        self.stages: Sequence[Stage] = ()
        self.numbers: list[dict[str, Any]] = []
        """The kernel arguments of each stage."""

    def is_new(self, slot: str) -> bool:
        return self.t == 1 or slot in self._new

    def _later(self, *_: object) -> Any:
        raise TypeError("only the function of a TorchStage can reach scratch buffers and arrays")

    scratch = read = write = _later

    def take_stages(self, stages: Sequence[Stage]) -> tuple[Any, ...]:
        """Note the stages. Cohorts can share their launches if this returns the same for them."""
        self.stages, signature = stages, list[Any]()
        for stage in stages:
            if isinstance(stage, GlobalReduce | TorchStage):
                self.numbers.append({})
                signature.append(self._key_of_host_stage(stage))
                continue
            every, inner = (stage.every, stage.inner) if isinstance(stage, Sample) else (1, stage)
            own = Values.of(inner.values)
            numbers, flags = own.over(self.config.values)
            self.numbers.append(numbers | self.values if self.values else numbers)
            decay = self._decay(inner, numbers.get("weight_decay"))
            signature.append(
                PassKey(type(inner), inner.rule, flags, every, decay, tuple(own.numbers))
            )
        return tuple(signature)

    def _key_of_host_stage(self, stage: GlobalReduce | TorchStage) -> object:
        if isinstance(stage, GlobalReduce):
            return stage
        return stage, self.group_number if stage.same_at_every_step else self

    def _decay(self, stage: Pass, weight_decay: Any) -> DecayMode | None:
        mode = self.config.algorithm.decay_mode(self.options)
        return mode if (mode == "coupled" or isinstance(stage, Update)) and weight_decay else None


class Cohorts(NamedTuple):
    """A batch whose cohorts all run the same kernels."""

    batch: Batch
    signature: tuple[Any, ...]
    each: list[Cohort]
    of_member: NDArray[np.intp] | None
    """Each parameter's cohort, if there is more than one."""

    def per_member(self, values: list[Any]) -> Any:
        """A number for each cohort as a kernel's argument: one for all, or one for each tensor."""
        if self.of_member is None or values.count(values[0]) == len(values):
            return values[0]
        return np.array(values, np.float64).reshape(-1)[self.of_member]

    def members(self) -> list[Any]:
        """For each cohort, the index that picks its parameters."""
        if self.of_member is None:
            return [slice(None)]
        return [np.flatnonzero(self.of_member == at) for at in range(len(self.each))]


def cohorts_of(
    batch: Batch,
    configs: Sequence[GroupConfig],
    group_states: Sequence[dict[str, Any]],
    stages: Sequence[Stage] | None = None,
) -> Iterator[Cohorts]:
    """The batch in one piece, unless its cohorts need other kernels. `stages` replace their own."""
    algorithm, groups = batch.kind.algorithm, batch.bucket.groups
    columns: list[list[Any]] = [groups, batch.counts]
    columns += [batch.values(key).tolist() for key in algorithm.scalars]
    if batch.new:
        columns.append(
            [batch.new.get(at, _NOTHING) if n else _NOTHING for at, n in enumerate(batch.counts)]
        )
    varying = [column for column in columns if column.count(column[0]) < len(column)]
    keys = list(zip(*varying, strict=True)) if varying else [()]
    alike: dict[tuple[Any, ...], dict[Any, Cohort]] = {}
    for key, member in dict(zip(keys, range(len(keys)), strict=True)).items():
        cohort = Cohort(batch, member, configs[groups[member]], group_states[groups[member]])
        its_stages = algorithm.stages(cohort.options, cohort) if stages is None else stages
        alike.setdefault(cohort.take_stages(its_stages), {})[key] = cohort
    for signature, cohorts in alike.items():
        numbers, part, its_keys = dict(zip(cohorts, range(len(cohorts)), strict=True)), batch, keys
        if len(alike) > 1:
            members = [at for at, key in enumerate(keys) if key in cohorts]
            part, its_keys = batch.take(members), [keys[at] for at in members]
        of_member = np.array(list(map(numbers.__getitem__, its_keys))) if len(cohorts) > 1 else None
        yield Cohorts(part, signature, list(cohorts.values()), of_member)
