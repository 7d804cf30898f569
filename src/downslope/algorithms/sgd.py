"""Stochastic gradient descent, with optional momentum."""

from typing import Annotated, Literal, Self

from pydantic import Field, model_validator

from downslope.algorithms.base import (
    Algorithm,
    Coefficients,
    Elements,
    Pass,
    Shape,
    Slot,
    Slots,
    Step,
)
from downslope.algorithms.options import CoupledDecay, NonNegative, Options, Rate
from downslope.algorithms.registry import register_optimizer
from downslope.errors import ConfigError
from downslope.ir.graph import Value


class SGDOptions(Options):
    lr: Rate = 1e-3
    momentum: NonNegative = 0.0
    """The share of the buffer that each step keeps. At 0 there is no buffer."""
    dampening: Annotated[float, Field(ge=0, le=1)] = 0.0
    """The share of each gradient that is left out of the buffer, after the first."""
    weight_decay: CoupledDecay = 0.0
    nesterov: bool = False
    """Step along the gradient plus the momentum's look-ahead."""

    @model_validator(mode="after")
    def _nesterov_needs_momentum(self) -> Self:
        if self.nesterov and (not self.momentum or self.dampening):
            raise ConfigError.at("nesterov", "needs a momentum above 0 and a dampening of 0")
        return self


def momentum_values(o: SGDOptions, step: Step) -> dict[str, float | bool]:
    """What `with_momentum` needs. A new buffer starts as the first gradient."""
    new = step.is_new("momentum_buffer")
    keep, take = (0.0, 1.0) if new else (o.momentum, 1 - o.dampening)
    return {"buffered": o.momentum != 0, "keep": keep, "take": take}


def with_momentum(x: Elements, k: Coefficients, g: Value) -> tuple[Value, Value]:
    """The direction to step in, and the new buffer."""
    if not k.buffered:
        return g, g
    buffer = x.momentum_buffer * k.keep + g * k.take
    return (g + buffer * k.momentum if k.nesterov else buffer), buffer


def descend(x: Elements, k: Coefficients, g: Value, rate: Value) -> None:
    """Update the buffer and the weight from `g`."""
    direction, buffer = with_momentum(x, k, g)
    if k.buffered:
        x.momentum_buffer = buffer
    x.p = x.p - direction * rate


def update(x: Elements, k: Coefficients) -> None:
    descend(x, k, x.g + x.p * k.weight_decay, k.lr)


@register_optimizer
class SGD(Algorithm[SGDOptions]):
    """Steps against the gradient, or against a running sum of gradients.

    - Use: Convolutional networks with a tuned schedule, and wherever memory is tightest.
    - Memory: None, or one slot with momentum.
    - Tuning: Try rates from 0.01 to 1 with a momentum of 0.9.
    - Pitfalls: Transformers train badly with it. Sparse gradients cost only their rows without
      momentum and decay; otherwise they are made dense.
    - Paper: Sutskever and others, On the importance of initialization and momentum in deep
      learning, 2013.
    """

    name = "sgd"
    options = SGDOptions
    uses_step_count = False

    def slots(self, o: SGDOptions, shape: Shape) -> Slots:
        return {"momentum_buffer": Slot()} if o.momentum else {}

    def stages(self, o: SGDOptions, step: Step) -> list[Pass]:
        return [Pass(update, **momentum_values(o, step))]

    def sparse(self, o: SGDOptions) -> Literal["rows", "dense"]:
        return "dense" if o.momentum or o.weight_decay else "rows"
