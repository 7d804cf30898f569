"""Makes a trainer's own backward call work with the gradient modes."""

import warnings
from collections.abc import Callable, Iterable, Sequence
from contextlib import AbstractContextManager, ExitStack, nullcontext
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from downslope.optimizer import Optimizer


def takes_gradients(optimizer: Optimizer) -> bool:
    """Whether it takes the gradients during backward, so that the trainer cannot read them."""
    return optimizer.recipe.settings.gradients != "keep"


def sums_gradients(optimizer: torch.optim.Optimizer) -> bool:
    """Whether it takes the gradients of each micro-batch, and adds them up itself."""
    if not isinstance(optimizer, Optimizer):
        return False
    return optimizer.recipe.settings.gradients not in ("keep", "release")


def detach_gradient_hooks(optimizers: Iterable[Optimizer]) -> None:
    """Until the trainer's next backward pass, nobody else's may update the weights."""
    for optimizer in optimizers:
        optimizer._gradients.detach()


def routed_backward(
    optimizers: Sequence[torch.optim.Optimizer], *, accumulates: bool
) -> AbstractContextManager[Any]:
    """A block for the trainer's backward call. `optimizers` are all that the trainer has."""
    active = [it for it in optimizers if _has_trainable_weights(it)]
    ours = [it for it in active if isinstance(it, Optimizer) and takes_gradients(it)]
    for optimizer in ours:
        optimizer._gradients.attach()  # FSDP2 may have replaced the parameters.
    releasing = [it for it in ours if it.recipe.settings.gradients == "release"]
    obstacle = None
    if accumulates:
        obstacle = "while gradients are accumulated; use gradients: compress"
    elif len(active) > 1:
        obstacle = (
            "while several optimizers have trainable weights, since it cannot tell which will "
            "step; freeze the others' weights as toggle_optimizer does, or use gradients: compress"
        )
    return _BackwardRedirect(releasing, obstacle) if releasing else nullcontext()


def _has_trainable_weights(optimizer: torch.optim.Optimizer) -> bool:
    return any(it.requires_grad for group in optimizer.param_groups for it in group["params"])


class _BackwardRedirect(TorchFunctionMode):
    """Turns `loss.backward()` into the optimizer's, after all that the trainer does to the loss.

    With an obstacle, the gradients are kept until `step`, which is right for any loop.
    """

    def __init__(self, optimizers: list[Optimizer], obstacle: str | None) -> None:
        super().__init__()
        self._optimizers, self._obstacle = optimizers, obstacle

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs, obstacle = kwargs or {}, self._obstacle
        if func is not Tensor.backward:
            return func(*args, **kwargs)
        if options := [key for key, x in kwargs.items() if x is not None and x is not False]:
            obstacle = f"in a backward pass with {options[0]}; add the losses up for a plain one"
        if obstacle is None:
            return self._optimizers[0].backward(*args)
        warnings.warn(f"gradients: release saves no memory {obstacle}", stacklevel=1)
        with ExitStack() as stack:
            for optimizer in self._optimizers:
                stack.enter_context(optimizer.accumulating())
            return func(*args, **kwargs)
