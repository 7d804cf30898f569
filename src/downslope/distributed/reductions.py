"""Runs `GlobalReduce` stages over the parameters of all ranks, whatever groups each has."""

from collections.abc import Hashable, Mapping, Sequence
from types import SimpleNamespace
from typing import Any, NamedTuple

from downslope.algorithms.base import GlobalReduce
from downslope.distributed.collectives import Ranks


class JointGroup(NamedTuple):
    """A group of an algorithm that has a `GlobalReduce`, on this rank or on another."""

    algorithm: str
    options: Any
    values: dict[str, Any]


class Arrival(NamedTuple):
    """A cohort that waits at a `GlobalReduce`."""

    stage: GlobalReduce
    group_number: int
    values: dict[str, Any]
    is_expert: bool


class JointGroups(NamedTuple):
    """The joint groups of some ranks, each under a key that is the same on all of them."""

    ranks: Ranks
    keys: Mapping[int, Hashable]
    """Of this rank's groups, by their numbers."""
    groups: Mapping[Hashable, JointGroup]

    def reduce(self, own: Sequence[Arrival]) -> bool:
        """Call each stage once, with every rank's cohorts. False if there is none."""
        entries: tuple[list[Any], list[Any]] = [], []
        for stage, at, values, is_expert in own:
            entries[is_expert].append((stage, self.keys[at], values))
        arrived: dict[GlobalReduce, list[Any]] = {}
        for stage, key, values in self.ranks.collect(*entries):
            _, options, group = self.groups[key]
            step = SimpleNamespace(options=options, group=group, values=values)
            arrived.setdefault(stage, []).append(step)
        for stage, steps in arrived.items():
            stage.function(steps)
        return bool(arrived)
