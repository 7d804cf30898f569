"""torch's step hooks and profiler label, around an optimizer's `step`."""

from collections.abc import Callable
from functools import wraps
from typing import Any, TypeVar, cast

import torch
from torch.autograd import profiler
from torch.optim.optimizer import _global_optimizer_post_hooks, _global_optimizer_pre_hooks

Method = TypeVar("Method", bound=Callable[..., Any])


def _is_watched(optimizer: torch.optim.Optimizer) -> bool:
    return bool(
        profiler._is_profiler_enabled
        or optimizer._optimizer_step_pre_hooks
        or optimizer._optimizer_step_post_hooks
        or _global_optimizer_pre_hooks
        or _global_optimizer_post_hooks
    )


def with_hooks(step: Method) -> Method:
    """Add them, unless a subclass's own `step` has them already.

    The label takes a tenth of a small step, so it is left out while nothing could see it.
    """
    hooked: Any = torch.optim.Optimizer.profile_hook_step(step)

    @wraps(step)
    def wrapper(self: torch.optim.Optimizer, *args: Any, **kwargs: Any) -> Any:
        needs_them = type(self).step is wrapper and _is_watched(self)
        return (hooked if needs_them else step)(self, *args, **kwargs)

    wrapper.hooked = True  # type: ignore[attr-defined]
    return cast(Method, wrapper)
