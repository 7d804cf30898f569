"""The options that all algorithms share, and the types that their own are made of."""

import os
from typing import Annotated, Literal

from pydantic import Field, field_validator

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
    state_bits: Literal[4, 8, 16, 32] = 32
    """The width of each slot. 32 means float64 for float64 weights."""
    min_quantized_size: Count = 4096
    """Parameters with fewer values keep full-width state."""
    rounding: Literal["stochastic", "kahan", "master", "nearest"] | None = None
    """How half-precision weights take an update. By default, `stochastic` for bfloat16 and
    `master` for float16."""
    paged: bool = False
    """Keep the state in mapped files, or in pinned host memory for GPU parameters."""
    page_dir: str | None = None
    """The folder for those files. By default, `pages` in the cache folder."""

    @field_validator("page_dir", mode="before")
    @classmethod
    def _path_as_text(cls, value: object) -> object:
        return os.fspath(value) if isinstance(value, os.PathLike) else value

    @property
    def is_8bit(self) -> bool:
        """Whether the state is kept in 8-bit codes."""
        return self.state_bits == 8

    @property
    def is_paged(self) -> bool:
        """Whether the state is paged."""
        return self.paged


WIDTHS = ("state_bits", "min_quantized_size", "rounding")
"""The storage options that decide what a checkpoint holds."""
PLACES = ("paged", "page_dir")
"""The storage options that only decide where it lies."""
INHERITED = ("percentile_clipping", *WIDTHS, *PLACES)
"""The options that a block takes over from a parent of another type."""
