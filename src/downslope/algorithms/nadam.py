"""NAdam: Adam with Nesterov momentum that warms up."""

from typing import ClassVar

from downslope.algorithms.adam import (
    Decoupled,
    EitherDecay,
    corrections,
    decayed,
    moment_slots,
    moments,
)
from downslope.algorithms.base import Algorithm, Coefficients, Elements, Pass, Shape, Slots, Step
from downslope.algorithms.options import Betas, Eps, NonNegative, Options, Rate
from downslope.algorithms.registry import register_optimizer


class NAdamOptions(Options):
    lr: Rate = 2e-3
    betas: Betas = (0.9, 0.999)
    eps: Eps = 1e-8
    weight_decay: EitherDecay = 0.0
    momentum_decay: NonNegative = 4e-3
    """How fast the momentum rises from half of the first beta to all of it."""
    decoupled_weight_decay: Decoupled = False


def update(x: Elements, k: Coefficients) -> None:
    p, g = decayed(x, k)
    mean, root = moments(x, k, g)
    x.p = p - (g * (k.lr * k.now) + mean * (k.lr * k.ahead)) / (root * k.unbias2 + k.eps)


@register_optimizer
class NAdam(Algorithm[NAdamOptions]):
    """Adam with Nesterov momentum, which rises over the run.

    - Use: In place of Adam, when a small gain is worth a try.
    - Memory: Two slots.
    - Tuning: As for Adam. Set `decoupled_weight_decay` for AdamW's kind of decay.
    - Pitfalls: The momentum starts at half of the first beta, and takes thousands of steps to near
      it.
    - Paper: Dozat, Incorporating Nesterov momentum into Adam, 2016.
    """

    name = "nadam"
    options = NAdamOptions
    scalars: ClassVar = {"mu_product": 1.0}

    def slots(self, o: NAdamOptions, shape: Shape) -> Slots:
        return moment_slots()

    def stages(self, o: NAdamOptions, step: Step) -> list[Pass]:
        mu, next_mu = (
            o.betas[0] * (1 - 0.5 * 0.96 ** (t * o.momentum_decay)) for t in (step.t, step.t + 1)
        )
        product = step.scalars["mu_product"] = step.scalars["mu_product"] * mu
        now, ahead = (1 - mu) / (1 - product), next_mu / (1 - product * next_mu)
        return [Pass(update, now=now, ahead=ahead, **corrections(o.betas, step.t))]
