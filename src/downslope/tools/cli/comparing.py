"""The `compare` command."""

import sys
from pathlib import Path

import click

from downslope.config import presets
from downslope.tools.cli.output import json_option, print_json
from downslope.tools.cli.user_files import find_in_file
from downslope.tools.compare import records
from downslope.tools.compare.compare import SWEEP, compare
from downslope.tools.compare.task import Task

_COUNT = click.IntRange(min=1)


def _task(given: str) -> Task:
    file, _, name = given.rpartition(":")
    found = find_in_file(given, "--task")
    task = found() if callable(found) else found
    if not isinstance(task, Task):
        message = f"{file} has no Task called {name!r}, nor such a function that returns one"
        raise click.BadParameter(message, param_hint="--task")
    return task


def _factors(text: str) -> list[float]:
    try:
        return [float(word) for word in text.split(",")]
    except ValueError:
        raise click.BadParameter(
            f"expected numbers, as in 0.5,1,2; got {text}", param_hint="--sweep"
        ) from None


@click.command("compare")
@click.argument("recipes", nargs=-1)
@click.option("--task", metavar="FILE.py:NAME", help="Your Task, or a function that returns it.")
@click.option("--steps", type=_COUNT, default=300, show_default=True, help="Steps in each run.")
@click.option("--sweep", metavar="A,B,...", help="Factors on the rates.  [default: 1/3, 1 and 3]")
@click.option("--seeds", type=_COUNT, default=1, show_default=True, help="Runs at each rate.")
@click.option(
    "--evaluations", type=_COUNT, default=6, show_default=True, help="Evaluations in a run."
)
@click.option("--eval-batches", type=_COUNT, help="Held-out batches to evaluate.  [default: all]")
@click.option(
    "-o",
    "--output",
    type=click.Path(dir_okay=False, path_type=Path),
    default="comparison.html",
    show_default=True,
    help="The report. A .json file goes beside it.",
)
@json_option
def command(
    recipes: tuple[str, ...],
    task: str | None,
    steps: int,
    sweep: str | None,
    seeds: int,
    evaluations: int,
    eval_batches: int | None,
    output: Path,
    as_json: bool,
) -> None:
    """Train with several recipes, and write a report.

    RECIPES are type names, files or presets; by default, adamw and all presets. Without --task, a
    small transformer learns text. After an interruption, repeat the command to resume.
    """
    try:
        found = compare(
            recipes or ["adamw", *presets.summaries()],
            _task(task) if task else None,
            steps=steps,
            sweep=_factors(sweep) if sweep else SWEEP,
            seeds=seeds,
            evaluations=evaluations,
            eval_batches=eval_batches,
            output=output,
        )
    except ImportError as error:
        raise click.ClickException(str(error)) from None
    except KeyboardInterrupt:
        click.echo("\nInterrupted. Finished runs are kept; repeat the command to resume.", err=True)
        sys.exit(130)
    if as_json:
        print_json(records.as_data(found))
    else:
        click.echo(f"{found}\n\nSee {output}.")
    if found.winner is None:
        sys.exit(1)
