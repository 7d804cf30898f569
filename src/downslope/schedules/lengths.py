"""Lengths in steps, epochs or shares of the run, and the clock that they are counted on."""

import math
import re
from dataclasses import dataclass, replace
from typing import Annotated, Any, Literal, NamedTuple, Self

from pydantic import Field, model_validator

from downslope.errors import ConfigError, Path
from downslope.validation import Block

Interval = Literal["step", "epoch", "micro_batch"]
_NUMBER = r"(?:\d{1,15}(?:\.\d*)?|\.\d+)"
_WITH_UNIT = rf"^({_NUMBER})\s*(%|epochs?)$"
Length = (
    Annotated[float, Field(ge=0)]
    | Annotated[str, Field(pattern=_WITH_UNIT, examples=["10%", "2 epochs"])]
)


_Count = Annotated[int, Field(ge=1, lt=10**15)]


class RunLength(Block):
    """A run's length, as a recipe or a caller states it."""

    total_steps: _Count | None = None
    """Optimizer steps in the run. The argument of `build` overrides it."""
    steps_per_epoch: _Count | None = None
    """Optimizer steps in an epoch. The argument of `build` overrides it."""
    epochs: Annotated[float, Field(gt=0, lt=1e15)] | None = None
    """Epochs in the run. They set its length if `total_steps` is not given."""
    accumulation_steps: _Count = 1
    """Micro-batches that your loop accumulates for each step."""


def steps_in(batches: Any, accumulation: int) -> int | None:
    """Optimizer steps in one pass over some batches, or None if they have no length."""
    try:
        return -(-len(batches) // accumulation)
    except TypeError:  # A DataLoader has the method even where its data set has no length.
        return None


@dataclass(frozen=True)
class Span:
    """The stretch of a run that one schedule covers. It counts in ticks of the `interval`.

    Asking for a length that is not known raises a ConfigError that names the missing argument.
    """

    run: RunLength
    interval: Interval
    path: Path
    start: float = 0
    own: Length | None = None
    """The schedule's own length, counted from `own_start`. Without one it lasts to the end."""
    own_start: float = 0

    def _missing(self, what: str, remedy: str) -> ConfigError:
        return ConfigError.at(self.path, f"needs {what}; {remedy}, as an argument or in the recipe")

    @property
    def _steps_per_epoch(self) -> int:
        if self.run.steps_per_epoch is None:
            raise self._missing("the length of an epoch", "give steps_per_epoch")
        return self.run.steps_per_epoch

    @property
    def _per_step(self) -> int:
        return self.run.accumulation_steps if self.interval == "micro_batch" else 1

    @property
    def per_epoch(self) -> float:
        """Ticks in one epoch."""
        return 1 if self.interval == "epoch" else self._steps_per_epoch * self._per_step

    @property
    def total(self) -> float:
        """Ticks in the whole run."""
        run = self.run
        if run.total_steps is not None:
            if self.interval == "epoch":
                return -(-run.total_steps // self._steps_per_epoch)
            return run.total_steps * self._per_step
        if run.epochs is None:
            raise self._missing("the length of the run", "give total_steps")
        return round(run.epochs * self.per_epoch, 9)

    @property
    def length(self) -> float:
        """Ticks from this schedule's start to its end."""
        end = self.total if self.own is None else self.own_start + self.ticks(self.own)
        return max(0, end - self.start)

    def ticks(self, length: Length) -> float:
        """A length as ticks. A share is one of the whole run, and so is a number below 1."""
        if not isinstance(length, str):
            return math.ceil(length * self.total) if 0 < length < 1 else length  # As transformers.
        number, unit = re.findall(_WITH_UNIT, length)[0]
        # Rounding keeps 10% of 30 from being a hair over 3.
        return round(float(number) * (self.total / 100 if unit == "%" else self.per_epoch), 9)

    def after(self, ticks: float) -> Self:
        """What is left of the span after so many ticks."""
        return replace(self, start=self.start + ticks)

    def clock(self) -> "Clock":
        """The conversion from optimizer steps to ticks."""
        return Clock(self._per_step, self._steps_per_epoch if self.interval == "epoch" else 1)


class Clock(NamedTuple):
    """Turns a step's number into a tick. With accumulation, that is its last micro-batch."""

    ticks_per_step: int
    steps_per_tick: int

    def __call__(self, step: int) -> int:
        return ((step + 1) * self.ticks_per_step - 1) // self.steps_per_tick


class HasLength(Block):
    """A block with a length, given in one of three ways."""

    steps: Length | None = None
    """The length in steps, or in units of `interval`. A number below 1 is a fraction of the run."""
    epochs: Annotated[float, Field(ge=0, lt=1e15)] | None = None
    """The length in epochs."""
    share: Annotated[float, Field(ge=0, le=1)] | None = None
    """The length as a fraction of the run."""

    @model_validator(mode="after")
    def _one_length(self) -> Self:
        given = [key for key in ("steps", "epochs", "share") if getattr(self, key) is not None]
        if len(given) > 1:
            raise ConfigError.at(given[1], f"sets the length, and so does {given[0]}; keep one")
        return self

    @property
    def stated_length(self) -> Length | None:
        """The length, whichever way it was given."""
        if self.epochs is not None:
            return f"{self.epochs:.15f} epochs"
        return self.steps if self.share is None else f"{100 * self.share:.15f}%"
