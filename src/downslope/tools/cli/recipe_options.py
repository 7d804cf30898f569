"""The argument and the options of the commands that read one recipe."""

from collections.abc import Callable
from pathlib import Path

import click

from downslope.config import presets


def _source(name: str) -> Path:
    return presets.path_of(name) if name.startswith(presets.PREFIX) else Path(name)


file_argument = click.argument("file", type=click.Path(), callback=lambda _, __, it: _source(it))


def length_options(command: Callable[..., None]) -> Callable[..., None]:
    """`--total-steps` and `--steps-per-epoch`."""
    count = click.IntRange(min=1)
    command = click.option("--steps-per-epoch", type=count, help="Optimizer steps in an epoch.")(
        command
    )
    return click.option("--total-steps", type=count, help="Optimizer steps in the run.")(command)
