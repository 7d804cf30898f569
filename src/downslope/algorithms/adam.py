"""Adam and AdamW."""

from typing import Annotated, Any, ClassVar, Literal

from pydantic import Field

from downslope.algorithms.base import Algorithm, Pass, Shape, Slot, Slots, Step, Update
from downslope.algorithms.hints import ContractHints
from downslope.algorithms.options import Betas, DecoupledDecay, Eps, Options, Rate
from downslope.algorithms.other_names import Alias, OtherNames, bitsandbytes
from downslope.algorithms.registry import register_optimizer
from downslope.ir.graph import Value
from downslope.ir.ops import ema, maximum, sqrt
from downslope.ir.tracing import Hyperparameters, State
from downslope.transforms.decay import DecayMode

EitherDecay = Annotated[
    float, Field(ge=0, description="An L2 penalty, unless you turn on decoupled weight decay.")
]
Decoupled = Annotated[
    bool, Field(description="Use decoupled weight decay, as in AdamW, instead of an L2 penalty.")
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
    slots: Slots = {"exp_avg": Slot(second_moment="exp_avg_sq"), "exp_avg_sq": Slot("positive")}
    if amsgrad:  # The maximum would keep the peaks of a narrower second moment's rounding noise.
        slots["exp_avg_sq"] = Slot("positive", min_bits=16)
        slots["max_exp_avg_sq"] = Slot("positive", maximum=True)
    return slots


def bias_corrections(betas: tuple[float, float], t: int) -> dict[str, float]:
    """What the first moment is divided by, and what the second's root is multiplied by."""
    return {
        "bias_correction1": 1 - betas[0] ** t,
        "bias_correction2_rsqrt": (1 - betas[1] ** t) ** -0.5,
    }


def debiased_beta(beta: float, t: int) -> float:
    """The decay for step `t` that keeps a moving average bias-corrected as it is stored."""
    return 1 - (1 - beta) / (1 - beta**t)


def next_moments(
    state: State, hp: Hyperparameters, g: Value, amsgrad: bool
) -> tuple[Value, Value, Value]:
    """Both moments as they will be, and the second moment to divide by."""
    square = state.exp_avg_sq * hp.betas[1] + g * (1 - hp.betas[1]) * g
    divisor = maximum(state.max_exp_avg_sq, square) if amsgrad else square
    return ema(state.exp_avg, g, hp.betas[0]), square, divisor


def moments(
    state: State, hp: Hyperparameters, g: Value, amsgrad: bool = False
) -> tuple[Value, Value]:
    """Update the moments. Returns the first, and the root to divide it by."""
    state.exp_avg, state.exp_avg_sq, divisor = next_moments(state, hp, g, amsgrad)
    if amsgrad:
        state.max_exp_avg_sq = divisor
    return state.exp_avg, sqrt(divisor)


def corrected(hp: Hyperparameters, mean: Value, root: Value) -> Value:
    """`mean` over `root`, with both biases corrected in the denominator."""
    first = hp.bias_correction1
    return mean / (root * (hp.bias_correction2_rsqrt * first) + hp.eps * first)


def uncorrected_ratio(state: State, hp: Hyperparameters, g: Value) -> Value:
    """Update the moments. Returns Adam's ratio, without bias correction."""
    mean, root = moments(state, hp, g)
    ratio: Value = mean / (root + hp.eps)
    return ratio


def update(state: State, hp: Hyperparameters) -> Value:
    return corrected(hp, *moments(state, hp, state.g, hp.amsgrad))


def _classes(stem: str, last_if_paged: str, **defaults: Any) -> list[Alias]:
    """The classes of bitsandbytes and torchao. The `8bit` one takes the arguments of both."""
    own, torchao = "lr betas eps weight_decay amsgrad", ("block_size", "bf16_stochastic_round")
    arguments = f"{own} optim_bits args min_8bit_size"
    paged = f"Paged{stem} Paged{stem}8bit Paged{stem}32bit"
    return [
        *bitsandbytes(f"{stem}8bit", f"{arguments} is_paged", torchao, **defaults),
        *bitsandbytes(f"{stem}32bit", f"{arguments} is_paged", **defaults),
        *bitsandbytes(paged, f"{arguments} {last_if_paged}", **defaults),
        Alias(f"{stem}4bit", f"torchao.optim.{stem}4bit", "{}_4bit", (*own.split(),), torchao),
    ]


@register_optimizer
class Adam(Algorithm[AdamOptions]):
    """Divides a running mean of the gradient by its running root mean square.

    - Use: To reproduce work that used Adam. Otherwise use `adamw`.
    - Memory: Two values per weight, or three with `amsgrad`.
    - Tuning: Try learning rates from 1e-4 to 3e-3.
    - Pitfalls: `weight_decay` is an L2 penalty, which is normalized along with the gradient. It has
      little effect on weights with large gradients.
    - Paper: Kingma and Ba, arXiv 1412.6980.
    """

    name = "adam"
    options: ClassVar[type[Options]] = AdamOptions
    replaces = "torch.optim.Adam"
    keyword_only = ("decoupled_weight_decay",)
    contract_hints = ContractHints(needs={"amsgrad": {"betas": (0.9, 0.9)}})
    other_names = OtherNames(classes=_classes("Adam", "is_paged", decoupled_weight_decay=True))

    def decay_mode(self, options: AdamOptions) -> DecayMode:
        return "decoupled" if options.decoupled_weight_decay else "coupled"

    def slots(self, options: AdamOptions, shape: Shape) -> Slots:
        return moment_slots(options.amsgrad)

    def stages(self, options: AdamOptions, step: Step) -> list[Pass]:
        return [Update(update, **bias_corrections(options.betas, step.t))]


@register_optimizer
class AdamW(Adam):
    """Adam with decoupled weight decay.

    - Use: The default choice.
    - Memory: Two values per weight, or three with `amsgrad`.
    - Tuning: Try learning rates from 1e-4 to 3e-3, or a tenth of that to fine-tune. A beta2 of 0.95
      makes large models more stable.
    - Pitfalls: The default weight decay of 0.01 also applies to norms and biases, unless you put
      them in a group without decay.
    - Paper: Loshchilov and Hutter, arXiv 1711.05101.
    """

    name = "adamw"
    options = AdamWOptions
    replaces = "torch.optim.AdamW"
    other_names = OtherNames(
        types={
            f"adamw_{it}": {}
            for it in ("torch", "torch_fused", "torch_npu_fused", "torch_xla", "apex_fused", "bnb")
        },
        classes=_classes("AdamW", ""),
        trainer=lambda keys: keys.adam(),
    )
