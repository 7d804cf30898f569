"""The `--json` option that the commands share."""

import json
from typing import Any

import click


def _remember(context: click.Context, _: click.Parameter, as_json: bool) -> bool:
    context.meta["json"] = as_json  # Errors are then printed as JSON too.
    return as_json


json_option = click.option(
    "--json", "as_json", is_flag=True, callback=_remember, help="Print JSON, for a script."
)


def print_json(data: Any) -> None:
    """To standard output."""
    click.echo(json.dumps(data, indent=2))
