"""Update clipping, as in Adafactor: Shazeer and Stern, arXiv 1804.04235."""

from downslope.ir.ops import maximum, sqrt, to_float64
from downslope.ir.tracing import Hyperparameters, Scaled, State, Transform

_SQUARES = "update squares"
_LEAST_RATE = 1e-30


class UpdateClip(Transform):
    """Scales each tensor's update down to a root mean square of at most `hp.update_clip`.

    What counts is the step in units of the rate. Where a rule has put the rate or a ratio of its
    own elsewhere, its `decay_lr` is that rate.
    """

    def measure(self, state: State, hp: Hyperparameters, step: Scaled) -> None:
        u = to_float64(step.update)
        if step.decay_lr is not None:
            u = u * (step.lr / maximum(abs(step.decay_lr), _LEAST_RATE))
        state.total(_SQUARES, u**2)

    def update(self, state: State, hp: Hyperparameters, step: Scaled) -> Scaled:
        rms = sqrt(getattr(hp, _SQUARES) / state.numel)
        return step._replace(update=step.update * (1 / maximum(1.0, rms / hp.update_clip)))
