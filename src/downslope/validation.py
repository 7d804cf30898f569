"""The base of every validated block, and the translation of pydantic's errors into ours."""

import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any, TypeVar

import numpy as np
import torch
from pydantic import BaseModel, ConfigDict, ValidationError, ValidationInfo, field_validator

from downslope.errors import ConfigError, Path, Problem, choices


def plain(value: Any) -> Any:
    """Tensors and NumPy values as Python's numbers and tuples."""
    if isinstance(value, torch.Tensor | np.ndarray | np.generic):
        value = value.item() if np.prod(value.shape) == 1 else value.tolist()
    return tuple(map(plain, value)) if isinstance(value, list | tuple) else value


class Block(BaseModel):
    """A block of a recipe. It is frozen, and refuses unknown keys and non-finite numbers."""

    model_config = ConfigDict(
        extra="forbid",
        frozen=True,
        allow_inf_nan=False,
        defer_build=True,
        use_attribute_docstrings=True,
    )

    @classmethod
    def offered(cls) -> list[str]:
        """The names of the keys that apply."""
        return list(cls.model_fields)

    @field_validator("*", mode="before")
    @classmethod
    def _plain_numbers(cls, value: Any, info: ValidationInfo) -> Any:
        value, field = plain(value), info.field_name or ""
        has_flag = bool in map(type, value if isinstance(value, tuple) else (value,))
        if has_flag and not re.search("bool|True", str(cls.model_fields[field].annotation)):
            raise TypeMismatch
        return value


class TypeMismatch(ValueError):
    """Raised by a validator, to have the field's allowed values spelled out."""


B = TypeVar("B", bound=Block)


def validate(model: type[B], data: Any, path: Path = ()) -> B:
    """`data` as a `model`, or a ConfigError with every mistake in it."""
    if isinstance(data, model):
        return data
    if not isinstance(data, Mapping):
        keys = ", ".join(model.model_fields)
        raise ConfigError.at(path, f"got {brief(data)}; expected a mapping with keys among {keys}")
    try:
        return model.model_validate(dict(data))
    except ValidationError as error:
        problems = [_problem(model, data, detail, path) for detail in error.errors()]
        raise ConfigError(dict.fromkeys(problems)) from None


def _problem(model: type[Block], data: Mapping[str, Any], detail: Any, path: Path) -> Problem:
    cause = detail.get("ctx", {}).get("error")
    if isinstance(cause, ConfigError):
        return Problem(path + cause.problems[0].path, cause.problems[0].message)
    if not detail["loc"]:
        return Problem(path, str(cause or detail["msg"]))
    key = detail["loc"][0]
    if key not in model.model_fields:
        message = f"unknown option (given {brief(detail['input'])}). "
        return Problem((*path, str(key)), message + choices(key, model.offered()))
    schema = model.model_json_schema()["properties"][key]
    if key not in data:
        return Problem((*path, key), f"is missing; expected {allowed(schema)}")
    message = f"got {brief(data[key])}; expected {allowed(schema)}"
    if cause is not None and not isinstance(cause, TypeMismatch):
        message = f"got {brief(data[key])}; {cause}"
    elif words := [w for s in (schema, *schema.get("anyOf", ())) for w in s.get("enum", ())]:
        hint = choices(data[key], map(str, words)).partition("Allowed")[0].strip()
        message += f". {hint}" if hint and isinstance(data[key], str) else ""
    return Problem((*path, key), message)


def brief(value: Any) -> str:
    """A value as it appears in a message."""
    text = repr(value)
    return text if len(text) <= 80 else text[:77] + "..."


_BOUNDS = {"minimum": ">=", "exclusiveMinimum": ">", "maximum": "<=", "exclusiveMaximum": "<"}
_KINDS = {
    "number": "a number",
    "integer": "a whole number",
    "boolean": "true or false",
    "null": "null",
    "string": "text",
    "object": "a mapping",
}


def allowed(schema: Mapping[str, Any]) -> str:
    """The values that a JSON schema admits, in words."""
    if "anyOf" in schema:
        return " or ".join(map(allowed, schema["anyOf"]))
    if "const" in schema or "enum" in schema:
        return " or ".join(map(repr, schema.get("enum") or [schema["const"]]))
    if "prefixItems" in schema:
        items = [allowed(item) for item in schema["prefixItems"]]
        same = len(set(items)) == 1
        return f"{len(items)} values, " + (f"each {items[0]}" if same else ", then ".join(items))
    if "items" in schema:
        return f"a list, each item {allowed(schema['items'])}"
    bounds = [f"{sign} {schema[key]:g}" for key, sign in _BOUNDS.items() if key in schema]
    return f"{_KINDS.get(schema.get('type', ''), 'a value')} {' and '.join(bounds)}".strip()


class Problems:
    """Gathers the mistakes of several blocks, so that they are reported together."""

    def __init__(self) -> None:
        self.found: list[Problem] = []

    def add(self, path: Path, message: str) -> None:
        """Keep one more mistake."""
        self.found.append(Problem(path, message))

    @contextmanager
    def gather(self) -> Iterator[None]:
        """Keep a ConfigError raised inside, and go on."""
        try:
            yield
        except ConfigError as error:
            self.found += error.problems

    def check(self) -> None:
        """Raise what has been gathered."""
        if self.found:
            raise ConfigError(dict.fromkeys(self.found))
