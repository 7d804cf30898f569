"""Lion (Chen and others, arXiv 2302.06675): steps by the sign of a blended momentum."""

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
from downslope.algorithms.options import Beta, DecoupledDecay, Options, Rate
from downslope.algorithms.registry import register_optimizer
from downslope.kernels.ops import average, sign


class LionOptions(Options):
    lr: Rate = 1e-4
    betas: tuple[Beta, Beta] = (0.9, 0.99)
    """The momentum's share in the step, and its decay."""
    weight_decay: DecoupledDecay = 0.0


def update(x: Elements, k: Coefficients) -> None:
    direction = sign(average(x.exp_avg, x.g, k.betas[0]))
    x.p = x.p * (1 - k.lr * k.weight_decay) - direction * k.lr
    x.exp_avg = average(x.exp_avg, x.g, k.betas[1])


@register_optimizer
class Lion(Algorithm[LionOptions]):
    name = "lion"
    options = LionOptions
    uses_step_count = False

    def slots(self, o: LionOptions, shape: Shape) -> Slots:
        return {"exp_avg": Slot()}

    def stages(self, o: LionOptions, step: Step) -> list[Pass]:
        return [Pass(update)]
