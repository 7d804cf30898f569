"""The `match` block of a rule, which picks parameters."""

import difflib
import re
from collections.abc import Iterable
from fnmatch import fnmatchcase
from typing import Any, Self

from pydantic import field_validator, model_validator

from downslope.algorithms.options import Count
from downslope.config.names import bare_name
from downslope.config.roles import ParamInfo, Role
from downslope.validation import Block


def _each(value: Any) -> tuple[Any, ...]:
    return value if isinstance(value, tuple) else (value,)


class Match(Block):
    """All keys that are given must hold. A list holds if any of its items does."""

    role: Role | tuple[Role, ...] | None = None
    """The parameter's role in the model."""
    name: str | tuple[str, ...] | None = None
    """A glob pattern for the parameter's full name. `*` also matches dots."""
    regex: str | None = None
    """A regular expression to search for in the parameter's name."""
    module: str | tuple[str, ...] | None = None
    """The class name of a module that contains the parameter, at any depth. Subclasses match
    too."""
    ndim: Count | tuple[Count, ...] | None = None
    """The number of dimensions."""

    @field_validator("module", mode="before")
    @classmethod
    def _classes_as_names(cls, value: Any) -> Any:
        if isinstance(value, list | tuple):
            return tuple(map(cls._classes_as_names, value))
        return f"{value.__module__}.{value.__qualname__}" if isinstance(value, type) else value

    @field_validator("regex")
    @classmethod
    def _compiles(cls, pattern: str | None) -> str | None:
        try:
            re.compile(pattern or "")
        except (re.error, OverflowError) as error:
            raise ValueError(f"expected a regular expression ({error})") from None
        return pattern

    @model_validator(mode="after")
    def _says_something(self) -> Self:
        if not self.stated():
            raise ValueError(f"is empty; give at least one of {', '.join(Match.model_fields)}")
        return self

    def stated(self) -> dict[str, Any]:
        """The keys that are given."""
        return {key: value for key, value in self if value is not None}

    def __str__(self) -> str:
        return ", ".join(f"{k} {' or '.join(map(str, _each(v)))}" for k, v in self.stated().items())

    def missing_input(self, info: ParamInfo) -> str | None:
        """What would have to be known to decide, and is not."""
        if (self.role is not None or self.module is not None) and not info.roles:
            return "the model itself"
        if (self.name is not None or self.regex is not None) and not info.names:
            return "the model or its named_parameters()"
        return None

    def matches(self, info: ParamInfo, ndim: int) -> bool:
        """Whether a parameter matches. A tied one does under any of its names."""
        names = {*info.names, *map(bare_name, info.names)}
        tests = {
            "role": info.roles.__contains__,
            "name": lambda glob: any(fnmatchcase(name, glob) for name in names),
            "regex": lambda pattern: any(re.search(pattern, name) for name in names),
            "module": info.modules.__contains__,
            "ndim": ndim.__eq__,
        }
        return all(any(map(tests[key], _each(value))) for key, value in self.stated().items())

    def suggestions(self, known: Iterable[ParamInfo]) -> str:
        """What the parameters have that comes closest, for a rule that matches none."""
        known, hints = list(known), []
        if self.role is not None:
            roles = sorted({role for info in known for role in info.roles})
            hints.append(f"The roles here are {', '.join(roles)}")
        if self.module is not None:
            modules = {name for info in known for name in info.modules if "." not in name}
            hints.append(f"Near modules: {_closest(self.module, modules)}")
        if names := {name for info in known for name in info.names}:
            hints.append(f"Near names: {_closest(self.name or self.regex or str(self), names)}")
        return ". ".join(hints)


def _closest(wanted: str | tuple[str, ...], names: set[str]) -> str:
    text = re.sub(r"[*?\\^$]", "", " ".join(_each(wanted)))
    return ", ".join(difflib.get_close_matches(text, sorted(names), 5, 0))
