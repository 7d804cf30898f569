"""The options that all algorithms share, and the types that their own are made of."""

import inspect
import os
from functools import cache
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field, field_validator

from downslope.transforms.ema import EMA, Decay
from downslope.transforms.schedule_free import ScheduleFreeWrapper
from downslope.transforms.stateful import Stateful
from downslope.validation import Block, TypeMismatch

NonNegative = Annotated[float, Field(ge=0)]
Positive = Annotated[float, Field(gt=0)]
Beta = Annotated[float, Field(ge=0, lt=1)]
Count = Annotated[int, Field(ge=0)]
PositiveCount = Annotated[int, Field(ge=1)]

Rate = Annotated[float, Field(ge=0, description="The learning rate.")]
CoupledDecay = Annotated[
    float,
    Field(ge=0, description="L2 penalty: this multiple of the weight is added to the gradient."),
]
DecoupledDecay = Annotated[
    float,
    Field(
        ge=0,
        description="Decoupled weight decay: each step shrinks the weights by lr * weight_decay.",
    ),
]
Betas = Annotated[
    tuple[Beta, Beta], Field(description="Decay rates of the first and second moments.")
]
Eps = Annotated[float, Field(ge=0, description="Added to the denominator for numerical stability.")]


def _unless_off(value: object) -> object:
    if value is True or (value is not False and value == 0):
        raise TypeMismatch
    return None if value is False else value


class Options(Block):
    """What every algorithm takes. A subclass adds `lr` and the algorithm's own options."""

    maximize: bool = False
    """Maximize the objective instead of minimizing it."""
    percentile_clipping: Annotated[int, Field(ge=0, le=100)] = 100
    """Clip each gradient's norm to this percentile of its last 100 norms. 100 turns it off."""
    cautious: bool = False
    """Cautious updates: zero the elements of the update that disagree with the gradient's sign, and
    scale up the rest."""
    cautious_decay: bool = False
    """Cautious weight decay: skip the decay for weights that the update moves away from zero."""
    update_clip: Annotated[Positive | Literal[False] | None, BeforeValidator(_unless_off)] = None
    """Clip the root mean square of each tensor's update to this, before applying the learning
    rate."""
    schedule_free: Annotated[
        ScheduleFreeWrapper | bool | None, BeforeValidator(ScheduleFreeWrapper.read)
    ] = None
    """Average the iterates instead of decaying the learning rate. Give true, or a mapping of
    options."""
    ema: Annotated[EMA | bool | Decay | None, BeforeValidator(EMA.read)] = None
    """Keep an exponential moving average of the weights. Give true, a decay rate, or a mapping of
    options."""
    state_bits: Literal[4, 8, 16, 32] = 32
    """Bits per value of optimizer state. With float64 weights, 32 means float64."""
    min_quantized_size: Count = 4096
    """Parameters with fewer elements than this keep full-precision state."""
    rounding: Literal["stochastic", "kahan", "master", "nearest"] | None = None
    """How updates are applied to 16-bit weights. By default, `stochastic` for bfloat16 and `master`
    for float16."""
    paged: bool = False
    """Keep the state in pinned host memory for GPU parameters, and in memory-mapped files for CPU
    parameters."""
    page_dir: str | None = None
    """The folder for the files of `paged`. By default, `pages` in the cache folder."""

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
STATEFUL: dict[str, Stateful] = {"schedule_free": ScheduleFreeWrapper(), "ema": EMA()}
"""Those that keep state, with their default options."""
WIDTHS = ("state_bits", "min_quantized_size", "rounding")
"""The storage options that decide what a checkpoint holds."""
PLACES = ("paged", "page_dir")
"""The storage options that only decide where it lies."""
INHERITED = ("percentile_clipping", *WIDTHS, *PLACES)
"""The options that a block takes over from a parent of another type, beside its transforms."""
