"""Names the parameters of all stages and experts as one model's, for the monitor and for skips."""

from collections import defaultdict
from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

import torch.distributed as dist

from downslope.config.groups import Group, Place
from downslope.distributed.collectives import Ranks
from downslope.monitoring.roster import Roster


class Listing(NamedTuple):
    """What it takes to name an optimizer's parameters. The sets go by `id`."""

    groups: Sequence[Group]
    listed: Sequence[str]
    experts: Collection[int]
    others: Collection[int]
    is_whole: bool
    """Whether every rank lists the whole model."""


def whole_roster(listing: Listing, ranks: Ranks) -> tuple[Roster, dict[Place, int]]:
    """The whole model's, and where this rank's parameters stand in it. All ranks must ask.

    Stages follow in the order of their ranks. A name that several ranks have says whose it is.
    """
    roster = Roster.of(listing.groups, listing.listed)
    if listing.is_whole:
        return roster, {place: at for at, place in enumerate(roster.places)}
    stage, peer = (0 if it is None else dist.get_rank(it) for it in ranks[1:])
    common, experts, keys = list[Any](), list[Any](), {}
    for (at, position), name, group in zip(*roster, strict=True):
        if (key := id(listing.groups[at]["params"][position])) not in listing.others:
            is_expert = key in listing.experts
            order = stage, len(common), not is_expert, peer * is_expert, len(experts) * is_expert
            (experts if is_expert else common).append((order, name, group))
            keys[at, position] = order
    entries = sorted(ranks.collect(common, experts))
    stages, peers = defaultdict[str, set[int]](set), defaultdict[Any, set[int]](set)
    for (stage, _, _, peer, _), name, _ in entries:
        stages[name].add(stage)
        peers[name, stage].add(peer)
    names = []
    for (stage, _, _, peer, _), name, _ in entries:
        whose = [f"stage {stage}"] * (len(stages[name]) > 1)
        whose += [f"expert rank {peer}"] * (len(peers[name, stage]) > 1)
        names.append(f"{name} ({', '.join(whose)})" if whose else name)
    numbers = {order: at for at, (order, _, _) in enumerate(entries)}
    whole = Roster([], names, [group for _, _, group in entries])
    return whole, {place: numbers[order] for place, order in keys.items()}
