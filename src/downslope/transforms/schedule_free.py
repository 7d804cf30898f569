"""Schedule-free averaging.

The slot `z` follows the updates. The evaluation weights are an average of `z`, and the training
weights lie between the two, so only the training weights and `z` are stored.
"""

from downslope.ir.ops import difference
from downslope.ir.tracing import Hyperparameters, Scaled, State, Transform


class ScheduleFree(Transform):
    """Applies the update to `z`, which joins the average with the weight `hp.share`."""

    def update(self, state: State, hp: Hyperparameters, step: Scaled) -> None:
        along = step.update * (step.lr * (hp.betas[0] * (1 - hp.share) - 1))
        state.p = state.p + (difference(state.z, state.p) * hp.share + along)
        state.z = state.z - step.update * step.lr


def to_evaluation(state: State, hp: Hyperparameters) -> None:
    """The rule from training weights to evaluation weights."""
    state.p = state.p + difference(state.z, state.p) * (1 - 1 / hp.betas[0])


def to_training(state: State, hp: Hyperparameters) -> None:
    """The rule back."""
    state.p = state.p + difference(state.z, state.p) * (1 - hp.betas[0])
