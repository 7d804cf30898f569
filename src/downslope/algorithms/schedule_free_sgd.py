"""Schedule-free SGD."""

from downslope.algorithms.base import Pass, Shape, Slot, Slots, Step, Update
from downslope.algorithms.hints import ContractHints
from downslope.algorithms.options import Count, CoupledDecay, Options, Rate
from downslope.algorithms.other_names import OtherNames
from downslope.algorithms.registry import register_optimizer
from downslope.algorithms.schedule_free import Averaged, averaging_from_trainer
from downslope.ir.graph import Value
from downslope.ir.tracing import Hyperparameters, State
from downslope.transforms.schedule_free import Momentum, RatePower, ScheduleFree, StepPower


class SGDScheduleFreeOptions(Options):
    lr: Rate = 1.0
    momentum: Momentum = 0.9
    """How far the training weights are interpolated toward the average."""
    weight_decay: CoupledDecay = 0.0
    warmup_steps: Count = 0
    """Warm up the learning rate linearly over this many steps."""
    r: StepPower = 0.0
    weight_lr_power: RatePower = 2.0


class _Averaging(ScheduleFree):
    def momentum(self, hp: Hyperparameters) -> Value:
        momentum: Value = hp.momentum
        return momentum


def update(state: State, hp: Hyperparameters) -> Value:
    return state.g


@register_optimizer
class SGDScheduleFree(Averaged[SGDScheduleFreeOptions]):
    """SGD that averages its iterates instead of decaying the learning rate.

    - Use: Instead of SGD with momentum, when you do not know the length of the run.
    - Memory: One value per weight. Between `eval()` and `train()`, also a copy of the weights.
    - Tuning: Use 10 to 50 times the learning rate of SGD with momentum, and set `warmup_steps`.
    - Pitfalls: The same as for `schedule_free_adamw`.
    - Paper: Defazio and others, arXiv 2405.15682.
    """

    name = "schedule_free_sgd"
    other_names = OtherNames(types={"sgd_schedule_free": {}}, trainer=averaging_from_trainer)
    options = SGDScheduleFreeOptions
    _update_transforms = (_Averaging(),)
    modes = (_Averaging().to_evaluation, _Averaging().to_training)
    replaces = "schedulefree.SGDScheduleFree"
    contract_hints = ContractHints(needs={"weight_lr_power": {"warmup_steps": 10}})

    def slots(self, options: SGDScheduleFreeOptions, shape: Shape) -> Slots:
        return {"z": Slot("weights")}

    def stages(self, options: SGDScheduleFreeOptions, step: Step) -> list[Pass]:
        return [Update(update, lr=step.group["scheduled_lr"], share=step.group["share"])]
