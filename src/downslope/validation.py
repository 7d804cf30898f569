"""The base of every validated block, and the translation of pydantic's errors into ours."""

import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from functools import cache, partial
from typing import Annotated, Any, TypeVar, get_args, get_origin

import numpy as np
import torch
from pydantic import (
    BaseModel,
    ConfigDict,
    TypeAdapter,
    ValidationError,
    ValidationInfo,
    field_validator,
)

from downslope.errors import ConfigError, Path, Problem, choices, did_you_mean

_NUMBERS_AND_NULL = frozenset([float, int, type(None)])


def plain(value: Any) -> Any:
    """Tensors and NumPy values as Python's numbers and tuples."""
    if isinstance(value, torch.Tensor | np.ndarray | np.generic):
        if isinstance(value, torch.Tensor) and (value.is_meta or value.layout != torch.strided):
            return value
        value = value.item() if np.prod(value.shape) == 1 else value.tolist()
    # ListConfig is OmegaConf's list.
    is_list = isinstance(value, list | tuple) or type(value).__name__ == "ListConfig"
    return tuple(map(plain, value)) if is_list else value


def is_number(value: object) -> bool:
    """Whether it is a float other than NaN, or an integer that arithmetic with floats can take."""
    return (
        abs(value) < 2**63
        if isinstance(value, int)
        else isinstance(value, float) and value == value
    )


class Block(BaseModel):
    """A block of a recipe. It is frozen, and refuses unknown keys and non-finite numbers."""

    model_config = ConfigDict(
        extra="forbid",
        frozen=True,
        allow_inf_nan=False,
        defer_build=True,
    )

    @classmethod
    def offered(cls) -> list[str]:
        """The names of the keys that apply."""
        return list(cls.model_fields)

    @field_validator("*", mode="before")
    @classmethod
    def _normalize(cls, value: Any, info: ValidationInfo) -> Any:
        kind = type(value)
        if kind in _NUMBERS_AND_NULL:  # This runs at every step in which an option changed.
            return value
        if kind is tuple and _NUMBERS_AND_NULL.issuperset(map(type, value)):
            return value
        takes_bool, takes_null, words = _spellings(cls, info.field_name)
        if kind is bool and takes_bool:
            return value
        value = value if kind is str else plain(value)
        if isinstance(value, str):
            if takes_null and is_null(value):
                return None
            return words.get(value.strip().lower(), value)
        if not takes_bool and bool in map(type, value if isinstance(value, tuple) else [value]):
            raise TypeMismatch
        return value

    @classmethod
    def __get_pydantic_json_schema__(cls, core_schema: Any, handler: Any) -> Any:
        """Add the fields' docstrings. `use_attribute_docstrings` would slow the import by half."""
        schema = handler(core_schema)
        options = handler.resolve_ref_schema(schema).get("properties", {})
        for kind in cls.__mro__:
            for name, text in _docstrings(kind).items() if issubclass(kind, Block) else ():
                options.get(name, {}).setdefault("description", text)
        return schema

    def as_data(self) -> dict[str, Any]:
        """The keys that were given, as plain data."""
        return {key: as_data(value) for key, value in self if key in self.model_fields_set}


@cache
def _spellings(model: Any, name: str) -> tuple[bool, bool, dict[str, Any]]:
    """Whether a field takes booleans, whether it takes null, and its literals in lower case."""
    leaves = list(_leaves(model.model_fields[name].annotation))
    takes_bool = any(leaf is bool or leaf is Any or isinstance(leaf, bool) for leaf in leaves)
    literals = [] if str in leaves else [leaf for leaf in leaves if isinstance(leaf, str | int)]
    return takes_bool, type(None) in leaves, {str(leaf).lower(): leaf for leaf in literals}


@cache
def _docstrings(kind: Any) -> dict[str, str]:
    """The docstrings of a class's attributes, where its source is at hand."""
    with suppress(ImportError, OSError, TypeError, SyntaxError):
        from pydantic._internal._docs_extraction import extract_docstrings_from_cls

        return extract_docstrings_from_cls(kind, use_inspect=True)
    return {}


def as_data(value: Any) -> Any:
    """A value, with any blocks in it as plain data."""
    if isinstance(value, Block):
        return value.as_data()
    if isinstance(value, dict):
        return {key: as_data(item) for key, item in value.items()}
    return list(map(as_data, value)) if isinstance(value, list | tuple) else value


def is_null(value: object) -> bool:
    """TOML has no null, and Python's spelling is not YAML's, so the words count too."""
    return value is None or (isinstance(value, str) and value.lower() in ("none", "null"))


def _leaves(kind: Any) -> Iterator[Any]:
    """The plain types and literal values in an annotation."""
    args = get_args(kind)
    if not args:
        yield kind
    for arg in args[:1] if get_origin(kind) is Annotated else args:
        yield from _leaves(arg)


class TypeMismatch(ValueError):
    """Raised by a validator, to have the field's allowed values spelled out."""


_FLOAT = frozenset([float])
_set = object.__setattr__
B = TypeVar("B", bound=Block)


def _number_checks(model: type[Block]) -> dict[str, Callable[[Any], Any]]:
    """pydantic's check of each field that no validator of the model has a say in."""
    own = model.__pydantic_decorators__
    if own.model_validators or model.__pydantic_post_init__:
        return {}
    others = [it for name, it in own.field_validators.items() if name != "_normalize"]
    watched = {name for validator in others for name in validator.info.fields}
    adapter: Any = partial(TypeAdapter, config=ConfigDict(allow_inf_nan=False))
    return {
        name: adapter(field.rebuild_annotation()).validator.validate_python
        for name, field in model.model_fields.items()
        if watched.isdisjoint((name, "*")) and float in _leaves(field.annotation)
        if not any(
            isinstance(leaf, type) and leaf not in _NUMBERS_AND_NULL
            for leaf in _leaves(field.annotation)
        )
    }


