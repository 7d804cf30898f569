"""CAME: Adafactor with momentum, which steps further where the updates agree with it."""

from typing import Any

from downslope.algorithms.adafactor import (
    clipped_update,
    factor_slots,
    factoring,
    is_factored,
    measure_gradient,
    measure_update,
    second_moment_slots,
)
from downslope.algorithms.base import Algorithm, Pass, Shape, Slot, Slots, Stage, Step, Update
from downslope.algorithms.hints import ContractHints
from downslope.algorithms.options import Beta, DecoupledDecay, NonNegative, Options, Positive, Rate
from downslope.algorithms.other_names import OtherNames, TrainerKeys
from downslope.algorithms.registry import register_optimizer
from downslope.ir.graph import Value
from downslope.ir.ops import ema
from downslope.ir.tracing import Hyperparameters, State


class CAMEOptions(Options):
    lr: Rate = 2e-4
    eps: tuple[NonNegative, NonNegative] = (1e-30, 1e-16)
    """Added to the squared gradients, and to the squared residuals."""
    clip_threshold: Positive = 1.0
    """The largest root mean square of an update, before the momentum."""
    betas: tuple[Beta, Beta, Beta] = (0.9, 0.999, 0.9999)
    """Decay of the momentum, of the squared gradients and of the squared residuals."""
    weight_decay: DecoupledDecay = 0.0


def _advance(state: State, hp: Hyperparameters) -> Value:
    """Update the momentum. Returns the residual: what the new update differs from it by."""
    u = clipped_update(state, hp)
    state.exp_avg = ema(state.exp_avg, u, hp.betas[0])
    return u - state.exp_avg


def measure_residual(state: State, hp: Hyperparameters) -> None:
    square = _advance(state, hp) ** 2
    state.row_sum("residual_rows", square)
    state.column_sum("residual_columns", square)


def update_matrix(state: State, hp: Hyperparameters) -> Value:
    return state.exp_avg * state.residual_rows * state.residual_columns


def update_vector(state: State, hp: Hyperparameters) -> Value:
    _advance(state, hp)
    return state.exp_avg


def _from_trainer(keys: TrainerKeys) -> dict[str, Any]:
    """As in axolotl, each key that is left out has CAME's default, not Adam's."""
    fields = CAMEOptions.model_fields
    betas = map(keys.stated, ("adam_beta1", "adam_beta2", "adam_beta3"), fields["betas"].default)
    eps = map(keys.stated, ("adam_epsilon", "adam_epsilon2"), fields["eps"].default)
    return {"betas": (*betas,), "eps": (*eps,), **keys.all_optim_args()}


@register_optimizer
class CAME(Algorithm[CAMEOptions]):
    """Averages Adafactor's updates, and divides by how much they scatter around that average.

    - Use: Diffusion and language models, at half of AdamW's state.
    - Memory: One slot, and twice the rows plus columns, for a matrix. Two slots for a vector.
    - Tuning: Use 0.5 to 0.9 of AdamW's rate, with a warmup.
    - Pitfalls: No average has its bias corrected, so a matrix's first steps are many times `lr`.
      A convolution is factored over its kernel's two dimensions, which for 3 x 3 takes more
      state than AdamW.
    - Paper: Luo and others, arXiv 2307.02047.
    """

    name = "came"
    options = CAMEOptions
    elementwise = False
    row_and_column_sums = True
    replaces = "came_pytorch.CAME"
    other_names = OtherNames(types={"came_pytorch": {}}, trainer=_from_trainer)
    contract_hints = ContractHints(values={"eps": [(0.1, 1e-16), (1e-30, 0.1)]})

    def slots(self, options: CAMEOptions, shape: Shape) -> Slots:
        residuals = factor_slots("exp_avg_res", shape) if is_factored(shape) else {}
        return {"exp_avg": Slot(), **second_moment_slots(shape), **residuals}

    def stages(self, options: CAMEOptions, step: Step) -> list[Stage]:
        (_, beta2, beta3), factored = options.betas, is_factored(step.shape)
        values = {"beta2": beta2, "factored": factored}
        if not factored:
            return [Pass(measure_update, **values), Update(update_vector, **values)]
        return [
            Pass(measure_gradient, **values),
            *factoring("exp_avg_sq", beta2, options.eps[0]),
            Pass(measure_update, **values),
            Pass(measure_residual, **values),
            *factoring("exp_avg_res", beta3, options.eps[1], sums="residual_"),
            Update(update_matrix),
        ]
