"""torch's step hooks and profiler label, at no cost while nothing listens."""

from collections.abc import Callable
from functools import wraps
from typing import Any, TypeVar, cast

import torch
from torch.optim import Optimizer
from torch.optim.optimizer import _global_optimizer_post_hooks, _global_optimizer_pre_hooks

Step = TypeVar("Step", bound=Callable[..., Any])


def hooked(step: Step) -> Step:
    """In place of torch's own wrapper, which takes as long as updating fifty small tensors."""
    watched: Any = Optimizer.profile_hook_step(step)

    @wraps(step)
    def wrapper(self: Optimizer, *args: Any, **kwargs: Any) -> Any:
        listens = (
            self._optimizer_step_pre_hooks
            or self._optimizer_step_post_hooks
            or _global_optimizer_pre_hooks
            or _global_optimizer_post_hooks
            or torch._C._autograd._profiler_enabled()
        )
        # A subclass's own step has torch's wrapper around it already.
        chosen = watched if listens and type(self).step is wrapper else step
        return chosen(self, *args, **kwargs)

    wrapper.hooked = True  # type: ignore[attr-defined]
    return cast(Step, wrapper)
