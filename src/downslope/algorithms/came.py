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
from downslope.algorithms.other_names import OtherNames, Saved, TrainerKeys
from downslope.algorithms.registry import register_optimizer
from downslope.ir.graph import Value
from downslope.ir.ops import ema, sqrt
from downslope.ir.tracing import Hyperparameters, State


class CAMEOptions(Options):
    lr: Rate = 2e-4
    eps: tuple[NonNegative, NonNegative] = (1e-30, 1e-16)
    """The first is added to the squared gradients, and the second to the squared residuals."""
    clip_threshold: Positive = 1.0
    """Clip the update's root mean square to this, before applying momentum."""
    betas: tuple[Beta, Beta, Beta] = (0.9, 0.999, 0.9999)
    """Decay rates of the momentum, the squared gradients and the squared residuals."""
    weight_decay: DecoupledDecay = 0.0


def _update_momentum(state: State, hp: Hyperparameters) -> Value:
    """Update the momentum. Returns the residual: what the new update differs from it by."""
    u = clipped_update(state, hp)
    state.exp_avg = ema(state.exp_avg, u, hp.betas[0])
    return u - state.exp_avg


def measure_residual(state: State, hp: Hyperparameters) -> None:
    square = _update_momentum(state, hp) ** 2
    state.row_sum("residual_rows", square)
    state.column_sum("residual_columns", square)


def update_matrix(state: State, hp: Hyperparameters) -> Value:
    return state.exp_avg * state.residual_rows * state.residual_columns


def update_vector(state: State, hp: Hyperparameters) -> Value:
    _update_momentum(state, hp)
    return state.exp_avg


def update_row_or_column(state: State, hp: Hyperparameters) -> Value:
    """For matrices of one row or one column, whose factors would only repeat the full averages."""
    square = _update_momentum(state, hp) ** 2
    state.exp_avg_res = ema(state.exp_avg_res, square + hp.eps[1], hp.betas[2])
    return state.exp_avg / sqrt(state.exp_avg_res)


def _is_row_or_column(shape: Shape) -> bool:
    return is_factored(shape) and 1 in shape[-2:]


def _from_came_pytorch(group: dict[str, Any], entries: list[dict[str, Any]]) -> Saved | None:
    matrices = [entry for entry in entries if "exp_avg_res_row" in entry]
    for entry in matrices:
        shape = entry["exp_avg"].shape
        for slot in ("exp_avg_sq", "exp_avg_res") if _is_row_or_column(shape) else ():
            rows, columns = entry.pop(f"{slot}_row"), entry.pop(f"{slot}_col")
            entry[slot] = (rows if shape[-1] == 1 else columns).reshape(shape)
    return (group, entries) if matrices else None


def _from_trainer(keys: TrainerKeys) -> dict[str, Any]:
    """As in axolotl, each key that is left out has CAME's default, not Adam's."""
    fields = CAMEOptions.model_fields
    betas = map(keys.stated, ("adam_beta1", "adam_beta2", "adam_beta3"), fields["betas"].default)
    eps = map(keys.stated, ("adam_epsilon", "adam_epsilon2"), fields["eps"].default)
    return {"betas": (*betas,), "eps": (*eps,), **keys.all_optim_args()}


@register_optimizer
class CAME(Algorithm[CAMEOptions]):
    """Adafactor with momentum, scaled down where the updates vary a lot around that momentum.

    - Use: Diffusion and language models, with half of AdamW's state.
    - Memory: For a matrix, one value per weight, plus two per row and per column. Two values per
      weight for a vector, and three for a 1 x 1 convolution.
    - Tuning: Use 0.5 to 0.9 times AdamW's learning rate, with a warmup.
    - Pitfalls: There is no bias correction, so a matrix's first updates are many times `lr`. A
      convolution is factored over its two kernel dimensions, so a 3 x 3 one takes more state than
      with AdamW.
    - Paper: Luo and others, arXiv 2307.02047.
    """

    name = "came"
    options = CAMEOptions
    elementwise = False
    row_and_column_sums = True
    replaces = "came_pytorch.CAME"
    other_names = OtherNames(
        types={"came_pytorch": {}}, trainer=_from_trainer, checkpoint=_from_came_pytorch
    )
    contract_hints = ContractHints(values={"eps": [(0.1, 1e-16), (1e-30, 0.1)]})

    def slots(self, options: CAMEOptions, shape: Shape) -> Slots:
        if _is_row_or_column(shape):
            averages = {
                "exp_avg_sq": Slot("positive"),
                "exp_avg_res": Slot("positive", min_bits=16),
            }
            return {"exp_avg": Slot(), **averages}
        residuals = factor_slots("exp_avg_res", shape) if is_factored(shape) else {}
        return {"exp_avg": Slot(), **second_moment_slots(shape), **residuals}

    def stages(self, options: CAMEOptions, step: Step) -> list[Stage]:
        (_, beta2, beta3), is_thin = options.betas, _is_row_or_column(step.shape)
        factored = is_factored(step.shape) and not is_thin
        values = {"beta2": beta2, "factored": factored}
        if not factored:
            update = update_row_or_column if is_thin else update_vector
            return [Pass(measure_update, **values), Update(update, **values)]
        return [
            Pass(measure_gradient, **values),
            *factoring("exp_avg_sq", beta2, options.eps[0]),
            Pass(measure_update, **values),
            Pass(measure_residual, **values),
            *factoring("exp_avg_res", beta3, options.eps[1], sums="residual_"),
            Update(update_matrix),
        ]
