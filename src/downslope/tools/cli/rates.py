"""The rate that a recipe gives each of its groups, without a model."""

import math
from collections.abc import Iterator

from downslope.config.blocks import OptimizerBlock
from downslope.config.parsing import rule_blocks
from downslope.config.recipe import Recipe
from downslope.errors import ConfigError, Path
from downslope.schedules.base import Schedule
from downslope.schedules.bound import RULE_SCALE, STEP, BoundSchedule
from downslope.schedules.options import numbers_in
from downslope.schedules.scheduler import SETS_OWN_RATE, Scheduler

_Line = tuple[str, OptimizerBlock, float, Schedule | None, Path]
"""A label, a block with the factor on its rate, and a schedule with its place in the recipe."""


def _lines(recipe: Recipe) -> Iterator[_Line]:
    """A rule that combines is shown on top of the main block."""
    lines: list[_Line] = [("main", recipe.optimizer, 1, recipe.schedule, ("schedule",))]
    for at, (rule, block) in enumerate(zip(recipe.groups, rule_blocks(recipe), strict=True)):
        path: Path = ("groups", at, "schedule") if rule.schedule else ("schedule",)
        name = f"groups[{at}] ({rule.name or rule.match})"
        lines.append((name, block, rule.lr_scale, rule.schedule or recipe.schedule, path))
    layer = ", top layer" * (recipe.settings.layer_decay != 1)
    for name, block, scale, schedule, path in lines:
        yield f"{name}{layer}: {block.type}", block, scale, schedule, path
        if block.fallback:
            label = f"{name}{layer}, fallback: {block.fallback.type}"
            yield label, block.fallback, scale, schedule, path


def try_option_schedules(recipe: Recipe) -> None:
    """Raise what the recipe's own `option_schedules` would when an optimizer is built."""
    for block in filter(None, (recipe.optimizer, recipe.optimizer.fallback)):
        numbers = numbers_in(block.options)
        own = {key: it for key, it in recipe.option_schedules.items() if it and key in numbers}
        Scheduler(recipe.settings).attach_options(block.values(), own, block.options, 0)


def sample_steps(total: int, most: int) -> list[int]:
    """Up to `most` evenly spread steps of a run, with the first and the last."""
    return sorted({*range(0, total, math.ceil(total / most)), total - 1})


def rates(recipe: Recipe, steps: list[int]) -> dict[str, list[float]]:
    """Each group's `lr` at these steps. Groups that have no `lr` are left out."""
    found = {}
    for name, block, scale, schedule, path in _lines(recipe):
        group = block.values()
        group["lr"] = group["lr"] and group["lr"] * scale
        if schedule is not None:
            if group["lr"] is None:
                raise ConfigError.at(path, f"{block.type} {SETS_OWN_RATE}")
            bound = BoundSchedule(schedule, recipe.settings, path)
            start = bound.start(group["lr"]) | {RULE_SCALE: scale}
            found[name] = [bound.changes(group, start | {STEP: step})["lr"] for step in steps]
        elif group["lr"] is not None:
            found[name] = [group["lr"]] * len(steps)
    return found
