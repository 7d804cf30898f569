"""Ludwig's warmup and decay modes, whose lengths are known only when an optimizer is built."""

import math
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from typing import Annotated, Literal

from pydantic import Field

from downslope.algorithms.options import Count, NonNegative, Positive, PositiveCount
from downslope.errors import ConfigError
from downslope.schedules.base import Curve, Point, Schedule, Share
from downslope.schedules.lengths import Span
from downslope.schedules.native import OneCycle, half_cosine, restart_progress
from downslope.schedules.registry import register_schedule

Decay = Literal["linear", "exponential", "cosine", "inverse_sqrt", "polynomial", "wsd", "one_cycle"]
WARMUP_KEYS = ("warmup_fraction", "warmup_evaluations")
DECAY_KEYS = {
    "linear": (),
    "exponential": ("decay_rate", "decay_steps", "staircase"),
    "cosine": ("t_0", "t_mult", "eta_min"),
    "inverse_sqrt": ("inverse_sqrt_warmup_steps",),
    "polynomial": ("polynomial_power", "polynomial_end_lr"),
    "wsd": ("wsd_warmup_fraction", "wsd_stable_fraction", "wsd_decay_fraction"),
    "one_cycle": ("max_lr", "pct_start", "div_factor", "final_div_factor"),
}
"""Each decay's own keys."""

Rates = Callable[[int], float]


@register_schedule
class Ludwig(Schedule):
    """Ludwig's `learning_rate_scheduler`, under its own key names. Ludwig files convert to this."""

    name = "ludwig"
    decay: Decay | None = None
    """How the rate falls after the warmup. `wsd` and `one_cycle` bring their own warmup."""
    warmup_fraction: NonNegative = 0.0
    """The warmup from 0, as a share of the run."""
    warmup_evaluations: NonNegative = 0.0
    """The warmup in evaluation intervals. The longer of the two counts."""
    steps_per_checkpoint: Count = 0
    """The evaluation interval, capped at an epoch and at the run where those are known."""
    checkpoints_per_epoch: Count = 0
    """The interval as evaluations per epoch. Without either key it is one epoch."""
    train_steps: PositiveCount | None = None
    """The run's length in micro-batches, if it ends partway through an accumulated step. It is
    ignored in a run of a different length."""
    decay_rate: Share = 0.96
    """`exponential`: the factor at the start, and again in each `decay_steps`."""
    decay_steps: PositiveCount = 10000
    """`exponential`: how long the rate takes to fall by `decay_rate`."""
    staircase: bool = False
    """`exponential`: round the exponent up."""
    t_0: PositiveCount | None = None
    """`cosine`: the first cycle's length. By default, the evaluation interval."""
    t_mult: Annotated[int, Field(ge=1, le=1000)] = 1
    """`cosine`: each cycle is this many times as long as the last."""
    eta_min: NonNegative = 0.0
    """`cosine`: the rate that each cycle falls to."""
    inverse_sqrt_warmup_steps: PositiveCount = 4000
    """`inverse_sqrt`: the rate is divided by the root of the tick or of this, if it is larger."""
    polynomial_power: NonNegative = 1.0
    """`polynomial`: the power."""
    polynomial_end_lr: NonNegative = 0.0
    """`polynomial`: the share of the rate at the end."""
    wsd_warmup_fraction: Share = 0.1
    """`wsd`: the share of the run spent rising."""
    wsd_stable_fraction: Share = 0.8
    """`wsd`: the share of the run at the full rate."""
    wsd_decay_fraction: Share = 0.1
    """`wsd`: without effect, as in Ludwig. The decay takes the rest of the run."""
    max_lr: NonNegative | None = None
    """`one_cycle`: the highest rate. By default, the group's own."""
    pct_start: Share = 0.3
    """`one_cycle`: the share of the run spent rising."""
    div_factor: Positive = 25.0
    """`one_cycle`: the first rate is the highest divided by this."""
    final_div_factor: Positive = 1e4
    """`one_cycle`: the last rate is the first divided by this."""
    cycle_momentum: bool = True
    """`one_cycle`: take the momentum or first beta from 0.95 to 0.85 and back."""

    @property
    def own_warmup(self) -> bool:
        """Whether the decay ignores the two warmup keys."""
        return self.decay in ("wsd", "one_cycle")

    @property
    def needs_interval(self) -> bool:
        """Whether the curve depends on the evaluation interval."""
        in_warmup = self.warmup_evaluations > 0 and not self.own_warmup
        return in_warmup or (self.decay == "cosine" and self.t_0 is None)

    def _length(self, span: Span) -> float:
        exact = self.train_steps or 0
        return exact if 0 < exact - span.length < span.run.accumulation_steps else span.length

    def _interval(self, span: Span) -> float:
        interval: float = self.steps_per_checkpoint
        if not interval:
            interval = span.per_epoch // (self.checkpoints_per_epoch or 1) or span.per_epoch
        with suppress(ConfigError):
            interval = min(interval, span.per_epoch)
        with suppress(ConfigError):
            interval = min(interval, self._length(span))
        return max(1, interval)

    def _warmup(self, span: Span) -> float:
        return max(
            self.warmup_fraction and self.warmup_fraction * self._length(span),
            self.warmup_evaluations and self.warmup_evaluations * self._interval(span),
        )

    def _decay(self, span: Span, lr: float, warmup: float) -> Rates:
        """The rates after the warmup, by the ticks since its end."""
        if self.decay == "exponential":
            rounded: Callable[[float], float] = math.ceil if self.staircase else float
            return lambda s: lr * math.pow(self.decay_rate, rounded(1 + s / self.decay_steps))
        if self.decay == "cosine":
            period, low, growth = self.t_0 or self._interval(span), self.eta_min, self.t_mult
            return lambda s: half_cosine(lr, low, restart_progress(s, period, growth))
        if self.decay == "inverse_sqrt":
            return lambda s: lr / math.sqrt(max(s, self.inverse_sqrt_warmup_steps))
        if self.decay is None:
            return lambda s: lr
        rest = self._length(span) - warmup
        if self.decay == "linear":
            return lambda s: lr * max(0, rest - s) / max(1, rest)
        end, power = self.polynomial_end_lr, self.polynomial_power
        return lambda s: lr * (end + (1 - end) * math.pow(max(0, 1 - s / max(1, rest)), power))

    def _warmup_stable_decay(self, length: float, lr: float) -> Curve:
        risen = self.wsd_warmup_fraction * length
        held = risen + self.wsd_stable_fraction * length

        def curve(tick: int) -> Point:
            if tick < risen:
                return Point(lr * tick / max(1, risen))
            return Point(half_cosine(lr, 0, min(1, max(0, tick - held) / max(1, length - held))))

        return curve

    def _one_cycle(self, span: Span, lr: float) -> Curve:
        cycle = OneCycle(
            peak=self.max_lr,
            rise=self.pct_start,
            start_divisor=self.div_factor,
            end_divisor=self.final_div_factor,
            momentum=(0.85, 0.95) if self.cycle_momentum else None,
        )
        return cycle.curve(replace(span, own=self._length(span), own_start=span.start), lr)

    def curve(self, span: Span, lr: float) -> Curve:
        if self.decay == "one_cycle":
            return self._one_cycle(span, lr)
        if self.decay == "wsd":
            return self._warmup_stable_decay(self._length(span), lr)
        warmup = self._warmup(span)
        decay, start = self._decay(span, lr, warmup), math.ceil(warmup)
        return lambda t: Point(lr * t / max(1, warmup) if t < start else decay(t - start))
