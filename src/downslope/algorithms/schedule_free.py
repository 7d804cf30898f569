"""Schedule-free AdamW, and what its relatives share: averaging in place of a schedule."""

from collections.abc import Mapping, Sequence
from typing import Any, ClassVar

from downslope.algorithms.adam import bias_corrections
from downslope.algorithms.base import Algorithm, O, Pass, Shape, Slot, Slots, Step, Update
from downslope.algorithms.hints import ContractHints
from downslope.algorithms.options import Beta, Count, DecoupledDecay, Eps, Options, Rate
from downslope.algorithms.other_names import Alias, OtherNames, TrainerKeys
from downslope.algorithms.registry import register_optimizer
from downslope.ir.graph import Value
from downslope.ir.ops import ema, sqrt
from downslope.ir.tracing import Hyperparameters, State, Transform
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

_POSITIONAL = "lr betas eps weight_decay warmup_steps r weight_lr_power foreach"


class ScheduleFreeOptions(Options):
    lr: Rate = 2.5e-3
    betas: tuple[Momentum, Beta] = (0.9, 0.999)
    """beta1 is how far the training weights are interpolated toward the average. beta2 is the
    second moment's decay rate."""
    eps: Eps = 1e-8
    weight_decay: DecoupledDecay = 0.0
    warmup_steps: Count = 0
    """Warm up the learning rate linearly over this many steps."""
    r: StepPower = 0.0
    weight_lr_power: RatePower = 2.0


def update(state: State, hp: Hyperparameters) -> Value:
    state.exp_avg_sq = ema(state.exp_avg_sq, state.g**2, hp.betas[1])
    return state.g / (sqrt(state.exp_avg_sq) * hp.bias_correction2_rsqrt + hp.eps)


def averaging_from_trainer(keys: TrainerKeys, *, warms_up: bool = True) -> dict[str, Any]:
    """The options of the average that a trainer gives."""
    is_given = warms_up and keys.args.tool != "axolotl"
    warmup = {"warmup_steps": int(keys.args.warmup_steps)} if is_given else {}
    return keys.optim_args("r", "weight_lr_power") | warmup


class Averaged(Algorithm[O]):
    """An algorithm whose `Update` goes to the slot `z`. It has `r` and `weight_lr_power`."""

    _update_transforms: ClassVar[tuple[Transform, ...]] = (ScheduleFree(),)
    modes = (to_evaluation, to_training)
    positional_flags: ClassVar[tuple[str, ...]] = ("foreach",)

    def warmup(self, options: Any, t: int) -> float:
        """The factor on the rate in the group's step `t`."""
        return float(min(1, t / max(1, options.warmup_steps)))

    def decay_mode(self, options: O) -> DecayMode:
        return "in_update"

    def init_group_state(self, options: O) -> dict[str, Any]:
        return {"k": 0, "weight_sum": 0.0, "lr_max": 0.0, "scheduled_lr": 0.0, "train_mode": True}

    def update_group_state(self, groups: Sequence[tuple[Any, dict[str, Any]]]) -> None:
        for options, group in groups:
            group["scheduled_lr"] = options.lr * self.warmup(options, group["k"] + 1)
            weigh_step(group, options, group["scheduled_lr"])

    def rate(self, options: O, t: int, group: Mapping[str, Any]) -> float:
        return float(group["scheduled_lr"])


@register_optimizer
class ScheduleFreeAdamW(Averaged[ScheduleFreeOptions]):
    """AdamW that averages its iterates instead of decaying the learning rate.

    - Use: When you do not know the length of the run.
    - Memory: Two values per weight. Between `eval()` and `train()`, also a copy of the weights.
    - Tuning: Use 1 to 10 times AdamW's learning rate, and set `warmup_steps`. For long runs, try a
      beta1 of 0.95 or more.
    - Pitfalls: Evaluate and export inside `with optimizer.eval_weights():`, or after `eval()`. Run
      a few forward passes with those weights first, to refresh any batch norm statistics. Unlike
      the authors' code, it starts in training mode.
    - Paper: Defazio and others, arXiv 2405.15682.
    """

    name = "schedule_free_adamw"
    options = ScheduleFreeOptions
    replaces = "schedulefree.AdamWScheduleFree"
    other_names = OtherNames(
        types={"adamw_schedule_free": {}},
        classes=[Alias("AdamWScheduleFree", replaces, "{}", (*_POSITIONAL.split(),))],
        trainer=lambda keys: keys.adam() | averaging_from_trainer(keys),
    )
    contract_hints = ContractHints(needs={"weight_lr_power": {"warmup_steps": 10}})

    def slots(self, options: ScheduleFreeOptions, shape: Shape) -> Slots:
        return {"z": Slot("weights"), "exp_avg_sq": Slot("positive")}

    def stages(self, options: ScheduleFreeOptions, step: Step) -> list[Pass]:
        group = step.group
        corrections = bias_corrections(options.betas, group["k"])
        return [Update(update, lr=group["scheduled_lr"], share=group["share"], **corrections)]
