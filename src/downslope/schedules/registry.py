"""All schedules by their type names: ours, torch's, and those that users register."""

import copyreg
from collections.abc import Mapping
from functools import cache
from typing import Annotated, Any, TypeVar, cast

from pydantic import BeforeValidator, WithJsonSchema
from torch.optim import lr_scheduler
from torch.optim.lr_scheduler import LRScheduler

from downslope.errors import ConfigError, Path, choices, squeezed
from downslope.schedules.base import Schedule
from downslope.schedules.torch_types import model_for
from downslope.validation import brief, validate

_REGISTERED: dict[str, type[Schedule] | type[LRScheduler]] = {}

S = TypeVar("S", bound=type[Schedule] | type[LRScheduler])


def _all() -> dict[str, type[Schedule] | type[LRScheduler]]:
    torchs = {
        name: kind
        for name, kind in vars(lr_scheduler).items()
        if isinstance(kind, type) and issubclass(kind, LRScheduler) and "LRScheduler" not in name
    }
    return _REGISTERED | {name: kind for name, kind in torchs.items() if name[0] != "_"}


def register_schedule(kind: S) -> S:
    """Make a `Schedule` subclass available under its `name`, or an `LRScheduler` under its own.

    Use it as a class decorator.
    """
    if not (isinstance(kind, type) and issubclass(kind, Schedule | LRScheduler)):
        raise ConfigError.at((), f"{kind!r} must subclass downslope.Schedule or LRScheduler")
    name = getattr(kind, "name", None) if issubclass(kind, Schedule) else kind.__name__
    if not isinstance(name, str) or not name.isidentifier():
        raise ConfigError.at("name", f"got {name!r}; expected one word")
    for taken, known in _all().items():
        same = (known.__module__, known.__qualname__) == (kind.__module__, kind.__qualname__)
        if squeezed(taken) == squeezed(name) and not same:
            raise ConfigError.at("name", f"{name!r} is taken by {known.__module__}; choose another")
    _REGISTERED[name] = kind
    if issubclass(kind, Schedule):
        copyreg.pickle(kind, _pickle_by_name)
    return kind


def schedule_types() -> list[str]:
    """The name of every schedule: ours, then the schedulers of the installed torch."""
    return sorted(_all(), key=lambda name: (not name.islower(), name))


def _pickle_by_name(schedule: Schedule) -> Any:
    return parse_schedule, (schedule.as_data(), ())


@cache
def _model(kind: Any) -> type[Schedule]:
    if issubclass(kind, Schedule):
        return cast(type[Schedule], kind)
    model = model_for(kind, NestedSchedule)
    copyreg.pickle(model, _pickle_by_name)  # pickle cannot import a class that is made on demand.
    return model


def find_schedule(name: object, path: Path = ()) -> type[Schedule]:
    """The model of a type, however its name is cased."""
    known = _all()
    for candidate, kind in known.items():
        if isinstance(name, str) and squeezed(candidate) == squeezed(name):
            return _model(cast(Any, kind))
    problem = "is missing" if name is None else f"unknown schedule {brief(name)}"
    raise ConfigError.at((*path, "type"), f"{problem}. {choices(name, known)}")


def parse_schedule(data: Any, path: Path) -> Schedule:
    """Check a schedule block, or a type name."""
    if isinstance(data, Schedule):
        return data
    options = {"type": data} if isinstance(data, str) else data
    if not isinstance(options, Mapping):
        raise ConfigError.at(path, f"got {brief(data)}; expected a schedule's name or a mapping")
    model = find_schedule(options.get("type"), path)
    return validate(model, {key: options[key] for key in options if key != "type"}, path)


def _parse_nested(data: Any) -> Schedule:
    part = parse_schedule(data, ())
    if part.reductions() is not None or "interval" in part.model_fields_set:
        raise ConfigError.at(
            (), "cannot have a plateau or an interval; set those on the outer schedule"
        )
    return part


NESTED = "a schedule"
NestedSchedule = Annotated[
    Schedule, BeforeValidator(_parse_nested), WithJsonSchema({"title": NESTED})
]
"""A schedule inside another."""
