"""Weight decay, in each form that an algorithm may ask for."""

from dataclasses import dataclass
from typing import Literal

from downslope.ir.graph import Value
from downslope.ir.tracing import Hyperparameters, Scaled, State, Transform

DecayMode = Literal["coupled", "decoupled", "decoupled_after", "in_update"]


def with_penalty(state: State, hp: Hyperparameters, value: Value) -> Value:
    """`value` plus the gradient of the L2 penalty."""
    penalized: Value = value + state.p * hp.weight_decay
    return penalized


@dataclass(frozen=True)
class WeightDecay(Transform):
    """Acts by the option `weight_decay`.

    `coupled` adds the L2 penalty to the gradient, and `in_update` adds it to the update.
    `decoupled` shrinks the weights before the update, and `decoupled_after` after it.
    """

    mode: DecayMode

    def gradient(self, state: State, hp: Hyperparameters, g: Value) -> Value:
        return with_penalty(state, hp, g) if self.mode == "coupled" else g

    def update(self, state: State, hp: Hyperparameters, step: Scaled) -> Scaled:
        if self.mode == "coupled":
            return step
        if self.mode == "in_update":
            return step._replace(update=with_penalty(state, hp, step.update))
        kept = 1 - (step.lr if step.decay_lr is None else step.decay_lr) * hp.weight_decay
        state.p = state.p * kept
        return step._replace(lr=step.lr * kept) if self.mode == "decoupled_after" else step
