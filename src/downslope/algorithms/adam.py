"""Adam and AdamW."""

from typing import Annotated, ClassVar, Literal

from pydantic import Field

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
from downslope.algorithms.options import Betas, DecoupledDecay, Eps, Options, Rate
from downslope.algorithms.registry import register_optimizer
from downslope.ir.graph import Value
from downslope.ir.ops import ema, maximum, sqrt

EitherDecay = Annotated[
    float, Field(ge=0, description="An L2 penalty, or decoupled decay with the option for that.")
]
Decoupled = Annotated[
    bool, Field(description="Shrink the weights directly instead of adding to the gradient.")
]
Amsgrad = Annotated[bool, Field(description="Divide by the largest second moment so far.")]


class AdamOptions(Options):
    lr: Rate = 1e-3
    betas: Betas = (0.9, 0.999)
    eps: Eps = 1e-8
    weight_decay: EitherDecay = 0.0
    amsgrad: Amsgrad = False
    decoupled_weight_decay: Decoupled = False


class AdamWOptions(AdamOptions):
    weight_decay: DecoupledDecay = 1e-2
    decoupled_weight_decay: Literal[True] = True
    """Always true. For an L2 penalty, use `adam`."""


def moment_slots(amsgrad: bool = False) -> Slots:
    """The state of Adam and its relatives."""
    slots: Slots = {"exp_avg": Slot(), "exp_avg_sq": Slot("positive")}
    return slots | {"max_exp_avg_sq": Slot("positive")} if amsgrad else slots


def corrections(betas: tuple[float, float], t: int) -> dict[str, float]:
    """The factors that remove the start-up bias from the first moment and the second's root."""
    return {"unbias1": 1 / (1 - betas[0] ** t), "unbias2": (1 - betas[1] ** t) ** -0.5}


def decayed(x: Elements, k: Coefficients) -> tuple[Value, Value]:
    """The weight and the gradient, with decay applied to one of them."""
    if k.decoupled_weight_decay:
        return x.p * (1 - k.lr * k.weight_decay), x.g
    return x.p, x.g + x.p * k.weight_decay


def next_moments(
    x: Elements, k: Coefficients, g: Value, amsgrad: bool
) -> tuple[Value, Value, Value]:
    """Both moments as they will be, and the second moment to divide by."""
    square = x.exp_avg_sq * k.betas[1] + g * (1 - k.betas[1]) * g
    divisor = maximum(x.max_exp_avg_sq, square) if amsgrad else square
    return ema(x.exp_avg, g, k.betas[0]), square, divisor


def moments(x: Elements, k: Coefficients, g: Value, amsgrad: bool = False) -> tuple[Value, Value]:
    """Update the moments. Returns the first, and the root to divide it by."""
    x.exp_avg, x.exp_avg_sq, divisor = next_moments(x, k, g, amsgrad)
    if amsgrad:
        x.max_exp_avg_sq = divisor
    return x.exp_avg, sqrt(divisor)


def update(x: Elements, k: Coefficients) -> None:
    p, g = decayed(x, k)
    mean, root = moments(x, k, g, k.amsgrad)
    x.p = p - mean * (k.lr * k.unbias1) / (root * k.unbias2 + k.eps)


@register_optimizer
class Adam(Algorithm[AdamOptions]):
    """Divides a running mean of the gradient by its running root mean square.

    - Use: To reproduce work that used it. Otherwise use `adamw`.
    - Memory: Two slots, or three with `amsgrad`.
    - Tuning: Try rates from 1e-4 to 3e-3.
    - Pitfalls: The L2 penalty is divided like the gradient, so it hardly acts on weights with
      large gradients.
    - Paper: Kingma and Ba, arXiv 1412.6980.
    """

    name = "adam"
    options: ClassVar[type[Options]] = AdamOptions

    def slots(self, o: AdamOptions, shape: Shape) -> Slots:
        return moment_slots(o.amsgrad)

    def stages(self, o: AdamOptions, step: Step) -> list[Pass]:
        return [Pass(update, **corrections(o.betas, step.t))]


@register_optimizer
class AdamW(Adam):
    """Adam, with weight decay applied to the weights themselves.

    - Use: The default choice.
    - Memory: Two slots, or three with `amsgrad`.
    - Tuning: Try rates from 1e-4 to 3e-3, or ten times less to fine-tune. A second beta of 0.95
      steadies large models.
    - Pitfalls: The default decay of 0.01 also shrinks norms and biases, unless a group exempts
      them.
    - Paper: Loshchilov and Hutter, arXiv 1711.05101.
    """

    name = "adamw"
    options = AdamWOptions
