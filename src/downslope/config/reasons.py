"""Remembers each parameter's role and why it is in its group, without keeping the parameter."""

from collections.abc import Iterable, Sequence

from torch import Tensor
from torch.nn.parameter import is_lazy

from downslope.config.groups import Group
from downslope.config.routes import RoutedGroup

Reason = tuple[str, str]
"""A parameter's role, and why it is in its group."""
_UNROUTED = "", "put into its group later"


def _shape(param: Tensor) -> tuple[int, ...] | None:
    return None if is_lazy(param) else tuple(param.shape)


class Reasons:
    """A parameter keeps its reason when it moves. One that takes another's place inherits it.

    Accelerate replaces every parameter by its shard, and tells the optimizer nothing. The shards
    may then have the `id`s of the parameters that were freed.
    """

    def __init__(self, groups: Sequence[Group] = (), reasons: Iterable[Reason | None] = ()) -> None:
        each = iter(reasons)
        self._groups = [
            [(id(it), _shape(it), next(each) or _UNROUTED) for it in group["params"]]
            for group in groups
        ]

    def add(self, groups: Sequence[Group], routed: Iterable[RoutedGroup]) -> None:
        """Note the groups that are to follow these."""
        if len(groups) != len(self._groups):
            self.follow(groups)
        self._groups += [
            [(id(it.param), _shape(it.param), (it.role, it.reason)) for it in way.routes]
            for way in routed
        ]

    def follow(self, groups: Sequence[Group]) -> dict[int, Reason]:
        """Catch up with the groups as they are now. Returns the reasons by `id`."""
        known = {(key, shape): reason for old in self._groups for key, shape, reason in old}
        now = [[(id(it), _shape(it)) for it in group["params"]] for group in groups]
        has_strangers = any(key not in known for keys in now for key in keys)
        before, self._groups = self._groups, []
        for at, keys in enumerate(now):
            old = before[at] if at < len(before) else []
            if has_strangers and [shape for _, shape, _ in old] == [shape for _, shape in keys]:
                reasons = [reason for _, _, reason in old]
            else:
                reasons = [known.get(key) or known.get((key[0], None), _UNROUTED) for key in keys]
            self._groups.append([(*key, it) for key, it in zip(keys, reasons, strict=True)])
        return {key: reason for new in self._groups for key, _, reason in new}

    def regroup(self, before: Sequence[Group], groups: Sequence[Group], why: str) -> None:
        """The same parameters are in other groups now, all for one reason."""
        self.follow(before)
        self.follow(groups)
        self._groups = [[(*it[:2], (it[2][0], why)) for it in group] for group in self._groups]
