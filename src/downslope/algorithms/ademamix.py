"""AdEMAMix: AdamW with a second, slow momentum."""

import math
from typing import Any

from downslope.algorithms.adam import bias_corrections, corrected, moment_slots, moments
from downslope.algorithms.base import Algorithm, Pass, Shape, Slot, Slots, Step, Update
from downslope.algorithms.hints import ContractHints
from downslope.algorithms.options import (
    Beta,
    Count,
    DecoupledDecay,
    Eps,
    NonNegative,
    Options,
    Rate,
)
from downslope.algorithms.other_names import OtherNames, Saved, TrainerKeys, bitsandbytes
from downslope.algorithms.registry import register_optimizer
from downslope.ir.graph import Value
from downslope.ir.ops import ema
from downslope.ir.tracing import Hyperparameters, State

_OPTIONS = "lr betas alpha t_alpha t_beta3 eps weight_decay"


class AdEMAMixOptions(Options):
    lr: Rate = 1e-3
    betas: tuple[Beta, Beta, Beta] = (0.9, 0.999, 0.9999)
    """Decay rates of the fast momentum, the second moment and the slow momentum."""
    alpha: NonNegative = 5.0
    """The multiplier of the slow momentum in the update."""
    t_alpha: Count | None = None
    """Warm up `alpha` linearly from zero over this many steps."""
    t_beta3: Count | None = None
    """Warm up beta3 from beta1 over this many steps, so that its half-life grows linearly."""
    eps: Eps = 1e-8
    weight_decay: DecoupledDecay = 1e-2


def update(state: State, hp: Hyperparameters) -> Value:
    mean, root = moments(state, hp, state.g)
    state.exp_avg_slow = ema(state.exp_avg_slow, state.g, hp.beta3)
    # The slow momentum has no bias correction, so this undoes the one that follows.
    return corrected(hp, mean + state.exp_avg_slow * (hp.alpha * hp.bias_correction1), root)


def _slow_beta(options: AdEMAMixOptions, t: int) -> float:
    fast, _, slow = options.betas
    if not options.t_beta3 or t >= options.t_beta3 or fast >= slow:
        return slow
    start, end = (-1 / math.log(beta) if beta else 0.0 for beta in (fast, slow))
    return math.exp(-1 / (start + (end - start) * t / options.t_beta3))


def _from_trainer(keys: TrainerKeys) -> dict[str, Any]:
    def either(name: str, key: str) -> Any:
        return keys.optim_arg(name, None) or keys.key(key)

    betas = (
        either("beta1", "adam_beta1"),
        either("beta2", "adam_beta2"),
        keys.optim_arg("beta3", 0.9999),
    )
    given = keys.optim_args("alpha", "t_alpha", "t_beta3")
    return {"betas": betas, "eps": either("eps", "adam_epsilon"), **given}


def _from_bitsandbytes(group: dict[str, Any], entries: list[dict[str, Any]]) -> Saved | None:
    if not (any("state2" in entry for entry in entries) and len(group["betas"]) == 3):
        return None

    def ours(entry: dict[str, Any]) -> dict[str, Any]:
        fast, slow = entry["state1"]
        return {
            "step": entry["step"],
            "exp_avg": fast,
            "exp_avg_slow": slow,
            "exp_avg_sq": entry["state2"],
        }

    return group, [entry and ours(entry) for entry in entries]


@register_optimizer
class AdEMAMix(Algorithm[AdEMAMixOptions]):
    """AdamW with a second, slow momentum that averages over thousands of steps.

    - Use: Pretraining for tens of thousands of steps.
    - Memory: Three values per weight. The slow momentum is stored in at least 16 bits.
    - Tuning: Keep AdamW's learning rate, and set `t_alpha` and `t_beta3` to the length of the run.
      For a run of a few thousand steps, lower beta3 to 0.999.
    - Pitfalls: Without `t_alpha` and `t_beta3`, training can diverge early. If the data changes,
      the slow momentum keeps pulling toward the old data.
    - Paper: Pagliardini and others, arXiv 2409.03137.
    """

    name = "ademamix"
    options = AdEMAMixOptions
    replaces = "bitsandbytes.optim.AdEMAMix"
    positional_flags = ("optim_bits", "min_8bit_size", "is_paged")
    other_names = OtherNames(
        classes=[
            *bitsandbytes("AdEMAMix8bit AdEMAMix32bit", f"{_OPTIONS} min_8bit_size is_paged"),
            *bitsandbytes("PagedAdEMAMix8bit PagedAdEMAMix32bit", f"{_OPTIONS} min_8bit_size"),
            *bitsandbytes("PagedAdEMAMix", f"{_OPTIONS} optim_bits min_8bit_size"),
        ],
        trainer=_from_trainer,
        checkpoint=_from_bitsandbytes,
    )
    contract_hints = ContractHints(values={"t_alpha": [20], "t_beta3": [20]})

    def slots(self, options: AdEMAMixOptions, shape: Shape) -> Slots:
        # It keeps the rounding noise of 10,000 steps, which at 8 bits is as large as its value.
        return moment_slots() | {"exp_avg_slow": Slot(min_bits=16)}

    def stages(self, options: AdEMAMixOptions, step: Step) -> list[Pass]:
        values = bias_corrections(options.betas[:2], step.t)
        alpha = options.alpha * min(1.0, step.t / (options.t_alpha or 1))
        return [Update(update, alpha=alpha, beta3=_slow_beta(options, step.t), **values)]
