"""Schedule-free AdamW: averaging in place of a schedule.

`z` follows the gradients. The evaluation weights are an average of `z`, and the training weights
lie between the two, so only the training weights and `z` are stored.
"""

from collections.abc import Mapping, Sequence
from typing import Annotated, Any

from pydantic import Field

from downslope.algorithms.adam import corrections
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
from downslope.algorithms.options import (
    Beta,
    Count,
    DecoupledDecay,
    Eps,
    Options,
    Rate,
)
from downslope.algorithms.registry import register_optimizer
from downslope.ir.ops import ema, sqrt


class ScheduleFreeOptions(Options):
    lr: Rate = 2.5e-3
    betas: tuple[Annotated[float, Field(gt=0, lt=1)], Beta] = (0.9, 0.999)
    """The average's share in the training weights, and the decay of the second moment."""
    eps: Eps = 1e-8
    weight_decay: DecoupledDecay = 0.0
    warmup_steps: Count = 0
    """Raise the rate linearly over this many steps."""
    r: Annotated[float, Field(ge=-10, le=10)] = 0.0
    """Step t weighs t to this power in the average."""
    weight_lr_power: Annotated[float, Field(ge=0, le=10)] = 2.0
    """A step also weighs the largest rate so far to this power, which discounts the warmup."""


def update(x: Elements, k: Coefficients) -> None:
    x.exp_avg_sq = ema(x.exp_avg_sq, x.g * x.g, k.betas[1])
    u = x.g / (sqrt(x.exp_avg_sq) * k.unbias2 + k.eps) + x.p * k.weight_decay
    x.p = x.p + ((x.z - x.p) * k.share + u * (k.rate * (k.betas[0] * (1 - k.share) - 1)))
    x.z = x.z - u * k.rate


def to_evaluation(x: Elements, k: Coefficients) -> None:
    x.p = x.p + (x.z - x.p) * (1 - 1 / k.betas[0])


def to_training(x: Elements, k: Coefficients) -> None:
    x.p = x.p + (x.z - x.p) * (1 - k.betas[0])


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
    options = ScheduleFreeOptions
    modes = (to_evaluation, to_training)

    def slots(self, o: ScheduleFreeOptions, shape: Shape) -> Slots:
        return {"z": Slot("weights"), "exp_avg_sq": Slot("positive")}

    def running(self, o: ScheduleFreeOptions) -> dict[str, Any]:
        return {"k": 0, "weight_sum": 0.0, "lr_max": 0.0, "scheduled_lr": 0.0, "train_mode": True}

    def advance(self, groups: Sequence[tuple[ScheduleFreeOptions, dict[str, Any]]]) -> None:
        for o, group in groups:
            t = group["k"] + 1
            rate = o.lr * min(1, t / max(1, o.warmup_steps))
            most = max(rate, group["lr_max"])
            weight = t**o.r * most**o.weight_lr_power
            total = group["weight_sum"] + weight
            group.update(k=t, weight_sum=total, lr_max=most, scheduled_lr=rate)
            group["share"] = weight / total if total else 0.0

    def rate(self, o: ScheduleFreeOptions, t: int, group: Mapping[str, Any]) -> float:
        return float(group["scheduled_lr"])

    def stages(self, o: ScheduleFreeOptions, step: Step) -> list[Pass]:
        group = step.group
        unbias = corrections(o.betas, group["k"])
        return [Pass(update, rate=group["scheduled_lr"], share=group["share"], **unbias)]
