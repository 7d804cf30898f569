"""Adamax: Adam with a decaying maximum as its denominator."""

from downslope.algorithms.adam import corrections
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
from downslope.algorithms.options import Beta, CoupledDecay, Eps, Options, Rate
from downslope.algorithms.registry import register_optimizer
from downslope.ir.ops import ema, maximum


class AdamaxOptions(Options):
    lr: Rate = 2e-3
    betas: tuple[Beta, Beta] = (0.9, 0.999)
    """Decay of the first moment and of the maximum."""
    eps: Eps = 1e-8
    weight_decay: CoupledDecay = 0.0


def update(x: Elements, k: Coefficients) -> None:
    g = x.g + x.p * k.weight_decay
    x.exp_avg = ema(x.exp_avg, g, k.betas[0])
    x.exp_inf = maximum(x.exp_inf * k.betas[1], abs(g) + k.eps)
    x.p = x.p - x.exp_avg * (k.lr * k.unbias1) / x.exp_inf


@register_optimizer
class Adamax(Algorithm[AdamaxOptions]):
    """Adam, dividing by a decaying maximum of the gradient's size.

    - Use: Gradients with rare large spikes.
    - Memory: Two slots.
    - Tuning: Use about twice Adam's rate.
    - Pitfalls: One spike slows a weight for about 1 / (1 - beta2) steps.
    - Paper: Kingma and Ba, arXiv 1412.6980.
    """

    name = "adamax"
    options = AdamaxOptions

    def slots(self, o: AdamaxOptions, shape: Shape) -> Slots:
        return {"exp_avg": Slot(), "exp_inf": Slot("positive")}

    def stages(self, o: AdamaxOptions, step: Step) -> list[Pass]:
        return [Pass(update, **corrections(o.betas, step.t))]
