"""Advances an optimizer's groups along their schedules. All progress is kept in the groups."""

import math
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from torch import Tensor

from downslope.algorithms.options import Options
from downslope.errors import CheckpointError, ConfigError, Path
from downslope.schedules.base import Schedule
from downslope.schedules.bound import (
    INITIAL_LR,
    LR_SCALE,
    RULE_SCALE,
    STEP,
    BoundSchedule,
    initial_key,
    initial_value,
    is_scale,
    write,
)
from downslope.schedules.bound_option import BoundOption
from downslope.schedules.lengths import RunLength
from downslope.schedules.options import OptionSchedule
from downslope.validation import brief, is_number, plain

Group = dict[str, Any]
GroupUpdates = list[tuple[Group, dict[str, Any]]]
SETS_OWN_RATE = "sets its own rate under relative_step; set relative_step: false, and give an lr"
_SCHEDULE_ID, _SCHEDULED_LR = "schedule_id", "schedule_lr"
_OPTION_IDS, _SCHEDULED_OPTIONS = "schedule_option_ids", "schedule_option_values"
CALLBACK_SCALE, _PAUSED = "schedule_factor", "schedule_paused"
"""A group has these only once a trainer's callback has set its rate, or taken it over."""


def is_progress(key: object) -> bool:
    """Whether a group's key is one that schedules keep."""
    is_ours = isinstance(key, str) and key.startswith(("schedule_", "plateau_"))
    return is_ours and not str(key).startswith("schedule_free")


def has_schedule(group: Mapping[str, Any]) -> bool:
    """Whether a schedule of ours sets the group's rate."""
    return _SCHEDULE_ID in group


def share_schedules(one: Mapping[str, Any], other: Mapping[str, Any]) -> bool:
    """Whether two groups of one optimizer are on the same schedules."""
    return all(one.get(key) == other.get(key) for key in (_SCHEDULE_ID, _OPTION_IDS))


def was_set(group: Mapping[str, Any]) -> bool:
    """Whether something other than its schedule has set a scheduled rate."""
    return _SCHEDULE_ID in group and plain(group["lr"]) != group[_SCHEDULED_LR]


def base_values(group: Mapping[str, Any]) -> dict[str, Any]:
    """What a group's schedules work from, which the user may edit between steps."""
    keys = (key for key in group if key == LR_SCALE or str(key).startswith(initial_key("")))
    return {key: plain(group[key]) for key in keys} if STEP in group else {}


def apply(updates: GroupUpdates) -> None:
    """Make the changes that a `Scheduler` has worked out. This cannot fail."""
    for group, changes in updates:
        write(group, changes)
        if _SCHEDULE_ID in group:
            group[_SCHEDULED_LR] = float(group["lr"])


def _scheduled(groups: Sequence[Group]) -> list[Group]:
    return [group for group in groups if _SCHEDULE_ID in group or _OPTION_IDS in group]


