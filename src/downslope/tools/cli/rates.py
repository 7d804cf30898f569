"""The rate that a recipe gives each of its groups, without a model."""

import math
from collections.abc import Iterator

from downslope.config.blocks import OptimizerBlock, parse_block
from downslope.config.recipe import Recipe
from downslope.errors import ConfigError, Path
from downslope.schedules.base import Schedule
from downslope.schedules.bound import STEP, BoundSchedule
from downslope.schedules.scheduler import OWN_RATE

_Line = tuple[str, OptimizerBlock, Schedule | None, Path]


def _lines(recipe: Recipe) -> Iterator[_Line]:
    lines: list[_Line] = [("main", recipe.optimizer, recipe.schedule, ("schedule",))]
    for at, rule in enumerate(recipe.groups):
        block = parse_block(rule.optimizer, ("groups", at, "optimizer"), recipe.optimizer)
        path: Path = ("groups", at, "schedule") if rule.schedule else ("schedule",)
        lines.append(
            (f"groups[{at}] ({rule.match})", block, rule.schedule or recipe.schedule, path)
        )
    for name, block, schedule, path in lines:
        yield f"{name}: {block.type}", block, schedule, path
        if block.fallback:
            yield f"{name}, fallback: {block.fallback.type}", block.fallback, schedule, path


def sample_steps(total: int, most: int) -> list[int]:
    """Up to `most` evenly spread steps of a run, with the first and the last."""
    return sorted({*range(0, total, math.ceil(total / most)), total - 1})


def rates(recipe: Recipe, steps: list[int]) -> dict[str, list[float]]:
    """Each group's `lr` at these steps. Groups that have no `lr` are left out."""
    found = {}
    for name, block, schedule, path in _lines(recipe):
        group = block.values()
        if schedule is not None:
            if group["lr"] is None:
                raise ConfigError.at(path, f"{block.type} {OWN_RATE}")
            bound = BoundSchedule(schedule, recipe.settings, path)
            start = bound.start(group["lr"])
            found[name] = [bound.changes(group, start | {STEP: step})["lr"] for step in steps]
        elif group["lr"] is not None:
            found[name] = [group["lr"]] * len(steps)
    return found
