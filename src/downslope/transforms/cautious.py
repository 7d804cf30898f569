"""Cautious updates: Liang and others, arXiv 2411.16085."""

from downslope.ir.graph import Value
from downslope.ir.ops import maximum, sign, where
from downslope.ir.tracing import Hyperparameters, Scaled, State, Transform

_KEPT = "cautious count"
_LEAST_SHARE = 1e-3


def _agrees(state: State, step: Scaled) -> Value:
    """The product of two tiny numbers could be zero, so one of them gives its sign alone."""
    return sign(state.g) * step.direction() > 0


class Cautious(Transform):
    """Keeps the update where it has the gradient's sign, and divides by the share that it kept."""

    def measure(self, state: State, hp: Hyperparameters, step: Scaled) -> None:
        state.total(_KEPT, where(_agrees(state, step), 1.0, 0.0))

    def update(self, state: State, hp: Hyperparameters, step: Scaled) -> Scaled:
        scale = 1 / maximum(getattr(hp, _KEPT) / state.numel, _LEAST_SHARE)
        mask = where(_agrees(state, step), scale.to(state.g.dtype), 0.0)
        return step._replace(update=step.update * mask)