class Scheduler:
    """The schedules of one optimizer. A group's options are always those of its next step."""

    is_taken_over: Callable[[], bool] | None = None
    """Set by a trainer whose callbacks may set rates, which the schedules then go on from. It
    tells whether a callback has put a scheduler in their place."""

    def __init__(self, run: RunLength) -> None:
        self._run = run
        self._schedules: list[BoundSchedule] = []
        self._options: list[BoundOption] = []

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"is_taken_over": None}

    def _bound(self, group: Mapping[str, Any]) -> BoundSchedule | None:
        return self._schedules[group[_SCHEDULE_ID]] if _SCHEDULE_ID in group else None

    def _options_of(self, group: Mapping[str, Any]) -> Iterator[BoundOption]:
        return map(self._options.__getitem__, group.get(_OPTION_IDS, ()))

    def schedule_of(self, group: Group) -> Schedule | None:
        """The schedule that a group's rate is on."""
        return bound.schedule if (bound := self._bound(group)) else None

    def option_schedules_of(self, group: Group) -> dict[str, OptionSchedule]:
        """The schedules that a group's other options are on."""
        return {option.key: option.given for option in self._options_of(group)}

    def cycles_momentum(self, group: Group) -> bool:
        """Whether the rate's schedule, ours or one of torch's, sets the momentum too."""
        bound = self._bound(group)
        return "max_momentum" in group or bool(bound and bound.point(group).momentum is not None)

    def _update(self, group: Group, progress: Mapping[str, Any]) -> dict[str, Any]:
        changes, bound = dict(progress), self._bound(group)
        if bound and _PAUSED not in group:
            changes |= bound.changes(group, group | changes)
            changes["lr"] *= group.get(CALLBACK_SCALE, 1)
        if options := list(self._options_of(group)):
            for option in options:
                changes[option.name] = option.value(group | changes)
            changes[_SCHEDULED_OPTIONS] = tuple(it.number_in(changes[it.name]) for it in options)
        return changes

    def attach(self, group: Group, schedule: Schedule, path: Path, others: Sequence[Group]) -> None:
        """Put a new group on a schedule, as far along as the `others` are."""
        if group["lr"] is None:
            raise ConfigError.at(path, f"{group['type']} {SETS_OWN_RATE}")
        known = [bound.schedule for bound in self._schedules]
        if schedule not in known:
            self._schedules.append(BoundSchedule(schedule, self._run, path))
            self._schedules[-1].warn_of_long_warmup()
        index = group[_SCHEDULE_ID] = [*known, schedule].index(schedule)
        progress = self._schedules[index].start(float(initial_value(group, "lr")))
        progress[STEP] = max((other.get(STEP, 0) for other in others), default=0)
        for other in (other for other in others if other.get(_SCHEDULE_ID) == index):
            progress.update({key: other[key] for key in progress if key != INITIAL_LR})
        if isinstance(rate := group["lr"], Tensor):  # Groups may share one, but not their rates.
            group["lr"] = rate.detach().clone()
        apply([(group, self._update(group, progress))])
        self._update(group, {STEP: group[STEP] + 1})  # Some of torch's only fail once they move.

    def attach_options(
        self,
        group: Group,
        schedules: Mapping[str, OptionSchedule],
        options: Options,
        step: int,
        resizes: Callable[[Options], bool] | None = None,
    ) -> None:
        """Put options of a new group on schedules, `step` steps along.

        `resizes` tells whether other options would need state of another size.
        """
        for key, given in schedules.items():
            new = BoundOption(key, given, options, self._run)
            if key in ("momentum", "betas[0]") and self.cycles_momentum(group):
                message = "is cycled by the rate's schedule too; switch one of the two off"
                raise ConfigError.at(given.path, message)
            known = [(it.key, it.given, it.model) for it in self._options]
            if (key, given, new.model) not in known:
                self._options.append(new)
            index = [*known, (key, given, new.model)].index((key, given, new.model))
            group[_OPTION_IDS] = (*group.get(_OPTION_IDS, ()), index)
            group.setdefault(new.base_key, getattr(options, new.name))
            group.setdefault(STEP, step)
            self._options[index].check_values(group, options, resizes)
        apply([(group, self._update(group, {}))] if schedules else [])

    def refit(self, run: RunLength, groups: Sequence[Group]) -> None:
        """Stretch the schedules over a run of another length."""
        self._run = run
        self._schedules = [BoundSchedule(it.schedule, run, it.span.path) for it in self._schedules]
        for option in self._options:
            option.refit(run)
        apply([(group, self._update(group, {})) for group in _scheduled(groups)])

    def follow(self, groups: Sequence[Group]) -> None:
        """Go on from the rates that a trainer's callbacks have set, if it has such."""
        if self.is_taken_over is None:
            return
        is_paused = self.is_taken_over()
        for group in filter(has_schedule, groups):
            if is_paused:
                group[_PAUSED] = True
                apply([(group, {})])
            elif was_set(group) and _PAUSED not in group:
                self.continue_from(group, group["lr"])

    def continue_from(self, group: Group, rate: Any) -> None:
        """Scale a group's schedule so that its next step has this rate.

        Where the schedule is at 0, as when a warmup starts, the rate is the one to head for.
        """
        rate, bound = plain(rate), self._schedules[group[_SCHEDULE_ID]]
        if not (is_number(rate) and 0 <= rate < math.inf):
            raise ConfigError.at(
                ("param_groups", "lr"), f"got {brief(rate)}; expected a number >= 0"
            )
        if scheduled := bound.changes(group, group)["lr"]:
            apply([(group, {"lr": rate, CALLBACK_SCALE: rate / scheduled})])
        else:
            group.pop(CALLBACK_SCALE, None)
            apply([(group, self._update(group, {INITIAL_LR: float(rate)}))])

    def join_at_own_rate(self, group: Group, first: Group) -> None:
        """Take a new group's rate as that of its next step, and keep its ratio to the first's."""
        rate = group[INITIAL_LR]
        if not (rate or plain(first["lr"])):
            warnings.warn(
                "a group was added at a rate of 0 while the schedule is at 0, so it will not "
                f"train. To give it a share of another group's rate, take that from {INITIAL_LR}",
                stacklevel=3,
            )
        if group[_SCHEDULE_ID] == first.get(_SCHEDULE_ID) and group["lr"]:
            group.pop(RULE_SCALE, None)
            group |= {key: first[key] for key in (INITIAL_LR, RULE_SCALE) if key in first}
        self.continue_from(group, rate * plain(group.get(LR_SCALE, 1)) if group["lr"] else rate)

    def reset_rate(self, group: Group) -> None:
        """Give a group the rate that its schedule has for it."""
        apply([(group, self._update(group, {}))])

    def base_rate(self, group: Group) -> float:
        """The rate that a group's schedule works from, with its own multipliers."""
        scales = (float(group.get(key, 1)) for key in (LR_SCALE, CALLBACK_SCALE))
        return math.prod(scales, start=float(group[INITIAL_LR]))

    def before_step(self, groups: Sequence[Group]) -> GroupUpdates:
        """Check that nothing else has set what the schedules do. Returns what changes after."""
        self.follow(groups)
        for at, group in enumerate(groups):
            if was_set(group) and _PAUSED not in group:
                raise ConfigError.at(
                    ("param_groups", at, "lr"),
                    f"is {brief(group['lr'])}, but the recipe's schedule set "
                    f"{group[_SCHEDULED_LR]}. Remove the outside scheduler, or pass "
                    "optimizer.scheduler in its place. To change the rate yourself, set initial_lr",
                )
            if _OPTION_IDS in group:
                self._check_options(group, at)
        scheduled = _scheduled(groups)
        now = [(group, self._update(group, {})) for group in scheduled]
        later = [(group, self._update(group, {STEP: group[STEP] + 1})) for group in scheduled]
        apply(now)  # This matters only if a base value was edited.
        return later

    def _check_options(self, group: Group, at: int) -> None:
        for option, value in zip(self._options_of(group), group[_SCHEDULED_OPTIONS], strict=True):
            is_cycled = option.key == "betas[0]" and "max_momentum" in group
            if (held := option.number_in(group.get(option.name))) != value or is_cycled:
                raise ConfigError.at(
                    ("param_groups", at, option.key),
                    f"is {'cycled' if is_cycled else brief(held)}, but option_schedules set "
                    f"{value}. Remove one of the two, or to change it yourself, set "
                    f"{option.base_key}",
                )

    def observed(self, groups: Sequence[Group], metric: float) -> GroupUpdates:
        """The updates that a metric brings."""
        self.follow(groups)
        return [
            (group, self._update(group, bound.observed(group, metric)))
            for group in groups
            if (bound := self._bound(group))
        ]

    def restart(self, groups: Sequence[Group]) -> None:
        """Go back to the first step."""
        for group in _scheduled(groups):
            group.pop(_PAUSED, None)
            bound = self._bound(group)
            progress = bound.start(group[INITIAL_LR]) if bound else {STEP: 0}
            apply([(group, self._update(group, progress))])

    def resume(self, group: Group, saved: Mapping[str, Any], steps: int) -> None:
        """Put a restored copy of a group where its checkpoint was.

        A checkpoint from without a schedule is taken to be `steps` along.
        """
        bases = {option.base_key: option.name for option in self._options_of(group)}
        for name in self.options_on_schedules(saved):
            group.pop(initial_key(name), None)
        group |= {key: plain(saved.get(key, group[name])) for key, name in bases.items()}
        if not _scheduled([group]):
            return
        progress: dict[str, Any] = {}
        if bound := self._bound(group):
            progress = bound.start(plain(saved.get(INITIAL_LR, saved.get("lr", group[INITIAL_LR]))))
            if LR_SCALE in saved and not is_scale(saved[LR_SCALE]):
                message = f"the checkpoint has {brief(saved[LR_SCALE])} for {LR_SCALE!r}"
                raise CheckpointError(f"{message}. Use another checkpoint")
            for key, start in ((CALLBACK_SCALE, 1.0), (_PAUSED, 1.0)):
                group.pop(key, None)
                progress |= {key: start} if key in saved else {}
        progress[STEP] = steps
        for key, start in progress.items():
            value = progress[key] = plain(saved.get(key, start))
            is_count = type(start) is int and key != INITIAL_LR
            fits = is_number(value) and (isinstance(value, int) or not is_count)
            if key == "plateau_best" and fits and math.isinf(value):
                progress[key] = start  # Nothing was observed yet, and the mode may have changed.
            elif not fits or not (0 <= value < math.inf or key == "plateau_best"):
                message = f"the checkpoint has {brief(value)} for {key!r}. Use another checkpoint"
                raise CheckpointError(message)
        group.update(progress)
        self.refresh(group)

    @staticmethod
    def options_on_schedules(saved: Mapping[str, Any]) -> list[str]:
        """The options that `option_schedules` had moved in a saved group."""
        names = [name for name in saved if name != "lr" and initial_key(name) in saved]
        return names if _OPTION_IDS in saved else []

    def refresh(self, group: Group) -> None:
        """Give a restored copy of a group the values that its progress stands for."""
        try:
            group.update(self._update(group, {}))
        except ConfigError as error:
            if _OPTION_IDS not in group:
                raise
            raise CheckpointError(f"the checkpoint does not suit the recipe: {error}") from None
