"""What clipping does to each gradient value as a kernel reads it. `.grad` is never written."""

from typing import Any

from downslope.ir.graph import Value
from downslope.ir.ops import maximum, minimum
from downslope.ir.tracing import Hyperparameters, State, Transform

SCALE, RESCALE = "gradient scale", "gradient rescale"
LIMIT, PEAK = "gradient limit", "gradient peak"
_TINY = 2.0**-60


class ClipNorm(Transform):
    """Multiplies by the factor that the gradient norms have given."""

    def gradient(self, state: State, hp: Hyperparameters, g: Value) -> Value:
        return g * g.graph.argument(SCALE) * g.graph.argument(RESCALE)

    @staticmethod
    def arguments(factor: Any) -> dict[str, Any]:
        """A factor as two, because one that tames a huge gradient can be too small for float32."""
        tiny = factor < _TINY
        rescale = tiny * _TINY + (tiny == 0)
        return {SCALE: factor / rescale, RESCALE: rescale}


class ClipValue(Transform):
    """Limits each value, and reports the largest, to tell whether any was changed."""

    def gradient(self, state: State, hp: Hyperparameters, g: Value) -> Value:
        g.graph.reduce(PEAK, "peak", abs(g))
        limit = g.graph.argument(LIMIT)
        return minimum(maximum(g, -limit), limit)
