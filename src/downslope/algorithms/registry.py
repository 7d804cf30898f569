"""All algorithms by their type names."""

import re
from typing import Any, TypeVar

from downslope.algorithms.base import Algorithm
from downslope.algorithms.options import Options
from downslope.errors import ConfigError

ALGORITHMS: dict[str, Algorithm[Any]] = {}

A = TypeVar("A", bound=type[Algorithm[Any]])


def register_optimizer(algorithm: A) -> A:
    """Make an `Algorithm` subclass available under its `name`. Use it as a class decorator."""
    if not (isinstance(algorithm, type) and issubclass(algorithm, Algorithm)):
        raise ConfigError.at((), f"{algorithm!r} is not a subclass of downslope.rules.Algorithm")
    name, options = getattr(algorithm, "name", None), getattr(algorithm, "options", None)
    if not isinstance(name, str) or not re.fullmatch(r"(?!paged_)[a-z]\w*(?<!_8bit)", name):
        message = "expected a lower-case word that neither starts with paged_ nor ends with _8bit"
        raise ConfigError.at("name", f"got {name!r}; {message}")
    if not (isinstance(options, type) and issubclass(options, Options)):
        raise ConfigError.at("options", "expected a subclass of downslope.rules.Options")
    if "lr" not in options.model_fields:
        raise ConfigError.at("options", f"{options.__name__} needs a field named lr")
    # The same definition may run again, as in a notebook.
    known = type(ALGORITHMS[name]) if name in ALGORITHMS else algorithm
    if (known.__module__, known.__qualname__) != (algorithm.__module__, algorithm.__qualname__):
        raise ConfigError.at("name", f"{name!r} is taken by {known.__module__}; choose another")
    ALGORITHMS[name] = algorithm()
    return algorithm


def optimizer_types() -> list[str]:
    """The name of every registered algorithm."""
    return sorted(ALGORITHMS)
