"""The AdamW that transformers once had, which GaLore and APOLLO are built on."""

import math

from downslope.algorithms.adam import bias_corrections, moment_slots, uncorrected_ratio
from downslope.algorithms.base import Algorithm, Pass, Shape, Slots, Step, Update
from downslope.algorithms.options import Betas, DecoupledDecay, Eps, Options, Rate
from downslope.algorithms.other_names import Argument, OtherNames, ignored
from downslope.algorithms.registry import register_optimizer
from downslope.ir.graph import Value
from downslope.ir.tracing import Hyperparameters, State
from downslope.transforms.decay import DecayMode


class AdamWHFOptions(Options):
    lr: Rate = 1e-3
    betas: Betas = (0.9, 0.999)
    eps: Eps = 1e-6
    weight_decay: DecoupledDecay = 0.0
    correct_bias: bool = True
    """Apply Adam's bias correction."""
    correct_eps: bool = False
    """Add `eps` after the bias correction, as bitsandbytes and `GaLoreAdamW8bit` do."""


DEPRECATION_FLAG = {"no_deprecation_warning": Argument(bool, False, ignored)}
"""An argument of the replaced classes, about a warning that we do not give."""


def correction(options: AdamWHFOptions, t: int) -> float:
    """Both bias corrections, as one factor of the update."""
    first, second = bias_corrections(options.betas, t).values()
    return 1 / (first * second) if options.correct_bias else 1.0


def eps_at(options: AdamWHFOptions, t: int) -> float:
    """What is added to the root of the uncorrected second moment."""
    is_corrected = options.correct_eps and options.correct_bias
    return options.eps * (math.sqrt(1 - options.betas[1] ** t) if is_corrected else 1)


def update(state: State, hp: Hyperparameters) -> Value:
    return uncorrected_ratio(state, hp, state.g) * hp.factor


@register_optimizer
class AdamWHF(Algorithm[AdamWHFOptions]):
    """AdamW that adds `eps` before the bias correction, and applies weight decay after the update.

    - Use: To reproduce work that used transformers' former `AdamW` class. It is also the fallback
      optimizer of `galore` and `apollo`, as in their authors' code. Otherwise use `adamw`.
    - Memory: Two values per weight.
    - Tuning: The same as for `adamw`.
    - Pitfalls: In the first steps, `eps` has up to 30 times the effect that it has in `adamw`.
    - Paper: Kingma and Ba, arXiv 1412.6980, the end of section 2.
    """

    name = "adamw_hf"
    options = AdamWHFOptions
    keyword_only = ("correct_eps",)
    positional_flags = ("no_deprecation_warning",)
    other_names = OtherNames(arguments=DEPRECATION_FLAG, trainer=lambda keys: keys.adam())

    def decay_mode(self, options: AdamWHFOptions) -> DecayMode:
        return "decoupled_after"

    def slots(self, options: AdamWHFOptions, shape: Shape) -> Slots:
        return moment_slots()

    def stages(self, options: AdamWHFOptions, step: Step) -> list[Pass]:
        return [Update(update, eps=eps_at(options, step.t), factor=correction(options, step.t))]
