"""The errors that downslope raises, and the wording that they share."""

import difflib
import warnings
from collections.abc import Iterable
from typing import NamedTuple

Path = tuple[str | int, ...]


class Problem(NamedTuple):
    """One mistake in a configuration."""

    path: Path
    message: str
    file: str | None = None
    line: int | None = None

    def __str__(self) -> str:
        steps = (f"[{step}]" if isinstance(step, int) else f".{step}" for step in self.path)
        where = "".join(steps).removeprefix(".")
        place = f"{self.file}:{self.line}" if self.file and self.line else self.file
        return ": ".join(filter(None, [place, where, self.message]))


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


class SkippedStepWarning(UserWarning):
    """A step changed nothing, because a gradient is infinite or NaN."""


def nearest(name: object, valid: Iterable[str], cutoff: float = 0.5) -> str | None:
    """The valid name that `name` most resembles, if any is close."""
    names = {known.lower(): known for known in valid}
    close = difflib.get_close_matches(str(name)[:99].lower(), names, 1, cutoff)
    return names[close[0]] if close else None


def did_you_mean(name: object, valid: Iterable[str], cutoff: float = 0.5) -> str:
    """A sentence to append to a message, or nothing if no valid name is close."""
    guess = nearest(name, valid, cutoff)
    return f". Did you mean {guess!r}?" if guess else ""


def warn_at(path: Path, message: str) -> None:
    """Warn about a key, in the form that a `ConfigError` has."""
    warnings.warn(str(Problem(path, message)), stacklevel=3)


def squeezed(name: str) -> str:
    """A type's name without what its spellings differ in."""
    return name.strip().lower().replace("_", "").replace("-", "")


def choices(name: object, valid: Iterable[str]) -> str:
    """The end of a message about an unknown name: the nearest valid one, then all of them."""
    names = sorted(valid)
    guess = None if name is None else nearest(name, names)
    return (f"Did you mean {guess!r}? " if guess else "") + f"Allowed: {', '.join(names)}"
