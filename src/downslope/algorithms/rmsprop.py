"""RMSprop: divides by the running root mean square of the gradient."""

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
from downslope.algorithms.options import CoupledDecay, Eps, NonNegative, Options, Rate
from downslope.algorithms.registry import register_optimizer
from downslope.ir.ops import ema, maximum, sqrt


class RMSpropOptions(Options):
    lr: Rate = 1e-2
    alpha: Annotated[float, Field(ge=0, le=1)] = 0.99
    """Decay of the running averages."""
    eps: Eps = 1e-8
    weight_decay: CoupledDecay = 0.0
    momentum: NonNegative = 0.0
    """Momentum on the scaled gradient. At 0 there is no buffer."""
    centered: bool = False
    """Divide by the standard deviation instead."""


def update(x: Elements, k: Coefficients) -> None:
    g, old = x.g + x.p * k.weight_decay, x.square_avg
    spread = x.square_avg = ema(old, g * g, k.alpha)
    if k.centered:
        # This equals square_avg - grad_avg ** 2, but rounding cannot take it to zero or below.
        variance = maximum(old - x.grad_avg**2, old * x.resolution)
        spread = (variance + (g - x.grad_avg) ** 2 * (1 - k.alpha)) * k.alpha
        x.grad_avg = ema(x.grad_avg, g, k.alpha)
    direction = g / (sqrt(spread) + k.eps)
    if k.buffered:
        direction = x.momentum_buffer = x.momentum_buffer * k.momentum + direction
    x.p = x.p - direction * k.lr


@register_optimizer
class RMSprop(Algorithm[RMSpropOptions]):
    """Divides each gradient by its running root mean square.

    - Use: Reinforcement learning and recurrent networks.
    - Memory: One slot, and one more each for `momentum` and `centered`.
    - Tuning: Try rates from 1e-4 to 1e-2.
    - Pitfalls: Without bias correction the first steps are ten times the rate. With `centered`,
      the variance is kept above the state's rounding error, where torch's can turn NaN.
    - Paper: Tieleman and Hinton, Neural networks for machine learning, lecture 6.5, 2012.
    """

    name = "rmsprop"
    options = RMSpropOptions

    def slots(self, o: RMSpropOptions, shape: Shape) -> Slots:
        slots: Slots = {"square_avg": Slot("positive")}
        if o.momentum:
            slots["momentum_buffer"] = Slot()
        return slots | {"grad_avg": Slot()} if o.centered else slots

    def stages(self, o: RMSpropOptions, step: Step) -> list[Pass]:
        return [Pass(update, buffered=o.momentum > 0)]