@cache
def _checks_and_field_count(model: Any) -> tuple[dict[str, Callable[[Any], Any]], int]:
    return _number_checks(model), len(model.model_fields)


def with_floats(block: B, names: Iterable[str], source: Mapping[str, Any]) -> B | None:
    """The block with some of its floats, or tuples of them, replaced by those in `source`.

    This is for options that move at every step. It gives None where it takes `validate` to tell.
    """
    model, values = type(block), block.__dict__.copy()
    checks, field_count = _checks_and_field_count(model)
    if len(values) != field_count:  # A cached property would go stale.
        return None
    for name in names:
        value: Any = source.get(name)
        if name not in checks or (kind := type(value)) is not type(old := values[name]):
            return None
        if kind is not float and not (
            kind is tuple and len(value) == len(old) and _FLOAT.issuperset(map(type, value))
        ):
            return None
        try:
            values[name] = checks[name](value)
        except ValidationError:
            return None
    new = object.__new__(model)  # `model_copy` takes several times as long.
    _set(new, "__dict__", values)
    _set(new, "__pydantic_fields_set__", block.__pydantic_fields_set__)
    _set(new, "__pydantic_extra__", block.__pydantic_extra__)
    _set(new, "__pydantic_private__", block.__pydantic_private__)
    return new


def validate(model: type[B], data: Any, path: Path = (), spelling: Mapping[str, str] = {}) -> B:
    """`data` as a `model`, or a ConfigError with every mistake in it.

    `spelling` has the keys that the user wrote under another name.
    """
    if type(data) is not dict:
        if isinstance(data, model):
            return data
        if not isinstance(data, Mapping):
            expected = f"a mapping with keys among {', '.join(model.model_fields)}"
            raise ConfigError.at(path, f"got {brief(data)}; expected {expected}")
    try:
        return model.model_validate(dict(data))
    except ValidationError as error:
        found = (problem for it in error.errors() for problem in _problems(model, data, it))
        raise ConfigError(
            dict.fromkeys(
                Problem((*path, *(spelling.get(str(k), k) for k in keys[:1]), *keys[1:]), message)
                for keys, message, *_ in found
            )
        ) from None


def _problems(model: type[Block], data: Mapping[str, Any], detail: Any) -> Iterator[Problem]:
    cause, place = detail.get("ctx", {}).get("error"), tuple(detail["loc"])
    key = place[0] if place else None
    field = model.model_fields.get(key or "")
    leaves = _leaves(field.annotation) if field else ()
    inner = [leaf for leaf in leaves if isinstance(leaf, type) and issubclass(leaf, Block)]
    if isinstance(cause, ConfigError):
        yield from (Problem(place + problem.path, problem.message) for problem in cause.problems)
    elif key is None:
        yield Problem((), str(cause or detail["msg"]))
    elif field is None:
        message = f"unknown option (given {brief(detail['input'])}). "
        yield Problem((str(key),), message + choices(key, model.offered()))
    elif inner and isinstance(data.get(key), Mapping) and get_origin(field.annotation) is not tuple:
        for problem in _problems(inner[0], data[key], {**detail, "loc": place[1:]}):
            yield Problem((key, *problem.path), problem.message)
    elif not (inner and detail["type"] == "too_short" and data[key]):  # Its items were reported.
        schema = model.model_json_schema()["properties"][key]
        yield Problem((key,), _mismatch(data, key, schema, cause))


def _mismatch(data: Mapping[str, Any], key: str, schema: Any, cause: object) -> str:
    if key not in data:
        return f"is missing; expected {allowed(schema)}"
    value = data[key]
    if cause is not None and not isinstance(cause, TypeMismatch):
        return f"got {brief(value)}; {cause}"
    message = f"got {brief(value)}; expected {allowed(schema)}"
    kinds = schema, *schema.get("anyOf", ())
    words = [str(w) for s in kinds for w in s.get("enum", [s["const"]] if "const" in s else ())]
    if isinstance(value, str) and re.fullmatch(r"\s*[-+]?[\d.]+(,\d+)+\S*\s*", value):
        return f"{message}. The comma is ambiguous: write decimals with a point, and no separators"
    if isinstance(value, list) and len(value) > schema.get("maxItems", len(value)) and 0 in value:
        return f"{message}. If those are decimal commas, write points"
    return message + did_you_mean(value, words) if isinstance(value, str) else message


def brief(value: Any) -> str:
    """A value as it appears in a message."""
    try:
        text = repr(value)
    except ValueError:  # Python prints no integer of over 4,300 digits.
        return "a number too long to print"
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
    if "$ref" in schema:
        return "a mapping"
    if "examples" in schema:
        return f"text like {' or '.join(map(repr, schema['examples']))}"
    if "const" in schema or "enum" in schema:
        values = schema.get("enum") or [schema["const"]]
        return " or ".join(str(it).lower() if type(it) is bool else repr(it) for it in values)
    if "prefixItems" in schema:
        items = [allowed(item) for item in schema["prefixItems"]]
        same = len(set(items)) == 1
        return f"{len(items)} values, " + (f"each {items[0]}" if same else ", then ".join(items))
    if "items" in schema:
        return f"a list, each item {allowed(schema['items'])}"
    other = schema["title"] if schema.get("title", "").startswith("a ") else "a value"
    bounds = [f"{sign} {schema[key]:g}" for key, sign in _BOUNDS.items() if key in schema]
    return f"{_KINDS.get(schema.get('type', ''), other)} {' and '.join(bounds)}".strip()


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
