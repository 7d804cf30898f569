"""Asks the algorithm for its stages, for each group, step count and, if it asks, shape."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from operator import attrgetter, itemgetter
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from downslope.algorithms.base import GlobalReduce, Pass, Sample, Shape, Stage, TorchStage
from downslope.backends import transfers
from downslope.config.groups import GroupConfig
from downslope.engine.batch import Batch
from downslope.ir.tracing import Flags, Rule, Values

_NOTHING: frozenset[str] = frozenset()
_FLOAT = frozenset([float])
_NO_FLAGS: Flags = ()


class PassKey(NamedTuple):
    """What decides the kernel of a pass, beside the batch's kind, its options and the clipping."""

    type: type[Pass]
    rule: Rule
    every: int
    flags: Flags
    numbers: tuple[str, ...]
    decays: bool | None
    """Whether the pass's own `weight_decay` is above 0, if it has one."""


class Cohort:
    """The `Step` that an algorithm sees: parameters that it could not tell apart."""

    read_shape = False
    job: Any = None
    """A weak proxy of the job that runs it, once there is one."""
    stages: Sequence[Stage]
    numbers: list[dict[str, Any]]
    """What each stage adds to the options' numbers."""

    def __init__(
        self,
        batch: Batch,
        member: int,
        configs: Sequence[GroupConfig],
        group_states: Sequence[Any],
        keeps_gradients: bool,
    ) -> None:
        self._batch, self._member, self.keeps_gradients = batch, member, keeps_gradients
        self.group_number = at = batch.bucket.groups[member]
        self.config = config = configs[at]
        self.options, self.group = config.options, group_states[at]
        self.t = int(batch.counts[member]) + 1
        keys = config.scalars
        self.scalars = {key: batch.values(key).item(member) for key in keys} if keys else {}
        self.values: dict[str, Any] = {}

    @property
    def shape(self) -> Shape:
        self.read_shape = True
        shape: Shape = self._batch.bucket.forms[self._member].layout.whole_shape
        return shape

    def is_new(self, slot: str) -> bool:
        return self.t == 1 or slot in self._batch.new.get(self._member, _NOTHING)

    def read(self, slot: str) -> Tensor:
        if self.job is not None:
            return self.job.read(slot)  # type: ignore[no-any-return]
        batch, bucket = self._batch, self._batch.bucket
        keys = list(
            zip(bucket.groups, batch.counts, (it.shape for it in bucket.forms), strict=True)
        )
        pairs = zip(batch.columns[slot].tensors, keys, strict=True)
        return transfers.stack(
            [x for x, key in pairs if key == keys[self._member]], batch.kind.device
        )

    def scratch(self, name: str) -> Any:
        return self.job.scratch(name)

    def write(self, slot: str, stacked: Tensor) -> None:
        self.job.write(slot, stacked)

    def _transform_values(self) -> dict[str, Any]:
        values: dict[str, Any] = {}
        for transform in self.config.stateful.values():
            values |= transform.values(self.group, self.scalars)
        return values

    def take_stages(self, stages: Iterable[Stage]) -> tuple[Any, ...]:
        """Note the stages. Cohorts can share their launches if this returns the same for them."""
        self.stages, self.numbers = tuple(stages), []
        signature: list[Any] = []
        added = self._transform_values() if self.config.stateful else None
        for stage in self.stages:
            every, inner = (stage.every, stage.inner) if type(stage) is Sample else (1, stage)
            numbers: dict[str, Any] = {}
            if isinstance(inner, Pass):  # These are the fields of a PassKey.
                numbers, flags = inner.values | added if added else inner.values, _NO_FLAGS
                if self.values or not _FLOAT.issuperset(map(type, numbers.values())):
                    numbers, flags = Values.of(numbers | self.values)
                decays = (
                    bool(np.any(numbers["weight_decay"])) if "weight_decay" in numbers else None
                )
                signature.append((type(inner), inner.rule, every, flags, tuple(numbers), decays))
            elif isinstance(inner, TorchStage):
                serves = self.group_number if inner.same_at_every_step else self
                signature.append((TorchStage, tuple(inner.gives), inner.function, serves))
            elif isinstance(inner, GlobalReduce):
                signature.append((GlobalReduce, inner.gives, inner.function))
            else:
                raise TypeError(f"{inner!r} is no stage; put a rule in an Update or a Pass")
            self.numbers.append(numbers)
        return tuple(signature)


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

    def argument(self, stage: int, name: str) -> Any:
        """A number that a pass or else the options give, as `per_member` gives it."""
        if name in self.each[0].numbers[stage]:
            return self.per_member([it.numbers[stage][name] for it in self.each])
        if self.batch.bucket.one_group:
            return self.each[0].config.values.numbers[name]
        option, _, index = name.removesuffix("]").partition("[")
        values = map(attrgetter(f"options.{option}"), self.each)
        return self.per_member(list(map(itemgetter(int(index)), values) if index else values))

    def split(self, values: dict[str, Any]) -> list[dict[str, Any]]:
        """Each cohort's share of values that have an array over the batch."""
        if self.of_member is None:
            return [values]
        masks = (self.of_member == at for at in range(len(self.each)))
        return [{k: x[m] if type(x) is np.ndarray else x for k, x in values.items()} for m in masks]

    def join(self, parts: list[dict[str, Any]]) -> dict[str, Any]:
        """The reverse of `split`, for the numbers that kernels can take."""
        values = defaultdict[str, Any](lambda: np.zeros(len(self.batch)))
        for at, part in enumerate(parts if self.of_member is not None else ()):
            for name, value in part.items():
                if isinstance(value, float | int | np.number | np.ndarray | Tensor):
                    values[name][self.of_member == at] = value
        return values


