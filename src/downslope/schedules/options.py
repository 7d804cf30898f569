"""Schedules for options other than the rate, such as a momentum that warms up."""

from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

from pydantic import Field

from downslope.algorithms.declared import stateful_transforms
from downslope.algorithms.options import WIDTHS, Options
from downslope.errors import ConfigError, Path, choices
from downslope.schedules.base import Curve, Point, Schedule
from downslope.schedules.lengths import Span
from downslope.schedules.native import Ending
from downslope.schedules.registry import find_schedule, parse_schedule
from downslope.schedules.sequence import Sequence
from downslope.validation import Block, Problems, as_data, brief, is_null, plain, validate

OPTION_SCHEDULES = "option_schedules"
_FOR_RATES = {
    "min_lr": "applies only to the learning rate; give the final value as 'to'",
    "momentum": "applies only under schedule; here, give momentum or betas[0] its own entry",
}


class Ends(Block):
    """What an option's schedule takes beside the keys of its type."""

    first: float | None = Field(None, alias="from")
    """The value that the schedule starts from, in place of the option's own."""
    to: float | None = None
    """The value at the end, for the types that have an `end`, and in place of that share."""


class _Between(Schedule):
    """A schedule's shape, between stated values."""

    shape: Schedule
    ends: Ends

    def as_data(self) -> dict[str, Any]:
        stated = {"from": self.ends.first, "to": self.ends.to}
        return self.shape.as_data() | {k: x for k, x in stated.items() if x is not None}

    def curve(self, span: Span, lr: float) -> Curve:
        first, last = lr if self.ends.first is None else self.ends.first, self.ends.to
        if last is None:
            return self.shape.curve(span, first)

        def curve(tick: int) -> Point:
            left = self.shape.factor(tick, span)
            return Point(first * left + last * (1 - left))

        return curve


class _Phases(Sequence):
    """A sequence whose phases may have ends. The registered class is pickled as a rate's."""


@dataclass(frozen=True)
class OptionSchedule:
    """One entry of `option_schedules`."""

    data: dict[str, Any]
    """As a recipe states it."""
    schedule: Schedule = field(compare=False)
    path: Path = field(compare=False)

    def stated(self, key: str) -> list[float]:
        """Its `from` or `to`, and those of its phases."""
        return list(_values_of(self.data, key))


OptionSchedules = Mapping[str, OptionSchedule | None]
"""By option. None takes away one that would be inherited."""


def _values_of(data: Mapping[str, Any], key: str) -> Iterator[float]:
    yield from [data[key]] if key in data else []
    for phase in data.get("phases", ()):
        yield from _values_of(phase, key)


def _parse(given: Any, path: Path) -> OptionSchedule:
    data = {"type": given} if isinstance(given, str) else as_data(given)
    if not isinstance(data, Mapping):
        raise ConfigError.at(path, f"got {brief(given)}; expected a schedule's name or a mapping")
    rest: dict[str, Any] = {key: data[key] for key in data if key not in ("from", "to")}
    ends: dict[str, Any] = {key: data[key] for key in ("from", "to") if not is_null(data.get(key))}
    for key, value in ends.items():
        try:
            ends[key] = validate(Ends, {"to": value}).to
        except ConfigError:
            raise ConfigError.at((*path, key), f"got {brief(value)}; expected a number") from None
    for key in filter(rest.get, _FOR_RATES):
        raise ConfigError.at((*path, key), _FOR_RATES[key])
    is_sequence = find_schedule(rest.get("type"), path) is Sequence
    if is_sequence and isinstance(parts := plain(rest.get("phases")), tuple):
        rest["phases"] = [_parse(it, (*path, "phases", at)).schedule for at, it in enumerate(parts)]
    own = {key: rest[key] for key in rest if key != "type"}
    shape = validate(_Phases, own, path) if is_sequence else parse_schedule(rest, path)
    if shape.reductions():
        raise ConfigError.at(path, "cannot have a plateau, which lowers only the rate; remove it")
    if "to" in ends and not isinstance(shape, Ending):
        raise ConfigError.at((*path, "to"), "needs the type linear, cosine, polynomial or wsd")
    for key, share in (("from", "start"), ("to", "start"), ("to", "end")):
        if key in ends and share in shape.model_fields_set:
            raise ConfigError.at(
                (*path, share), f"cannot be combined with {key!r}; use only 'from' and 'to'"
            )
    if ends:
        shared = {key: rest[key] for key in ("warmup", "interval") if key in rest}
        shape = _Between(shape=shape, ends=Ends(**ends), steps=shape.stated_length, **shared)
    return OptionSchedule(shape.as_data(), shape, path)


def parse_option_schedules(data: Any, path: Path) -> dict[str, OptionSchedule | None]:
    """Check an `option_schedules` block, apart from its options' names."""
    if is_null(data):
        return {}
    if not isinstance(data, Mapping) or "type" in data:
        expected = "a schedule by option name, such as {weight_decay: linear}"
        raise ConfigError.at(path, f"got {brief(data)}; expected {expected}")
    problems, found = Problems(), dict[str, OptionSchedule | None]()
    for key, given in data.items():
        with problems.gather():
            found[str(key)] = None if is_null(given) else _parse(given, (*path, str(key)))
    problems.check()
    return found


def schedules_as_data(schedules: OptionSchedules) -> dict[str, Any]:
    """The block as a recipe states it."""
    return {key: it and as_data(it.data) for key, it in schedules.items()}


def numbers_in(options: Options) -> dict[str, float]:
    """The options that can have a schedule, and the items of those that are pairs."""
    found: dict[str, Any] = {}
    for name in options.offered():
        value = getattr(options, name)
        is_pair = isinstance(value, tuple)
        found |= {f"{name}[{at}]": x for at, x in enumerate(value)} if is_pair else {name: value}
    return {
        key: value
        for key, value in found.items()
        if type(value) in (int, float) and key not in ("lr", *WIDTHS)
    }


def check_names(schedules: OptionSchedules, path: Path, among: Collection[Options]) -> None:
    """Refuse a schedule for something that is a number in none of these blocks."""
    problems, valid = Problems(), {key for options in among for key in numbers_in(options)}
    for key in (key for key in schedules if key not in valid):
        held = [getattr(options, key) for options in among if key in options.offered()]
        if key in ("lr", "learning_rate"):
            message = "is the learning rate; put its schedule under the key 'schedule'"
        elif f"{key}[0]" in valid:
            message = f"has several numbers; name one, as {key}[0]"
        elif key in WIDTHS:
            message = "decides how the state is stored, and cannot have a schedule"
        elif any(key.partition(".")[0] in stateful_transforms(options) for options in among):
            name = key.partition(".")[0]
            message = f"{name}'s options cannot have a schedule; edit them in param_groups"
            message += ", or use its warmup" * (name == "ema")
        elif key == "update_clip" and held:
            message = "is off; give the optimizer a threshold for the schedule to start from"
        elif held:
            message = f"is {brief(held[0])}, and only a number can have a schedule"
        else:
            message = f"unknown option. {choices(key, valid)}"
        problems.add((*path, key), message)
    problems.check()
