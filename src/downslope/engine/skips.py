"""Finds the parameter behind a step that is skipped, and says so.

A NaN spreads backward from where it arose, to the gradients of all earlier layers. So the last of
them is the one to name, unless a weight is not finite itself and has spoiled the forward pass.
"""

import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from downslope.backends import transfers
from downslope.config.groups import Group, Place
from downslope.distributed.collectives import Ranks, all_gather_by_shard
from downslope.distributed.sharding import Sharding, local
from downslope.engine.rosters import Listing, whole_roster
from downslope.errors import SkippedStepWarning
from downslope.monitoring.roster import Roster

SKIPS_BEFORE_WARNING = 20
_GRADIENT, _INFINITE_WEIGHT, _NAN_WEIGHT = range(3)


class Fault(NamedTuple):
    """What is wrong with one parameter. The greatest is the likeliest cause."""

    kind: int
    priority: int
    name: str


def describe(fault: Fault | None, count: int) -> str:
    """The problem, where so many gradients are not finite."""
    if fault is None:
        return "the gradient of all parameters together is not finite"
    if fault.kind != _GRADIENT:
        return f"the weights of {fault.name} are not finite, and so neither is the gradient"
    others = f" (of {count} such gradients, it is the nearest to the loss)" * (count > 1)
    return f"the gradient of {fault.name} is not finite{others}"


def _weight_faults(params: Sequence[Tensor]) -> list[int]:
    def worst(weight: Tensor) -> Tensor:
        kind = torch.maximum(_NAN_WEIGHT * weight.isnan().any(), weight.isinf().any().long())
        return kind[None]

    own = [(Sharding.of(param), worst(local(param).detach())) for param in params]
    return [int(table.max()) for table in transfers.fetch(all_gather_by_shard(own))]


def find_fault(
    listing: Listing, finite: Mapping[Place, bool], ranks: Ranks
) -> tuple[Fault | None, int]:
    """The cause, and how many gradients are not `finite`. All ranks must ask."""
    (roster, numbers), groups = whole_roster(listing, ranks), listing.groups
    own = [(at, roster.names[at], place) for place, at in numbers.items() if place in finite]
    faults = [Fault(_GRADIENT, at, name) for at, name, place in own if not finite[place]]
    # Replicas may differ in their gradients, but all of a tensor's shards must take part.
    kinds = _weight_faults([groups[group]["params"][position] for _, _, (group, position) in own])
    faults += [
        Fault(kind, -at, name) for kind, (at, name, _) in zip(kinds, own, strict=True) if kind
    ]
    by_rank = ranks.collect([], [(faults, own[-1][0] if own else -1)])
    faults, last = [it for theirs, _ in by_rank for it in theirs], max(at for _, at in by_rank)
    gradients = {it for it in faults if it.kind == _GRADIENT}
    if all(it.priority != last for it in gradients):  # A weight may be infinite on purpose.
        faults = [it for it in faults if it.kind != _INFINITE_WEIGHT]
    return max(faults, default=None), len(gradients)


def last_overflow(
    groups: Sequence[Group], roster: Roster, gradient_of: Callable[[Tensor], Any]
) -> str | None:
    """The culprit of a step that a GradScaler skips, by this rank's own gradients."""
    for (at, position), name in zip(roster.places[::-1], roster.names[::-1], strict=True):
        if (grad := local(gradient_of(groups[at]["params"][position]))) is not None:
            values = grad if grad.layout is torch.strided else grad.to_sparse().coalesce().values()
            if not values.isfinite().all():
                return name
    return None


def warn_of_skip(problem: str, in_a_row: int, *, is_first: bool) -> None:
    """The first skip of a run warns, and so does a long run of them."""
    if in_a_row % SKIPS_BEFORE_WARNING == 0:
        message = f"{in_a_row} steps in a row were skipped: {problem}. "
        message += "Check the loss, the data and the rate."
    elif is_first:
        message = (
            f"a step was skipped: {problem}. Nothing changed. Further skips warn only when "
            f"{SKIPS_BEFORE_WARNING} come in a row; last_step.culprit names the parameter of each."
        )
    else:
        return
    warnings.warn(message, SkippedStepWarning, stacklevel=2)
