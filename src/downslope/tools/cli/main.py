"""The commands. Each exits with 1 for a bad recipe, and with 2 for a bad command line."""

import inspect
import math
import shutil
import sys
from pathlib import Path
from typing import Any

import click

from downslope.algorithms.registry import ALGORITHMS, optimizer_types
from downslope.config import files, presets
from downslope.config.recipe import Recipe, as_json_data
from downslope.config.schema import json_schema
from downslope.errors import ConfigError, Problem, StepError
from downslope.schedules.lengths import Span
from downslope.schedules.registry import find_schedule, schedule_types
from downslope.tables import table
from downslope.tools.cli import checking, comparing, describing, plots, sizing
from downslope.tools.cli.output import json_option, print_json
from downslope.tools.cli.rates import rates, sample_steps
from downslope.tools.cli.recipe_options import file_argument, length_options


class _Commands(click.Group):
    def invoke(self, ctx: click.Context) -> Any:
        try:
            return super().invoke(ctx)
        except BrokenPipeError:
            raise
        except (ConfigError, StepError, OSError) as error:
            if not isinstance(error, OSError) and ctx.meta.get("json"):
                problems = getattr(error, "problems", [Problem((), str(error))])
                print_json({"ok": False, "problems": [it._asdict() for it in problems]})
                ctx.exit(1)
            raise click.ClickException(str(error)) from None


@click.group(cls=_Commands, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(package_name="downslope")
def main() -> None:
    """Look up, check, convert, plot, size and compare optimizer recipes.

    A FILE is a recipe in YAML, JSON or TOML, the config file of a trainer that we read, or a
    preset such as preset:pretrain.
    """


for _module in (checking, comparing, describing, sizing):
    main.add_command(_module.command)


def _summary(documented: type) -> str:
    return " ".join((inspect.getdoc(documented) or "").partition("\n\n")[0].split())


@main.command("list")
@json_option
def list_types(as_json: bool) -> None:
    """List the types of optimizers and schedules, and the presets."""
    sections = {
        "optimizers": {name: _summary(type(ALGORITHMS[name])) for name in optimizer_types()},
        "schedules": {name: _summary(find_schedule(name)) for name in schedule_types()},
        "presets": presets.summaries(),
    }
    if as_json:
        print_json(sections)
        return
    for title, types in sections.items():
        rows = [(f"  {name}", text.partition(". ")[0].rstrip(".")) for name, text in types.items()]
        click.echo(f"{title}:\n{table(rows)}\n")
    click.echo("Optimizers also come as TYPE_8bit and TYPE_4bit, and with paged_ before any.")


@main.command()
@file_argument
@click.option("-o", "--output", type=click.Path(dir_okay=False, path_type=Path), help="Write here.")
@click.option("--to", type=click.Choice(files.FORMATS), help="By default as --output, or yaml.")
@json_option
def convert(file: Path, output: Path | None, to: str | None, as_json: bool) -> None:
    """Turn FILE into a native recipe.

    The notes become comments in it. JSON has none, so there they go to standard error.
    """
    if as_json and (output or to):
        raise click.UsageError(
            "--json prints the recipe and the notes; leave out --output and --to"
        )
    if output and output.exists() and output.samefile(file):
        raise click.UsageError("the output would replace FILE; choose another name")
    recipe = Recipe.load(file)
    if as_json:
        print_json({"recipe": as_json_data(recipe), "notes": recipe.notes})
        return
    kind = to or (files.format_of(output) if output else "yaml")
    notes = ["".join(c if c.isprintable() else " " for c in note) for note in recipe.notes]
    comments = "" if kind == "json" else "".join(f"# {note}\n" for note in notes)
    text = comments + files.dumps(recipe.to_dict(), kind)
    for note in notes if output or kind == "json" else ():
        click.echo(f"Note: {note}", err=True)
    if output:
        files.write_file(output, text)
    else:
        click.echo(text, nl=False)


@main.command()
def schema() -> None:
    """Print the JSON Schema of a recipe, for an editor."""
    print_json(json_schema())


@main.command()
@file_argument
@length_options
@click.option(
    "-o",
    "--output",
    type=click.Path(dir_okay=False, path_type=Path),
    help="An image: .png, .svg or .pdf.",
)
@click.option("--log", is_flag=True, help="Give the image a logarithmic axis.")
@json_option
def plot(
    file: Path,
    total_steps: int | None,
    steps_per_epoch: int | None,
    output: Path | None,
    log: bool,
    as_json: bool,
) -> None:
    """Plot each group's rate over the run, in the terminal or as an image.

    It shows `lr`: before any plateau, and before an algorithm's own warmup or estimate.
    """
    if (log and not output) or (output and as_json):
        raise click.UsageError("--log needs --output, and --json cannot go with it")
    recipe = Recipe.load(file).with_length(total_steps, steps_per_epoch)
    try:
        total = max(1, math.ceil(Span(recipe.settings, "step", ()).total))
    except ConfigError:
        raise click.UsageError(
            "give the run's length: --total-steps, or --steps-per-epoch for a recipe with epochs"
        ) from None
    columns = max(20, shutil.get_terminal_size().columns - 13)
    steps = sample_steps(total, total if as_json else 2000 if output else columns)
    found = rates(recipe, steps)
    if not found:
        raise ConfigError.at((), "no group has an lr to plot; the algorithm sets its own rate")
    if as_json:
        print_json(found)
    elif output:
        try:
            plots.save_image(steps, found, output, log=log)
        except ImportError:
            raise click.ClickException("images need matplotlib: pip install matplotlib") from None
        except ValueError as error:
            raise click.BadParameter(str(error), param_hint="--output") from None
    else:
        unicode = "utf" in (sys.stdout.encoding or "utf").lower()
        click.echo(plots.as_text(steps, found, ascii_only=not unicode))
