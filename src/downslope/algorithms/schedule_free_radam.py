"""Schedule-free RAdam: schedule-free AdamW, with RAdam's rectifier as its warmup."""

from downslope.algorithms import schedule_free
from downslope.algorithms.adam import bias_corrections
from downslope.algorithms.base import Pass, Shape, Slot, Slots, Step, Update
from downslope.algorithms.options import Beta, DecoupledDecay, Eps, Options, Rate
from downslope.algorithms.other_names import OtherNames
from downslope.algorithms.radam import PAPERS_LEAST_LENGTH, rectifier
from downslope.algorithms.registry import register_optimizer
from downslope.algorithms.schedule_free import Averaged, averaging_from_trainer
from downslope.ir.graph import Value
from downslope.ir.ops import where
from downslope.ir.tracing import Hyperparameters, State
from downslope.transforms.schedule_free import Momentum, RatePower, StepPower


class RAdamScheduleFreeOptions(Options):
    lr: Rate = 2.5e-3
    betas: tuple[Momentum, Beta] = (0.9, 0.999)
    """beta1 is how far the training weights are interpolated toward the average. beta2 is the
    second moment's decay rate."""
    eps: Eps = 1e-8
    weight_decay: DecoupledDecay = 0.0
    r: StepPower = 0.0
    weight_lr_power: RatePower = 2.0
    silent_sgd_phase: bool = True
    """Update no weights in the first four steps, while the second moment is unreliable. If false,
    those steps use SGD."""


def update(state: State, hp: Hyperparameters) -> Value:
    return where(hp.rectifier > 0, schedule_free.update(state, hp), state.g)


@register_optimizer
class RAdamScheduleFree(Averaged[RAdamScheduleFreeOptions]):
    """Schedule-free AdamW with RAdam's built-in warmup.

    - Use: When you want to choose neither the length of the run nor a warmup.
    - Memory: Two values per weight. Between `eval()` and `train()`, also a copy of the weights.
    - Tuning: Use 1 to 10 times AdamW's learning rate. The warmup lasts about 2 / (1 - beta2) steps.
    - Pitfalls: The same as for `schedule_free_adamw`. The first four steps update no weights.
    - Paper: Defazio and others, arXiv 2405.15682; Liu and others, arXiv 1908.03265.
    """

    name = "schedule_free_radam"
    other_names = OtherNames(
        types={"radam_schedule_free": {}},
        trainer=lambda keys: keys.adam() | averaging_from_trainer(keys, warms_up=False),
    )
    options = RAdamScheduleFreeOptions
    replaces = "schedulefree.RAdamScheduleFree"
    positional_flags = ("foreach", "silent_sgd_phase")

    def slots(self, options: RAdamScheduleFreeOptions, shape: Shape) -> Slots:
        return {"z": Slot("weights"), "exp_avg_sq": Slot("positive")}

    def warmup(self, options: RAdamScheduleFreeOptions, t: int) -> float:
        rectified = rectifier(options.betas[1], t, PAPERS_LEAST_LENGTH)
        return rectified or float(not options.silent_sgd_phase)

    def stages(self, options: RAdamScheduleFreeOptions, step: Step) -> list[Pass]:
        group = step.group
        values = bias_corrections(options.betas, group["k"])
        values["rectifier"] = rectifier(options.betas[1], group["k"], PAPERS_LEAST_LENGTH)
        return [Update(update, lr=group["scheduled_lr"], share=group["share"], **values)]
