"""A schedule bound to a run's length, and the group keys that hold its position."""

import math
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from torch import Tensor

from downslope.errors import ConfigError, Path, warn_at
from downslope.schedules.base import Curve, Point, Schedule, warmup_of
from downslope.schedules.lengths import RunLength, Span
from downslope.schedules.native import min_lr_of
from downslope.validation import brief, is_number, plain

INITIAL_LR = "initial_lr"
"""A group's base rate, under torch's name for it."""
STEP = "schedule_step"
"""The steps that a group's schedules have taken."""
LR_SCALE = "lr_scale"
"""A torch-style group's own multiplier on its schedule."""
RULE_SCALE = "schedule_share"
"""What rules and layer decay have multiplied into a group's base rate, if anything. The schedule
works from the rate without it, so that the rates it states, such as `min_lr`, are scaled too."""


def initial_key(option: str) -> str:
    """Where a group keeps the value that an option's schedule works from, as torch does for lr."""
    return f"initial_{option}"


def initial_value(group: Mapping[str, Any], option: str, default: Any = None) -> Any:
    """A group's option before any schedule moved it."""
    return plain(group.get(initial_key(option), group.get(option, default)))


class BoundSchedule:
    """Gives the rate and momentum of any step, for any base rate."""

    def __init__(self, schedule: Schedule, run: RunLength, path: Path) -> None:
        self.schedule, self.span = schedule, Span(run, schedule.interval, path)
        self.plateau = schedule.reductions()
        self._clock = self.span.clock()
        self._curves: dict[float, Curve] = {}

    def __getstate__(self) -> dict[str, Any]:
        return self.__dict__ | {"_curves": {}}

    def warn_of_long_warmup(self) -> None:
        """If the run's length is known, and the run would end before the warmup does."""
        warmup = warmup_of(self.schedule)
        if warmup is None or warmup.stated_length is None:
            return
        with suppress(ConfigError):
            length, total = self.span.ticks(warmup.stated_length), self.span.total
            if length > total:
                message = (
                    f"lasts {length:g} and the run only {total:g}, so the full rate is never "
                    "reached; shorten it, or give it as a share of the run"
                )
                warn_at((*self.span.path, "warmup"), message)

    def start(self, base: float) -> dict[str, Any]:
        """The progress of a group before its first step."""
        return {INITIAL_LR: base, STEP: 0, **(self.plateau.start() if self.plateau else {})}

    def observed(self, progress: Mapping[str, Any], metric: float) -> dict[str, float]:
        """What changes in the progress when a metric is observed."""
        return self.plateau.observed(progress, metric) if self.plateau else {}

    def at(self, base: float, step: int) -> Point:
        """The curve's point at a step, unchecked and before any plateau."""
        if base not in self._curves:
            self._curves[base] = self.schedule.whole_curve(self.span, base)
        try:
            return self._curves[base](self._clock(step))
        except ArithmeticError as error:
            raise ConfigError.at(self.span.path, f"fails at step {step}: {error}") from None

    def point(self, progress: Mapping[str, Any]) -> Point:
        """The point of the step that comes next."""
        base, step = float(progress[INITIAL_LR]), progress[STEP]
        share = progress.get(RULE_SCALE, 1)
        rate, momentum = self.at(base / share if share else base, step)
        rate *= share
        if not -1e-12 * base <= rate < math.inf:
            message = f"gives the rate {rate} at step {step}; expected a number >= 0"
            raise ConfigError.at(self.span.path, message)
        rate = max(0.0, float(rate))
        if self.plateau:
            floor = min(rate, min_lr_of(self.schedule) * share)
            rate = max(floor, self.plateau.lowered(rate, progress["plateau_cuts"]))
        return Point(rate, momentum)

    def changes(self, group: Mapping[str, Any], progress: Mapping[str, Any]) -> dict[str, Any]:
        """What a parameter group must hold for the step that comes next."""
        rate, momentum = self.point(progress)
        if LR_SCALE in group:
            rate *= _scale(group[LR_SCALE])
        if momentum is None:
            return {"lr": rate}
        if "betas" in group:
            return {"lr": rate, "betas": (momentum, *group["betas"][1:])}
        if "momentum" not in group:
            message = (
                "cycles the momentum, but this algorithm has none; remove the schedule's "
                "momentum, or set cycle_momentum: false in a torch scheduler"
            )
            raise ConfigError.at(self.span.path, message)
        return {"lr": rate, "momentum": momentum}


def is_scale(given: Any) -> bool:
    """Whether a value will do as a group's `lr_scale`."""
    scale = plain(given)
    return not isinstance(scale, bool) and is_number(scale) and 0 <= scale < math.inf


def _scale(given: Any) -> float:
    """A torch-style group's own multiplier on its schedule, as timm has it."""
    if not is_scale(given):
        raise ConfigError.at(
            ("param_groups", LR_SCALE), f"got {brief(given)}; expected a number >= 0"
        )
    return float(plain(given))


def write(group: dict[str, Any], changes: Mapping[str, Any]) -> None:
    """Update a group. A tensor rate is filled, so that it stays the user's own."""
    rate = group.get("lr")
    group.update(changes)
    if isinstance(rate, Tensor) and group["lr"] is not None:
        group["lr"] = rate
        rate.detach().fill_(float(changes.get("lr", rate)))
