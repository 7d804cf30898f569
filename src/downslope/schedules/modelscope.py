"""ModelScope's two stepping strategies that no `interval` can express."""

from dataclasses import replace
from typing import Literal

from downslope.schedules.base import Curve, Schedule
from downslope.schedules.lengths import Span
from downslope.schedules.registry import NestedSchedule, register_schedule


@register_schedule
class ModelScope(Schedule):
    """Advances a schedule when ModelScope would. Some ModelScope files convert to this."""

    name = "modelscope"
    schedule: NestedSchedule
    """The schedule, with its warmup."""
    lr_strategy: Literal["by_step", "no"] = "by_step"
    """With `by_step` and `interval: micro_batch`, the ticks start at the first update, so that
    step n has tick n * accumulation_steps. With `no`, the schedule stays at its first tick."""

    def curve(self, span: Span, lr: float) -> Curve:
        inner = self.schedule.whole_curve(replace(span, path=(*span.path, "schedule")), lr)
        if self.lr_strategy == "no":
            return lambda tick: inner(0)
        first = span.run.accumulation_steps - 1 if span.interval == "micro_batch" else 0
        return lambda tick: inner(max(0, tick - first))
