"""Gradient ascent."""

from downslope.ir.graph import Value
from downslope.ir.tracing import Hyperparameters, State, Transform


class Maximize(Transform):
    """Negates the gradient."""

    def gradient(self, state: State, hp: Hyperparameters, g: Value) -> Value:
        return -g
