"""The parts of a recipe that hold for the whole optimizer."""

from typing import Annotated, Any, Literal, Self

from pydantic import Field, model_validator

from downslope.algorithms.options import NonNegative, Positive
from downslope.backends.selection import BackendName
from downslope.errors import ConfigError
from downslope.schedules.lengths import RunLength
from downslope.validation import Block

NonFinite = Literal["skip", "raise", "propagate"]


class Clip(Block):
    """Gradient clipping. The stages act in this order, and `.grad` is left as it is."""

    global_norm: Positive | None = None
    """Scale all gradients down together, to this norm at most."""
    norm_type: Annotated[float, Field(ge=1, allow_inf_nan=True)] = 2.0
    """The order of the global norm, which may be `inf`."""
    tensor_norm: Positive | None = None
    """Scale each gradient down, to this L2 norm at most."""
    percentile: Annotated[int, Field(ge=0, le=100)] | None = None
    """Scale each gradient down, to this percentile of its last 100 norms at most."""
    value: Positive | None = None
    """Limit each element to plus or minus this."""

    @model_validator(mode="after")
    def _order_needs_a_norm(self) -> Self:
        if self.norm_type != 2 and self.global_norm is None:
            raise ConfigError.at("norm_type", "applies to global_norm only; give that too")
        return self


class RuleSettings(Block):
    """What a rule may have beside its `match`, `optimizer` and `schedule`."""

    name: Annotated[str, Field(min_length=1)] | None = None
    """What `explain()` and the logs call its group."""
    lr_scale: NonNegative = 1.0
    """Multiplies the rate that its parameters would have had."""
    combine: bool = False
    """Apply it on top of whichever rule takes a parameter, instead of taking any."""
    optional: bool = False
    """Allow it to match nothing."""


class Settings(RunLength):
    """How long the run is, and how its steps are taken."""

    nonfinite: NonFinite | None = None
    """What an infinite or NaN gradient does. By default `skip` if a norm is clipped."""
    backend: BackendName = "auto"
    """What runs the kernels."""
    gradients: Literal["keep", "release", "compress"] = "keep"
    """Keep them until `step`; update during backward and free them; or sum them in 8 bits."""
    layer_decay: Annotated[float, Field(gt=0, le=1)] = 1.0
    """Each layer's rate is this share of the next one's, and the head has the full rate."""

    def __setstate__(self, state: dict[Any, Any]) -> None:
        """A pickle may be from before a setting was added."""
        defaults = {name: field.default for name, field in Settings.model_fields.items()}
        super().__setstate__(state | {"__dict__": defaults | state["__dict__"]})
