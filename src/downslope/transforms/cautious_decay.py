"""Cautious weight decay: Chen and others, arXiv 2510.12402."""

from downslope.ir.ops import where
from downslope.ir.tracing import Hyperparameters, Scaled, State
from downslope.transforms.decay import WeightDecay


class CautiousDecay(WeightDecay):
    """Weight decay that spares the weights which the update moves away from zero."""

    def update(self, state: State, hp: Hyperparameters, step: Scaled) -> Scaled:
        p = state.p
        spared = step.direction() * p < 0
        decayed = super().update(state, hp, step)
        if self.mode == "in_update":
            return step._replace(update=where(spared, step.update, decayed.update))
        state.p = where(spared, p, state.p)
        if self.mode == "decoupled_after":
            return step._replace(lr=where(spared, step.lr, decayed.lr).to(p.dtype))
        return step
