"""Adafactor, in the form that transformers gives it.

A matrix keeps only the row and column means of its squared gradients. Any dimensions before the
last two count as a stack of matrices.
"""

from collections.abc import Mapping
from typing import Annotated, Any, Self

from pydantic import Field, model_validator

from downslope.algorithms.base import (
    Algorithm,
    ColumnPass,
    Factor,
    Pass,
    RowPass,
    Shape,
    Slot,
    Slots,
    Stage,
    Step,
    Update,
)
from downslope.algorithms.hints import ContractHints
from downslope.algorithms.options import Beta, DecoupledDecay, NonNegative, Options, Positive
from downslope.algorithms.other_names import OtherNames
from downslope.algorithms.registry import register_optimizer
from downslope.errors import ConfigError
from downslope.ir.graph import Value
from downslope.ir.ops import ema, finite_square, maximum, sqrt
from downslope.ir.tracing import Hyperparameters, Scaled, State


class AdafactorOptions(Options):
    lr: NonNegative | None = None
    """The learning rate. Required if `relative_step` is false, and not allowed if it is true."""
    eps: tuple[NonNegative, NonNegative] = (1e-30, 1e-3)
    """The first is added to the squared gradients. The second is the minimum scale for
    `scale_parameter`."""
    clip_threshold: Positive = 1.0
    """Clip the update's root mean square to this, before applying the learning rate."""
    decay_rate: Annotated[float, Field(le=0)] = -0.8
    """At step t, the new squared gradients get a weight of t ** decay_rate in their average."""
    beta1: Beta | None = None
    """Momentum on the update. It adds one value of state per weight."""
    weight_decay: DecoupledDecay = 0.0
    scale_parameter: bool = True
    """Multiply the learning rate by the root mean square of the weights."""
    relative_step: bool = True
    """Use min(0.01, 1 / sqrt(t)) as the learning rate at step t."""
    warmup_init: bool = False
    """With `relative_step`, warm up: use min(1e-6 * t, 1 / sqrt(t))."""

    @model_validator(mode="after")
    def _one_source_of_rates(self) -> Self:
        if self.relative_step and self.lr:
            message = "relative_step sets the rate; leave lr out, or set relative_step to false"
            raise ConfigError.at("lr", f"got {self.lr}, but {message}")
        if not self.relative_step and self.lr is None:
            raise ConfigError.at("lr", "is needed when relative_step is false")
        if self.warmup_init and not self.relative_step:
            raise ConfigError.at(
                "warmup_init", "needs relative_step=True; set that, or leave it out"
            )
        return self


def _second_moment(state: State, hp: Hyperparameters) -> Value:
    return ema(state.exp_avg_sq, state.g**2 + hp.eps[0], hp.beta2)


def _normalized(state: State, hp: Hyperparameters) -> Value:
    if hp.factored:
        return state.g * state.rows * state.columns
    return state.g / sqrt(_second_moment(state, hp))


def measure(state: State, hp: Hyperparameters) -> None:
    if hp.scale_parameter:
        state.total("p_squares", finite_square(state.p))
    (measure_gradient if hp.factored else measure_update)(state, hp)


def measure_gradient(state: State, hp: Hyperparameters) -> None:
    """Sum the squared gradient along each row and each column."""
    state.row_sum("rows", state.g**2)
    state.column_sum("columns", state.g**2)


def _average(state: State, hp: Hyperparameters, slot: str, sums: str, count: Value) -> Value:
    mean = getattr(state, hp.sums + sums) * (1 / count) + hp.epsilon
    average = ema(getattr(state, hp.slot + slot), mean, hp.beta)
    setattr(state, hp.slot + slot, average)
    return average


def update_rows(state: State, hp: Hyperparameters) -> None:
    average = _average(state, hp, "_row", "rows", state.num_columns)
    state.matrix_sum(f"{hp.sums}row_mean", average * (1 / state.num_rows))
    setattr(state, f"{hp.sums}rows", 1 / sqrt(average))


def update_columns(state: State, hp: Hyperparameters) -> None:
    average = _average(state, hp, "_col", "columns", state.num_rows)
    # Roots come first, since a zero column's factor and the rows' are too far apart to divide.
    setattr(state, f"{hp.sums}columns", sqrt(getattr(state, f"{hp.sums}row_mean")) / sqrt(average))


