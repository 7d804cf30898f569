"""What both forms of Prodigy share: the groups that pool their sums into one estimate `d`."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from downslope.algorithms.base import Step
from downslope.errors import ConfigError


def beta3_of(options: Any) -> float:
    """The decay of the estimate's sums."""
    return math.sqrt(options.betas[1]) if options.beta3 is None else options.beta3


def total(sums: list[Any]) -> float:
    """Their sum, in sorted order, so that it does not matter how the tensors were batched."""
    return sum(sorted(np.concatenate(sums).tolist()))


def share_estimate(
    groups: Sequence[tuple[Any, dict[str, Any]]],
    keys: Sequence[str],
    same_options: Sequence[str],
    opt_out: str,
) -> None:
    """Put these groups into one `pool`. Each takes the `keys` of the one with the most steps, so
    that a group which was added later joins in.

    They must agree in `same_options`. `opt_out` is the setting that the error suggests.
    """
    pool = [group for _, group in groups]
    eldest = max(pool, key=lambda group: group["k"], default={})
    for options, group in groups:
        for name in same_options:
            if (own := getattr(options, name)) != (first := getattr(groups[0][0], name)):
                problem = f"got {own} and {first} in Prodigy groups that share one estimate"
                raise ConfigError.at(name, f"{problem}; make them equal, or set {opt_out}")
        group.update({key: eldest[key] for key in keys}, pool=pool)


def by_pool(steps: Sequence[Step]) -> list[list[Step]]:
    """The steps of each estimate. A group's `pool` lists the groups that share its estimate."""
    pools: dict[int, list[Step]] = {}
    for step in steps:
        pools.setdefault(id(step.group["pool"]), []).append(step)
    return list(pools.values())
