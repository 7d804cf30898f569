"""Names an optimizer's parameters, and puts them back into the order of the model."""

from collections import Counter
from collections.abc import Iterable, Sequence
from itertools import accumulate
from typing import NamedTuple

from downslope.config.groups import Group, Place, group_names, label, members


class Roster(NamedTuple):
    """The parameters, from the model's input to its output."""

    places: list[Place]
    names: list[str]
    """No two are the same."""
    groups: list[str]
    """The name of each one's group."""

    @classmethod
    def of(cls, groups: Sequence[Group], listed: Iterable[str]) -> "Roster":
        """`listed` has the names as they were given, before rules split them into groups.

        A module's parameters stay together, even if the user's own groups have parted them.
        """
        labels = {
            (at, position): label(groups, at, position) for at, position, _ in members(groups)
        }
        first_seen: dict[str, int] = {}
        keys = {
            name: [first_seen.setdefault(it, len(first_seen)) for it in _modules(name)]
            for name in (*listed, *labels.values())
        }
        places = sorted(labels, key=lambda place: keys[labels[place]])
        counts, titles = Counter(labels.values()), group_names(groups)
        names = [
            labels[at, position] + f" (param_groups[{at}].params[{position}])" * (count > 1)
            for at, position in places
            for count in [counts[labels[at, position]]]
        ]
        return cls(places, names, [titles[at] for at, _ in places])


def _modules(name: str) -> Iterable[str]:
    """`a`, `a.b` and `a.b.c`, for `a.b.c`."""
    return accumulate(name.split("."), "{}.{}".format)
