"""Adadelta: scales each gradient by the size of recent steps."""

from typing import Annotated

from pydantic import Field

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
from downslope.ir.ops import ema, sqrt


class AdadeltaOptions(Options):
    lr: Rate = 1.0
    rho: Annotated[float, Field(ge=0, le=1)] = 0.9
    """Decay of both running averages."""
    eps: NonNegative = 1e-6
    """Added under both square roots. It sets the size of the first steps."""
    weight_decay: CoupledDecay = 0.0


def update(x: Elements, k: Coefficients) -> None:
    g = x.g + x.p * k.weight_decay
    x.square_avg = ema(x.square_avg, g * g, k.rho)
    delta = sqrt((x.acc_delta + k.eps) / (x.square_avg + k.eps)) * g
    x.acc_delta = ema(x.acc_delta, delta * delta, k.rho)
    x.p = x.p - delta * k.lr


@register_optimizer
class Adadelta(Algorithm[AdadeltaOptions]):
    """Scales each gradient by the ratio of recent steps to recent gradients.

    - Use: To reproduce older work.
    - Memory: Two slots.
    - Tuning: Leave `lr` at 1, and raise `eps` for longer first steps.
    - Pitfalls: It starts slowly.
    - Paper: Zeiler, arXiv 1212.5701.
    """

    name = "adadelta"
    options = AdadeltaOptions

    def slots(self, o: AdadeltaOptions, shape: Shape) -> Slots:
        return {"square_avg": Slot("positive"), "acc_delta": Slot("positive")}

    def stages(self, o: AdadeltaOptions, step: Step) -> list[Pass]:
        return [Pass(update)]
