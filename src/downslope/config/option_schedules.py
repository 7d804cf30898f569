"""Decides which of a recipe's `option_schedules` each group is on."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from downslope.config.parameters import UserGroup
from downslope.config.recipe import Recipe
from downslope.config.routes import RoutedGroup
from downslope.errors import Problem, warn_at
from downslope.schedules.bound import INITIAL_LR, RULE_SCALE, initial_key
from downslope.schedules.native import min_lr_of
from downslope.schedules.options import OptionSchedule, numbers_in
from downslope.schedules.scheduler import Scheduler
from downslope.validation import plain


def _states(block: Mapping[str, Any], name: str) -> bool:
    return name in block or name in (block.get("fallback") or ())


def schedules_for(
    recipe: Recipe, given: UserGroup, routed: RoutedGroup
) -> dict[str, OptionSchedule]:
    """The recipe's, then the group's, then its rules', for the options that its algorithm has.

    Stated ends do not switch on an option that a later one of these has set to 0.
    """
    main, numbers = recipe.optimizer, numbers_in(routed.block.options)
    is_fallback = main.fallback and routed.block.type == main.fallback.type
    layers = [
        ({}, recipe.option_schedules),
        ({"fallback": main.stated.get("fallback")} if is_fallback else {}, {}),
        (given.block.stated, given.option_schedules),
        *((recipe.groups[at].optimizer, recipe.groups[at].option_schedules) for at in routed.rules),
    ]
    found = {}
    for key, own in numbers.items():
        schedule, is_restated = None, False
        for stated, schedules in layers:
            is_restated |= _states(stated, key.partition("[")[0])
            if key in schedules:
                schedule, is_restated = schedules[key], False
        if schedule is None:
            continue
        firsts, lasts = schedule.stated("from"), schedule.stated("to")
        if is_restated and not own and (firsts or lasts):
            continue
        usual = numbers_in(main.options).get(key)
        if is_restated and firsts and own not in (*firsts, *lasts, usual):
            message = (
                f"replaces a group's own {own:g}. Give that group its own schedule for {key}, or "
                "null for none; or remove 'from', to start at each group's own value"
            )
            warn_at((*schedule.path, "from"), message)
        found[key] = schedule
    return found


def idle_schedules(
    recipe: Recipe, scheduler: Scheduler, groups: Sequence[dict[str, Any]]
) -> Iterator[str]:
    """Warnings about schedules, and floors, that change nothing in any group."""
    acting, stated = [], [*recipe.option_schedules.items()]
    stated += [it for r in recipe.groups if not r.optional for it in r.option_schedules.items()]
    for group in groups:
        for key, schedule in scheduler.option_schedules_of(group).items():
            stated.append((key, schedule))
            base = plain(group.get(initial_key(key), 1))
            if base or schedule.stated("from") or schedule.stated("to"):
                acting.append((key, schedule))
    for path in dict.fromkeys(it.path for key, it in stated if it and (key, it) not in acting):
        message = "does nothing: in every group the option is 0, absent, or on another schedule"
        yield str(Problem(path, f"{message}. Give it a value, or give 'from' and 'to'"))
    above: dict[float, bool] = {}
    for group in groups:
        if (rates := scheduler.schedule_of(group)) and (floor := min_lr_of(rates)):
            own = floor * group.get(RULE_SCALE, 1)
            is_above = group[INITIAL_LR] > own or bool(getattr(rates, "peak", None))
            above[floor] = above.get(floor, False) or is_above
    for floor in (floor for floor, is_above in above.items() if not is_above):
        yield f"min_lr is {floor:g}, and no group's lr is above it, so none decays. Lower min_lr"
