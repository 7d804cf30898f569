"""LAMB: Adam's direction, at a length set by the weight's norm."""

from downslope.algorithms.adam import Amsgrad, corrections, moment_slots, moments, next_moments
from downslope.algorithms.base import Algorithm, Coefficients, Elements, Pass, Shape, Slots, Step
from downslope.algorithms.options import Betas, Eps, NonNegative, Options, Rate
from downslope.algorithms.registry import register_optimizer
from downslope.algorithms.trust import MaxUnorm, measure_norms, norms, trusted
from downslope.ir.graph import Value
from downslope.ir.ops import sqrt


class LAMBOptions(Options):
    lr: Rate = 1e-3
    betas: Betas = (0.9, 0.999)
    eps: Eps = 1e-6
    weight_decay: NonNegative = 0.0
    """This share of each weight joins the update, or the gradient without `adam_w_mode`."""
    bias_correction: bool = True
    """Apply Adam's bias correction."""
    amsgrad: Amsgrad = False
    adam_w_mode: bool = True
    """Keep the decay out of the moments."""
    max_unorm: MaxUnorm = None


def _gradient(x: Elements, k: Coefficients) -> Value:
    return x.g if k.adam_w_mode else x.g + x.p * k.weight_decay


def _direction(x: Elements, k: Coefficients, mean: Value, root: Value) -> Value:
    u: Value = mean * k.unbias1 / (root * k.unbias2 + k.eps)
    return u + x.p * k.weight_decay if k.adam_w_mode and not k.capped else u


def measure(x: Elements, k: Coefficients) -> None:
    mean, _, divisor = next_moments(x, k, _gradient(x, k), k.amsgrad)
    measure_norms(x, _direction(x, k, mean, sqrt(divisor)))


def update(x: Elements, k: Coefficients) -> None:
    u = _direction(x, k, *moments(x, k, _gradient(x, k), k.amsgrad))
    p = x.p * (1 - k.lr * k.weight_decay) if k.adam_w_mode and k.capped else x.p
    p_norm, u_norm = norms(k)
    x.p = p - u * (k.lr * trusted(k, p_norm / u_norm))


@register_optimizer
class LAMB(Algorithm[LAMBOptions]):
    """Takes Adam's direction, and makes each tensor's step `lr` times the tensor's norm.

    - Use: Very large batches.
    - Memory: Two slots, or three with `amsgrad`.
    - Tuning: Try rates from 1e-3 to 2e-2, with a warmup.
    - Pitfalls: Tensors that start small move slowly. The ratio is 1 where a norm is 0, so an
      all-zero tensor moves, which it never does in bitsandbytes; and `max_unorm` measures the
      update after bias correction.
    - Paper: You and others, arXiv 1904.00962.
    """

    name = "lamb"
    options = LAMBOptions
    elementwise = False

    def slots(self, o: LAMBOptions, shape: Shape) -> Slots:
        return moment_slots(o.amsgrad)

    def stages(self, o: LAMBOptions, step: Step) -> list[Pass]:
        unbias = corrections(o.betas if o.bias_correction else (0, 0), step.t)
        return [Pass(rule, capped=bool(o.max_unorm), **unbias) for rule in (measure, update)]
