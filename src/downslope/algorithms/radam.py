"""RAdam: Adam that waits until its variance is trustworthy."""

import math

from downslope.algorithms.adam import (
    Decoupled,
    EitherDecay,
    corrections,
    decayed,
    moment_slots,
    moments,
)
from downslope.algorithms.base import (
    Algorithm,
    Coefficients,
    Elements,
    Pass,
    Shape,
    Slots,
    Step,
)
from downslope.algorithms.options import (
    Betas,
    Eps,
    Options,
    Rate,
)
from downslope.algorithms.registry import register_optimizer
from downslope.ir.ops import where


class RAdamOptions(Options):
    lr: Rate = 1e-3
    betas: Betas = (0.9, 0.999)
    eps: Eps = 1e-8
    weight_decay: EitherDecay = 0.0
    decoupled_weight_decay: Decoupled = False


def update(x: Elements, k: Coefficients) -> None:
    p, g = decayed(x, k)
    mean, root = moments(x, k, g)
    scale = where(k.rectifier > 0, (k.rectifier / k.unbias2) / (root + k.eps), 1.0)
    x.p = p - mean * (k.lr * k.unbias1) * scale


def _rectifier(beta2: float, t: int) -> float:
    """The paper's r, or 0 while the step is plain momentum."""
    most = 2 / (1 - beta2) - 1
    length = most - 2 * t * beta2**t / (1 - beta2**t)
    if length <= 5:
        return 0.0
    return math.sqrt((length - 4) * (length - 2) * most / ((most - 4) * (most - 2) * length))


@register_optimizer
class RAdam(Algorithm[RAdamOptions]):
    """Adam with a built-in warmup, which follows how well the variance is known.

    - Use: Adam without a warmup to tune.
    - Memory: Two slots.
    - Tuning: As for Adam. The warmup lasts about 2 / (1 - beta2) steps.
    - Pitfalls: The first five steps are plain momentum, so huge gradients need clipping.
    - Paper: Liu and others, arXiv 1908.03265.
    """

    name = "radam"
    options = RAdamOptions

    def slots(self, o: RAdamOptions, shape: Shape) -> Slots:
        return moment_slots()

    def stages(self, o: RAdamOptions, step: Step) -> list[Pass]:
        rectifier = _rectifier(o.betas[1], step.t)
        return [Pass(update, rectifier=rectifier, **corrections(o.betas, step.t))]
