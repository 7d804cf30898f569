"""RAdam: Adam that waits until its variance is trustworthy."""

import math

from downslope.algorithms.adam import (
    Decoupled,
    EitherDecay,
    bias_corrections,
    moment_slots,
    moments,
)
from downslope.algorithms.base import Algorithm, Pass, Shape, Slots, Step, Update
from downslope.algorithms.options import Betas, Eps, Options, Rate
from downslope.algorithms.registry import register_optimizer
from downslope.ir.graph import Value
from downslope.ir.ops import where
from downslope.ir.tracing import Hyperparameters, State
from downslope.transforms.decay import DecayMode

PAPERS_LEAST_LENGTH = 4
"""The paper's threshold for `rectifier`, which the schedule-free forms keep. torch's is 5."""


class RAdamOptions(Options):
    lr: Rate = 1e-3
    betas: Betas = (0.9, 0.999)
    eps: Eps = 1e-8
    weight_decay: EitherDecay = 0.0
    decoupled_weight_decay: Decoupled = False


def update(state: State, hp: Hyperparameters) -> Value:
    mean, root = moments(state, hp, state.g)
    adaptive = (hp.rectifier / hp.bias_correction2_rsqrt) / (root + hp.eps)
    return mean * (1 / hp.bias_correction1) * where(hp.rectifier > 0, adaptive, 1.0)


def rectifier(beta2: float, t: int, least_length: float = 5) -> float:
    """The paper's r, or 0 until the second moment averages more than `least_length` steps."""
    most = 2 / (1 - beta2) - 1
    length = most - 2 * t * beta2**t / (1 - beta2**t)
    if length <= least_length:
        return 0.0
    return math.sqrt((length - 4) * (length - 2) * most / ((most - 4) * (most - 2) * length))


@register_optimizer
class RAdam(Algorithm[RAdamOptions]):
    """Adam with a built-in warmup, based on how reliable its variance estimate is.

    - Use: Instead of Adam, when you do not want to tune a warmup.
    - Memory: Two values per weight.
    - Tuning: The same as for Adam. The warmup lasts about 2 / (1 - beta2) steps.
    - Pitfalls: The first five steps use momentum without normalization, so clip very large
      gradients.
    - Paper: Liu and others, arXiv 1908.03265.
    """

    name = "radam"
    options = RAdamOptions
    replaces = "torch.optim.RAdam"

    def decay_mode(self, options: RAdamOptions) -> DecayMode:
        return "decoupled" if options.decoupled_weight_decay else "coupled"

    def slots(self, options: RAdamOptions, shape: Shape) -> Slots:
        return moment_slots()

    def stages(self, options: RAdamOptions, step: Step) -> list[Pass]:
        r = rectifier(options.betas[1], step.t)
        return [Update(update, rectifier=r, **bias_corrections(options.betas, step.t))]
