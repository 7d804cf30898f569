"""What an algorithm or a transform declares of the state that its rules use."""

from dataclasses import dataclass
from typing import Literal


@dataclass(frozen=True)
class Slot:
    """State with one value per weight.

    `holds` says how the values may be stored: `signed` or `positive` (never below zero) start at
    `initial`; `weights` start as a copy of the weights. With `every` above 1, the slot has a
    value only for every so-many-th weight.
    """

    holds: Literal["signed", "positive", "weights"] = "signed"
    initial: float = 0.0
    every: int = 1
    min_bits: int = 0
    """Keeps the slot at least this wide, whatever `state_bits` is."""
    maximum: bool = False
    """Whether a `positive` slot is a running maximum, which would keep every upward rounding."""
    second_moment: str | None = None
    """For a `signed` slot, the `positive` one by whose root the rule divides it. At 4 bits, the
    ratio is what is stored. If that slot is wider, this one takes 8 bits."""
    bits: Literal[16, 32] | None = None
    """Keeps the slot as floats of just this width, whatever `state_bits` is."""
    paged: bool = False
    """Pages the slot, even if the rest of the state is not paged."""
    shape: tuple[int, ...] | None = None
    """For a slot of a projection of the parameter: that projection's shape, which all such slots
    of a parameter share. Only a `ProjectedPass` can use it."""
