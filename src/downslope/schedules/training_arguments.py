"""The schedules of transformers' Trainer and of axolotl, which count a warmup in whole steps."""

import math
from typing import ClassVar, Literal, Self

from pydantic import model_validator

from downslope.algorithms.options import Beta, Count, NonNegative, Positive
from downslope.errors import ConfigError
from downslope.schedules.base import Curve, Point, Schedule, Share
from downslope.schedules.lengths import Span
from downslope.schedules.native import OneCycle, half_cosine
from downslope.schedules.registry import register_schedule

Shape = Literal[
    "constant",
    "constant_with_warmup",
    "linear",
    "cosine",
    "cosine_with_restarts",
    "cosine_with_min_lr",
    "cosine_warmup_with_min_lr",
    "polynomial",
    "inverse_sqrt",
    "warmup_stable_decay",
]
Ramp = Literal["linear", "cosine", "1-sqrt"]


def _fall(ramp: Ramp, done: float, cycles: float = 0.5) -> float:
    if ramp == "cosine":
        return half_cosine(1, 0, 2 * cycles * done)
    return 1 - (done if ramp == "linear" else math.sqrt(done))


@register_schedule
class Transformers(Schedule):
    """Trainer's schedules, step for step. Files of training arguments convert to this."""

    name = "transformers"
    uses: ClassVar[dict[str, tuple[str, ...]]] = {
        "constant": (),
        "constant_with_warmup": (),
        "linear": (),
        "cosine": ("num_cycles", "min_lr_rate"),
        "cosine_with_restarts": ("num_cycles",),
        "cosine_with_min_lr": ("num_cycles", "min_lr_rate"),
        "cosine_warmup_with_min_lr": ("num_cycles", "min_lr_rate", "warmup_lr_rate"),
        "polynomial": ("power", "min_lr_rate"),
        "inverse_sqrt": ("timescale",),
        "warmup_stable_decay": (
            *("num_stable_steps", "num_decay_steps", "stable_third"),
            *("warmup_type", "decay_type", "num_cycles", "min_lr_rate"),
        ),
    }
    """The options of each shape."""

    shape: Shape = "linear"
    """Trainer's `lr_scheduler_type`."""
    warmup_steps: NonNegative = 0
    """The warmup's steps. A number below 1 is a share of the run, rounded up."""
    num_cycles: NonNegative | None = None
    """The waves of a cosine: by default a half, or one with restarts."""
    min_lr_rate: Share = 0.0
    """The final learning rate, as a fraction of `lr`."""
    power: Positive = 1.0
    """The power of `polynomial`."""
    timescale: Positive | None = None
    """For `inverse_sqrt`: by default the warmup's steps, or else 10,000."""
    warmup_lr_rate: Share | None = None
    """For `cosine_warmup_with_min_lr`: the first step's share of the rate."""
    num_stable_steps: Count | None = None
    """For `warmup_stable_decay`: by default, what the warmup and the decay leave."""
    num_decay_steps: Count | None = None
    """For `warmup_stable_decay`: the steps of the decay."""
    stable_third: bool = False
    """As in LLaMA-Factory, those two default to a third and two thirds of the rest."""
    warmup_type: Ramp = "linear"
    """How `warmup_stable_decay` rises."""
    decay_type: Ramp = "cosine"
    """How `warmup_stable_decay` falls."""

    @model_validator(mode="after")
    def _suits_the_shape(self) -> Self:
        unused = set().union(*self.uses.values()) - set(self.uses[self.shape])
        for key in sorted(unused & self.model_fields_set):
            shapes = " or ".join(shape for shape in self.uses if key in self.uses[shape])
            raise ConfigError.at(key, f"needs the shape {shapes}; change that, or leave this out")
        has_decay = self.stable_third or self.num_decay_steps is not None
        if self.shape == "warmup_stable_decay" and not has_decay:
            raise ConfigError.at("num_decay_steps", "is missing; give the steps of the decay")
        return self

    def _warmup(self, span: Span) -> int:
        steps = self.warmup_steps
        return math.ceil(math.ceil(span.length) * steps) if 0 < steps < 1 else int(steps)

    def _floored(self, share: float) -> float:
        return self.min_lr_rate + (1 - self.min_lr_rate) * share

    def _rise(self, tick: int, warmup: int) -> float:
        if self.shape == "warmup_stable_decay":
            return self._floored(_fall(self.warmup_type, 1 - tick / warmup))
        if self.shape != "cosine_warmup_with_min_lr":
            return tick / warmup
        if (first := self.warmup_lr_rate) is None:
            return (tick + 1) / warmup
        return first + (1 - first) * tick / max(1, warmup - 1)

    def _after_warmup(self, tick: int, length: int) -> float:
        """The share of the rate, `tick` steps into the `length` that the warmup leaves."""
        cycles = self.num_cycles
        if cycles is None:
            cycles = 1 if self.shape == "cosine_with_restarts" else 0.5
        if self.shape == "warmup_stable_decay":
            stable, decay = self.num_stable_steps, self.num_decay_steps
            decay = length - length // 3 if decay is None else decay
            if stable is None:
                stable = length // 3 if self.stable_third else length - decay
            if not stable <= tick < stable + decay:
                return 1.0 if tick < stable else self.min_lr_rate
            return self._floored(_fall(self.decay_type, (tick - stable) / decay, cycles))
        done = min(1, (tick + (self.shape == "cosine_warmup_with_min_lr")) / max(1, length))
        if self.shape in ("linear", "polynomial"):
            return self._floored(math.pow(1 - done, self.power))
        if self.shape == "cosine_with_restarts":
            return _fall("cosine", cycles * done % 1) if done < 1 else 0.0
        return self._floored(_fall("cosine", done, cycles))

    def factor(self, tick: int, span: Span) -> float:
        if self.shape == "constant":
            return 1.0
        if tick < (warmup := self._warmup(span)):
            return self._rise(tick, warmup)
        if self.shape == "constant_with_warmup":
            return 1.0
        if self.shape == "inverse_sqrt":
            scale = self.timescale or warmup or 10_000
            return math.sqrt(scale / (scale + tick - warmup))
        return self._after_warmup(tick - warmup, math.ceil(span.length) - warmup)