def factoring(slot: str, beta: float, eps: float, sums: str = "") -> list[Stage]:
    """The passes that update `{slot}_row` and `{slot}_col` from the row and column sums of squares.

    They replace `{sums}rows` and `{sums}columns` by multipliers, whose product is the reciprocal
    root of the factored second moment.
    """
    values = {"slot": slot, "sums": sums, "beta": beta, "epsilon": eps}
    return [RowPass(update_rows, **values), ColumnPass(update_columns, **values)]


def measure_update(state: State, hp: Hyperparameters) -> None:
    state.total("u_squares", _normalized(state, hp) ** 2)


def clipped_update(state: State, hp: Hyperparameters) -> Value:
    """The normalized gradient, within `clip_threshold`. It updates a vector's second moment."""
    u = _normalized(state, hp)
    if not hp.factored:
        state.exp_avg_sq = _second_moment(state, hp)
    return u * (1 / maximum(1.0, sqrt(hp.u_squares / state.numel) / hp.clip_threshold))


def update(state: State, hp: Hyperparameters) -> Scaled:
    u, lr = clipped_update(state, hp), hp.lr
    if hp.scale_parameter:
        lr = lr * maximum(hp.eps[1], sqrt(hp.p_squares / state.numel))
    if hp.beta1 is None:
        return Scaled(u, lr)
    state.exp_avg = ema(state.exp_avg, u * lr, hp.beta1)
    return Scaled(state.exp_avg, 1.0, decay_lr=lr)


def is_factored(shape: Shape) -> bool:
    return len(shape) >= 2 and 0 not in shape


def factor_slots(slot: str, shape: Shape) -> Slots:
    return {f"{slot}_row": Factor.of(shape, "row"), f"{slot}_col": Factor.of(shape, "column")}


def second_moment_slots(shape: Shape) -> Slots:
    if is_factored(shape):
        return factor_slots("exp_avg_sq", shape)
    return {"exp_avg_sq": Slot("positive")}


@register_optimizer
class Adafactor(Algorithm[AdafactorOptions]):
    """Adam without momentum, with each matrix's second moment stored as row and column means.

    - Use: T5-style models, and models whose Adam state would not fit in memory.
    - Memory: One value per row and per column of a matrix, and one per weight of a vector. `beta1`
      adds one value per weight.
    - Tuning: To fine-tune, set `lr=1e-3, relative_step=False, scale_parameter=False`.
    - Pitfalls: With `relative_step`, `lr` is None, so you cannot use a scheduler. This is
      transformers' algorithm, not `torch.optim.Adafactor`.
    - Paper: Shazeer and Stern, arXiv 1804.04235.
    """

    name = "adafactor"
    options = AdafactorOptions
    elementwise = False
    row_and_column_sums = True
    replaces = "transformers.Adafactor"
    other_names = OtherNames(trainer=lambda _: {"scale_parameter": False, "relative_step": False})
    contract_hints = ContractHints(
        needs={"lr": {"relative_step": False, "lr": 0.01}, "relative_step": {"lr": 0.1}},
        values={"eps": [(0.1, 1e-3), (1e-30, 2.0)]},
    )

    def slots(self, options: AdafactorOptions, shape: Shape) -> Slots:
        slots: Slots = {} if options.beta1 is None else {"exp_avg": Slot()}
        return slots | second_moment_slots(shape)

    def rate(self, options: AdafactorOptions, t: int, group: Mapping[str, Any]) -> float:
        return (
            min(1e-6 * t if options.warmup_init else 1e-2, t**-0.5)
            if options.lr is None
            else options.lr
        )

    def stages(self, options: AdafactorOptions, step: Step) -> list[Stage]:
        t, factored = step.t, is_factored(step.shape)
        beta2 = 1 - t**options.decay_rate
        values = {"lr": self.rate(options, t, step.group), "beta2": beta2, "factored": factored}
        between = [*factoring("exp_avg_sq", beta2, options.eps[0]), Pass(measure_update, **values)]
        return [Pass(measure, **values), *between * factored, Update(update, **values)]
