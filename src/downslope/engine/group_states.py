"""What algorithms and transforms keep in the groups, moved on to the step that begins."""

from collections import Counter
from collections.abc import Callable, Sequence
from functools import partial
from itertools import product
from typing import Any

from downslope.algorithms.options import STATEFUL
from downslope.algorithms.registry import ALGORITHMS
from downslope.config.groups import Group, GroupConfig, State, steps_taken
from downslope.distributed.collectives import Ranks
from downslope.distributed.reductions import JointGroup, JointGroups
from downslope.errors import ConfigError

_TRANSFORMS_KEYS = tuple(next(iter(it.group_state)) for it in STATEFUL.values())
"""A group that has ever had one of these transforms has its key."""


def shared_options(config: GroupConfig) -> dict[str, Any]:
    """A group's options, but for where each rank keeps its state."""
    return {k: x for k, x in vars(config.options).items() if k not in ("paged", "page_dir")}


def algorithm_state(group: Group, config: GroupConfig) -> dict[str, Any]:
    """What the algorithm keeps in a group."""
    own = config.algorithm.init_group_state(config.options)
    return {key: group.get(key, start) for key, start in own.items()}


def forget_transforms_that_are_off(group: Group, config: GroupConfig, state: State) -> None:
    """Their state would be stale if they came back, also that of parameters without a gradient."""
    if group.keys().isdisjoint(_TRANSFORMS_KEYS):
        return
    for name, transform in STATEFUL.items():
        start = transform.group_state
        if name in config.stateful or not start.keys() <= group.keys():
            continue
        if any(map(group.get, start)):
            group.update(start)  # The keys stay, as a distributed checkpoint's must.
            for param, key in product(group["params"], (*transform.slots(), *transform.scalars)):
                state.get(param, {}).pop(key, None)


def joint_keys(groups: Sequence[Group], configs: Sequence[GroupConfig]) -> dict[int, Any]:
    """For each joint group, what it has in common with the same group on another rank.

    Ranks need not have the same groups, so a number says nothing. One process would have one group
    where they agree in name, options and state. Twins on a rank pair up in their order.
    """
    keys, twins = {}, Counter[str]()
    for at, (group, config) in enumerate(zip(groups, configs, strict=True)):
        if config.algorithm.joint:
            about = config.algorithm.name, group.get("name"), shared_options(config)
            text = repr((*about, algorithm_state(group, config)))
            keys[at] = text, twins[text]
            twins[text] += 1
    return keys


class GroupStates:
    """Copies, which reach the groups only when the step is whole."""

    _joint: JointGroups | None = None
    _taken: int | None = None

    def __init__(self, groups: Sequence[Group], configs: Sequence[GroupConfig], state: State):
        self._groups, self._configs, self._state = groups, configs, state
        self.own: list[dict[str, Any]] = [{} for _ in groups]

    def move_on(self, ranks: Ranks | None = None) -> None:
        """Work them out afresh. With `ranks`, an algorithm sees the joint groups of them all."""
        groups, configs = self._groups, self._configs
        by_algorithm: dict[Any, list[Any]] = {}
        for group, config, values in zip(groups, configs, self.own, strict=True):
            values.clear()
            for key, start in config.initial_state.items():
                values[key] = group.get(key, start)
            if ranks is None or not config.algorithm.joint:
                by_algorithm.setdefault(config.algorithm, []).append((config.options, values))
        if ranks is not None:
            self._joint = self._join(ranks)
            for name, options, values in self._joint.groups.values():
                by_algorithm.setdefault(ALGORITHMS[name], []).append((options, values))
        for algorithm, theirs in by_algorithm.items():
            _update(algorithm.name, algorithm.update_group_state, theirs)
        for config, values in zip(configs, self.own, strict=True):
            if config.stateful:
                rate = partial(_rate, config, values)
                for name, transform in config.stateful.items():
                    _update(name, transform.update_group_state, values, rate, self._steps_taken)

    def write(self) -> None:
        """Put them into the groups."""
        for group, config, values in zip(self._groups, self._configs, self.own, strict=True):
            for key in config.initial_state:
                group[key] = values[key]
            forget_transforms_that_are_off(group, config, self._state)

    def _steps_taken(self) -> int:
        """Before this step, though it may have begun when the ranks' groups are joined."""
        if self._taken is None:
            self._taken = steps_taken(self._groups, self._state)
        return self._taken

    def _group(self, at: int) -> JointGroup:
        return JointGroup(self._configs[at].algorithm.name, self._configs[at].options, self.own[at])

    def _join(self, ranks: Ranks) -> JointGroups:
        keys = joint_keys(self._groups, self._configs)
        own = {key: self._group(at) for at, key in keys.items()}
        everyones = dict(ranks.collect([], list(own.items()))) | own
        numbers = {key: number for number, key in enumerate(sorted(everyones))}
        groups: Any = {number: everyones[key] for key, number in numbers.items()}
        return JointGroups(ranks, {at: numbers[key] for at, key in keys.items()}, groups)

    def joint(self, ranks: Ranks) -> JointGroups:
        """Those of all ranks if they were joined, and else this rank's, which `ranks` share."""
        if self._joint is not None:
            return self._joint
        numbers = range(len(self.own))
        groups: Any = {at: self._group(at) for at in numbers}
        return JointGroups(ranks, dict(zip(numbers, numbers, strict=True)), groups)


def _update(name: str, update: Callable[..., None], *arguments: Any) -> None:
    try:
        update(*arguments)
    except ArithmeticError as error:
        message = f"{name} cannot go on ({error}); lower its rate"
        raise ConfigError.at("param_groups", message) from None


def _rate(config: GroupConfig, group: Group, t: int) -> float:
    return config.algorithm.rate(config.options, t, group)
