"""Lion: steps by the sign of a blended momentum."""

from downslope.algorithms.base import Algorithm, Pass, Shape, Slot, Slots, Step, Update
from downslope.algorithms.options import Beta, DecoupledDecay, Options, Rate
from downslope.algorithms.other_names import OtherNames, bitsandbytes
from downslope.algorithms.registry import register_optimizer
from downslope.ir.graph import Value
from downslope.ir.ops import ema, sign
from downslope.ir.tracing import Hyperparameters, State


class LionOptions(Options):
    lr: Rate = 1e-4
    betas: tuple[Beta, Beta] = (0.9, 0.99)
    """The first mixes momentum and gradient for the update. The second is the momentum's decay
    rate."""
    weight_decay: DecoupledDecay = 0.0


def update(state: State, hp: Hyperparameters) -> Value:
    direction = sign(ema(state.exp_avg, state.g, hp.betas[0]))
    state.exp_avg = ema(state.exp_avg, state.g, hp.betas[1])
    return direction


@register_optimizer
class Lion(Algorithm[LionOptions]):
    """Moves every weight by the same amount, in the direction of its momentum's sign.

    - Use: Large batches, with half of AdamW's state.
    - Memory: One value per weight.
    - Tuning: Divide AdamW's learning rate by 3 to 10, and multiply its weight decay by the same.
    - Pitfalls: Rarely used weights, such as embedding rows, keep moving as long as their momentum
      is not zero.
    - Paper: Chen and others, arXiv 2302.06675.
    """

    name = "lion"
    options = LionOptions
    uses_step_count = False
    replaces = "lion_pytorch.Lion"
    positional_flags = ("use_triton", "decoupled_weight_decay")
    other_names = OtherNames(
        classes=[
            *bitsandbytes(
                "Lion8bit Lion32bit", "lr betas weight_decay args min_8bit_size is_paged"
            ),
            *bitsandbytes(
                "PagedLion8bit PagedLion32bit", "lr betas weight_decay args min_8bit_size"
            ),
            *bitsandbytes("PagedLion", "lr betas weight_decay optim_bits args min_8bit_size"),
        ],
        trainer=lambda keys: keys.betas(),
    )

    def slots(self, options: LionOptions, shape: Shape) -> Slots:
        # At 4 bits a slow average is half noise, and the sign makes full steps of that.
        return {"exp_avg": Slot(min_bits=8)}

    def stages(self, options: LionOptions, step: Step) -> list[Pass]:
        return [Update(update)]
