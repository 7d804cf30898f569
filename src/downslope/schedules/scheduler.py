"""Moves an optimizer's groups along their schedules. All progress is kept in the groups."""

import math
import warnings
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from torch import Tensor

from downslope.errors import CheckpointError, ConfigError, Path
from downslope.schedules.base import Schedule
from downslope.schedules.lengths import RunLength
from downslope.schedules.timeline import BASE, STEP, Timeline, write
from downslope.validation import brief, is_number, plain

Group = dict[str, Any]
Moves = list[tuple[Group, dict[str, Any]]]
OWN_RATE = "sets its own rate under relative_step; set that to false and give an lr"
_WHICH, _WRITTEN = "schedule_id", "schedule_lr"


def is_progress(key: object) -> bool:
    """Whether a group's key is one that schedules keep."""
    return isinstance(key, str) and key.startswith(("schedule_", "plateau_"))


def apply(moves: Moves) -> None:
    """Make the changes that a `Scheduler` has worked out. This cannot fail."""
    for group, changes in moves:
        write(group, changes)
        if _WHICH in group:
            group[_WRITTEN] = float(group["lr"])


class Scheduler:
    """The schedules of one optimizer. A group's `lr` is always that of its next step."""

    def __init__(self, run: RunLength) -> None:
        self._run = run
        self._timelines: list[Timeline] = []

    def _scheduled(self, groups: Sequence[Group]) -> Iterator[tuple[Group, Timeline]]:
        return ((group, self._timelines[group[_WHICH]]) for group in groups if _WHICH in group)

    @staticmethod
    def _move(group: Group, timeline: Timeline, progress: Mapping[str, Any]) -> dict[str, Any]:
        return {**progress, **timeline.changes(group, {**group, **progress})}

    def attach(self, group: Group, schedule: Schedule, path: Path, others: Sequence[Group]) -> None:
        """Put a new group on a schedule, as far along as the `others` are."""
        if group["lr"] is None:
            raise ConfigError.at(path, f"{group['type']} {OWN_RATE}")
        known = [timeline.schedule for timeline in self._timelines]
        if schedule not in known:
            self._timelines.append(Timeline(schedule, self._run, path))
        which = group[_WHICH] = [*known, schedule].index(schedule)
        timeline = self._timelines[which]
        progress = timeline.start(float(group[BASE if BASE in group else "lr"]))
        progress[STEP] = max((other.get(STEP, 0) for other in others), default=0)
        for other in (other for other in others if other.get(_WHICH) == which):
            progress.update({key: other[key] for key in progress if key != BASE})
        if isinstance(rate := group["lr"], Tensor):  # Groups may share one, but not their rates.
            group["lr"] = rate.detach().clone()
        apply([(group, self._move(group, timeline, progress))])
        self.before_step([group])  # Some of torch's schedulers only fail once they move.

    def before_step(self, groups: Sequence[Group]) -> Moves:
        """Check that nothing else has set the rates. Returns the moves for after the step."""
        for at, group in enumerate(groups):
            if _WHICH in group and plain(group["lr"]) != group[_WRITTEN]:
                raise ConfigError.at(
                    ("param_groups", at, "lr"),
                    f"is {brief(group['lr'])}, but the recipe's schedule set {group[_WRITTEN]}. "
                    "Remove the outside scheduler, or pass optimizer.scheduler in its place. "
                    f"To change the rate yourself, set {BASE}",
                )
        scheduled = list(self._scheduled(groups))
        now = [(group, self._move(group, line, {})) for group, line in scheduled]
        later = [(g, self._move(g, line, {STEP: g[STEP] + 1})) for g, line in scheduled]
        apply(now)  # This matters only if the base rate was edited.
        return later

    def observed(self, groups: Sequence[Group], metric: float) -> Moves:
        """The moves that a metric brings."""
        return [
            (group, self._move(group, line, line.observed(group, metric)))
            for group, line in self._scheduled(groups)
        ]

    def restarted(self, groups: Sequence[Group]) -> Moves:
        """The moves back to the first step."""
        return [
            (group, self._move(group, line, line.start(group[BASE])))
            for group, line in self._scheduled(groups)
        ]

    def resume(self, group: Group, saved: Mapping[str, Any], steps: int) -> None:
        """Put a restored copy of a group where its checkpoint was.

        A checkpoint from without a schedule is taken to be `steps` along.
        """
        if _WHICH not in group:
            if STEP in saved:
                warnings.warn(
                    "the checkpoint was on a schedule and this optimizer has none, so the rate "
                    f"stays at {brief(group['lr'])}. Give it the schedule, or set lr.",
                    stacklevel=2,
                )
            return
        timeline = self._timelines[group[_WHICH]]
        progress = timeline.start(plain(saved.get(BASE, saved.get("lr", group[BASE]))))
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
        group.update(self._move(group, timeline, progress))
