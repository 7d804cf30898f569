"""Reads parameter groups, which users and schedulers may edit between any two steps."""

import math
from collections.abc import Iterator, Mapping, Sequence
from copy import copy
from typing import Any

from torch import Tensor

from downslope.algorithms.base import Algorithm
from downslope.algorithms.options import Options
from downslope.algorithms.registry import ALGORITHMS
from downslope.backends.fingerprints import identical
from downslope.errors import ConfigError, Path, choices
from downslope.ir.tracing import Values
from downslope.validation import plain, validate

Group = dict[str, Any]
_MISSING = object()


def _immutable(value: object) -> bool:
    if isinstance(value, tuple):
        return all(map(_immutable, value))
    return value is None or value is _MISSING or isinstance(value, float | int | str)


class GroupConfig:
    """The algorithm and the checked options that a group held at one moment."""

    def __init__(self, group: Mapping[str, Any], path: Path) -> None:
        if not isinstance(name := group.get("type"), str) or name not in ALGORITHMS:
            raise ConfigError.at((*path, "type"), f"got {name!r}. {choices(name, ALGORITHMS)}")
        self.algorithm: Algorithm[Any] = ALGORITHMS[name]
        fields = self.algorithm.options.model_fields
        stated = {key: group[key] for key in fields if key in group}
        if (
            "momentum" in group
            and isinstance(stated.get("betas"), tuple | list)
            and "momentum" not in fields
        ):
            # A scheduler that cycles momentum writes the same key to all groups of a mixture.
            stated["betas"] = (group["momentum"], *stated["betas"][1:])
        self._take(validate(self.algorithm.options, stated, path))
        self._keys = ["type", "momentum", *(key for key in fields if key != "lr")]
        self._seen = self._look(group)
        self._may_change = not all(map(_immutable, self._seen))
        self._any_rate_will_do = all(getattr(rule, "ge", 1) == 0 for rule in fields["lr"].metadata)

    def _take(self, options: Options) -> None:
        self.options = options
        self.values = Values.of(options.__dict__)
        self.running = self.algorithm.init_group_state(options)

    def _look(self, group: Mapping[str, Any]) -> list[Any]:
        return [group.get(key, _MISSING) for key in self._keys]

    def renewed(self, group: Group) -> "GroupConfig | None":
        """The group's config now, if that needs no check: as when a schedule has moved the rate."""
        if self._may_change or not identical(self._look(group), self._seen):
            return None
        old, new = self.options.__dict__["lr"], plain(group.get("lr", _MISSING))
        if new is old or (type(new) is float and new == old):
            return self
        if not (self._any_rate_will_do and old and type(new) is float and 0 < new < math.inf):
            return None
        config = copy(self)
        config._take(self.options.model_copy(update={"lr": new}))
        return config

    def same_but_for_rate(self, other: "GroupConfig") -> bool:
        """Whether nothing but `lr` differs."""
        if self._seen is other._seen:
            return True
        ours, theirs = (config.options.__dict__ | {"lr": 0} for config in (self, other))
        return self.algorithm is other.algorithm and ours == theirs


def read_configs(groups: Sequence[Group], earlier: Sequence[GroupConfig] = ()) -> list[GroupConfig]:
    """Each group's config. Only groups that differ from `earlier` are checked again."""
    return [
        (at < len(earlier) and earlier[at].renewed(group))
        or GroupConfig(group, ("param_groups", at))
        for at, group in enumerate(groups)
    ]


def label(groups: Sequence[Mapping[str, Any]], at: int, position: int) -> str:
    """What messages call a parameter: its name, or else its place."""
    names = groups[at].get("param_names", ())
    if len(names) == len(groups[at]["params"]):
        return str(names[position])
    return f"param_groups[{at}].params[{position}]"


def members(groups: Sequence[Group]) -> Iterator[tuple[int, int, Tensor]]:
    """Group number, position and parameter. One that is listed twice comes once."""
    seen: set[int] = set()
    for at, group in enumerate(groups):
        for position, param in enumerate(group["params"]):
            if id(param) not in seen:
                seen.add(id(param))
                yield at, position, param
