"""Stochastic gradient descent, with optional momentum."""

from typing import Annotated, Literal, Self

from pydantic import Field, model_validator

from downslope.algorithms.base import Algorithm, Pass, Shape, Slot, Slots, Step, Update
from downslope.algorithms.hints import ContractHints
from downslope.algorithms.options import CoupledDecay, NonNegative, Options, Rate
from downslope.algorithms.other_names import REQUIRED, OtherNames, bitsandbytes
from downslope.algorithms.registry import register_optimizer
from downslope.errors import ConfigError
from downslope.ir.graph import Value
from downslope.ir.tracing import Hyperparameters, State
from downslope.transforms.decay import DecayMode


class SGDOptions(Options):
    lr: Rate = 1e-3
    momentum: NonNegative = 0.0
    """The momentum factor. If 0, no momentum buffer is stored."""
    dampening: Annotated[float, Field(ge=0, le=1)] = 0.0
    """After the first step, gradients are multiplied by 1 - dampening as they enter the
    momentum."""
    weight_decay: CoupledDecay = 0.0
    nesterov: bool = False
    """Use Nesterov momentum."""

    @model_validator(mode="after")
    def _nesterov_needs_momentum(self) -> Self:
        if self.nesterov and (not self.momentum or self.dampening):
            raise ConfigError.at("nesterov", "needs a momentum above 0 and a dampening of 0")
        return self


def momentum_values(options: SGDOptions, step: Step) -> dict[str, float | bool]:
    """What `with_momentum` needs. A new buffer starts as the first gradient."""
    new = step.is_new("momentum_buffer")
    keep, take = (0.0, 1.0) if new else (options.momentum, 1 - options.dampening)
    return {"buffered": options.momentum != 0, "keep": keep, "take": take}


def with_momentum(state: State, hp: Hyperparameters, g: Value) -> tuple[Value, Value]:
    """The direction to step in, and the new buffer."""
    if not hp.buffered:
        return g, g
    buffer = state.momentum_buffer * hp.keep + g * hp.take
    return (g + buffer * hp.momentum if hp.nesterov else buffer), buffer


def step_momentum(state: State, hp: Hyperparameters, g: Value) -> Value:
    """Update the buffer from `g`, and return the direction to step in."""
    direction, buffer = with_momentum(state, hp, g)
    if hp.buffered:
        state.momentum_buffer = buffer
    return direction


def update(state: State, hp: Hyperparameters) -> Value:
    return step_momentum(state, hp, state.g)


@register_optimizer
class SGD(Algorithm[SGDOptions]):
    """Stochastic gradient descent, with optional momentum.

    - Use: Convolutional networks with a tuned schedule, or when memory is very tight.
    - Memory: None, or one value per weight with momentum.
    - Tuning: Try learning rates from 0.01 to 1, with a momentum of 0.9.
    - Pitfalls: Transformers train badly with it. With momentum or weight decay, sparse gradients
      are converted to dense ones; without, they update only their own rows.
    - Paper: Sutskever and others, On the importance of initialization and momentum in deep
      learning, 2013.
    """

    name = "sgd"
    options = SGDOptions
    uses_step_count = False
    replaces = "torch.optim.SGD"
    other_names = OtherNames(
        classes=[
            *bitsandbytes(
                "SGD8bit SGD32bit",
                "lr momentum dampening weight_decay nesterov args min_8bit_size",
                lr=REQUIRED,
            )
        ],
        trainer=lambda keys: keys.optim_args("momentum", "dampening", "nesterov"),
    )
    contract_hints = ContractHints(
        needs={"dampening": {"momentum": 0.9}, "nesterov": {"momentum": 0.9}}
    )

    def decay_mode(self, options: SGDOptions) -> DecayMode:
        return "coupled"

    def slots(self, options: SGDOptions, shape: Shape) -> Slots:
        return {"momentum_buffer": Slot()} if options.momentum else {}

    def stages(self, options: SGDOptions, step: Step) -> list[Pass]:
        return [Update(update, **momentum_values(options, step))]

    def sparse(self, options: SGDOptions) -> Literal["entries", "dense"]:
        return "dense" if options.momentum or options.weight_decay else "entries"
