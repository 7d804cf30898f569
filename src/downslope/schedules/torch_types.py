"""Any `LRScheduler` class as a schedule: its signature gives the options, a replay the rates."""

import inspect
import math
import sys
import typing
import warnings
from collections import abc
from dataclasses import replace
from itertools import pairwise
from types import UnionType
from typing import Annotated, Any, ClassVar, Self

import torch
from pydantic import Field, WithJsonSchema, create_model, model_validator
from torch.optim.lr_scheduler import LRScheduler, ReduceLROnPlateau

from downslope.errors import ConfigError
from downslope.schedules.base import Curve, Point, Schedule
from downslope.schedules.lengths import Length, Span
from downslope.schedules.plateau import Plateau
from downslope.validation import validate

_NOT_OPTIONS = ("optimizer", "last_epoch", "verbose")
_OURS = {"name", "scheduler", "arguments", "instance", "reductions", "curve"}
"""Attributes of a schedule that a scheduler's argument might be named after."""
_FUNCTION = Annotated[
    abc.Callable[..., Any], WithJsonSchema({"not": {}, "title": "a Python function"})
]


class TorchSchedule(Schedule):
    """The base of the models that `model_for` makes."""

    scheduler: ClassVar[Any]
    arguments: ClassVar[tuple[str, ...]]
    """The options that are the scheduler's own."""

    @model_validator(mode="after")
    def _parts_are_torchs(self) -> Self:
        for at, part in enumerate(getattr(self, "schedulers", ())):
            if not isinstance(part, TorchSchedule) or part.has_extras():
                message = "must be a plain torch scheduler; for others, use the type sequence"
                raise ConfigError.at(("schedulers", at), message)
        if self.scheduler is ReduceLROnPlateau and self.plateau is not None:
            message = "is redundant with ReduceLROnPlateau; write its options next to type"
            raise ConfigError.at("plateau", message)
        self.reductions()
        return self

    def has_extras(self) -> bool:
        """Whether it has options that the scheduler itself knows nothing of."""
        return not self.model_fields_set <= set(self.arguments)

    def reductions(self) -> Plateau | None:
        if self.scheduler is not ReduceLROnPlateau:
            return None if "plateau" in self.arguments else self.plateau
        return validate(Plateau, {name: getattr(self, name) for name in self.arguments})

    def instance(self, optimizer: torch.optim.Optimizer, span: Span) -> LRScheduler:
        """The real scheduler. A length that it needs and was not given is the span's."""
        given = {name: vars(self)[name] for name in self.arguments if name in self.model_fields_set}
        if "T_max" in self.arguments and given.get("T_max") is None:
            given["T_max"] = max(1, math.ceil(span.length))
        by_epochs = given.get("epochs") and given.get("steps_per_epoch")
        if "total_steps" in self.arguments and not given.get("total_steps") and not by_epochs:
            epochs = given.pop("epochs", None)
            given["total_steps"] = math.ceil(epochs * span.per_epoch if epochs else span.length)
        if "schedulers" in given:
            # Each part of a sequence lasts from its milestone to the next.
            starts = [0, *given.get("milestones", ())]
            spans = [
                replace(span.after(a), own=b, own_start=span.start) for a, b in pairwise(starts)
            ]
            spans += [span.after(starts[-1])] * len(given["schedulers"])
            parts = zip(given["schedulers"], spans, strict=False)
            given["schedulers"] = [part.instance(optimizer, own) for part, own in parts]
        given = {key: list(x) if isinstance(x, tuple) else x for key, x in given.items()}
        try:
            made: LRScheduler = self.scheduler(optimizer=optimizer, **given)
        except (ArithmeticError, LookupError, TypeError, ValueError) as error:
            raise ConfigError.at(span.path, f"{self.name} refuses its options: {error}") from None
        return made

    @property
    def stated_length(self) -> Any:
        return (
            self.steps
            if "epochs" in self.arguments and self.share is None
            else super().stated_length
        )

    def _own_length(self) -> Length | None:
        """A scheduler's own argument `steps` or `share` does not end its curve."""
        taken = (key for key in ("steps", "share") if key in self.arguments)
        return None if any(getattr(self, key) is not None for key in taken) else self.stated_length

    def curve(self, span: Span, lr: float) -> Curve:
        if self.scheduler is ReduceLROnPlateau:
            return lambda tick: Point(lr)
        replay = _Replay(self, span, lr)
        if "T_max" in self.arguments and self.__dict__["T_max"] is None:  # Or it would climb again.
            last = math.ceil(span.length)
            return lambda tick: replay(min(tick, last))
        return replay


