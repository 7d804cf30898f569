"""The JSON Schema of a recipe, for editors to complete and check it with."""

import inspect
import json
import math
import re
from collections.abc import Iterable
from typing import Annotated, Any

from pydantic import ConfigDict, Field, WithJsonSchema
from pydantic.json_schema import GenerateJsonSchema

from downslope.algorithms.options import Positive
from downslope.algorithms.registry import ALGORITHMS
from downslope.compat.names import TORCH_FLAGS, synonyms
from downslope.config.blocks import spellings
from downslope.config.matching import Match
from downslope.config.settings import Clip, RuleSettings, Settings
from downslope.schedules.options import Ends
from downslope.schedules.registry import NESTED, NestedSchedule, find_schedule, schedule_types
from downslope.validation import Block

Schema = dict[str, Any]
_LINK = "#/$defs/"


def _ref(name: str) -> Schema:
    return {"$ref": _LINK + name}


def _defined(name: str) -> WithJsonSchema:
    """Stands for one of our definitions, since pydantic refuses a `$ref` that is not its own."""
    return WithJsonSchema({"title": _LINK + name})


_OptionSchedules = dict[str, Annotated[object, _defined("option_schedule")]] | None


class _Rule(RuleSettings):
    model_config = ConfigDict(json_schema_extra={"minProperties": 2})

    match: Annotated[Match, Field(json_schema_extra={"minProperties": 1})]
    """Which parameters it applies to."""
    optimizer: Annotated[object, _defined("override")] = Field(default_factory=dict)
    """Options that override the main optimizer's, or an optimizer of another `type`."""
    schedule: NestedSchedule | None = None
    """A schedule that replaces the main one for these parameters."""
    option_schedules: _OptionSchedules = None
    """Adds to the recipe's `option_schedules`, or overrides them. null turns one off."""


class _Recipe(Settings):
    """A downslope recipe."""

    optimizer: Annotated[object, _defined("optimizer")]
    """The optimizer for all parameters that no rule in `groups` matches."""
    groups: list[_Rule] | None = None
    """Rules for parameter groups. A parameter goes to the first rule that matches it, and rules
    with `combine` apply in addition."""
    schedule: NestedSchedule | None = None
    """The learning-rate schedule."""
    option_schedules: _OptionSchedules = None
    """A schedule for each of any other numeric options, such as `weight_decay` or `betas[0]`. It
    multiplies the option's value, or goes `from` one value `to` another."""
    clip: Clip | Positive | None = None
    """Gradient clipping. A number is short for `global_norm`."""
    schema_file: str = Field(default_factory=str, alias="$schema")


class _StrictJson(GenerateJsonSchema):
    """JSON has no infinity, so recipes write it as a word."""

    def float_schema(self, schema: Any) -> Schema:
        number = super().float_schema(schema)
        return {"anyOf": [number, {"const": "inf"}]} if schema.get("allow_inf_nan") else number

    def encode_default(self, dft: Any) -> Any:
        return "inf" if dft == math.inf else super().encode_default(dft)


def _linked(node: Schema) -> Schema:
    """A part of the schema without its title, and with the `$ref` that the title stands for."""
    title = node.pop("title") if isinstance(node.get("title"), str) else ""
    name = "schedule" if title == NESTED else title.partition(_LINK)[2]
    return node | _ref(name) if name else node


def _object(model: type[Block], definitions: Schema) -> Schema:
    text = json.dumps(model.model_json_schema(schema_generator=_StrictJson))
    schema: Schema = json.loads(text, object_hook=_linked)
    definitions.update(schema.pop("$defs", {}))
    for name in model.model_fields.keys() - model.offered():
        del schema["properties"][name]
    return schema


