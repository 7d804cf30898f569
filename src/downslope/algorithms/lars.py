"""LARS: SGD with a rate for each tensor."""

from downslope.algorithms.base import Algorithm, Pass, Shape, Slot, Slots, Step, Update
from downslope.algorithms.hints import ContractHints
from downslope.algorithms.options import Eps, NonNegative, Positive, Rate
from downslope.algorithms.other_names import REQUIRED, OtherNames, bitsandbytes
from downslope.algorithms.registry import register_optimizer
from downslope.algorithms.sgd import SGDOptions, momentum_values, step_momentum, with_momentum
from downslope.algorithms.trust import MaxUnorm, measure_norms, norms, trusted
from downslope.ir.graph import Value
from downslope.ir.tracing import Hyperparameters, Scaled, State
from downslope.transforms.decay import DecayMode


class LARSOptions(SGDOptions):
    lr: Rate = 1.0
    momentum: NonNegative = 0.9
    """The momentum factor. If 0, no momentum buffer is stored."""
    trust_coeff: Positive = 1e-3
    """Each gradient is rescaled to this fraction of the weight's norm."""
    eps: Eps = 1e-8
    max_unorm: MaxUnorm = None


def measure(state: State, hp: Hyperparameters) -> None:
    measure_norms(state, with_momentum(state, hp, state.g)[0] if hp.capped else state.g)


def update(state: State, hp: Hyperparameters) -> Value | Scaled:
    p_norm, g_norm = norms(hp)
    ratio = trusted(hp, hp.trust_coeff * p_norm / (g_norm + hp.weight_decay * p_norm + hp.eps))
    if hp.capped:
        return Scaled(step_momentum(state, hp, state.g), hp.lr * ratio, decay_lr=hp.lr)
    return step_momentum(state, hp, state.g * ratio)


@register_optimizer
class LARS(Algorithm[LARSOptions]):
    """SGD with momentum, with each gradient rescaled in proportion to the norm of its weights.

    - Use: Convolutional networks with very large batches.
    - Memory: One value per weight, or none without momentum.
    - Tuning: Try learning rates from 0.5 to 20, with a warmup.
    - Pitfalls: Norms and biases usually train better with `sgd`. `max_unorm` replaces the trust
      ratio with a cap on the update after momentum, so `trust_coeff` and `eps` then have no effect.
    - Paper: You, Gitman and Ginsburg, arXiv 1708.03888.
    """

    name = "lars"
    options = LARSOptions
    elementwise = False
    other_names = OtherNames(
        classes=[
            *bitsandbytes(
                "LARS32bit",
                "lr momentum dampening weight_decay nesterov args min_8bit_size max_unorm",
                lr=REQUIRED,
                momentum=0.0,
                max_unorm=0.02,
            )
        ]
    )
    uses_step_count = False
    keyword_only = ("trust_coeff", "eps", "max_unorm")
    contract_hints = ContractHints(needs={"max_unorm": {"weight_decay": 0.1}})

    def decay_mode(self, options: LARSOptions) -> DecayMode:
        return "coupled"

    def slots(self, options: LARSOptions, shape: Shape) -> Slots:
        return {"momentum_buffer": Slot()} if options.momentum else {}

    def stages(self, options: LARSOptions, step: Step) -> list[Pass]:
        values = momentum_values(options, step) | {"capped": bool(options.max_unorm)}
        # The trust ratio takes the norm of the gradient without the penalty.
        decay = options.weight_decay if options.max_unorm else 0.0
        return [Pass(measure, weight_decay=decay, **values), Update(update, **values)]
