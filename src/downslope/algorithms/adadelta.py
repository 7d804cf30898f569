"""Adadelta: scales each gradient by the size of recent steps."""

from typing import Annotated

from pydantic import Field

from downslope.algorithms.base import Algorithm, Pass, Shape, Slot, Slots, Step, Update
from downslope.algorithms.options import CoupledDecay, NonNegative, Options, Rate
from downslope.algorithms.registry import register_optimizer
from downslope.ir.graph import Value
from downslope.ir.ops import ema, sqrt
from downslope.ir.tracing import Hyperparameters, State
from downslope.transforms.decay import DecayMode


class AdadeltaOptions(Options):
    lr: Rate = 1.0
    rho: Annotated[float, Field(ge=0, le=1)] = 0.9
    """Decay rate of both running averages."""
    eps: NonNegative = 1e-6
    """Added under both square roots. It sets the size of the first steps."""
    weight_decay: CoupledDecay = 0.0


def update(state: State, hp: Hyperparameters) -> Value:
    state.square_avg = ema(state.square_avg, state.g**2, hp.rho)
    delta = sqrt((state.acc_delta + hp.eps) / (state.square_avg + hp.eps)) * state.g
    state.acc_delta = ema(state.acc_delta, delta**2, hp.rho)
    return delta


@register_optimizer
class Adadelta(Algorithm[AdadeltaOptions]):
    """Scales each gradient by the ratio of recent updates to recent gradients.

    - Use: To reproduce older work.
    - Memory: Two values per weight.
    - Tuning: Leave `lr` at 1. Raise `eps` for larger first steps.
    - Pitfalls: It starts slowly.
    - Paper: Zeiler, arXiv 1212.5701.
    """

    name = "adadelta"
    options = AdadeltaOptions
    replaces = "torch.optim.Adadelta"
    positional_flags = ("foreach",)

    def decay_mode(self, options: AdadeltaOptions) -> DecayMode:
        return "coupled"

    def slots(self, options: AdadeltaOptions, shape: Shape) -> Slots:
        # Each step feeds on the ratio of the two, so the noise of 4 bits would grow without bound.
        return dict.fromkeys(["square_avg", "acc_delta"], Slot("positive", min_bits=8))

    def stages(self, options: AdadeltaOptions, step: Step) -> list[Pass]:
        return [Update(update)]
