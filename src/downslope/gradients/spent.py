"""What `.grad` holds under `gradients: release`, from `step` until `zero_grad`.

Wrappers such as Lookahead run after the step, and pass over each parameter whose `.grad` is None.
"""

import torch
from torch import Tensor

from downslope.distributed.sharding import local, sharded_like
from downslope.gradients.stand_in import Contents, StandIn, contents_of, put_stand_in


class Spent(Contents):
    """A gradient that a step has used. If the loop does not clear it, the next one replaces it."""

    mode, is_sum = "release", True
    remedy = "To read gradients, run backward inside optimizer.accumulating()"

    def __init__(self, in_ddp: bool, following: Tensor | None = None) -> None:
        self._in_ddp, self.following = in_ddp, following

    def to(self, device: torch.device, dtype: torch.dtype) -> Contents:
        grad = self.following
        return Spent(self._in_ddp, None if grad is None else grad.to(device, dtype, copy=True))

    def copy_to(self, target: Tensor) -> Tensor:
        """DDP's second forward pass moves each gradient into a view of a new bucket."""
        if self._in_ddp and target._is_view() and self.following is None:
            return target.zero_()
        return super().copy_to(target)

    def add_(self, other: Tensor) -> None:
        # A later node of the pass may overwrite `other`.
        self.following = other.clone() if self.following is None else self.following + other

    def zero_(self) -> None:
        self.following = None

    def unscale(self, found_inf: Tensor, inv_scale: Tensor) -> None:
        if self.following is not None:
            torch._amp_foreach_non_finite_check_and_unscale_([self.following], found_inf, inv_scale)


def mark_spent(param: Tensor, in_ddp: bool) -> None:
    """Free the parameter's gradient, and leave a stand-in."""
    spent = Spent(in_ddp)
    if isinstance(part := local(param.grad), StandIn):
        part.contents = spent
    elif part is None or part.layout is not torch.strided or part.shape != local(param).shape:
        put_stand_in(param, local(param), spent)
    else:
        put_stand_in(param, part, spent)


def clear_spent(params: list[Tensor]) -> None:
    """Empty the list, and leave each parameter only the gradient that it has got since its step."""
    while params:
        if isinstance(contents := contents_of(param := params.pop()), Spent):
            grad = contents.following
            param.grad = None if grad is None else sharded_like(param, grad)
