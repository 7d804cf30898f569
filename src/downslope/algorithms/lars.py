"""LARS: SGD with a rate for each tensor."""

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
from downslope.algorithms.options import Eps, NonNegative, Positive, Rate
from downslope.algorithms.registry import register_optimizer
from downslope.algorithms.sgd import SGDOptions, descend, momentum_values, with_momentum
from downslope.algorithms.trust import MaxUnorm, measure_norms, norms, trusted


class LARSOptions(SGDOptions):
    lr: Rate = 1.0
    momentum: NonNegative = 0.9
    """The share of the buffer that each step keeps. At 0 there is no buffer."""
    trust_coeff: Positive = 1e-3
    """The length of a scaled gradient, as a share of the weight's norm."""
    eps: Eps = 1e-8
    max_unorm: MaxUnorm = None


def measure(x: Elements, k: Coefficients) -> None:
    measure_norms(x, with_momentum(x, k, x.g + x.p * k.weight_decay)[0] if k.capped else x.g)


def update(x: Elements, k: Coefficients) -> None:
    p_norm, g_norm = norms(k)
    ratio = trusted(k, k.trust_coeff * p_norm / (g_norm + k.weight_decay * p_norm + k.eps))
    g = x.g + x.p * k.weight_decay
    if k.capped:
        descend(x, k, g, k.lr * ratio)
    else:
        descend(x, k, g * ratio, k.lr)


@register_optimizer
class LARS(Algorithm[LARSOptions]):
    """SGD with momentum, on gradients scaled to a share of each tensor's norm.

    - Use: Convolutional networks at very large batches.
    - Memory: One slot, or none without momentum.
    - Tuning: Try rates from 0.5 to 20, with a warmup.
    - Pitfalls: Norms and biases usually do better under `sgd`. `max_unorm` replaces the trust
      ratio, so `trust_coeff` and `eps` then play no part; it caps the direction that momentum
      gives.
    - Paper: You, Gitman and Ginsburg, arXiv 1708.03888.
    """

    name = "lars"
    options = LARSOptions
    elementwise = False
    uses_step_count = False

    def slots(self, o: LARSOptions, shape: Shape) -> Slots:
        return {"momentum_buffer": Slot()} if o.momentum else {}

    def stages(self, o: LARSOptions, step: Step) -> list[Pass]:
        values = momentum_values(o, step)
        return [Pass(rule, capped=bool(o.max_unorm), **values) for rule in (measure, update)]
