"""The built-in schedules. Most give a share of each group's own rate."""

import math
import warnings
from typing import Annotated, Literal, Self

from pydantic import Field, model_validator

from downslope.algorithms.options import Beta, NonNegative, Positive
from downslope.errors import ConfigError
from downslope.schedules.base import Curve, Point, Schedule, Share
from downslope.schedules.lengths import Length, Span
from downslope.schedules.registry import register_schedule

Gamma = Annotated[
    float, Field(ge=0, le=1, description="The factor by which the learning rate is multiplied.")
]
_LIKELY_A_RATE = 1e-3
"""An `end` below this is more likely a rate than a share of one."""


def _progress(tick: float, length: float) -> float:
    """Even with no length it starts at 0, since a warmup may be heading for that start."""
    return min(1.0, tick / length) if length > 0 else float(tick > 0)


def half_cosine(start: float, end: float, progress: float) -> float:
    """From `start` to `end` as `progress` goes from 0 to 1."""
    return end + (start - end) * (1 + math.cos(math.pi * progress)) / 2


def _period(span: Span, length: Length, key: str) -> float:
    if (ticks := span.ticks(length)) < 1e-6:
        raise ConfigError.at((*span.path, key), f"got {length!r}; expected a length above 0")
    return ticks


def restart_progress(tick: float, period: float, growth: float) -> float:
    """The share that is done of the current cycle, where each is `growth` times the last."""
    if growth == 1:
        return tick % period / period
    cycle = max(0, math.floor(math.log1p(tick / period * (growth - 1)) / math.log(growth)) - 1)
    # The logarithm can be off by one at a restart, so the last cycles are counted off.
    tick -= period * (growth**cycle - 1) / (growth - 1)
    period *= growth**cycle
    while tick >= period:
        tick, period = tick - period, period * growth
    return tick / period


class Falling(Schedule):
    """A schedule that can be given a floor."""

    min_lr: NonNegative = 0.0
    """The learning rate to decay to. `lr_scale` and `layer_decay` multiply it. A group that starts
    lower keeps its rate."""

    def curve(self, span: Span, lr: float) -> Curve:
        floor = min(self.min_lr, lr)
        return lambda tick: Point(max(floor, lr * self.factor(tick, span)))


def min_lr_of(schedule: Schedule) -> float:
    """A schedule's floor, which a plateau must not take the rate below."""
    return schedule.min_lr if isinstance(schedule, Falling) else 0.0


class Ending(Falling):
    """A schedule that reaches its last rate at the end of its length."""

    end: NonNegative = 0.0
    """The final learning rate, as a fraction of `lr`. For an absolute value, use `min_lr`."""

    @model_validator(mode="after")
    def _has_one_end(self) -> Self:
        if self.end and self.min_lr:
            raise ConfigError.at("min_lr", "sets the final rate, and so does end; keep one")
        if 0 < self.end < _LIKELY_A_RATE:
            warnings.warn(
                f"{self.name}'s end is a fraction, so it ends at {self.end:g} times the rate. To "
                f"end at {self.end:g} itself, use min_lr instead, or 'to' in option_schedules",
                stacklevel=2,
            )
        return self

    def curve(self, span: Span, lr: float) -> Curve:
        if not (self.min_lr and lr):
            return super().curve(span, lr)
        return Falling.curve(self.model_copy(update={"end": min(1, self.min_lr / lr)}), span, lr)


@register_schedule
class Constant(Schedule):
    """A constant learning rate. Use it for just a warmup or a plateau, or in a `sequence`."""

    name = "constant"
    scale: NonNegative = 1.0
    """The multiplier of the learning rate."""

    def factor(self, tick: int, span: Span) -> float:
        return self.scale


@register_schedule
class Linear(Ending):
    """A linear change from `start` to `end`."""

    name = "linear"
    start: NonNegative = 1.0
    """The initial learning rate, as a fraction of `lr`."""

    def factor(self, tick: int, span: Span) -> float:
        done = _progress(tick, span.length)
        return self.start * (1 - done) + self.end * done


@register_schedule
class Cosine(Ending):
    """Cosine decay to `end` or `min_lr`, with optional restarts."""

    name = "cosine"
    period: Length | None = None
    """Restart the cosine after this long. By default, there are no restarts."""
    growth: Annotated[float, Field(ge=1, le=1000)] = 1.0
    """Each cycle is this many times as long as the last."""

    def factor(self, tick: int, span: Span) -> float:
        if self.period is not None:
            done = restart_progress(tick, _period(span, self.period, "period"), self.growth)
        elif self.growth != 1:
            raise ConfigError.at((*span.path, "growth"), "needs a period; set one, or remove it")
        else:
            done = _progress(tick, span.length)
        return half_cosine(1, self.end, done)


