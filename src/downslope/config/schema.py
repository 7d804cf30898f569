"""The JSON Schema of a recipe, for editors to complete and check it with."""

import inspect
import re
from collections.abc import Iterable
from typing import Any

from downslope.algorithms.registry import ALGORITHMS
from downslope.compat.names import TORCH_FLAGS
from downslope.config.blocks import spellings
from downslope.config.matching import Match
from downslope.config.settings import Clip, Settings
from downslope.schedules.registry import NESTED, find_schedule, schedule_types
from downslope.validation import Block

Schema = dict[str, Any]


def _ref(name: str) -> Schema:
    return {"$ref": f"#/$defs/{name}"}


def _or_null(schema: Schema) -> Schema:
    return {"anyOf": [schema, {"type": "null"}]}


def _cleaned(node: Any) -> Any:
    """A piece of pydantic's schema, without titles and in strict JSON."""
    if isinstance(node, list | tuple):
        return list(map(_cleaned, node))
    if not isinstance(node, dict):
        return node
    if node.get("title") == NESTED:
        return _ref("schedule") | {key: node[key] for key in node.keys() & {"description"}}
    node = {k: _cleaned(v) for k, v in node.items() if not (k == "title" and isinstance(v, str))}
    return node | {"default": "inf"} if node.get("default") == float("inf") else node


def _object(model: type[Block], definitions: Schema) -> Schema:
    schema = _cleaned(model.model_json_schema())
    definitions.update(schema.pop("$defs", {}))
    schema["properties"] = {name: schema["properties"][name] for name in model.offered()}
    for name, option in schema["properties"].items():
        if any(getattr(rule, "allow_inf_nan", False) for rule in model.model_fields[name].metadata):
            about = {key: option.pop(key) for key in ("default", "description")}
            schema["properties"][name] = {"anyOf": [option, {"const": "inf"}], **about}
    return dict(schema)


def _names(names: Iterable[str], *, shorthands: bool = False) -> Schema:
    """These names, for completion; and as a pattern, their other spellings."""
    names = list(names)

    def spelled(name: str) -> str:
        letters = re.sub("[_-]", "", name)
        return "[_-]?".join(f"[{c.lower()}{c.upper()}]" if c.isalpha() else c for c in letters)

    pattern = f"({'|'.join(map(spelled, names))})"
    if shorthands:
        pattern = f"({spelled('paged')}[_-]?)?{pattern}([_-]?{spelled('8bit')})?"
        names += [
            f"{a}{n}{b}"
            for n in names
            for a, b in [("", "_8bit"), ("paged_", ""), ("paged_", "_8bit")]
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
        options["fallback"] = _or_null(_ref("override")) | {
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
        names = _names([name], shorthands=not ALGORITHMS[name].wraps)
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

    match = _object(Match, definitions) | {"minProperties": 1}
    rule = {
        "type": "object",
        "properties": {
            "match": match,
            "optimizer": _ref("override"),
            "schedule": _or_null(_ref("schedule")),
        },
        "required": ["match"],
        "minProperties": 2,
        "additionalProperties": False,
    }
    sections = {
        "optimizer": _ref("optimizer")
        | {"description": "What updates the parameters that no rule takes."},
        "groups": {
            "type": ["array", "null"],
            "items": rule,
            "description": "The first match wins.",
        },
        "schedule": _or_null(_ref("schedule")) | {"description": "The rate over the run."},
        "clip": _or_null(_object(Clip, definitions)),
        "$schema": {"type": "string"},
    }
    return {
        "$schema": "https://json-schema.org/draft/2020-12/schema",
        "title": "downslope recipe",
        "type": "object",
        "properties": sections | _object(Settings, definitions)["properties"],
        "required": ["optimizer"],
        "additionalProperties": False,
        "$defs": definitions,
    }
