"""Adagrad: divides by the root of all squared gradients so far."""

from typing import Annotated, Literal

from pydantic import Field

from downslope.algorithms.base import Algorithm, Pass, Shape, Slot, Slots, Step, Update
from downslope.algorithms.options import CoupledDecay, Eps, NonNegative, Options, Rate
from downslope.algorithms.other_names import OtherNames, bitsandbytes
from downslope.algorithms.registry import register_optimizer
from downslope.ir.graph import Value
from downslope.ir.ops import equal, sqrt, where
from downslope.ir.tracing import Hyperparameters, State
from downslope.transforms.decay import DecayMode

_BITSANDBYTES = (
    "lr lr_decay weight_decay initial_accumulator_value eps optim_bits args min_8bit_size"
)


class AdagradOptions(Options):
    lr: Rate = 1e-2
    lr_decay: NonNegative = 0.0
    """Step t runs at lr / (1 + (t - 1) * lr_decay)."""
    weight_decay: CoupledDecay = 0.0
    initial_accumulator_value: Annotated[float, Field(ge=0, le=1e38)] = 0.0
    """The initial value of the sum of squares."""
    eps: Eps = 1e-10


def update(state: State, hp: Hyperparameters) -> Value:
    state.sum = state.sum + state.g**2
    # Weights that a sparse gradient leaves out must rest, even at an eps of 0.
    return where(equal(state.g, 0), 0.0, state.g / (sqrt(state.sum) + hp.eps))


@register_optimizer
class Adagrad(Algorithm[AdagradOptions]):
    """Divides each gradient by the square root of the sum of its past squares.

    - Use: Sparse features and large embedding tables. Without weight decay, a sparse gradient
      updates only its own rows.
    - Memory: One value per weight.
    - Tuning: Try learning rates from 0.01 to 0.5.
    - Pitfalls: The step size only ever shrinks, so long runs stall.
    - Paper: Duchi, Hazan and Singer, Adaptive subgradient methods, 2011.
    """

    name = "adagrad"
    options = AdagradOptions
    replaces = "torch.optim.Adagrad"
    other_names = OtherNames(
        classes=[
            *bitsandbytes("Adagrad8bit", _BITSANDBYTES, optim_bits=8),
            *bitsandbytes("Adagrad32bit", _BITSANDBYTES),
        ],
        trainer=lambda keys: keys.optim_args("lr_decay", "eps"),
    )
    positional_flags = ("foreach",)

    def decay_mode(self, options: AdagradOptions) -> DecayMode:
        return "coupled"

    def slots(self, options: AdagradOptions, shape: Shape) -> Slots:
        return {"sum": Slot("positive", initial=options.initial_accumulator_value)}

    def stages(self, options: AdagradOptions, step: Step) -> list[Pass]:
        return [Update(update, lr=options.lr / (1 + (step.t - 1) * options.lr_decay))]

    def sparse(self, options: AdagradOptions) -> Literal["rows", "dense"]:
        return "dense" if options.weight_decay else "rows"
