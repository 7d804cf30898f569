"""The sums of squares that `monitor` takes from a kernel. They change nothing that it stores."""

from downslope.ir.graph import Value
from downslope.ir.ops import difference, finite_square, to_float64
from downslope.ir.tracing import Hyperparameters, State, Transform

GRADIENT, WEIGHT, UPDATE = SQUARES = "monitor gradient", "monitor weight", "monitor update"


def sum_weight(weight: Value) -> None:
    """Add up the squares of the weights."""
    weight.graph.reduce(WEIGHT, "sum", finite_square(weight))


def sum_update(weight: Value, before: Value) -> None:
    """Add up the squares of their change."""
    weight.graph.reduce(UPDATE, "sum", to_float64(difference(weight, before)) ** 2)


class GradientSquares(Transform):
    """It comes first among the transforms, and so sees the gradient before any clipping."""

    def gradient(self, state: State, hp: Hyperparameters, g: Value) -> Value:
        g.graph.reduce(GRADIENT, "sum", to_float64(g) ** 2)
        return g


class WeightSquares(Transform):
    """It comes last, and so sees the weights that are about to be stored."""

    def moved(self, state: State, hp: Hyperparameters, before: Value) -> None:
        sum_weight(state.p)
        sum_update(state.p, before)
