"""Reads parameter groups, which users and schedulers may edit between any two steps."""

from collections.abc import Iterator, Mapping, Sequence
from itertools import repeat
from operator import is_
from typing import Any

from torch import Tensor

from downslope.algorithms.base import Algorithm
from downslope.algorithms.registry import ALGORITHMS
from downslope.errors import ConfigError, Path, choices
from downslope.ir.tracing import Values
from downslope.validation import validate

Group = dict[str, Any]
State = dict[Tensor, dict[str, Any]]
Place = tuple[int, int]
"""A group's number, and a position in its `params`."""
_MISSING = object()
_IMMUTABLE = {type(None), object, bool, int, float, str}


def _is_immutable(value: object) -> bool:
    return type(value) in _IMMUTABLE or (type(value) is tuple and all(map(_is_immutable, value)))


class GroupConfig:
    """The algorithm and the checked options that a group held at one moment.

    torch's schedulers that cycle momentum write one key to all groups. In a mixture of algorithms
    that is `momentum`, which then stands for the first beta of a group that has betas.
    """

    def __init__(self, group: Mapping[str, Any], path: Path, *, mixture: bool = False) -> None:
        if not isinstance(name := group.get("type"), str) or name not in ALGORITHMS:
            raise ConfigError.at((*path, "type"), f"got {name!r}. {choices(name, ALGORITHMS)}")
        self.algorithm: Algorithm[Any] = ALGORITHMS[name]
        fields = self.algorithm.options.model_fields
        stated = {key: group[key] for key in fields if key in group}
        cycled = mixture and "max_momentum" in group and "momentum" in group
        if cycled and "momentum" not in fields and isinstance(stated.get("betas"), tuple | list):
            stated["betas"] = (group["momentum"], *stated["betas"][1:])
        self.options = validate(self.algorithm.options, stated, path)
        self.values = Values.of(vars(self.options))
        self.initial_state = self.algorithm.init_group_state(self.options)
        self.kernel_key = self.values.flags, bool(self.values.numbers.get("weight_decay"))
        """Groups that agree in this are likely to run the same kernels."""
        self.checked: set[object] = set()
        """What has been found to suit these options, whatever the rate."""
        self._keys = ["lr", "type", "momentum", *(key for key in fields if key != "lr")]
        self._seen = self._look(group)
        self._is_frozen = all(map(_is_immutable, self._seen))

    def _look(self, group: Mapping[str, Any]) -> list[Any]:
        return list(map(group.get, self._keys, repeat(_MISSING)))

    def updated(self, group: Group, path: Path, *, mixture: bool) -> "GroupConfig":
        """The group's config now, which is this one if nothing has changed."""
        if self._is_frozen and all(map(is_, self._look(group), self._seen)):
            return self
        new = GroupConfig(group, path, mixture=mixture)
        rest = {"lr": None}
        if (
            new.algorithm is self.algorithm
            and vars(new.options) | rest == vars(self.options) | rest
        ):
            new.checked = self.checked
        return new


def read_configs(
    groups: Sequence[Group], earlier: Sequence[GroupConfig] = (), *, mixture: bool = False
) -> list[GroupConfig]:
    """Each group's config. Only groups that differ from `earlier` are checked again."""
    return [
        earlier[at].updated(group, ("param_groups", at), mixture=mixture)
        if at < len(earlier)
        else GroupConfig(group, ("param_groups", at), mixture=mixture)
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
