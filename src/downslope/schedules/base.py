"""What every schedule is made of: a curve, with a length, a warmup and a plateau around it."""

import math
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Annotated, Any, ClassVar, Literal, NamedTuple, Self, get_args

from pydantic import Field, TypeAdapter, field_validator, model_validator

from downslope.errors import ConfigError
from downslope.schedules.lengths import HasLength, Interval, Length, Span
from downslope.schedules.plateau import Plateau
from downslope.validation import TypeMismatch, is_null, validate

Share = Annotated[float, Field(ge=0, le=1)]


class Point(NamedTuple):
    """The rate of one step, and its momentum if the schedule cycles that too."""

    lr: float
    momentum: float | None = None


Curve = Callable[[int], Point]
"""From a tick, counted from 0, to its point."""


class Warmup(HasLength):
    """A multiplier on the first steps."""

    type: Literal["constant", "linear", "exponential"] = "linear"
    """How the learning rate's multiplier rises from `ratio` to 1."""
    ratio: Share | None = None
    """The first step's multiplier. By default, 0 for `linear` and 0.1 for the others."""
    overlap: bool = False
    """Run the main schedule during the warmup. Otherwise it starts when the warmup ends."""

    @model_validator(mode="after")
    def _is_whole(self) -> Self:
        if self.stated_length is None:
            raise ConfigError.at("steps", "is missing; give the warmup steps, epochs or share")
        if self.type == "exponential" and self.ratio == 0:
            raise ConfigError.at("ratio", "got 0, which cannot grow; give a number above 0")
        return self

    def multiplier(self, tick: int, length: float) -> float:
        """The multiplier at a tick, for a warmup of `length` ticks."""
        if tick >= length:
            return 1.0
        ratio = (0.0 if self.type == "linear" else 0.1) if self.ratio is None else self.ratio
        if self.type == "linear":
            return ratio + (1 - ratio) * tick / length
        return ratio if self.type == "constant" else math.pow(ratio, 1 - tick / length)


class Schedule(HasLength):
    """A schedule's options and its maths. A subclass has a `name`, and `factor` or `curve`."""

    name: ClassVar[str]
    """The `type` in recipes."""

    warmup: Warmup | None = None
    """A warmup, which counts toward the schedule's length. Give just a length for a linear warmup
    from 0."""
    plateau: Plateau | None = None
    """Reduce the learning rate when the metric passed to `observe` stops improving."""
    interval: Interval = "step"
    """The schedule's unit of time. With `epoch`, the learning rate changes once per epoch, and
    plain numbers count epochs."""

    @field_validator("warmup", mode="before")
    @classmethod
    def _short_warmup(cls, value: Any) -> Any:
        if is_null(value) or isinstance(value, Mapping | Warmup) or not _takes_warmup(cls):
            return value
        try:
            return validate(Warmup, {"steps": value})
        except ConfigError:
            raise TypeMismatch from None

    @classmethod
    def __get_pydantic_json_schema__(cls, core_schema: Any, handler: Any) -> Any:
        schema = super().__get_pydantic_json_schema__(core_schema, handler)
        options = handler.resolve_ref_schema(schema).get("properties", {})
        if "warmup" in options and _takes_warmup(cls):
            lengths = TypeAdapter(Length).json_schema()["anyOf"]
            forms = options["warmup"]["anyOf"]
            forms[:0] = [length for length in lengths if length not in forms]
        return schema

    def factor(self, tick: int, span: Span) -> float:
        """The share of the group's rate at a tick. `span.length` is the schedule's length."""
        raise NotImplementedError

    def curve(self, span: Span, lr: float) -> Curve:
        """The curve for a group whose rate is `lr`. Override this to set a rate outright."""
        return lambda tick: Point(lr * self.factor(tick, span))

    def reductions(self) -> Plateau | None:
        """What acts on observed metrics."""
        return self.plateau

    def _own_length(self) -> Length | None:
        return self.stated_length

    def whole_curve(self, span: Span, lr: float) -> Curve:
        """The curve with its warmup. After its own length, it stays where it ended."""
        span = replace(span, own=self._own_length(), own_start=span.start)
        warmup, length = warmup_of(self), 0.0
        if warmup is not None and warmup.stated_length is not None:
            length = span.ticks(warmup.stated_length)
            if span.interval == "epoch" and warmup.type == "linear" and warmup.ratio is None:
                warmup = warmup.model_copy(update={"ratio": 1 / (length + 1)})  # Not an epoch at 0.
        delay = 0 if warmup is None or warmup.overlap else math.ceil(length)
        rest = span.after(delay)
        main, last = self.curve(rest, lr), math.inf if span.own is None else math.ceil(rest.length)

        def curve(tick: int) -> Point:
            point = main(int(min(max(0, tick - delay), last)))
            if tick >= length or warmup is None:
                return point
            return point._replace(lr=point.lr * warmup.multiplier(tick, length))

        return curve

    def as_data(self) -> dict[str, Any]:
        """The block as a recipe states it."""
        return {"type": self.name, **super().as_data()}


def _takes_warmup(kind: type[Schedule]) -> bool:
    """False where `warmup` is an argument of a registered scheduler, with a meaning of its own."""
    annotation = kind.model_fields["warmup"].annotation
    return Warmup in (annotation, *get_args(annotation))


def warmup_of(schedule: Schedule) -> Warmup | None:
    """The warmup block around a schedule, if it has one."""
    return schedule.warmup if isinstance(schedule.warmup, Warmup) else None
