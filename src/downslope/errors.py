"""The errors that downslope raises, and the wording that they share."""

import difflib
from collections.abc import Iterable
from typing import NamedTuple

Path = tuple[str | int, ...]


class Problem(NamedTuple):
    """One mistake in a configuration."""

    path: Path
    message: str

    def __str__(self) -> str:
        steps = (f"[{step}]" if isinstance(step, int) else f".{step}" for step in self.path)
        where = "".join(steps).removeprefix(".")
        return f"{where}: {self.message}" if where else self.message


class ConfigError(ValueError):
    """A recipe or an option is wrong. `problems` has each mistake's path and message."""

    def __init__(self, problems: Iterable[Problem]) -> None:
        self.problems = tuple(problems)
        super().__init__(self.problems)

    @classmethod
    def at(cls, path: str | Path, message: str) -> "ConfigError":
        """The error for a single mistake."""
        return cls([Problem((path,) if isinstance(path, str) else path, message)])

    def __str__(self) -> str:
        if len(self.problems) == 1:
            return str(self.problems[0])
        return "\n  ".join([f"{len(self.problems)} problems:", *map(str, self.problems)])


class CheckpointError(ValueError):
    """A checkpoint does not fit the optimizer, which is left as it was."""


class StepError(RuntimeError):
    """A step was refused before it changed anything."""


class NonFiniteError(StepError, FloatingPointError):
    """A gradient is infinite or NaN under `nonfinite="raise"`."""


def nearest(name: object, valid: Iterable[str], cutoff: float = 0.5) -> str | None:
    """The valid name that `name` most resembles, if any is close."""
    return next(iter(difflib.get_close_matches(str(name).lower(), list(valid), 1, cutoff)), None)


def choices(name: object, valid: Iterable[str]) -> str:
    """The end of a message about an unknown name: the nearest valid one, then all of them."""
    names = sorted(valid)
    guess = nearest(name, names)
    return (f"Did you mean {guess!r}? " if guess else "") + f"Allowed: {', '.join(names)}"
