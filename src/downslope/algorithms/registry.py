"""All algorithms by their type names."""

import gc
import re
import warnings
from typing import Any, TypeVar
from weakref import WeakSet

import torch

from downslope.algorithms.base import Algorithm
from downslope.algorithms.options import Options
from downslope.errors import ConfigError

ALGORITHMS: dict[str, Algorithm[Any]] = {}
"""What each `type` means now."""
BUILT_IN: dict[str, Algorithm[Any]] = {}
"""The package's own algorithms, also those whose name an outside one has taken."""
OPTIMIZERS: WeakSet[torch.optim.Optimizer] = WeakSet()
"""Those that are alive. The types in their groups must keep their meaning."""
_PREFIX = "builtin-"

A = TypeVar("A", bound=type[Algorithm[Any]])


def register_optimizer(algorithm: A) -> A:
    """Make an `Algorithm` subclass available under its `name`. Use it as a class decorator.

    It may take the name of a built-in algorithm, with a warning. Recipes and checkpoints then mean
    it by that name, and the built-in one is `builtin-NAME`, which its class and fallbacks use.
    """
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
    new, known = algorithm(), ALGORITHMS.get(name)
    # The same definition may run again, as in a notebook.
    if known is not None and _origin(type(known)) != _origin(algorithm):
        if _is_built_in(new) or not _is_built_in(known):
            message = f"{name!r} is taken by {type(known).__module__}; choose another"
            raise ConfigError.at("name", message)
        _rename_built_in(name, algorithm)
    ALGORITHMS[name] = new
    if _is_built_in(new):
        BUILT_IN[name] = new
    return algorithm


def _is_built_in(algorithm: Algorithm[Any]) -> bool:
    return type(algorithm).__module__.startswith("downslope.")


def _origin(kind: type) -> str:
    return f"{kind.__module__}.{kind.__qualname__}"


def _is_in_use(name: str) -> bool:
    return any(group.get("type") == name for it in OPTIMIZERS for group in it.param_groups)


def _rename_built_in(name: str, outside: type) -> None:
    if _is_in_use(name):
        gc.collect()  # An optimizer that was dropped may live on in a reference cycle.
    if _is_in_use(name):
        message = f"an optimizer already runs the built-in {name!r}"
        raise ConfigError.at("name", f"{message}; register before building it, or choose another")
    warnings.warn(
        f"in recipes and checkpoints, {name!r} now means {_origin(outside)}. The built-in "
        f"algorithm is {_PREFIX + name!r}, and downslope's classes and default fallbacks keep it",
        stacklevel=3,
    )
    renamed = ALGORITHMS[_PREFIX + name] = type(BUILT_IN[name])()
    vars(renamed)["name"] = _PREFIX + name  # For messages, and to tell whose a state is.


def built_in_type(name: str) -> str:
    """The `type` that means the built-in algorithm of this name."""
    return _PREFIX + name if _PREFIX + name in ALGORITHMS else name


def type_names() -> dict[str, str]:
    """Each name that a recipe or a checkpoint may use, with the `type` that it means now."""
    return {_PREFIX + it: built_in_type(it) for it in BUILT_IN} | {it: it for it in ALGORITHMS}


def default_fallback(algorithm: Algorithm[Any]) -> str | None:
    """The `type` of an algorithm's fallback. That of a built-in algorithm is built in too."""
    name = algorithm.fallback
    return built_in_type(name) if name and _is_built_in(algorithm) else name


def optimizer_types() -> list[str]:
    """The name of every registered algorithm."""
    return sorted(ALGORITHMS)
