"""LAMB: Adam's direction, at a length set by the weight's norm."""

from downslope.algorithms.adam import (
    Amsgrad,
    bias_corrections,
    corrected,
    moment_slots,
    moments,
    next_moments,
)
from downslope.algorithms.base import Algorithm, Pass, Shape, Slots, Step, Update
from downslope.algorithms.hints import ContractHints
from downslope.algorithms.options import Betas, Eps, NonNegative, Options, Rate
from downslope.algorithms.registry import register_optimizer
from downslope.algorithms.trust import MaxUnorm, measure_norms, norms, trusted
from downslope.ir.ops import sqrt
from downslope.ir.tracing import Hyperparameters, Scaled, State
from downslope.transforms.decay import DecayMode, with_penalty


class LAMBOptions(Options):
    lr: Rate = 1e-3
    betas: Betas = (0.9, 0.999)
    eps: Eps = 1e-6
    weight_decay: NonNegative = 0.0
    """This multiple of the weight is added to the update, or to the gradient if `adam_w_mode` is
    false."""
    bias_correction: bool = True
    """Apply Adam's bias correction."""
    amsgrad: Amsgrad = False
    adam_w_mode: bool = True
    """Add weight decay to the update, as AdamW does, instead of to the gradient."""
    max_unorm: MaxUnorm = None


def measure(state: State, hp: Hyperparameters) -> None:
    mean, _, divisor = next_moments(state, hp, state.g, hp.amsgrad)
    direction = corrected(hp, mean, sqrt(divisor))
    measure_norms(state, with_penalty(state, hp, direction) if hp.penalized else direction)


def update(state: State, hp: Hyperparameters) -> Scaled:
    direction = corrected(hp, *moments(state, hp, state.g, hp.amsgrad))
    p_norm, u_norm = norms(hp)
    return Scaled(direction, hp.lr * trusted(hp, p_norm / u_norm), decay_lr=hp.lr)


@register_optimizer
class LAMB(Algorithm[LAMBOptions]):
    """Adam, with each tensor's update rescaled to `lr` times the norm of its weights.

    - Use: Very large batches.
    - Memory: Two values per weight, or three with `amsgrad`.
    - Tuning: Try learning rates from 1e-3 to 2e-2, with a warmup.
    - Pitfalls: Tensors that start small change slowly. Unlike in bitsandbytes, an all-zero tensor
      does change, because the trust ratio is 1 when a norm is 0; and `max_unorm` measures the
      update after bias correction.
    - Paper: You and others, arXiv 1904.00962.
    """

    name = "lamb"
    options = LAMBOptions
    elementwise = False
    keyword_only = ("bias_correction", "amsgrad", "adam_w_mode", "max_unorm")
    contract_hints = ContractHints(
        needs={"amsgrad": {"betas": (0.9, 0.9)}}, long_steps={"lr": 0.05}
    )

    def decay_mode(self, options: LAMBOptions) -> DecayMode:
        if not options.adam_w_mode:
            return "coupled"
        return "decoupled" if options.max_unorm else "in_update"

    def slots(self, options: LAMBOptions, shape: Shape) -> Slots:
        return moment_slots(options.amsgrad)

    def stages(self, options: LAMBOptions, step: Step) -> list[Pass]:
        values = bias_corrections(options.betas if options.bias_correction else (0, 0), step.t)
        penalized = options.weight_decay > 0 and self.decay_mode(options) == "in_update"
        return [
            Pass(measure, penalized=penalized, **values),
            Update(update, capped=bool(options.max_unorm), **values),
        ]
