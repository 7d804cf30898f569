"""Refuses content that is too large for a recipe, before anything expands or prints it."""

from collections.abc import Iterator, Mapping
from typing import Any

from downslope.errors import ConfigError, Path

MAX_SIZE = 2**20
MAX_DEPTH = 32
TOO_DEEP = f"the content is nested over {MAX_DEPTH} deep; check that this is a recipe"


def walk(data: Any, path: Path = ()) -> Iterator[tuple[Path, Any]]:
    """Every key and value in nested data, with its path."""
    yield path, data
    if isinstance(data, Mapping | list | tuple):
        if len(path) >= MAX_DEPTH:
            raise ConfigError.at((), TOO_DEEP)
        for key, item in data.items() if isinstance(data, Mapping) else enumerate(data):
            yield path, key
            yield from walk(item, (*path, key))


def check_size(data: Any) -> None:
    """Refuse too many values, too deep a nesting, and integers that Python will not print."""
    for count, (path, value) in enumerate(walk(data)):
        if count > 2 * MAX_SIZE:
            raise ConfigError.at((), "the content has over a million values; is it a recipe?")
        if isinstance(value, int) and value.bit_length() > 2000:
            raise ConfigError.at(path, "is a number of over 600 digits; give a smaller one")
