"""Whose options a resume takes: the checkpoint's, or those that the optimizer was built with."""

from collections.abc import Mapping, Sequence
from copy import copy
from typing import Any, Literal, NamedTuple, get_args

from downslope.algorithms.options import PLACES, TRANSFORMS, WIDTHS, transform_names
from downslope.algorithms.registry import ALGORITHMS
from downslope.config.groups import Group, group_names
from downslope.errors import ConfigError, choices
from downslope.schedules.bound import INITIAL_LR, LR_SCALE, initial_key, initial_value
from downslope.schedules.scheduler import Scheduler, has_schedule
from downslope.validation import brief, is_number, plain

OptionSource = Literal["checkpoint", "recipe"]
STARTED_WITH = "started_with"
"""A saved group's options as its run began, for those that outside code has moved since. Other
groups lack the key, as torch.distributed.checkpoint cannot load a checkpoint that lacks one."""
_MOST_SHOWN = 6

Values = dict[str, Any]


def check_source(options: object) -> None:
    """Refuse anything but an `OptionSource` or None."""
    if options not in (None, *get_args(OptionSource)):
        message = f"got {brief(options)}. {choices(options, get_args(OptionSource))}"
        raise ConfigError.at("options", message)


class Stated(NamedTuple):
    """A group's options, before any scheduler moved them."""

    type: str
    built: Values
    """As this optimizer was given them."""
    started: Values
    """As its run began, which may have been before a resume."""

    @classmethod
    def of(cls, group: Group) -> "Stated":
        """Those that a group holds now."""
        values = _unscheduled(group)
        return cls(group["type"], values, values)


def _unscheduled(group: Mapping[str, Any]) -> Values:
    """A group's options before any schedule, without those of storage."""
    options = ALGORITHMS[group["type"]].options
    group = {name: options.model_fields[name].default for name in transform_names(options)} | {
        **group
    }
    return {LR_SCALE: plain(group.get(LR_SCALE, 1))} | {
        name: copy(initial_value(group, name))
        for name in options.offered()
        if name in group and name not in (*WIDTHS, *PLACES)
    }


def stated_for(groups: Sequence[Group], known: Sequence[Stated]) -> list[Stated]:
    """One for each group. Where outside code has replaced the groups, what they hold counts."""
    fits = len(known) <= len(groups) and all(
        it.type == group["type"] for it, group in zip(known, groups, strict=False)
    )
    known = known if fits else []
    return [*known, *map(Stated.of, groups[len(known) :])]


def _comparable(values: Values, *, cycled: bool) -> Values:
    """Without the places of state, and the momentum or first beta if a scheduler sets that."""
    values = {
        name: {key: it[key] for key in it if key not in PLACES} if type(it) is dict else it
        for name, it in values.items()
    }
    if not cycled:
        return values
    rest = {"betas": ("cycled", *values["betas"][1:])} if "betas" in values else {}
    return {name: value for name, value in values.items() if name != "momentum"} | rest


def _without_derived(values: Values) -> Values:
    """LBFGS fills in a `max_eval` of None at its first step."""
    return {name: it for name, it in values.items() if name != "max_eval" or it is not None}


def note_moved(
    saved: Sequence[Group], groups: Sequence[Group], known: Sequence[Stated], scheduler: Scheduler
) -> None:
    """Tell a later resume which of the saved options were moved, and so are not the recipe's."""
    for packed, group, stated in zip(saved, groups, stated_for(groups, known), strict=True):
        cycled = scheduler.cycles_momentum(group)
        now, then = (_comparable(it, cycled=cycled) for it in (_unscheduled(group), stated.started))
        then = _without_derived(then)
        if moved := {key: stated.started[key] for key in then if then[key] != now.get(key)}:
            packed[STARTED_WITH] = moved


def started_with(new: Group, saved: Mapping[str, Any]) -> Values:
    """The options with which the checkpoint's run began, given the group as it was restored."""
    values, noted = _unscheduled(new), saved.get(STARTED_WITH)
    if INITIAL_LR not in saved and not has_schedule(new):  # Only this optimizer has a scheduler.
        values["lr"] = plain(new["lr"])
    for name, value in noted.items() if isinstance(noted, Mapping) else ():
        if name in values and (type(value := plain(value)) is not dict or name in TRANSFORMS):
            is_alike = not isinstance(values[name], tuple) or isinstance(value, tuple)
            values[name] = value if is_alike else values[name]
    return values


def differences(
    group: Group, new: Group, stated: Stated, started: Values, scheduler: Scheduler
) -> list[str]:
    """The options that the load would change, and that no scheduler or edit accounts for."""
    cycled = scheduler.cycles_momentum(group) or scheduler.cycles_momentum(new)
    restored = _unscheduled(new) | ({"lr": started["lr"]} if INITIAL_LR in group else {})
    built, live, theirs, began = (
        _comparable(it, cycled=cycled)
        for it in (stated.built, _unscheduled(group), restored, started)
    )
    return [
        text
        for name, value in _without_derived(built).items()
        if plain(group.get(name, 1)) != plain(new.get(name, 1)) or live[name] != theirs[name]
        if value not in (theirs[name], began[name])
        for text in _in_place_of(name, started[name], stated.built[name])
    ]


def _in_place_of(name: str, theirs: Any, ours: Any) -> list[str]:
    if type(theirs) is type(ours) is dict and theirs.keys() == ours.keys():
        keys = (key for key in ours if ours[key] != theirs[key] and key not in PLACES)
        return [it for key in keys for it in _in_place_of(f"{name}.{key}", theirs[key], ours[key])]
    return [f"{name} {brief(theirs)} in place of {brief(ours)}"]


def warning_about(groups: Sequence[Group], found: Sequence[list[str]]) -> str | None:
    """What to say of each group's `differences`."""
    names: dict[str, list[str]] = {}
    for name, texts in zip(group_names(groups), found, strict=True):
        for text in texts:
            names.setdefault(text, []).append(name)
    parts = [
        text if len(where) == len(groups) else f"{text} ({', '.join(where[:_MOST_SHOWN])})"
        for text, where in names.items()
    ]
    if len(parts) > _MOST_SHOWN:
        parts[_MOST_SHOWN:] = [f"and {len(parts) - _MOST_SHOWN} more"]
    if not parts:
        return None
    return (
        f"the checkpoint's options replace the recipe's: {'; '.join(parts)}. Load with "
        'options="recipe" to keep the recipe\'s, or with options="checkpoint" to confirm this'
    )


def keep_built(group: Group, new: Group, stated: Stated, started: Values) -> None:
    """Put the built options into a restored group. Its place in any schedule stays."""
    reached, rate = plain(new["lr"]), stated.built["lr"]
    follows_outside = INITIAL_LR in group and not has_schedule(group)
    first: Any = new.get(INITIAL_LR)
    scales = follows_outside and all(map(is_number, (reached, rate, started["lr"], first)))
    unused = set(transform_names(ALGORITHMS[stated.type].options)).difference(group, new)
    for name, value in (it for it in stated.built.items() if it[0] not in unused):
        # A tensor stays the user's own.
        new[name] = group[name] if name in group and plain(group[name]) == value else copy(value)
        if initial_key(name) in new:
            new[initial_key(name)] = value
    if scales and started["lr"]:  # Most of torch's schedulers go on from the last rate.
        new |= {"lr": reached * (rate / started["lr"]), INITIAL_LR: first * (rate / started["lr"])}
    if new[LR_SCALE] == 1 and LR_SCALE not in group:
        del new[LR_SCALE]
    if "name" in group:
        new["name"] = group["name"]
