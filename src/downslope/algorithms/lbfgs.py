"""L-BFGS, which is torch's own. It has no kernels, storage options or clipping."""

from typing import Any, Literal

import torch
from pydantic import model_validator

from downslope.algorithms.base import Algorithm, Shape, Slots
from downslope.algorithms.options import Options, PositiveCount, Rate
from downslope.algorithms.registry import register_optimizer
from downslope.errors import ConfigError


class LBFGSOptions(Options):
    lr: Rate = 1.0
    max_iter: PositiveCount = 20
    """The maximum number of iterations per step."""
    max_eval: PositiveCount | None = None
    """The maximum number of closure calls per step. By default, 1.25 times `max_iter`."""
    tolerance_grad: float = 1e-7
    """Stop when no gradient value is larger than this. A negative value never stops."""
    tolerance_change: float = 1e-9
    """Stop when the loss or the weights change by less than this. A negative value never stops."""
    history_size: PositiveCount = 100
    """The number of past updates used to approximate the curvature."""
    line_search_fn: Literal["strong_wolfe"] | None = None
    """The line search. Without one, every iteration steps by `lr`."""

    @classmethod
    def offered(cls) -> list[str]:
        return [name for name in cls.model_fields if name not in Options.model_fields]

    @model_validator(mode="before")
    @classmethod
    def _refuse_what_cannot_apply(cls, data: dict[str, Any]) -> dict[str, Any]:
        # From 2.14 on, torch's class and its checkpoints state this default.
        data = {
            key: value for key, value in data.items() if key != "maximize" or value is not False
        }
        for name in (*Options.model_fields, "weight_decay"):
            if name in data:
                message = "does not apply to lbfgs; leave it out, or use another algorithm"
                raise ConfigError.at(name, message)
        return data


@register_optimizer
class LBFGS(Algorithm[LBFGSOptions]):
    """torch's quasi-Newton method, which calls a closure several times per step.

    - Use: Small full-batch problems with a smooth loss.
    - Memory: Two values per weight for each entry of the history.
    - Tuning: Set `line_search_fn="strong_wolfe"`.
    - Pitfalls: It supports only one parameter group, and no other algorithm beside it, clipping,
      weight decay or storage options. If the closure raises an exception, the step is left half
      done.
    - Paper: Liu and Nocedal, On the limited memory BFGS method for large scale optimization, 1989.
    """

    name = "lbfgs"
    options = LBFGSOptions
    elementwise = False
    wraps = torch.optim.LBFGS
    replaces = "torch.optim.LBFGS"

    def slots(self, options: LBFGSOptions, shape: Shape) -> Slots:
        return {}
