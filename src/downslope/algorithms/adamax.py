"""Adamax: Adam with a decaying maximum as its denominator."""

from downslope.algorithms.adam import bias_corrections
from downslope.algorithms.base import Algorithm, Pass, Shape, Slot, Slots, Step, Update
from downslope.algorithms.options import Beta, CoupledDecay, Eps, Options, Rate
from downslope.algorithms.registry import register_optimizer
from downslope.ir.graph import Value
from downslope.ir.ops import ema, maximum
from downslope.ir.tracing import Hyperparameters, State
from downslope.transforms.decay import DecayMode


class AdamaxOptions(Options):
    lr: Rate = 2e-3
    betas: tuple[Beta, Beta] = (0.9, 0.999)
    """Decay of the first moment and of the maximum."""
    eps: Eps = 1e-8
    weight_decay: CoupledDecay = 0.0


def update(state: State, hp: Hyperparameters) -> Value:
    state.exp_avg = ema(state.exp_avg, state.g, hp.betas[0])
    state.exp_inf = maximum(state.exp_inf * hp.betas[1], abs(state.g) + hp.eps)
    return state.exp_avg / (state.exp_inf * hp.bias_correction1)


@register_optimizer
class Adamax(Algorithm[AdamaxOptions]):
    """Adam, dividing by a decaying maximum of the gradient's magnitude.

    - Use: Gradients with rare large spikes.
    - Memory: Two values per weight.
    - Tuning: Use about twice Adam's learning rate.
    - Pitfalls: One spike slows a weight down for about 1 / (1 - beta2) steps.
    - Paper: Kingma and Ba, arXiv 1412.6980.
    """

    name = "adamax"
    options = AdamaxOptions
    replaces = "torch.optim.Adamax"
    positional_flags = ("foreach",)

    def decay_mode(self, options: AdamaxOptions) -> DecayMode:
        return "coupled"

    def slots(self, options: AdamaxOptions, shape: Shape) -> Slots:
        # At 4 bits, a small maximum would magnify the rounding noise from large neighbours.
        return {"exp_avg": Slot(min_bits=8), "exp_inf": Slot("positive")}

    def stages(self, options: AdamaxOptions, step: Step) -> list[Pass]:
        return [Update(update, **bias_corrections(options.betas, step.t))]
