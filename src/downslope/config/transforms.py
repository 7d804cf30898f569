"""Finds the transforms that would have no meaning, or nothing to act on."""

from collections.abc import Container, Iterator, Mapping, Sequence
from typing import Any

from downslope.algorithms.base import Algorithm, O
from downslope.algorithms.declared import stateful_transforms
from downslope.algorithms.options import Options, transform_names, transform_option
from downslope.algorithms.registry import ALGORITHMS
from downslope.errors import ConfigError, Path, nearest, warn_at
from downslope.schedules.bound import initial_key
from downslope.transforms.ema import EMA
from downslope.validation import brief, plain, validate


def check_cautious_decay(
    algorithm: Algorithm[Any], options: Options, path: Path, *, stated: bool = False
) -> None:
    """Refuse it where the decay is of another kind. Inherited, it may meet a decay of 0."""
    if not transform_option(options, "cautious_decay"):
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
            f"cannot go with {names[0]}, which already averages the weights for evaluation; "
            f"use one of them, or set {names[1]} to false here",
        )


def _why_users(name: str, group: Mapping[str, Any]) -> str | None:
    """If a group's key is not written as the transform of that name is, how to ask for that."""
    value = group[name]
    if name == "ema" and "ema_step" in group:
        return None
    if name == "ema" and not (value is None or value is False):
        if isinstance(value, Mapping) and (
            not value or any(nearest(key, EMA.model_fields, cutoff=0.8) for key in value)
        ):
            return None
        decay = f"'decay': {value}" if isinstance(value, float) else ""
        return f"To average this group, write {{{decay}}}"
    try:
        validate(Options, {name: value})
    except ConfigError as error:
        return f"To use it as downslope's option, correct it: {error}"
    return None


def users_keys(
    group: Mapping[str, Any], options: type[Options], path: Path, ours: Container[str]
) -> list[str]:
    """The keys with a transform's name that a program keeps for its own use, with a warning.

    Those in `ours` have been given as options, so a value that does not suit them is a mistake.
    """
    found = []
    for name in transform_names(options):
        if name in group and name not in ours and (why := _why_users(name, group)):
            found.append(name)
            if group[name] is not None:
                message = f"got {brief(group[name])}, which has no effect. {why}"
                warn_at((*path, name), message)
    return found


def transforms_in(group: Mapping[str, Any], options: type[Options]) -> list[str]:
    """The transforms that a group has turned on."""
    names = (it for it in transform_names(options) if it in group and not _why_users(it, group))
    return [name for name in names if getattr(validate(Options, {name: group[name]}), name)]


def on_top_of(options: O, inherited: Mapping[str, Any]) -> O:
    """A transform's block overrides only the keys that it states, as an optimizer block does."""
    merged = {
        name: inherited[name].model_copy(update=own.as_data())
        for name, own in stateful_transforms(options).items()
        if type(inherited.get(name)) is type(own)
    }
    return options.model_copy(update=merged) if merged else options


def idle_transforms(groups: Sequence[Mapping[str, Any]]) -> Iterator[str]:
    """Warnings about transforms that change nothing in any group."""
    asking = [
        it for it in groups if "cautious_decay" in transforms_in(it, ALGORITHMS[it["type"]].options)
    ]
    # A decay that is on a schedule may start from 0.
    decays = (plain(it.get("weight_decay")) or initial_key("weight_decay") in it for it in asking)
    if asking and not any(decays):
        yield "cautious_decay does nothing: weight_decay is 0 wherever it is set. Give a decay"
