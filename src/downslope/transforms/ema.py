"""An exponential moving average of the weights.

A parameter without a gradient is not touched, yet its average must go on towards it. So each group
has a clock, the sum of -log(decay) over its updates, and each parameter notes the time up to which
its average is right. What it has missed is made up when it is next stepped or read.
"""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Annotated, Any, ClassVar, Literal

from pydantic import Field

from downslope.ir.graph import Value
from downslope.ir.ops import difference, equal, where
from downslope.ir.slots import Slot
from downslope.ir.tracing import Hyperparameters, State, Transform
from downslope.transforms.stateful import Stateful

AVERAGE, TIME = "ema_weights", "ema_time"
Decay = Annotated[float, Field(gt=0, lt=1)]


def missed_share(now: float, then: float) -> float:
    """How far an average moves towards weights that rest between these times."""
    return -math.expm1(min(0.0, then - now))


@dataclass(frozen=True)
class Average(Transform):
    """Moves the average by `hp.ema_missed` to the old weights, and by `hp.ema_share` to the new."""

    again: bool

    def moved(self, state: State, hp: Hyperparameters, before: Value) -> None:
        if hp.ema_missed is not None and not self.again:
            state.ema_weights += difference(before, state.ema_weights) * hp.ema_missed
        if hp.ema_share is not None:
            way = difference(state.p, before if self.again else state.ema_weights)
            average = state.ema_weights + way * hp.ema_share
            state.ema_weights = where(equal(hp.ema_share, 1.0), state.p, average)


class EMA(Stateful):
    """An exponential moving average of the weights, to evaluate and export with."""

    decay: Decay = 0.9999
    """The decay rate. The average covers about 1 / (1 - decay) updates."""
    warmup: bool = False
    """Warm up the decay: t steps after `start`, it is at most 1 - (1 + t) ** -warmup_power."""
    warmup_power: Annotated[float, Field(gt=0, le=10)] = 2 / 3
    """The speed of `warmup`. The decay reaches 0.999 after 32,000 steps with 2/3, and after 10,000
    with 3/4."""
    start: Annotated[int, Field(ge=0)] = 0
    """Delay the averaging. Up to and including step `start` + 1, the average is a copy of the
    weights."""
    interval: Annotated[int, Field(ge=1)] = 1
    """Update the average once every this many steps. `decay` applies per update."""
    bits: Literal[16, 32] = 32
    """Bits per value of the average, regardless of `state_bits`. 16 uses stochastic rounding."""
    paged: bool = False
    """Apply `paged` to the average, even if the rest of the state is not paged."""

    shorthand = "decay"
    scalars: ClassVar = {TIME: 0.0}
    group_state: ClassVar = {"ema_step": 0, "ema_since": 0, "ema_clock": 0.0}

    def slots(self) -> dict[str, Slot]:
        return {AVERAGE: Slot("weights", bits=self.bits, paged=self.paged)}

    def update_group_state(
        self, group: dict[str, Any], rate: Callable[[int], float], steps_taken: Callable[[], int]
    ) -> None:
        if not group["ema_step"]:  # It may have been turned on in the middle of a run.
            group["ema_step"] = group["ema_since"] = steps_taken()
        group["ema_step"] += 1
        t = group["ema_step"] - max(self.start, group["ema_since"]) - 1
        group["ema_clock_before"], group["ema_share"] = group["ema_clock"], 1.0 if t <= 0 else None
        if t > 0 and not group["ema_step"] % self.interval:
            decay = min(self.decay, 1 - (1 + t) ** -self.warmup_power if self.warmup else 1)
            group["ema_share"] = 1 - decay
            group["ema_clock"] -= math.log(decay)

    def values(self, group: Mapping[str, Any], scalars: dict[str, float]) -> dict[str, Any]:
        missed = missed_share(group["ema_clock_before"], scalars[TIME])
        scalars[TIME] = group["ema_clock"]
        return {"ema_missed": missed or None, "ema_share": group["ema_share"]}

    def transform(self, *, again: bool = False) -> Transform:
        return Average(again)
