"""ADOPT: Adam that divides by the previous second moment, before the momentum."""

from collections.abc import Mapping
from typing import Annotated, Any, ClassVar

from pydantic import Field

from downslope.algorithms.adam import Decoupled, EitherDecay
from downslope.algorithms.base import Algorithm, Pass, Shape, Slot, Slots, Step, Update
from downslope.algorithms.hints import ContractHints
from downslope.algorithms.options import Betas, Options, Positive, Rate
from downslope.algorithms.other_names import (
    Alias,
    Argument,
    OtherNames,
    TrainerKeys,
    means,
    refused,
)
from downslope.algorithms.registry import register_optimizer
from downslope.ir.graph import Value
from downslope.ir.ops import ema, maximum, minimum, sqrt
from downslope.ir.tracing import Hyperparameters, Scaled, State
from downslope.transforms.decay import DecayMode


class ADOPTOptions(Options):
    lr: Rate = 1e-3
    betas: Betas = (0.9, 0.9999)
    eps: Positive = 1e-6
    """The minimum denominator."""
    clip_exp: Annotated[float, Field(ge=0, le=2)] | None = 0.333
    """Clip each normalized gradient to t ** clip_exp, where t counts the updates."""
    weight_decay: EitherDecay = 0.0
    decoupled: Decoupled = False


def start(state: State, hp: Hyperparameters) -> Scaled:
    """Sets the second moment, and neither moves nor shrinks the weights."""
    state.exp_avg_sq = state.g**2
    return Scaled(state.exp_avg * 0.0, hp.lr, decay_lr=hp.lr * 0.0)


def update(state: State, hp: Hyperparameters) -> Value:
    normalized = state.g / maximum(sqrt(state.exp_avg_sq), hp.eps)
    if hp.limit is not None:
        normalized = minimum(maximum(normalized, -hp.limit), hp.limit)
    state.exp_avg = ema(state.exp_avg, normalized, hp.betas[0])
    state.exp_avg_sq = ema(state.exp_avg_sq, state.g**2, hp.betas[1])
    return state.exp_avg


def _from_trainer(keys: TrainerKeys) -> dict[str, Any]:
    """axolotl's `adopt_adamw` has the authors' clipping, and takes the betas only as a pair."""
    if "adamw" not in keys.args.optim.lower():
        return keys.as_our_own()
    has_both = keys.is_stated("adam_beta1") and keys.is_stated("adam_beta2")
    for key in () if has_both else filter(keys.is_stated, ("adam_beta1", "adam_beta2")):
        message = "is not used: as in axolotl, adopt_adamw needs both adam_beta1 and adam_beta2"
        keys.builder.warn(keys.key(key).path, message)
    options = {"clip_exp": 0.25, "eps": keys.stated("adam_epsilon", 1e-6)}
    return options | (keys.betas() if has_both else {}) | keys.all_optim_args()


_TIMM = "lr", "betas", "eps", "clip_exp", "weight_decay", "decoupled", "corrected_weight_decay"


@register_optimizer
class ADOPT(Algorithm[ADOPTOptions]):
    """Normalizes each gradient by the second moment of earlier gradients, then applies momentum.

    - Use: Instead of Adam, when Adam only converges with a tuned beta2.
    - Memory: Two values per weight. The second moment is stored in at least 16 bits.
    - Tuning: The same as for Adam. Set `decoupled` for AdamW-style weight decay.
    - Pitfalls: The first step only initializes the second moment, and updates no weights. That
      single gradient is forgotten slowly, so early steps depend on `clip_exp`. The authors' code,
      which axolotl runs as `adopt_adamw`, uses `clip_exp=0.25`.
    - Paper: Taniguchi and others, arXiv 2411.02853.
    """

    name = "adopt"
    options = ADOPTOptions
    aliases: ClassVar[Mapping[str, str]] = {"decouple": "decoupled"}
    replaces = "timm.optim.Adopt"
    positional_flags = ("corrected_weight_decay",)
    other_names = OtherNames(
        types={"adopt_adamw": {"decoupled": True}},
        classes=[Alias("Adopt", replaces, "{}", _TIMM, ("caution",))],
        arguments={
            "corrected_weight_decay": Argument(
                bool, False, refused("give weight_decay the rate's schedule, in option_schedules")
            ),
            "caution": Argument(bool, False, means("cautious")),
        },
        trainer=_from_trainer,
    )
    contract_hints = ContractHints(values={"clip_exp": [0.25, None]})

    def decay_mode(self, options: ADOPTOptions) -> DecayMode:
        return "decoupled" if options.decoupled else "coupled"

    def slots(self, options: ADOPTOptions, shape: Shape) -> Slots:
        # An average of 10,000 steps would drift with the rounding of narrower codes.
        return {"exp_avg": Slot(), "exp_avg_sq": Slot("positive", min_bits=16)}

    def stages(self, options: ADOPTOptions, step: Step) -> list[Pass]:
        if step.t == 1:
            return [Update(start)]
        limit = None if options.clip_exp is None else (step.t - 1) ** options.clip_exp
        return [Update(update, limit=limit)]
