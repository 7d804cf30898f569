"""What the gradient modes need to know of a backward pass and its graph."""

from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor


def in_backward() -> bool:
    """Whether autograd is running this code."""
    return bool(torch._C._current_graph_task_id() != -1)


def after_backward(function: Callable[[], None]) -> None:
    """From a hook, have `function` called if the outermost backward pass comes to its end."""

    def ended() -> None:
        outer = torch._C._current_autograd_node()
        if outer is None:
            function()
            return

        def left(*_: Any) -> None:  # A reentrant checkpoint has run a pass of its own.
            handle.remove()
            after_backward(function)

        handle = outer.register_hook(left)

    torch.autograd.Variable._execution_engine.queue_callback(ended)


def allow_second_backward() -> None:
    """Keep torch.compile from overwriting saved activations, which rules out a second pass."""
    import torch._functorch.config

    torch._functorch.config.donated_buffer = False


def _nodes(loss: Tensor) -> Iterator[Any]:
    seen, waiting = {None}, [loss.grad_fn]
    while waiting:
        if (node := waiting.pop()) not in seen:
            seen.add(node)  # type: ignore[arg-type]
            waiting += [it for it, _ in node.next_functions]  # type: ignore[union-attr]
            yield node


def leaves(loss: Tensor) -> list[Tensor]:
    """The tensors that get a gradient, apart from those inside reentrant checkpoints."""
    return [node.variable for node in _nodes(loss) if hasattr(node, "variable")]


def has_reentrant_checkpoints(loss: Tensor) -> bool:
    """Whether the graph has torch's reentrant checkpoint, or one that is named like it."""
    return any("Checkpoint" in node.name() for node in _nodes(loss))
