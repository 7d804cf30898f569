"""Adagrad: divides by the root of all squared gradients so far."""

from typing import Literal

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
from downslope.ir.ops import equal, sqrt, where


class AdagradOptions(Options):
    lr: Rate = 1e-2
    lr_decay: NonNegative = 0.0
    """Step t runs at lr / (1 + (t - 1) * lr_decay)."""
    weight_decay: CoupledDecay = 0.0
    initial_accumulator_value: NonNegative = 0.0
    """Where the sum of squares starts."""
    eps: Eps = 1e-10


def update(x: Elements, k: Coefficients) -> None:
    g = x.g + x.p * k.weight_decay
    x.sum = x.sum + g * g
    # Weights that a sparse gradient leaves out must rest, even at an eps of 0.
    x.p = x.p - where(equal(g, 0), 0.0, g * k.rate / (sqrt(x.sum) + k.eps))


@register_optimizer
class Adagrad(Algorithm[AdagradOptions]):
    """Divides each gradient by the root of the sum of all its squares so far.

    - Use: Sparse features and large embedding tables. Without decay, a sparse gradient costs only
      its rows.
    - Memory: One slot.
    - Tuning: Try rates from 0.01 to 0.5.
    - Pitfalls: Steps only ever shrink, so long runs stall.
    - Paper: Duchi, Hazan and Singer, Adaptive subgradient methods, 2011.
    """

    name = "adagrad"
    options = AdagradOptions

    def slots(self, o: AdagradOptions, shape: Shape) -> Slots:
        return {"sum": Slot("positive", initial=o.initial_accumulator_value)}

    def stages(self, o: AdagradOptions, step: Step) -> list[Pass]:
        return [Pass(update, rate=o.lr / (1 + (step.t - 1) * o.lr_decay))]

    def sparse(self, o: AdagradOptions) -> Literal["rows", "dense"]:
        return "dense" if o.weight_decay else "rows"
