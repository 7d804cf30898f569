"""The `describe` command."""

from contextlib import suppress
from typing import Any

import click

from downslope.algorithms.options import TRANSFORMS
from downslope.algorithms.registry import ALGORITHMS, built_in_type, optimizer_types
from downslope.compat.names import find_type
from downslope.config import presets
from downslope.config.recipe import Recipe, as_json_data
from downslope.config.schema import json_schema
from downslope.errors import ConfigError, choices
from downslope.schedules.registry import find_schedule, schedule_types
from downslope.tools import reference
from downslope.tools.cli.output import json_option, print_json
from downslope.validation import Block

_Description = tuple[dict[str, Any], list[str]]
"""For `--json`, and as lines of text."""


def _wrapped(text: str) -> str:
    return click.wrap_text(text, 90, "    ", "    ")


def _preset(name: str) -> _Description:
    path = presets.path_of(name)
    data = {"type": name, "kind": "preset", "description": presets.summaries()[name]}
    text = path.read_text("utf-8").rstrip()
    return data | {"recipe": as_json_data(Recipe.load(path))}, [f"{name} (preset)", "", text]


def _type(kind: str, name: str, model: type[Block], implied: dict[str, Any]) -> _Description:
    schema = json_schema()["$defs"][f"{kind}.{name}"]
    del schema["properties"]["type"]
    lines = [f"{name} ({kind})", "", schema["description"], ""]
    for option, default, allowed, meaning in reference.options(model):
        value = f"{implied[option]!r}, under this name" if option in implied else default
        lines += [f"{option} = {value}", _wrapped(f"{meaning} Allowed: {allowed}.")]
    return {"type": name, "kind": kind, **schema, "implied": implied}, lines


def _keys(schema: dict[str, Any]) -> dict[str, tuple[str, dict[str, Any]]]:
    """The keys of a recipe, a rule and a schedule, each with its place and its schema."""
    properties = schema["$defs"][f"optimizer.{built_in_type('adamw')}"]["properties"]
    blocks = {
        "recipe's optimizer": {"properties": {name: properties[name] for name in TRANSFORMS}},
        "schedule": schema["$defs"]["schedule.linear"],
        "rule": schema["$defs"]["_Rule"],
        "recipe": schema,
    }
    return {
        key: (place, own)
        for place, block in blocks.items()
        for key, own in block["properties"].items()
        if key.isidentifier() and key != "type"
    }


def _key(name: str, place: str, own: dict[str, Any], schema: dict[str, Any]) -> _Description:
    """With the keys of the block that it holds, if it holds one."""
    own = own | {"description": " ".join(own.get("description", "").split())}
    lines = [f"{name} (a key of a {place})", "", own["description"], ""]
    inner: dict[str, Any] = {}
    waiting = [own]
    while waiting:
        part = waiting.pop()
        if "$ref" in part:
            waiting.append(schema["$defs"][part["$ref"].rpartition("/")[2]])
        waiting += [*part.get("anyOf", ()), *filter(None, [part.get("items")])]
        inner |= part.get("properties", {})
    for key, it in inner.items():
        lines += [key, _wrapped(" ".join(it.get("description", "").split()))]
    return {"type": name, "kind": "key", **own, "properties": inner}, lines


def _described(name: str) -> _Description:
    if name.startswith(presets.PREFIX):
        return _preset(name)
    with suppress(ConfigError):
        proper, implied = find_type(name, ())
        return _type("optimizer", proper, ALGORITHMS[proper].options, implied)
    with suppress(ConfigError):
        schedule = find_schedule(name)
        return _type("schedule", schedule.name, schedule, {})
    if presets.PREFIX + name in presets.summaries():
        return _preset(presets.PREFIX + name)
    schema = json_schema()
    if name in (keys := _keys(schema)):
        return _key(name, *keys[name], schema)
    hint = choices(name, [*optimizer_types(), *schedule_types(), *presets.summaries(), *keys])
    raise ConfigError.at((), f"unknown type {name!r}. {hint}")


@click.command("describe")
@click.argument("name")
@json_option
def command(name: str, as_json: bool) -> None:
    """Show what an optimizer, a schedule, a preset or a recipe's key does, and its options."""
    data, lines = _described(name)
    print_json(data) if as_json else click.echo("\n".join(lines).rstrip())