def _names(names: Iterable[str], others: Iterable[str] = (), *, shorthands: bool = False) -> Schema:
    """These names, for completion; and as a pattern, their other spellings and `others`."""
    names = list(names)

    def spelled(name: str) -> str:
        letters = re.sub("[_-]", "", name)
        return "[_-]?".join(f"[{c.lower()}{c.upper()}]" if c.isalpha() else c for c in letters)

    pattern = f"({'|'.join(map(spelled, [*names, *others]))})"
    if shorthands:
        pattern = f"({spelled('paged')}[_-]?)?{pattern}([_-]?(4|8|32)[_-]?{spelled('bit')})?"
        names += [
            f"{a}{n}{b}"
            for n in names
            for a in ("", "paged_")
            for b in ("", "_8bit", "_4bit")
            if a or b
        ]
    return {"type": "string", "anyOf": [{"enum": names}, {"pattern": f"^{pattern}$"}]}


def _when_typed(names: Schema, then: Schema) -> Schema:
    return {
        "if": {"type": "object", "properties": {"type": names}, "required": ["type"]},
        "then": then,
    }


def _algorithm(name: str, definitions: Schema) -> Schema:
    algorithm = ALGORITHMS[name]
    schema = _object(algorithm.options, definitions)
    options = schema["properties"]
    options |= {alias: options[proper] for alias, proper in spellings(algorithm).items()}
    for flag in TORCH_FLAGS:
        values = [True] * (flag in ("foreach", "fused")) + [False, None]
        options[flag] = {"enum": values, "description": "Accepted for torch.optim's sake."}
    if algorithm.fallback:
        about = "The optimizer for all but the hidden matrices."
        options["fallback"] = {
            "anyOf": [_ref("override"), {"type": "null"}],
            "default": algorithm.fallback,
            "description": about,
        }
    options["type"] = True
    return schema | {"description": inspect.getdoc(type(algorithm))}


def json_schema() -> Schema:
    """The JSON Schema (draft 2020-12) of a recipe, with every type that is registered now.

    It checks each option's name, type and range. Rules between options are left to `Recipe.load`.
    """
    definitions: Schema = {}
    optimizers, schedules, plain_schedules = [], [], []
    for name in sorted(ALGORITHMS):
        definitions[f"optimizer.{name}"] = _algorithm(name, definitions)
        others = [other for other, meant in synonyms().items() if meant == name]
        names = _names([name], others, shorthands=not ALGORITHMS[name].wraps)
        optimizers.append(_when_typed(names, _ref(f"optimizer.{name}")))
    for name in schedule_types():
        schema = definitions[f"schedule.{name}"] = _object(find_schedule(name), definitions)
        schema["properties"]["type"] = True
        schedules.append(_when_typed(_names([name]), _ref(f"schedule.{name}")))
        plain_schedules += [] if schema.get("required") else [name]

    types = {"anyOf": [case["if"]["properties"]["type"] for case in optimizers]}
    typed = {
        "type": "object",
        "properties": {"type": types},
        "required": ["type"],
        "allOf": optimizers,
    }
    # Without a type, a block's options are those of whichever block it overrides.
    untyped = {
        "type": "object",
        "not": {"required": ["type"]},
        "anyOf": [case["then"] for case in optimizers],
    }
    schedule = {
        "type": "object",
        "properties": {"type": _names(schedule_types())},
        "required": ["type"],
        "allOf": schedules,
    }
    definitions["optimizer"] = {"if": {"type": "string"}, "then": types, "else": typed}
    definitions["override"] = {"anyOf": [_ref("optimizer"), untyped]}
    definitions["schedule"] = {
        "if": {"type": "string"},
        "then": _names(plain_schedules),
        "else": schedule,
    }
    ends = _object(Ends, definitions)["properties"]
    definitions["option_schedule"] = {
        "if": {"type": "object"},
        "then": {"properties": {"type": _names(schedule_types()), **ends}, "required": ["type"]},
        "else": {"anyOf": [_names(plain_schedules), {"type": "null"}]},
    }
    about = {"$schema": _StrictJson.schema_dialect, "title": "downslope recipe"}
    return about | _object(_Recipe, definitions) | {"$defs": definitions}
