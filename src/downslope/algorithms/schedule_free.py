"""Schedule-free AdamW: averaging in place of a schedule."""

from collections.abc import Mapping, Sequence
from typing import Any

from downslope.algorithms.adam import bias_corrections
from downslope.algorithms.base import (
    Algorithm,
    Pass,
    Shape,
    Slot,
    Slots,
    Step,
    Update,
)
from downslope.algorithms.hints import ContractHints
from downslope.algorithms.options import (
    Beta,
    Count,
    DecoupledDecay,
    Eps,
    Options,
    Rate,
)
from downslope.algorithms.other_names import Alias, OtherNames, TrainerKeys
from downslope.algorithms.registry import register_optimizer
from downslope.ir.graph import Value
from downslope.ir.ops import ema, sqrt
from downslope.ir.tracing import Hyperparameters, State
from downslope.transforms.decay import DecayMode
from downslope.transforms.schedule_free import (
    Momentum,
    RatePower,
    ScheduleFree,
    StepPower,
    to_evaluation,
    to_training,
    weigh_step,
)


class ScheduleFreeOptions(Options):
    lr: Rate = 2.5e-3
    betas: tuple[Momentum, Beta] = (0.9, 0.999)
    """The average's share in the training weights, and the decay of the second moment."""
    eps: Eps = 1e-8
    weight_decay: DecoupledDecay = 0.0
    warmup_steps: Count = 0
    """Raise the rate linearly over this many steps."""
    r: StepPower = 0.0
    weight_lr_power: RatePower = 2.0


def update(state: State, hp: Hyperparameters) -> Value:
    state.exp_avg_sq = ema(state.exp_avg_sq, state.g**2, hp.betas[1])
    return state.g / (sqrt(state.exp_avg_sq) * hp.bias_correction2_rsqrt + hp.eps)


def _from_trainer(keys: TrainerKeys) -> dict[str, Any]:
    warmup = {} if keys.args.tool == "axolotl" else {"warmup_steps": int(keys.args.warmup_steps)}
    return keys.adam() | keys.optim_args("r", "weight_lr_power") | warmup


_POSITIONAL = (
    "lr",
    "betas",
    "eps",
    "weight_decay",
    "warmup_steps",
    "r",
    "weight_lr_power",
    "foreach",
)


@register_optimizer
class ScheduleFreeAdamW(Algorithm[ScheduleFreeOptions]):
    """AdamW that averages its path instead of decaying its rate.

    - Use: When the length of the run is not known.
    - Memory: Two slots, and a copy of the weights between `eval()` and `train()`.
    - Tuning: Use 1 to 10 times AdamW's rate, with `warmup_steps`. Try a first beta of 0.95 or more
      for long runs.
    - Pitfalls: Evaluate and export inside `with optimizer.eval_weights():`, or after `eval()`.
      Batch norm statistics need a few forward passes at those weights. Unlike the authors' code,
      it starts in training mode.
    - Paper: Defazio and others, arXiv 2405.15682.
    """

    name = "schedule_free_adamw"
    other_names = OtherNames(
        types={"adamw_schedule_free": {}},
        classes=[Alias("AdamWScheduleFree", "schedulefree.AdamWScheduleFree", "{}", _POSITIONAL)],
        trainer=_from_trainer,
    )
    options = ScheduleFreeOptions
    update_transforms = (ScheduleFree(),)
    modes = (to_evaluation, to_training)
    replaces = "schedulefree.AdamWScheduleFree"
    positional_flags = ("foreach",)
    contract_hints = ContractHints(needs={"weight_lr_power": {"warmup_steps": 10}})

    def decay_mode(self, options: ScheduleFreeOptions) -> DecayMode:
        return "in_update"

    def slots(self, options: ScheduleFreeOptions, shape: Shape) -> Slots:
        return {"z": Slot("weights"), "exp_avg_sq": Slot("positive")}

    def init_group_state(self, options: ScheduleFreeOptions) -> dict[str, Any]:
        return {"k": 0, "weight_sum": 0.0, "lr_max": 0.0, "scheduled_lr": 0.0, "train_mode": True}

    def update_group_state(
        self, groups: Sequence[tuple[ScheduleFreeOptions, dict[str, Any]]]
    ) -> None:
        for options, group in groups:
            warmup = min(1, (group["k"] + 1) / max(1, options.warmup_steps))
            group["scheduled_lr"] = options.lr * warmup
            weigh_step(group, options, group["scheduled_lr"])

    def rate(self, options: ScheduleFreeOptions, t: int, group: Mapping[str, Any]) -> float:
        return float(group["scheduled_lr"])

    def stages(self, options: ScheduleFreeOptions, step: Step) -> list[Pass]:
        group = step.group
        corrections = bias_corrections(options.betas, group["k"])
        return [Update(update, lr=group["scheduled_lr"], share=group["share"], **corrections)]
