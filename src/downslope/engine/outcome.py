"""The record of a step, which may stay on a device until someone asks for it."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from downslope.backends import transfers
from downslope.distributed.collectives import Ranks


@dataclass(frozen=True)
class StepInfo:
    """What the last step did with the gradients."""

    grad_norm: float | None = None
    """The norm of all gradients before clipping, or None if nothing needed it."""
    clipped: bool = False
    """Whether any stage of clipping changed a gradient."""
    skipped: bool = False
    """Whether the step changed nothing, because a gradient was not finite."""
    culprit: str | None = None
    """The parameter behind a skip, or behind a spike in a monitored step."""


class Outcome(NamedTuple):
    """A `StepInfo` whose values may be tensors."""

    grad_norm: Any = None
    clipped: Any = False
    skipped: bool = False
    culprit: str | Callable[[], str | None] | None = None

    @classmethod
    def of(
        cls, grad_norm: Any, flags: Sequence[Any], ranks: Ranks | None, culprit: Any = None
    ) -> "Outcome":
        """The step was clipped if any flag is set, here or on any of `ranks`."""
        tensors = [flag for flag in flags if isinstance(flag, Tensor)]
        clipped: Any = any(flag for flag in flags if not isinstance(flag, Tensor))
        if tensors:
            there = [transfers.upload(flag, tensors[0].device) for flag in tensors]
            clipped = torch.stack(there).any() | clipped
        return cls(grad_norm, ranks.any(clipped, wait=False) if ranks else clipped, False, culprit)

    def fetch(self) -> StepInfo:
        """Plain values, for which it may have to wait."""
        norm, clipped = transfers.fetch([self.grad_norm, self.clipped])
        culprit = self.culprit() if callable(self.culprit) else self.culprit
        return StepInfo(None if norm is None else float(norm), bool(clipped), self.skipped, culprit)
