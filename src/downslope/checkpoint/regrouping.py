"""Resumes checkpoints whose groups follow the older routing.

Under that routing, a rule without a `type` that named a role, such as `embedding`, took those
parameters from the fallback and gave them to the main algorithm, such as Muon.
"""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from downslope.checkpoint.matching import parts_of
from downslope.config.groups import Group

REGROUPED = (
    "this checkpoint is from an earlier downslope, where a rule without a type could move "
    "parameters to another algorithm, such as an embedding to Muon. They keep that algorithm, so "
    "that the run resumes; see explain(). State that type in the rule to silence this warning"
)


class Regrouping(NamedTuple):
    """Other groups for the parameters of some consecutive groups."""

    start: int
    outline: list[tuple[Any, int]]
    """Of the groups that it replaces."""
    groups: list[Group]
    """With each parameter's position among those of the replaced groups, in place of itself."""

    @classmethod
    def of(cls, start: int, now: list[Group], before: list[Group]) -> "Regrouping | None":
        """The way from one grouping to the other, if they differ."""
        if _outline(now) == _outline(before):
            return None
        at = {id(param): at for at, param in enumerate(_params(now))}
        groups = [it | {"params": [at[id(param)] for param in it["params"]]} for it in before]
        return cls(start, _outline(now), groups)


def _outline(groups: Sequence[Mapping[str, Any]]) -> list[tuple[Any, int]]:
    return [(group.get("type"), len(group["params"])) for group in groups]


def _params(groups: Sequence[Group]) -> list[Any]:
    return [param for group in groups for param in group["params"]]


def groups_for(checkpoint: Any, groups: list[Group], ways: Sequence[Regrouping]) -> list[Group]:
    """The other grouping if the checkpoint has that, and else `groups` itself."""
    other = list(groups)
    for way in reversed(ways):
        replaced = slice(way.start, way.start + len(way.outline))
        if _outline(other[replaced]) == way.outline:
            params = _params(other[replaced])
            other[replaced] = [
                it | {"params": [params[at] for at in it["params"]]} for it in way.groups
            ]
    fits = ways and _outline(parts_of(checkpoint)[0]) == _outline(other) != _outline(groups)
    return other if fits else groups
