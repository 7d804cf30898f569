"""The options that all algorithms share, and the types that their own are made of."""

import inspect
import os
from functools import cache
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field, field_validator

from downslope.transforms.ema import EMA, Decay
from downslope.transforms.schedule_free import ScheduleFreeWrapper
from downslope.validation import Block, TypeMismatch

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


def _unless_off(value: object) -> object:
    if value is True or (value is not False and value == 0):
        raise TypeMismatch
    return None if value is False else value


class Options(Block):
    """What every algorithm takes. A subclass adds `lr` and the algorithm's own options."""

    maximize: bool = False
    """Climb the objective instead of descending it."""
    percentile_clipping: Annotated[int, Field(ge=0, le=100)] = 100
    """Clip each gradient's norm to this percentile of its last 100. At 100 it is off."""
    cautious: bool = False
    """Update only the weights whose update has the gradient's sign, and scale those up."""
    cautious_decay: bool = False
    """Decay only the weights that the update does not move away from zero."""
    update_clip: Annotated[Positive | Literal[False] | None, BeforeValidator(_unless_off)] = None
    """The largest root mean square of a tensor's update, before the rate."""
    schedule_free: Annotated[
        ScheduleFreeWrapper | bool | None, BeforeValidator(ScheduleFreeWrapper.read)
    ] = None
    """Average the algorithm's path in place of decaying its rate: true, or a mapping of options."""
    ema: Annotated[EMA | bool | Decay | None, BeforeValidator(EMA.read)] = None
    """Keep a moving average of the weights: true, its decay, or a mapping of options."""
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

    def __setstate__(self, state: dict[Any, Any]) -> None:
        """An older pickle lacks the transforms."""
        super().__setstate__(state)
        for name in set(TRANSFORMS).difference(vars(self)):
            vars(self)[name] = Options.model_fields[name].default

    @property
    def is_8bit(self) -> bool:
        """Whether the state is kept in 8-bit codes."""
        return self.state_bits == 8

    @property
    def is_paged(self) -> bool:
        """Whether the state is paged."""
        return self.paged


@cache
def transform_names(options: type[Options]) -> tuple[str, ...]:
    """The `TRANSFORMS` that it has, without any whose name an option of its own has taken."""
    kinds = options.__mro__[: options.__mro__.index(Options)]
    own = {name for kind in kinds for name in inspect.get_annotations(kind)}
    return tuple(name for name in TRANSFORMS if name in options.offered() and name not in own)


def transform_option(options: Options, name: str) -> Any:
    """The option of one of the `TRANSFORMS`, or None if the algorithm has taken its name."""
    return getattr(options, name) if name in transform_names(type(options)) else None


def measures_update(options: Options) -> str | None:
    """A transform that is on, and needs a sum over each tensor's whole update."""
    return next((it for it in ("cautious", "update_clip") if transform_option(options, it)), None)


TRANSFORMS = ("cautious", "cautious_decay", "update_clip", "schedule_free", "ema")
"""The options that turn a transform on. A group has only those that were given, because a
distributed checkpoint cannot be loaded into a group with a key that it lacks."""
WIDTHS = ("state_bits", "min_quantized_size", "rounding")
"""The storage options that decide what a checkpoint holds."""
PLACES = ("paged", "page_dir")
"""The storage options that only decide where it lies."""
INHERITED = ("percentile_clipping", *WIDTHS, *PLACES)
"""The options that a block takes over from a parent of another type, beside its transforms."""
