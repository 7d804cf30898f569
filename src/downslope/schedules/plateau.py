"""Lowers the rate when a metric stops improving. It multiplies any schedule."""

import math
from collections.abc import Mapping
from typing import Annotated, Any, Literal

from pydantic import Field

from downslope.algorithms.options import Count, NonNegative
from downslope.validation import Block


class Plateau(Block):
    """Reduce on plateau, by the same test as torch's ReduceLROnPlateau."""

    mode: Literal["min", "max"] = "min"
    """Whether a lower or a higher metric is better."""
    factor: Annotated[float, Field(ge=0, lt=1)] = 0.1
    """Each reduction multiplies the learning rate by this."""
    patience: Count = 10
    """How many evaluations without improvement to tolerate. The next one triggers a reduction."""
    threshold: NonNegative = 1e-4
    """The smallest change that counts as an improvement."""
    threshold_mode: Literal["rel", "abs"] = "rel"
    """Whether `threshold` is relative to the best value, or absolute."""
    cooldown: Count = 0
    """How many evaluations to wait after a reduction before `patience` counts again."""
    min_lr: NonNegative = 0.0
    """Reductions stop at this learning rate."""
    eps: NonNegative = 0.0
    """Skip a reduction that would change the group's base learning rate by no more than this."""
    max_reductions: Count | None = None
    """The maximum number of reductions in a run."""
    metric: str | None = None
    """The name of the metric that a trainer watches. In your own loop, pass the metric's value to
    `observe`."""

    def start(self) -> dict[str, float]:
        """The plain values that it keeps, before any observation."""
        best = math.inf if self.mode == "min" else -math.inf
        return {"plateau_best": best, "plateau_waited": 0, "plateau_cooling": 0, "plateau_cuts": 0}

    def _is_gain(self, metric: float, best: float) -> bool:
        sign = -1 if self.mode == "min" else 1
        margin = sign * self.threshold
        bar = best * (1 + margin) if self.threshold_mode == "rel" else best + margin
        return sign * metric > sign * (best if math.isinf(best) else bar)

    def observed(self, kept: Mapping[str, Any], metric: float) -> dict[str, float]:
        """The kept values after one more observation. NaN counts as no gain."""
        best, waited, cooling, cuts = (kept[key] for key in self.start())
        best, waited = (metric, 0) if self._is_gain(metric, best) else (best, waited + 1)
        if cooling:
            cooling, waited = cooling - 1, 0
        if waited > self.patience:
            cooling, waited = self.cooldown, 0
            now, lower = (self.lowered(kept["initial_lr"], n) for n in (cuts, cuts + 1))
            negligible = self.eps and now - lower <= self.eps
            cuts += not negligible and (self.max_reductions is None or cuts < self.max_reductions)
        return dict(zip(self.start(), (best, waited, cooling, cuts), strict=True))

    def lowered(self, rate: float, cuts: int) -> float:
        """A scheduled rate after so many reductions."""
        return max(rate * self.factor**cuts, min(rate, self.min_lr))
