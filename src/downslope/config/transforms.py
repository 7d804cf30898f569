"""Finds the transforms that would have no meaning, or nothing to act on."""

import warnings
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from downslope.algorithms.base import Algorithm
from downslope.algorithms.declared import stateful_transforms
from downslope.algorithms.options import Options
from downslope.algorithms.registry import ALGORITHMS
from downslope.errors import ConfigError, Path, Problem
from downslope.validation import brief, plain


def check_cautious_decay(
    algorithm: Algorithm[Any], options: Options, path: Path, *, stated: bool = False
) -> None:
    """Refuse it where the decay is of another kind. Inherited, it may meet a decay of 0."""
    if not options.transform("cautious_decay"):
        return
    decay = getattr(options, "weight_decay", None)
    if algorithm.decay_mode(options) == "coupled" and (decay or stated):
        problem = (
            f"needs a decoupled decay, and {algorithm.name}'s is an L2 penalty here, which joins "
            "the gradient before there is an update to compare with. Use an algorithm such as adamw"
        )
    elif stated and not hasattr(options, "weight_decay"):
        problem = f"needs the option weight_decay, which {algorithm.name} lacks. Use another type"
    else:
        return
    raise ConfigError.at((*path, "cautious_decay"), f"{problem}, or set this to false")


def check_one_average(algorithm: Algorithm[Any], options: Options, path: Path) -> None:
    """Refuse two averages of the weights, as `eval()` can swap in only one."""
    names = [algorithm.name] * bool(algorithm.modes_for(options)) + list(
        stateful_transforms(options)
    )
    if len(names) > 1:
        raise ConfigError.at(
            (*path, names[1]),
            f"cannot go with {names[0]}, which evaluates with an average of the weights already; "
            f"use one of them, or set {names[1]} to false here",
        )


def has_users_ema(group: Mapping[str, Any], options: type[Options], path: Path) -> bool:
    """Whether a group's `ema` is a program's own key: any but a mapping, until one is given."""
    value = group.get("ema")
    is_ours = value is None or value is False or isinstance(value, Mapping)
    if is_ours or "ema_step" in group or "ema" not in options.transforms():
        return False
    decay = f"'decay': {value}" if isinstance(value, float) else ""
    message = f"got {brief(value)}, which has no effect. To average this group, write {{{decay}}}"
    warnings.warn(str(Problem((*path, "ema"), message)), stacklevel=2)
    return True


def idle_transforms(groups: Sequence[Mapping[str, Any]]) -> Iterator[str]:
    """Warnings about transforms that change nothing in any group."""
    asking = [
        group
        for group in groups
        if "cautious_decay" in ALGORITHMS[group["type"]].options.transforms()
        and group.get("cautious_decay")
    ]
    # A decay that is on a schedule may start from 0.
    decays = (plain(it.get("weight_decay")) or "initial_weight_decay" in it for it in asking)
    if asking and not any(decays):
        yield "cautious_decay does nothing: weight_decay is 0 wherever it is set. Give a decay"
