"""Adafactor, in the form that transformers gives it.

A matrix keeps only the row and column means of its squared gradients. Any dimensions before the
last two count as a stack of matrices.
"""

import math
from collections.abc import Mapping
from typing import Annotated, Any, Self

import torch
from pydantic import Field, model_validator

from downslope.algorithms.base import (
    Algorithm,
    Array,
    Pass,
    Shape,
    Slot,
    Slots,
    Stage,
    Step,
    TorchStage,
    Update,
)
from downslope.algorithms.hints import ContractHints
from downslope.algorithms.options import (
    Beta,
    DecoupledDecay,
    NonNegative,
    Options,
    Positive,
)
from downslope.algorithms.registry import register_optimizer
from downslope.errors import ConfigError
from downslope.ir.graph import Value
from downslope.ir.ops import ema, finite_square, maximum, sqrt
from downslope.ir.tracing import Hyperparameters, Scaled, State


class AdafactorOptions(Options):
    lr: NonNegative | None = None
    """The learning rate. It is needed without `relative_step`, and refused with it."""
    eps: tuple[NonNegative, NonNegative] = (1e-30, 1e-3)
    """Added to the squared gradients; and the least scale under `scale_parameter`."""
    clip_threshold: Positive = 1.0
    """The largest root mean square of an update, before the rate."""
    decay_rate: Annotated[float, Field(le=0)] = -0.8
    """At step t, the new squares weigh t to this power in their average."""
    beta1: Beta | None = None
    """Momentum on the update, at the cost of a full-size slot."""
    weight_decay: DecoupledDecay = 0.0
    scale_parameter: bool = True
    """Multiply the rate by the root mean square of the weights."""
    relative_step: bool = True
    """Use min(0.01, 1 / sqrt(t)) as the rate."""
    warmup_init: bool = False
    """Use 1e-6 * t in place of that 0.01."""

    @model_validator(mode="after")
    def _one_source_of_rates(self) -> Self:
        if self.relative_step and self.lr:
            message = "relative_step sets the rate; leave lr out, or set relative_step to false"
            raise ConfigError.at("lr", f"got {self.lr}, but {message}")
        if not self.relative_step and self.lr is None:
            raise ConfigError.at("lr", "is needed when relative_step is false")
        if self.warmup_init and not self.relative_step:
            raise ConfigError.at("warmup_init", "needs relative_step; set that, or leave this out")
        return self


def _second_moment(state: State, hp: Hyperparameters) -> Value:
    return ema(state.exp_avg_sq, state.g * state.g + hp.eps[0], hp.beta2)


def measure(state: State, hp: Hyperparameters) -> None:
    if hp.scale_parameter:
        state.total("p_squares", finite_square(state.p))
    if hp.factored:
        state.work = state.g * state.g
    else:
        state.total("u_squares", state.g * state.g / _second_moment(state, hp))


def factor(step: Step) -> None:
    """Update the factors, and turn the squares in `work` into each gradient's multiplier."""
    squares, new = step.scratch("work"), step.t**step.options.decay_rate
    factors = []
    for slot, dim in (("exp_avg_sq_row", -1), ("exp_avg_sq_col", -2)):
        means = squares.mean(dim).add_(step.options.eps[0])
        factors.append(step.read(slot).lerp_(means, new))
        step.write(slot, factors[-1])
    # Roots come first, since the factors of a zero row and a large one are too far apart to divide.
    rows = factors[0].mean(-1, keepdim=True).sqrt_() * factors[0].rsqrt()
    inverse = factors[1].reciprocal().unsqueeze(-2)
    row_norms = (inverse @ squares.mT).squeeze(-2).sqrt_().mul_(rows)
    step.values["u_squares"] = row_norms.square_().flatten(1).sum(1)
    torch.mul(rows.unsqueeze(-1), inverse.sqrt_(), out=squares)


def update(state: State, hp: Hyperparameters) -> Scaled:
    if not hp.factored:
        state.exp_avg_sq = _second_moment(state, hp)
    u = state.g * state.work if hp.factored else state.g / sqrt(state.exp_avg_sq)
    rate = (
        hp.rate * maximum(hp.eps[1], sqrt(hp.p_squares / hp.count))
        if hp.scale_parameter
        else hp.rate
    )
    u = u * (1 / maximum(1.0, sqrt(hp.u_squares / hp.count) / hp.clip_threshold))
    if hp.beta1 is None:
        return Scaled(u, rate)
    state.exp_avg = ema(state.exp_avg, u * rate, hp.beta1)
    return Scaled(state.exp_avg, 1.0, decay_lr=rate)


def _is_factored(shape: Shape) -> bool:
    return len(shape) >= 2 and 0 not in shape


@register_optimizer
class Adafactor(Algorithm[AdafactorOptions]):
    """Adam without momentum, with each matrix's second moment kept as row and column means.

    - Use: T5 and its kin, and models whose optimizer state would not fit.
    - Memory: Rows plus columns for a matrix, one slot for a vector, and one more slot with
      `beta1`.
    - Tuning: To fine-tune, set `lr=1e-3, relative_step=False, scale_parameter=False`.
    - Pitfalls: `lr` is None under `relative_step`, so no scheduler can drive it. This is
      transformers' algorithm, not `torch.optim.Adafactor`.
    - Paper: Shazeer and Stern, arXiv 1804.04235.
    """

    name = "adafactor"
    options = AdafactorOptions
    elementwise = False
    scratch = ("work",)
    replaces = "transformers.Adafactor"
    contract_hints = ContractHints(
        needs={"lr": {"relative_step": False, "lr": 0.01}, "relative_step": {"lr": 0.1}},
        values={"eps": [(0.1, 1e-3), (1e-30, 2.0)]},
    )

    def slots(self, options: AdafactorOptions, shape: Shape) -> Slots:
        slots: Slots = {} if options.beta1 is None else {"exp_avg": Slot()}
        if not _is_factored(shape):
            return slots | {"exp_avg_sq": Slot("positive")}
        rows, columns = Array(shape[:-1]), Array(shape[:-2] + shape[-1:])
        return slots | {"exp_avg_sq_row": rows, "exp_avg_sq_col": columns}

    def rate(self, options: AdafactorOptions, t: int, group: Mapping[str, Any]) -> float:
        return (
            min(1e-6 * t if options.warmup_init else 1e-2, t**-0.5)
            if options.lr is None
            else options.lr
        )

    def stages(self, options: AdafactorOptions, step: Step) -> list[Stage]:
        t, factored = step.t, _is_factored(step.shape)
        values = {
            "rate": self.rate(options, t, step.group),
            "beta2": 1 - t**options.decay_rate,
            "count": math.prod(step.shape),
            "factored": factored,
        }
        calls = [TorchStage(factor, gives=("u_squares",))] * factored
        return [Pass(measure, **values), *calls, Update(update, **values)]