def cohorts_of(
    batch: Batch,
    configs: Sequence[GroupConfig],
    group_states: Sequence[dict[str, Any]],
    stages: Sequence[Stage] | None = None,
    *,
    by_shape: bool = False,
    keeps_gradients: bool = False,
) -> Iterator[Cohorts]:
    """The batch in one piece, unless its cohorts need other kernels. `stages` replace their own."""
    algorithm, groups = batch.kind.algorithm, batch.bucket.groups
    columns: list[list[Any]] = [groups] * (not batch.bucket.one_group)
    columns += [batch.counts] * (not batch.one_count)
    columns += [batch.values(key).tolist() for key in configs[groups[0]].scalars]
    columns += [[form.shape for form in batch.bucket.forms]] if by_shape else []
    if batch.new:
        columns.append(
            [batch.new.get(at, _NOTHING) if n else _NOTHING for at, n in enumerate(batch.counts)]
        )
    varying = [column for column in columns if column.count(column[0]) < len(column)]
    keys = varying[0] if len(varying) == 1 else list(zip(*varying, strict=True)) or [()]
    alike: dict[tuple[Any, ...], dict[Any, Cohort]] = {}
    for key, member in dict(zip(keys, range(len(keys)), strict=True)).items():
        cohort = Cohort(batch, member, configs, group_states, keeps_gradients)
        its_stages = algorithm.stages(cohort.options, cohort) if stages is None else stages
        signature = cohort.take_stages(its_stages)
        if cohort.read_shape and not (by_shape or batch.kind.format.scratch):
            yield from cohorts_of(
                batch, configs, group_states, by_shape=True, keeps_gradients=keeps_gradients
            )
            return
        alike.setdefault(signature, {})[key] = cohort
    for signature, cohorts in alike.items():
        numbers, part, its_keys = dict(zip(cohorts, range(len(cohorts)), strict=True)), batch, keys
        if len(alike) > 1:
            members = [at for at, key in enumerate(keys) if key in cohorts]
            part, its_keys = batch.take(members), [keys[at] for at in members]
        of_member = np.array(list(map(numbers.__getitem__, its_keys))) if len(cohorts) > 1 else None
        yield Cohorts(part, signature, list(cohorts.values()), of_member)
