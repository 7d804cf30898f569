"""Advances an optimizer's groups along their schedules. All progress is kept in the groups."""

import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from torch import Tensor

from downslope.errors import CheckpointError, ConfigError, Path
from downslope.schedules.base import Schedule
from downslope.schedules.bound import BASE, STEP, BoundSchedule, write
from downslope.schedules.lengths import RunLength
from downslope.validation import brief, is_number, plain

Group = dict[str, Any]
GroupUpdates = list[tuple[Group, dict[str, Any]]]
OWN_RATE = "sets its own rate under relative_step; set that to false and give an lr"
_SCHEDULE_ID, _SCHEDULED_LR = "schedule_id", "schedule_lr"


def is_progress(key: object) -> bool:
    """Whether a group's key is one that schedules keep."""
    return isinstance(key, str) and key.startswith(("schedule_", "plateau_"))


def has_schedule(group: Mapping[str, Any]) -> bool:
    """Whether a schedule of ours sets the group's rate."""
    return _SCHEDULE_ID in group


def apply(updates: GroupUpdates) -> None:
    """Make the changes that a `Scheduler` has worked out. This cannot fail."""
    for group, changes in updates:
        write(group, changes)
        if _SCHEDULE_ID in group:
            group[_SCHEDULED_LR] = float(group["lr"])


class Scheduler:
    """The schedules of one optimizer. A group's `lr` is always that of its next step."""

    def __init__(self, run: RunLength) -> None:
        self._run = run
        self._schedules: list[BoundSchedule] = []

    def _scheduled(self, groups: Sequence[Group]) -> Iterator[tuple[Group, BoundSchedule]]:
        return (
            (group, self._schedules[group[_SCHEDULE_ID]])
            for group in groups
            if _SCHEDULE_ID in group
        )

    def schedule_of(self, group: Group) -> Schedule | None:
        """The schedule that a group is on."""
        return next((bound.schedule for _, bound in self._scheduled([group])), None)

    @staticmethod
    def _update(group: Group, bound: BoundSchedule, progress: Mapping[str, Any]) -> dict[str, Any]:
        return {**progress, **bound.changes(group, {**group, **progress})}

    def cycles_momentum(self, group: Group) -> bool:
        """Whether the rate's schedule, ours or one of torch's, sets the momentum too."""
        cycles = (bound.point(it).momentum is not None for it, bound in self._scheduled([group]))
        return "max_momentum" in group or any(cycles)

    def attach(self, group: Group, schedule: Schedule, path: Path, others: Sequence[Group]) -> None:
        """Put a new group on a schedule, as far along as the `others` are."""
        if group["lr"] is None:
            raise ConfigError.at(path, f"{group['type']} {OWN_RATE}")
        known = [bound.schedule for bound in self._schedules]
        if schedule not in known:
            self._schedules.append(BoundSchedule(schedule, self._run, path))
        index = group[_SCHEDULE_ID] = [*known, schedule].index(schedule)
        bound = self._schedules[index]
        progress = bound.start(float(group[BASE if BASE in group else "lr"]))
        progress[STEP] = max((other.get(STEP, 0) for other in others), default=0)
        for other in (other for other in others if other.get(_SCHEDULE_ID) == index):
            progress.update({key: other[key] for key in progress if key != BASE})
        if isinstance(rate := group["lr"], Tensor):  # Groups may share one, but not their rates.
            group["lr"] = rate.detach().clone()
        apply([(group, self._update(group, bound, progress))])
        self.before_step([group])  # Some of torch's schedulers only fail once they move.

    def before_step(self, groups: Sequence[Group]) -> GroupUpdates:
        """Check that nothing else has set the rates. Returns what changes after the step."""
        for at, group in enumerate(groups):
            if _SCHEDULE_ID in group and plain(group["lr"]) != group[_SCHEDULED_LR]:
                raise ConfigError.at(
                    ("param_groups", at, "lr"),
                    f"is {brief(group['lr'])}, but the recipe's schedule set "
                    f"{group[_SCHEDULED_LR]}. Remove the outside scheduler, or pass "
                    f"optimizer.scheduler in its place. To change the rate yourself, set {BASE}",
                )
        scheduled = list(self._scheduled(groups))
        now = [(group, self._update(group, bound, {})) for group, bound in scheduled]
        later = [(g, self._update(g, bound, {STEP: g[STEP] + 1})) for g, bound in scheduled]
        apply(now)  # This matters only if the base rate was edited.
        return later

    def observed(self, groups: Sequence[Group], metric: float) -> GroupUpdates:
        """The updates that a metric brings."""
        return [
            (group, self._update(group, bound, bound.observed(group, metric)))
            for group, bound in self._scheduled(groups)
        ]

    def restarted(self, groups: Sequence[Group]) -> GroupUpdates:
        """The updates back to the first step."""
        return [
            (group, self._update(group, bound, bound.start(group[BASE])))
            for group, bound in self._scheduled(groups)
        ]

    def resume(self, group: Group, saved: Mapping[str, Any], steps: int) -> None:
        """Put a restored copy of a group where its checkpoint was.

        A checkpoint from without a schedule is taken to be `steps` along.
        """
        if _SCHEDULE_ID not in group:
            return
        bound = self._schedules[group[_SCHEDULE_ID]]
        progress = bound.start(plain(saved.get(BASE, saved.get("lr", group[BASE]))))
        progress[STEP] = steps
        for key, start in progress.items():
            value = progress[key] = plain(saved.get(key, start))
            is_count = type(start) is int and key != BASE
            fits = is_number(value) and (isinstance(value, int) or not is_count)
            if key == "plateau_best" and fits and math.isinf(value):
                progress[key] = start  # Nothing was observed yet, and the mode may have changed.
            elif not fits or not (0 <= value < math.inf or key == "plateau_best"):
                message = f"the checkpoint has {brief(value)} for {key!r}. Use another checkpoint"
                raise CheckpointError(message)
        group.update(progress)
        self.refresh(group)

    def refresh(self, group: Group) -> None:
        """Give a restored copy of a group the values that its progress stands for."""
        for _, bound in self._scheduled([group]):
            group.update(self._update(group, bound, {}))
