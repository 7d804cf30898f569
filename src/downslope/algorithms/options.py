"""The options that all algorithms share, and the types that their own are made of."""

from typing import Annotated

from pydantic import Field

from downslope.validation import Block

NonNegative = Annotated[float, Field(ge=0)]
Positive = Annotated[float, Field(gt=0)]
Beta = Annotated[float, Field(ge=0, lt=1)]
Count = Annotated[int, Field(ge=0)]
PositiveCount = Annotated[int, Field(ge=1)]

Rate = Annotated[float, Field(ge=0, description="The learning rate.")]
CoupledDecay = Annotated[
    float, Field(ge=0, description="L2 penalty: this share of each weight joins its gradient.")
]
DecoupledDecay = Annotated[
    float, Field(ge=0, description="Each step shrinks the weights by this share of the rate.")
]
Betas = Annotated[
    tuple[Beta, Beta], Field(description="Decay of the first and of the second moment.")
]
Eps = Annotated[float, Field(ge=0, description="Added to the denominator, to keep it above zero.")]


class Options(Block):
    """What every algorithm takes. A subclass adds `lr` and the algorithm's own options."""

    maximize: bool = False
    """Climb the objective instead of descending it."""
    percentile_clipping: Annotated[int, Field(ge=0, le=100)] = 100
    """Clip each gradient's norm to this percentile of its last 100. At 100 it is off."""


INHERITED = ("percentile_clipping",)
"""The options that a block takes over from a parent of another type."""
