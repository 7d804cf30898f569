"""Reads and writes recipe files, as YAML, JSON or TOML."""

import json
import math
import re
import tomllib
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import yaml

from downslope.atomic import replacing
from downslope.config.text import MOST_DEPTH, TOO_DEEP, read_text
from downslope.config.yaml_reader import RESOLVERS, Lines, read_yaml
from downslope.errors import ConfigError, Problem, choices
from downslope.errors import Path as Keys

FORMATS = ("yaml", "json", "toml")


class Document(NamedTuple):
    """A file's data, the line of each path in it, and the ambiguities found in reading it."""

    data: Any
    lines: Lines
    problems: list[Problem]


def format_of(path: Path) -> str:
    """A file is YAML unless its name says otherwise. YAML also reads most JSON."""
    suffix = path.suffix.lower().removeprefix(".")
    return suffix if suffix in FORMATS else "yaml"


def read_file(path: Path) -> Document:
    """The content of a file."""
    text = read_text(path)
    if not text.strip():
        raise ConfigError.at((), "the file is empty; expected a recipe with an optimizer in it")
    if text.lstrip().startswith("```"):
        raise ConfigError.at((), "the file is inside a Markdown fence; remove the ``` lines")
    try:
        return Document(*_READERS[format_of(path)](text))
    except RecursionError:
        raise ConfigError.at((), TOO_DEEP) from None


def _read_json(text: str) -> tuple[Any, Lines, list[Problem]]:
    repeated: list[str] = []

    def mapping(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        repeated.extend(key for key, count in Counter(key for key, _ in pairs).items() if count > 1)
        return dict(pairs)

    try:
        data = json.loads(text, object_pairs_hook=mapping)
    except ValueError as error:
        line = getattr(error, "lineno", None)
        raise _syntax("JSON", getattr(error, "msg", error), text, line) from None
    lines: Lines = {}
    problems = [Problem((key,), "is a duplicate key; keep one") for key in repeated]
    with suppress(ConfigError):  # Python's parser knows no lines, but JSON is nearly always YAML.
        _, lines, problems = read_yaml(text.replace("\t", " "))
    return data, lines, problems


def _syntax(name: str, problem: object, text: str, line: int | None) -> ConfigError:
    row = "".join(text.split("\n")[line - 1 : line]) if line else ""
    causes = {
        r"[:=]\s*-?\d+,\d": "write decimals with a point, not a comma",
        r"^\s*[}\]]|,\s*[}\]]": "look for a comma before the closing bracket",
        r"(^|\s)(//|/\*)": f"{name} has no such comments",
        "[\u2018\u2019\u201c\u201d]": "use straight quotes",
    }
    hint = next((f"; {cause}" for pattern, cause in causes.items() if re.search(pattern, row)), "")
    return ConfigError([Problem((), f"this is not valid {name}: {problem}{hint}", line=line)])


def _read_toml(text: str) -> tuple[Any, Lines, list[Problem]]:
    if re.search(
        rf"""(?m)^[ \t\[]*(?:(?:[\w-]+|"[^"\n]*"|'[^'\n]*')[ \t]*\.[ \t]*){{{MOST_DEPTH}}}""", text
    ):
        raise ConfigError.at((), TOO_DEEP)
    try:
        return tomllib.loads(text), dict(_toml_lines(text)), []
    except ValueError as error:
        found = re.search(r"at line (\d+)", str(error))
        problem = re.sub(
            r"Cannot (overwrite a value|declare .* twice)", "a duplicate key", str(error)
        )
        raise _syntax("TOML", problem, text, int(found[1]) if found else None) from None


def _toml_lines(text: str) -> Iterator[tuple[Keys, int]]:
    """The lines of tables and of keys that start a line. Inline keys go by what holds them."""
    table: Keys = ()
    counts: dict[Keys, int] = {}
    for number, row in enumerate(text.split("\n"), 1):
        if found := re.match(r"""\s*(\[\[?)?([\w\-."' ]+)[=\]]""", row):
            path = () if found[1] else table
            keys = [key.strip("\"' ") for key in found[2].split(".")]
            for at, key in enumerate(keys, 1):
                path = (*path, key)
                if found[1] == "[[" and at == len(keys):
                    counts[path] = counts.get(path, -1) + 1
                path = (*path, counts[path]) if path in counts else path
            table = path if found[1] else table
            yield path, number


_READERS = {"yaml": read_yaml, "json": _read_json, "toml": _read_toml}


def _writable(value: Any, kind: str, path: Keys = ()) -> Any:
    """Plain data. What the format lacks is written as a word that the reader takes back."""
    if isinstance(value, dict):
        return {key: _writable(item, kind, (*path, key)) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_writable(item, kind, (*path, at)) for at, item in enumerate(value)]
    if value is None:
        return "none" if kind == "toml" else None
    if not isinstance(value, str | int | float):
        raise ConfigError.at(path, "is a Python object, which a file cannot hold")
    return "inf" if kind == "json" and value == math.inf else value


def dumps(data: dict[str, Any], kind: str) -> str:
    """Data as the text of a file."""
    if kind not in FORMATS:
        raise ConfigError.at("format", f"unknown format {kind!r}. {choices(kind, FORMATS)}")
    data = _writable(data, kind)
    if kind == "json":
        return json.dumps(data, indent=2) + "\n"
    if kind == "toml":
        import tomli_w

        return tomli_w.dumps(data)
    return yaml.dump(data, Dumper=_Dumper, sort_keys=False)


class _Dumper(yaml.SafeDumper):
    """Quotes text that our reader would take for a number."""

    yaml_implicit_resolvers = RESOLVERS


def write_file(path: Path, text: str) -> None:
    """Replace a file, which is whole at every moment."""
    with replacing(path) as file:
        file.write(text.encode())
