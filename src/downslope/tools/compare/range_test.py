"""The learning-rate range test: raises the rate at each step, until the loss diverges."""

import math
from dataclasses import dataclass
from statistics import median

from downslope.algorithms.options import Positive, PositiveCount
from downslope.config.recipe import Recipe, RecipeSource
from downslope.errors import ConfigError, NonFiniteError
from downslope.tools.compare import task as tasks
from downslope.tools.compare.runs import TrainingLoop
from downslope.tools.compare.task import Task
from downslope.validation import Block, validate

_SMOOTHING_RADIUS = 2
"""Smoothing takes a median over this many steps on either side, which has no lag."""


class _Range(Block):
    low: Positive
    high: Positive
    steps: PositiveCount


@dataclass(frozen=True)
class RangeTest:
    """What `range_test` found."""

    rates: list[float]
    """The main block's rate at each step."""
    losses: list[float]
    """The smoothed training loss after each step."""

    @property
    def suggestion(self) -> float | None:
        """A tenth of the rate with the lowest loss, or None if the loss never fell."""
        best = min(range(len(self.losses)), key=self.losses.__getitem__, default=0)
        return self.rates[best] / 10 if best else None


def range_test(
    recipe: RecipeSource, task: Task, *, low: float = 1e-6, high: float = 1.0, steps: int = 100
) -> RangeTest:
    """Train a copy of the model at rates that rise from `low` to `high`, until it diverges.

    These rates replace the recipe's schedules, and all groups keep their proportions. The model,
    its gradients and the random generators stay as they were.
    """
    span = validate(_Range, {"low": low, "high": high, "steps": steps})
    if span.low >= span.high:
        raise ConfigError.at("high", f"got {high}; expected more than low, which is {low}")
    data = Recipe.load(recipe).to_dict()
    data["schedule"] = None
    data["groups"] = [
        {"optimizer": {}, **rule, "schedule": None} for rule in data.get("groups", ())
    ]
    plain = Recipe.load(data)
    if not (main := getattr(plain.optimizer.options, "lr", None)):
        raise ConfigError.at(("optimizer", "lr"), "is 0 or unset; a range test needs an lr above 0")
    task = tasks.repeatable(task, (span.steps + 1) * plain.accumulation_steps)
    losses: list[float] = []
    with tasks.seeded(0, task.data):
        loop, batches = TrainingLoop(task, plain, span.steps), tasks.batches(task, 0)
        shares = [(g, g["lr"] / main) for g in loop.optimizer.param_groups if g["lr"]]
        growth = (span.high / span.low) ** (1 / max(1, span.steps - 1))
        for step in range(span.steps + 1):
            for group, share in shares:
                group["lr"] = share * span.low * growth**step
            try:
                loss = loop.step(loop.next_batches(batches))
            except NonFiniteError:
                break
            if not math.isfinite(loss):
                break
            losses.append(loss)
            if median(losses[-3:]) > losses[0] + 3 * abs(losses[0]):
                break
    after = losses[1:]  # A step's loss is only known at the next one.
    return RangeTest(
        [span.low * growth**at for at in range(len(after))],
        [
            median(after[max(0, at - _SMOOTHING_RADIUS) : at + _SMOOTHING_RADIUS + 1])
            for at in range(len(after))
        ],
    )