class _Replay:
    """Steps a scheduler on a dummy optimizer. Most compute each rate from the one before."""

    def __init__(self, schedule: TorchSchedule, span: Span, lr: float) -> None:
        self._schedule, self._span, self._lr = schedule, span, lr
        self._recent: dict[int, Point] = {}
        self._rewind()

    def _rewind(self) -> None:
        self._optimizer = _DummyOptimizer(self._lr)
        self._scheduler, self._tick = self._schedule.instance(self._optimizer, self._span), 0
        self._optimizer.step()

    def __call__(self, tick: int) -> Point:
        # OneCycleLR raises past its end, where ours hold their last rate.
        tick = min(tick, (getattr(self._scheduler, "total_steps", None) or sys.maxsize) - 1)
        if tick not in self._recent:
            if tick < self._tick:
                self._rewind()
            try:
                for _ in range(tick - self._tick):
                    self._scheduler.step()
            except BaseException:
                self._tick = sys.maxsize
                raise
            group, self._tick = self._optimizer.param_groups[0], tick
            self._recent = dict(list(self._recent.items())[-3:])
            self._recent[tick] = Point(float(group["lr"]), group["momentum"])
        return self._recent[tick]


class _DummyOptimizer(torch.optim.Optimizer):
    def __init__(self, lr: float) -> None:
        self.defaults = {"lr": lr, "momentum": None}
        self.param_groups = [{"params": [], **self.defaults}]

    def step(self, closure: Any = None) -> Any:
        """Does nothing, and so runs none of the user's optimizer hooks."""


def _plain_type(hint: Any, nested: Any) -> Any:
    """A signature's type as one that a recipe can hold."""
    origin, args = typing.get_origin(hint), typing.get_args(hint)
    if origin in (typing.Union, UnionType):
        return typing.Union[tuple(_plain_type(arg, nested) for arg in args)]  # noqa: UP007
    if abc.Callable in (origin, hint):
        return _FUNCTION
    if origin in (list, abc.Sequence, abc.Iterable) and args:
        return tuple[_plain_type(args[0], nested), ...]  # type: ignore[misc]
    if hint is LRScheduler:
        return nested
    return hint if hint in (int, float, bool, str, type(None)) or origin is typing.Literal else Any


class _Unhidden:
    """Keeps an attribute of ours in sight beside an argument of its name, such as `curve`."""

    def __init__(self, attribute: Any) -> None:
        self._attribute = attribute

    def __get__(self, schedule: Any, model: Any) -> Any:
        is_method = inspect.isfunction(self._attribute)
        return self._attribute.__get__(schedule, model) if is_method else self._attribute

    def __set__(self, schedule: Any, value: Any) -> None:
        raise AttributeError("a schedule is frozen")


def model_for(kind: type[LRScheduler], nested: Any) -> type[TorchSchedule]:
    """A schedule whose options are the arguments of a scheduler class.

    `nested` is the annotation for an argument that is itself a scheduler.
    """
    try:
        hints = typing.get_type_hints(kind.__init__, localns=vars(typing) | vars(abc))
    except (NameError, TypeError):
        hints = {}
    fields: dict[str, Any] = {}
    for name, argument in list(inspect.signature(kind).parameters.items()):
        variadic = argument.kind in (argument.VAR_POSITIONAL, argument.VAR_KEYWORD)
        if name not in _NOT_OPTIONS and not variadic:
            hint = _plain_type(hints.get(name, Any), nested)
            default = ... if argument.default is argument.empty else argument.default
            if name == "T_max":
                hint, default = hint | None, None
            fields[name] = hint, Field(default, description=f"As for {kind.__name__}.")
    summary = (inspect.getdoc(kind) or kind.__name__).partition("\n\n")[0]
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # An argument such as `factor` hides a method of ours.
        model = create_model(kind.__name__, __base__=TorchSchedule, __doc__=summary, **fields)
    model.name, model.scheduler, model.arguments = kind.__name__, kind, tuple(fields)
    for name in fields.keys() & _OURS:
        setattr(model, name, _Unhidden(vars(model).get(name) or getattr(TorchSchedule, name)))
    return model
