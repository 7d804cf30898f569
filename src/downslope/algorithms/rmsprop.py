"""RMSprop: divides by the running root mean square of the gradient."""

from typing import Annotated

from pydantic import Field

from downslope.algorithms.base import Algorithm, Pass, Shape, Slot, Slots, Step, Update
from downslope.algorithms.options import CoupledDecay, Eps, NonNegative, Options, Rate
from downslope.algorithms.other_names import OtherNames, bitsandbytes
from downslope.algorithms.registry import register_optimizer
from downslope.ir.graph import Value
from downslope.ir.ops import ema, maximum, sqrt
from downslope.ir.tracing import Hyperparameters, State
from downslope.transforms.decay import DecayMode


class RMSpropOptions(Options):
    lr: Rate = 1e-2
    alpha: Annotated[float, Field(ge=0, le=1)] = 0.99
    """Decay rate of the running averages."""
    eps: Eps = 1e-8
    weight_decay: CoupledDecay = 0.0
    momentum: NonNegative = 0.0
    """Momentum on the normalized gradient. If 0, no momentum buffer is stored."""
    centered: bool = False
    """Divide by the gradient's standard deviation instead of its root mean square."""


def update(state: State, hp: Hyperparameters) -> Value:
    g, old = state.g, state.square_avg
    spread = state.square_avg = ema(old, g * g, hp.alpha)
    if hp.centered:
        # This equals square_avg - grad_avg ** 2, but rounding cannot take it to zero or below.
        variance = maximum(old - state.grad_avg**2, old * state.resolution)
        spread = (variance + (g - state.grad_avg) ** 2 * (1 - hp.alpha)) * hp.alpha
        state.grad_avg = ema(state.grad_avg, g, hp.alpha)
    direction = g / (sqrt(spread) + hp.eps)
    if hp.buffered:
        direction = state.momentum_buffer = state.momentum_buffer * hp.momentum + direction
    return direction


@register_optimizer
class RMSprop(Algorithm[RMSpropOptions]):
    """Divides each gradient by its running root mean square.

    - Use: Reinforcement learning and recurrent networks.
    - Memory: One value per weight, plus one each for `momentum` and `centered`.
    - Tuning: Try learning rates from 1e-4 to 1e-2.
    - Pitfalls: There is no bias correction, so the first updates are ten times `lr`. With
      `centered`, the variance is kept above the state's rounding error, which avoids NaNs that
      torch's version can produce.
    - Paper: Tieleman and Hinton, Neural networks for machine learning, lecture 6.5, 2012.
    """

    name = "rmsprop"
    options = RMSpropOptions
    replaces = "torch.optim.RMSprop"
    other_names = OtherNames(
        types={"rmsprop_bnb": {}},
        classes=[
            *bitsandbytes(
                "RMSprop8bit RMSprop32bit",
                "lr alpha eps weight_decay momentum centered args min_8bit_size",
            )
        ],
        trainer=lambda keys: (
            keys.all_optim_args()
            if "bnb" in keys.args.optim
            else keys.optim_args("momentum", "alpha", "eps", "centered")
        ),
    )
    positional_flags = ("capturable", "foreach", "maximize", "differentiable")

    def decay_mode(self, options: RMSpropOptions) -> DecayMode:
        return "coupled"

    def slots(self, options: RMSpropOptions, shape: Shape) -> Slots:
        bits = 8 if options.centered else 4  # The variance may be a small difference of the two.
        slots: Slots = {"square_avg": Slot("positive", min_bits=bits)}
        if options.momentum:
            slots["momentum_buffer"] = Slot()
        return slots | {"grad_avg": Slot(min_bits=bits)} if options.centered else slots

    def stages(self, options: RMSpropOptions, step: Step) -> list[Pass]:
        return [Update(update, buffered=options.momentum > 0)]
