"""Reads and writes recipe files, as YAML, JSON or TOML."""

import io
import json
import math
import re
import tomllib
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

from downslope.atomic import replacing
from downslope.config.limits import MAX_DEPTH, MAX_SIZE, TOO_DEEP
from downslope.config.yaml_format import Lines, dump_yaml, read_yaml
from downslope.errors import ConfigError, Problem, choices
from downslope.errors import Path as Keys

FORMATS = ("yaml", "json", "toml")


def format_of(path: Path) -> str:
    """A file is YAML unless its name says otherwise. YAML also reads most JSON."""
    suffix = path.suffix.lower().removeprefix(".")
    return suffix if suffix in FORMATS else "yaml"


def read_text(path: Path) -> str:
    """A file's text, with U+FFFD for each byte that is not Unicode. Comments may have those."""
    try:
        with path.open("rb") as file:
            content = file.read(MAX_SIZE + 1)
    except (OSError, ValueError) as error:
        reason = getattr(error, "strerror", error)
        raise ConfigError.at((), f"cannot read the file: {reason}. Check the path") from None
    if len(content) > MAX_SIZE:
        raise ConfigError.at((), "the file is over 1 MB, too large for a recipe; check the path")
    return io.TextIOWrapper(io.BytesIO(content), json.detect_encoding(content), "replace").read()


def parse_text(text: str, kind: str) -> tuple[Any, list[Problem]]:
    """The data in a file's text, and any ambiguities in it."""
    if not text.strip():
        raise ConfigError.at((), "the file is empty; expected a recipe with an optimizer in it")
    if text.lstrip().startswith("```"):
        raise ConfigError.at((), "the file is inside a Markdown fence; remove the ``` lines")
    try:
        if kind == "yaml":
            data, _, problems = read_yaml(text)
            return data, problems
        return _read_json(text) if kind == "json" else (_read_toml(text), [])
    except RecursionError:
        raise ConfigError.at((), TOO_DEEP) from None


def key_lines(text: str, kind: str) -> Lines:
    """The line of each path in a text that `parse_text` has read. JSON is nearly always YAML."""
    with suppress(ConfigError, RecursionError):
        return dict(_toml_lines(text)) if kind == "toml" else read_yaml(text)[1]
    return {}


def _read_json(text: str) -> tuple[Any, list[Problem]]:
    repeated: list[str] = []

    def mapping(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        repeated.extend(key for key, count in Counter(key for key, _ in pairs).items() if count > 1)
        return dict(pairs)

    try:
        data = json.loads(text, object_pairs_hook=mapping)
    except ValueError as error:
        line = getattr(error, "lineno", None)
        raise _syntax("JSON", getattr(error, "msg", error), text, line) from None
    problems = [Problem((key,), "is a duplicate key; keep one") for key in repeated]
    with suppress(ConfigError, RecursionError):  # The YAML parser can say where they are.
        problems = problems and (read_yaml(text)[2] or problems)
    return data, problems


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


def _read_toml(text: str) -> Any:
    if re.search(
        rf"""(?m)^[ \t\[]*(?:(?:[\w-]+|"[^"\n]*"|'[^'\n]*')[ \t]*\.[ \t]*){{{MAX_DEPTH}}}""", text
    ):
        raise ConfigError.at((), TOO_DEEP)
    try:
        return tomllib.loads(text)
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
    return dump_yaml(data)


def write_file(path: Path, text: str) -> None:
    """Replace a file, which is whole at every moment."""
    with replacing(path) as file:
        file.write(text.encode())
