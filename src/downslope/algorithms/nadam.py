"""NAdam: Adam with Nesterov momentum that warms up."""

from typing import ClassVar

from downslope.algorithms.adam import (
    Decoupled,
    EitherDecay,
    bias_corrections,
    moment_slots,
    moments,
)
from downslope.algorithms.base import Algorithm, Pass, Shape, Slots, Step, Update
from downslope.algorithms.options import Betas, Eps, NonNegative, Options, Rate
from downslope.algorithms.registry import register_optimizer
from downslope.ir.graph import Value
from downslope.ir.tracing import Hyperparameters, State
from downslope.transforms.decay import DecayMode


class NAdamOptions(Options):
    lr: Rate = 2e-3
    betas: Betas = (0.9, 0.999)
    eps: Eps = 1e-8
    weight_decay: EitherDecay = 0.0
    momentum_decay: NonNegative = 4e-3
    """How fast the momentum rises from half of beta1 to beta1."""
    decoupled_weight_decay: Decoupled = False


def update(state: State, hp: Hyperparameters) -> Value:
    mean, root = moments(state, hp, state.g)
    return (state.g * hp.now + mean * hp.ahead) / (root * hp.bias_correction2_rsqrt + hp.eps)


@register_optimizer
class NAdam(Algorithm[NAdamOptions]):
    """Adam with Nesterov momentum that increases during training.

    - Use: Instead of Adam, for a possible small gain.
    - Memory: Two values per weight.
    - Tuning: The same as for Adam. Set `decoupled_weight_decay` for AdamW-style weight decay.
    - Pitfalls: The momentum starts at half of beta1, and takes thousands of steps to approach
      beta1.
    - Paper: Dozat, Incorporating Nesterov momentum into Adam, 2016.
    """

    name = "nadam"
    options = NAdamOptions
    scalars: ClassVar = {"mu_product": 1.0}
    replaces = "torch.optim.NAdam"

    def decay_mode(self, options: NAdamOptions) -> DecayMode:
        return "decoupled" if options.decoupled_weight_decay else "coupled"

    def slots(self, options: NAdamOptions, shape: Shape) -> Slots:
        return moment_slots()

    def stages(self, options: NAdamOptions, step: Step) -> list[Pass]:
        mu, next_mu = (
            options.betas[0] * (1 - 0.5 * 0.96 ** (t * options.momentum_decay))
            for t in (step.t, step.t + 1)
        )
        product = step.scalars["mu_product"] = step.scalars["mu_product"] * mu
        now, ahead = (1 - mu) / (1 - product), next_mu / (1 - product * next_mu)
        return [Update(update, now=now, ahead=ahead, **bias_corrections(options.betas, step.t))]
