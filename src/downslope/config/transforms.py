"""Finds the transforms that would have no meaning, or nothing to act on."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from downslope.algorithms.base import Algorithm
from downslope.algorithms.options import Options
from downslope.algorithms.registry import ALGORITHMS
from downslope.errors import ConfigError, Path
from downslope.validation import plain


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