@register_schedule
class Polynomial(Ending):
    """Polynomial decay to `end` or `min_lr`, following (1 - progress) ** power."""

    name = "polynomial"
    power: Positive = 1.0
    """The exponent."""

    def factor(self, tick: int, span: Span) -> float:
        return self.end + (1 - self.end) * math.pow(1 - _progress(tick, span.length), self.power)


@register_schedule
class Exponential(Falling):
    """Smooth exponential decay, by a factor of `gamma` per `period`."""

    name = "exponential"
    gamma: Gamma
    period: Length = 1
    """How long the learning rate takes to decay by a factor of `gamma`."""

    def factor(self, tick: int, span: Span) -> float:
        return math.pow(self.gamma, tick / _period(span, self.period, "period"))


@register_schedule
class Step(Falling):
    """Multiplies the learning rate by `gamma` after each `period`."""

    name = "step"
    period: Length
    """How often to multiply the learning rate by `gamma`."""
    gamma: Gamma = 0.1

    def factor(self, tick: int, span: Span) -> float:
        return math.pow(self.gamma, tick // _period(span, self.period, "period"))


@register_schedule
class MultiStep(Falling):
    """Multiplies the learning rate by `gamma` at each milestone."""

    name = "multi_step"
    milestones: tuple[Length, ...]
    """When to multiply the learning rate by `gamma`."""
    gamma: Gamma = 0.1

    def factor(self, tick: int, span: Span) -> float:
        return math.pow(self.gamma, sum([tick >= span.ticks(at) for at in self.milestones]))


@register_schedule
class InverseSqrt(Falling):
    """Decays as sqrt(timescale / (timescale + t)). It needs no `total_steps`."""

    name = "inverse_sqrt"
    timescale: Length | None = None
    """By default, the length of the warmup, as in the original Transformer. Without a warmup,
    10,000."""

    def factor(self, tick: int, span: Span) -> float:
        warmup = self.warmup and self.warmup.stated_length
        scale = (warmup and span.ticks(warmup)) or 10_000
        if self.timescale is not None:
            scale = _period(span, self.timescale, "timescale")
        return math.sqrt(scale / (scale + tick))


@register_schedule
class WarmupStableDecay(Ending):
    """Warmup, stable, decay: constant after the `warmup`, then a final decay to `end`."""

    name = "wsd"
    decay: Length = "10%"
    """The length of the final decay phase."""
    shape: Literal["linear", "cosine", "sqrt"] = "linear"
    """The shape of the decay. `sqrt` is 1 - sqrt(progress)."""

    def factor(self, tick: int, span: Span) -> float:
        decay = min(span.ticks(self.decay), span.length)
        if tick < span.length - decay:
            return 1.0
        done = _progress(tick - (span.length - decay), decay)
        if self.shape == "cosine":
            return half_cosine(1, self.end, done)
        return self.end + (1 - self.end) * (1 - (math.sqrt(done) if self.shape == "sqrt" else done))


@register_schedule
class OneCycle(Falling):
    """Cosine rise to a peak, then cosine decay to far below the start, as in torch's OneCycleLR."""

    name = "one_cycle"
    peak: NonNegative | None = None
    """The peak learning rate. By default, the group's `lr`."""
    rise: Share = 0.3
    """The fraction of the schedule spent rising."""
    start_divisor: Positive = 25.0
    """The initial learning rate is the peak divided by this."""
    end_divisor: Positive = 1e4
    """The final learning rate is the initial one divided by this."""
    momentum: tuple[Beta, Beta] | None = None
    """Also cycle the momentum or beta1. Give its value at the peak, and its value at the start and
    end."""

    @model_validator(mode="after")
    def _has_one_end(self) -> Self:
        if self.min_lr and "end_divisor" in self.model_fields_set:
            raise ConfigError.at("min_lr", "sets the final rate, and so does end_divisor; keep one")
        return self

    def curve(self, span: Span, lr: float) -> Curve:
        peak = lr if self.peak is None else self.peak
        first, (low, high) = peak / self.start_divisor, self.momentum or (0, 0)
        top, last = self.rise * span.length - 1, span.length - 1
        final = min(self.min_lr, peak) or first / self.end_divisor

        def curve(tick: int) -> Point:
            if tick <= max(0, top):
                done = _progress(tick, top)
                rate, momentum = half_cosine(first, peak, done), half_cosine(high, low, done)
            else:
                done = _progress(tick - top, last - top)
                rate, momentum = half_cosine(peak, final, done), half_cosine(low, high, done)
            return Point(rate, momentum if self.momentum else None)

        return curve
