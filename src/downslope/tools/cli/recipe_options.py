"""The argument and the options of the commands that read one recipe."""

from collections.abc import Callable
from pathlib import Path

import click

from downslope.config import presets
from downslope.config.recipe import Recipe


def _source(name: str) -> Path:
    return presets.path_of(name) if name.startswith(presets.PREFIX) else Path(name)


file_argument = click.argument("file", type=click.Path(), callback=lambda _, __, it: _source(it))


def length_options(command: Callable[..., None]) -> Callable[..., None]:
    """`--total-steps` and `--steps-per-epoch`."""
    count = click.IntRange(min=1)
    total = click.option("--total-steps", type=count, help="Optimizer steps in the run.")
    per_epoch = click.option("--steps-per-epoch", type=count, help="Optimizer steps in an epoch.")
    return total(per_epoch(command))


def with_placeholder_lengths(recipe: Recipe) -> Recipe:
    """A recipe that can be built, though its lengths are still to come from a training script."""
    known = recipe.settings
    return recipe.with_length(known.total_steps or 10**6, known.steps_per_epoch or 1000)
