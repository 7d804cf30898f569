"""Runs `GlobalReduce` stages over the parameters of all ranks of a partition."""

from collections.abc import Sequence
from types import SimpleNamespace
from typing import Any

from downslope.algorithms.base import GlobalReduce
from downslope.distributed.collectives import Ranks


def reduce_globally(
    own: list[tuple[GlobalReduce, int, dict[str, Any]]],
    ranks: Ranks,
    configs: Sequence[Any],
    group_states: Sequence[dict[str, Any]],
) -> bool:
    """Call each stage once, with every rank's group numbers and values. False if there is none."""
    by_rank = ranks.each(own)
    by_rank[ranks.place()] = own  # Not its copy: the stage adds to these values.
    arrived: dict[GlobalReduce, list[Any]] = {}
    for stage, at, values in (entry for rank in by_rank for entry in rank):
        step = SimpleNamespace(options=configs[at].options, group=group_states[at], values=values)
        arrived.setdefault(stage, []).append(step)
    for stage, steps in arrived.items():
        stage.function(steps)
    return bool(arrived)
