"""One schedule after another."""

import math
from bisect import bisect_right
from dataclasses import replace
from typing import Annotated, Self

from pydantic import Field, model_validator

from downslope.errors import ConfigError
from downslope.schedules.base import Curve, Point, Schedule
from downslope.schedules.lengths import Span
from downslope.schedules.registry import NestedSchedule, register_schedule


@register_schedule
class Sequence(Schedule):
    """Runs schedules one after another. Each starts at its own step 0, from the group's `lr`."""

    name = "sequence"
    phases: Annotated[tuple[NestedSchedule, ...], Field(min_length=1)]
    """The schedules to run. All but the last need a length."""

    @model_validator(mode="after")
    def _phases_end(self) -> Self:
        for at, phase in enumerate(self.phases[:-1]):
            if phase.stated_length is None:
                raise ConfigError.at(("phases", at), "never ends; give it steps, epochs or share")
        return self

    def curve(self, span: Span, lr: float) -> Curve:
        starts, curves, start = [], [], 0
        for at, phase in enumerate(self.phases):
            rest = replace(span.after(start), path=(*span.path, "phases", at))
            if phase.stated_length is None and span.own is not None:
                phase = phase.model_copy(update={"steps": rest.length and max(1, rest.length)})
            starts.append(start)
            curves.append(phase.whole_curve(rest, lr))
            curves[-1](0)  # So that a length that is missing shows now, not when the phase starts.
            start += math.ceil(span.ticks(phase.stated_length or 0))

        def curve(tick: int) -> Point:
            at = bisect_right(starts, tick) - 1
            return curves[at](tick - starts[at])

        return curve
