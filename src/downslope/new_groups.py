"""Turns routed parameters into torch's parameter groups, and puts those on their schedules."""

from collections.abc import Sequence
from functools import partial

from torch.nn.parameter import is_lazy

from downslope.algorithms.declared import resizes_slots, transforms_group_state
from downslope.algorithms.options import Options
from downslope.checkpoint.groups import FORMAT_VERSION
from downslope.config.groups import Group, group_names
from downslope.config.option_schedules import schedules_for
from downslope.config.parameters import UserGroup
from downslope.config.recipe import Recipe
from downslope.config.routes import RoutedGroup
from downslope.schedules.bound import INITIAL_LR
from downslope.schedules.scheduler import Scheduler
from downslope.validation import plain


def new_groups(
    recipe: Recipe,
    scheduler: Scheduler,
    given: UserGroup,
    routed: Sequence[RoutedGroup],
    others: Sequence[Group],
    steps: int,
) -> list[Group]:
    """The groups that are to follow the `others`, which have taken so many steps."""
    new: list[Group] = []
    for way in routed:
        group: Group = {"params": [route.param for route in way.routes]}
        group |= way.options(given.extras, group_names([*others, *new]))
        group |= way.block.algorithm.init_group_state(way.block.options)
        group |= transforms_group_state(way.block.options)
        group |= {"format_version": FORMAT_VERSION}
        if given.names is not None:
            group["param_names"] = [route.name for route in way.routes]
        if way.schedule is not None:
            scheduler.attach(group, way.schedule, way.schedule_path, others)
            if scheduler.is_taken_over and _has_callbacks_rate(given, way):
                scheduler.join_at_own_rate(group, others[0])
        schedules, resizes = schedules_for(recipe, given, way), partial(_resizes, way)
        scheduler.attach_options(group, schedules, way.block.options, steps, resizes)
        new.append(group)
    return new


def _resizes(way: RoutedGroup, options: Options) -> bool:
    algorithm = way.block.algorithm
    shapes = {tuple(it.param.shape) for it in way.routes if not is_lazy(it.param)}
    return not algorithm.wraps and resizes_slots(algorithm, way.block.options, options, shapes)


def _has_callbacks_rate(given: UserGroup, way: RoutedGroup) -> bool:
    """A trainer's callback knows of no schedule, and gives the rate that it wants now."""
    is_stated = "lr" in given.block.stated and not (given.schedule or INITIAL_LR in given.extras)
    return is_stated and plain(way.block.values()["lr"]) == plain(given.block.values()["lr"])
