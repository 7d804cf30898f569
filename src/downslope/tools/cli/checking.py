"""The `check` command."""

import warnings
from pathlib import Path
from typing import Any

import click
from torch import nn

from downslope.config.recipe import Recipe
from downslope.errors import ConfigError
from downslope.explanation import Explanation
from downslope.optimizer import build
from downslope.tables import table
from downslope.tools.cli.models import load_model, trust_option
from downslope.tools.cli.output import json_option, print_json
from downslope.tools.cli.rates import rates, try_option_schedules
from downslope.tools.cli.recipe_options import (
    file_argument,
    length_options,
    with_placeholder_lengths,
)

_COLUMNS = "name", "shape", "role", "group", "storage", "reason"
"""Of a parameter. Its back end is not known without its device."""


def _checked(recipe: Recipe, model: nn.Module | None) -> tuple[list[str], Explanation | None]:
    whole, notes = with_placeholder_lengths(recipe), list(recipe.notes)
    rates(whole, [0, 1])
    try_option_schedules(whole)
    try:
        rates(recipe, [0])
        try_option_schedules(recipe)
    except ConfigError as error:
        notes.append(str(error))
    if model is None:
        return notes, None
    # The weights are on the meta device, where no particular back end can be asked for.
    portable = {key: value for key, value in whole.to_dict().items() if key != "backend"}
    return notes, build(model, portable).explain()


def _parameters(found: Explanation) -> list[dict[str, Any]]:
    return [{key: getattr(row, key) for key in _COLUMNS} for row in found.rows]


@click.command("check")
@file_argument
@click.option("--model", "model_name", metavar="MODEL", help="Also apply the recipe to this model.")
@click.option("--parameters", is_flag=True, help="List each parameter of the model, and its group.")
@trust_option
@length_options
@json_option
def command(
    file: Path,
    model_name: str | None,
    parameters: bool,
    trust_remote_code: bool,
    total_steps: int | None,
    steps_per_epoch: int | None,
    as_json: bool,
) -> None:
    """Report every mistake in FILE, with its line.

    With a model, it also checks that the rules match, and shows what each group will do. MODEL is
    a Hugging Face name, folder or config.json; no weights are fetched. Or it is FILE.py:NAME, for
    a module or a function that returns one.
    """
    if model_name is None and (parameters or trust_remote_code):
        raise click.UsageError("--parameters and --trust-remote-code need --model")
    with warnings.catch_warnings(record=True) as of_loading:
        warnings.simplefilter("always", UserWarning)
        recipe = Recipe.load(file).with_length(total_steps, steps_per_epoch)
    model = load_model(model_name, trust_remote_code=trust_remote_code) if model_name else None
    with warnings.catch_warnings(record=True) as of_building:
        warnings.simplefilter("always", UserWarning)
        notes, found = _checked(recipe, model)
    warned = (str(it.message) for it in of_loading + of_building if it.category is UserWarning)
    notes = list(dict.fromkeys([*notes, *warned]))
    if as_json:
        report: dict[str, Any] = {"ok": True, "problems": [], "notes": notes}
        report |= {"groups": [it._asdict() for it in found.groups]} if found else {}
        print_json(report | ({"parameters": _parameters(found)} if found and parameters else {}))
        return
    click.echo("\n".join([f"{file} is valid.", *(f"Note: {note}" for note in notes)]))
    if found:
        click.echo(f"\n{found.summary}")
    if found and parameters:
        click.echo("\n" + table([_COLUMNS, *([*it.values()] for it in _parameters(found))]))