@register_schedule
class Axolotl(Transformers):
    """Trainer's schedules with axolotl's warmup and additions. Its files convert to this."""

    name = "axolotl"
    uses: ClassVar[dict[str, tuple[str, ...]]] = Transformers.uses | {
        "cosine": (*Transformers.uses["cosine"], "lr_quadratic_warmup", "cosine_constant_lr_ratio"),
        "rex": ("min_lr_rate",),
        "one_cycle": ("pct_start", "div_factor", "final_div_factor", "momentum"),
    }

    shape: Shape | Literal["rex", "one_cycle"] = "cosine"  # type: ignore[assignment]
    """axolotl's `lr_scheduler`."""
    warmup_ratio: Share | None = None
    """The warmup's share of the run, rounded down. With neither this nor `warmup_steps`, it is 3%
    and at most 100 steps. A warmup of one step takes two."""
    schedule_free_warmup: bool = False
    """Also rise over the warmup's steps as a schedule-free optimizer does by itself."""
    lr_quadratic_warmup: bool = False
    """The warmup of `cosine` is a parabola."""
    cosine_constant_lr_ratio: Share | None = None
    """The share of the run at which `cosine` reaches its end, and stays."""
    pct_start: Share | None = None
    """The share of `one_cycle` spent rising. By default, the warmup's."""
    div_factor: Positive = 25.0
    """`one_cycle` starts at the rate divided by this."""
    final_div_factor: Positive = 1e4
    """`one_cycle` ends at its first rate divided by this."""
    momentum: tuple[Beta, Beta] | None = None
    """For `one_cycle`: the momentum or first beta at the peak, and at both ends."""

    def _warmup(self, span: Span) -> int:
        if "warmup_steps" in self.model_fields_set:
            return 2 if self.warmup_steps == 1 else super()._warmup(span)
        if self.warmup_ratio is None:
            steps = min(int(0.03 * math.ceil(span.length)), 100)
        else:
            steps = int(self.warmup_ratio * math.ceil(span.length))
        return 2 if steps == 1 else steps

    def _rise(self, tick: int, warmup: int) -> float:
        return math.pow(super()._rise(tick, warmup), 2 if self.lr_quadratic_warmup else 1)

    def _after_warmup(self, tick: int, length: int) -> float:
        if self.shape != "rex":
            return super()._after_warmup(tick, length)
        left = max(0, length - tick) / max(1, length)
        return self._floored(left / (0.1 + 0.9 * left))

    def factor(self, tick: int, span: Span) -> float:
        share = super().factor(tick + (self.shape == "rex"), span)  # REX counts from 1.
        if self.cosine_constant_lr_ratio and tick >= (warmup := self._warmup(span)):
            end = int(math.ceil(span.length) * self.cosine_constant_lr_ratio)
            share = self._after_warmup(tick - warmup, end - warmup)
        if self.schedule_free_warmup:
            share *= min(1, (tick + 1) / max(1, self._warmup(span)))
        return share

    def curve(self, span: Span, lr: float) -> Curve:
        if self.shape != "one_cycle":
            return lambda tick: Point(lr * self.factor(tick, span))
        rise = self.pct_start
        if rise is None:
            rise = min(1, self._warmup(span) / max(1, span.length))
        skipped = int(rise == 0)  # Without a rise, torch's peak lies one step before the start.
        cycle = OneCycle(
            rise=rise or 1 / (span.length + 1),
            start_divisor=self.div_factor,
            end_divisor=self.final_div_factor,
            momentum=self.momentum,
        ).curve(span.after(-skipped), lr)
        return lambda tick: cycle(tick + skipped)
