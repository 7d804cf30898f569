"""The parts of a recipe that hold for the whole optimizer."""

from collections.abc import Mapping
from typing import Annotated, Any, Literal, Self

from pydantic import Field, field_validator, model_validator

from downslope.algorithms.options import NonNegative, Positive
from downslope.backends.selection import BackendName
from downslope.errors import ConfigError
from downslope.schedules.lengths import RunLength
from downslope.validation import Block, validate

NonFinite = Literal["skip", "raise", "propagate"]


class Clip(Block):
    """Gradient clipping. The stages act in this order, and `.grad` is left as it is."""

    global_norm: Positive | None = None
    """Scale all gradients together so that their total norm is at most this, as `clip_grad_norm_`
    does."""
    norm_type: Annotated[float, Field(ge=1, allow_inf_nan=True)] = 2.0
    """The order of the global norm, which may be `inf`."""
    tensor_norm: Positive | None = None
    """Scale each gradient so that its L2 norm is at most this."""
    percentile: Annotated[int, Field(ge=0, le=100)] | None = None
    """Scale each gradient so that its norm is at most this percentile of its last 100 norms."""
    value: Positive | None = None
    """Clamp each element to plus or minus this."""

    @model_validator(mode="after")
    def _order_needs_a_norm(self) -> Self:
        if self.norm_type != 2 and self.global_norm is None:
            raise ConfigError.at("norm_type", "applies only to global_norm; set global_norm too")
        return self


class Monitoring(Block):
    """Records each tensor's gradient, weight and update norms, for `stats()` and the logs."""

    every: Annotated[int, Field(ge=1)] = 1
    """Monitor the steps whose number is a multiple of this. The first step is number 1."""
    history: Annotated[int, Field(ge=1, le=10**6)] = 200
    """How many monitored steps to keep for `stats_history()` and the heat map."""
    spike: Annotated[float, Field(gt=1)] = 10.0
    """Report a spike when a tensor's gradient norm is this many times its usual value."""
    log: Literal["groups", "tensors"] = "groups"
    """Whether trainers log the norms of each group only, or also those of each tensor."""


class RuleSettings(Block):
    """What a rule may have beside its `match`, `optimizer` and `schedule`."""

    name: Annotated[str, Field(min_length=1)] | None = None
    """The group's name in `explain()` and in logs."""
    lr_scale: NonNegative = 1.0
    """Multiplies the learning rate that these parameters would otherwise have."""
    combine: bool = False
    """Apply this rule in addition to whichever other rule matches, instead of competing with it."""
    optional: bool = False
    """Allow the rule to match no parameters."""


class Settings(RunLength):
    """How long the run is, and how its steps are taken."""

    nonfinite: NonFinite | None = None
    """What to do when a gradient is infinite or NaN. By default, `skip` if a norm is clipped, and
    otherwise `propagate`."""
    backend: BackendName = "auto"
    """The back end that runs the update."""
    gradients: Literal["keep", "release", "compress", "offload"] = "keep"
    """What happens to gradients. `keep` stores them until `step`, `release` updates and frees them
    during backward, `compress` accumulates them in 8 bits, and `offload` moves them and the step to
    the CPU."""
    layer_decay: Annotated[float, Field(gt=0, le=1)] = 1.0
    """Each layer's learning rate is this times the next layer's. The head gets the full rate."""
    monitor: Monitoring | Annotated[int, Field(ge=1)] | bool | None = None
    """Record each tensor's norms. A number is short for `every`, and `true` for every step."""

    @field_validator("monitor", mode="before")
    @classmethod
    def _check_block(cls, value: Any) -> Any:
        return validate(Monitoring, value) if isinstance(value, Mapping) else value

    @property
    def monitoring(self) -> Monitoring | None:
        """`monitor` in full, or None if it is off."""
        if isinstance(self.monitor, Monitoring):
            return self.monitor
        return Monitoring(every=int(self.monitor)) if self.monitor else None

    def __setstate__(self, state: dict[Any, Any]) -> None:
        """A pickle may be from before a setting was added."""
        defaults = {name: field.default for name, field in Settings.model_fields.items()}
        super().__setstate__(state | {"__dict__": defaults | state["__dict__"]})
