"""What the gradient modes need to know of a backward pass and its graph."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import Tensor


def current_pass() -> int:
    """A number that no other backward pass has, or -1 outside them."""
    return int(torch._C._current_graph_task_id())


def in_backward() -> bool:
    """Whether autograd is running this code."""
    return current_pass() != -1


def in_compiled_autograd() -> bool:
    """Whether the running pass is a compiled one, which calls nothing at its end."""
    from torch._dynamo import compiled_autograd

    return bool(compiled_autograd.in_compiled_autograd_region)


def retains_graph() -> bool:
    """Whether the running pass was given `retain_graph=True`."""
    return bool(torch._C._autograd._get_current_graph_task_keep_graph())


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


def random_state_kept(params: Iterable[Tensor]) -> AbstractContextManager[None]:
    """A block for a first pass, so that hooks which draw noise draw the same in the second."""
    devices = list({it.device for it in params if not it.is_cpu})
    return torch.random.fork_rng(devices, device_type=devices[0].type if devices else "cpu")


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


def read_as_constants(params: Iterable[Tensor], loss: Tensor) -> set[int]:
    """The `id` of each trainable parameter that a node has saved detached, or while it was frozen.

    Autograd may run such a node after the parameter's gradient is complete.
    """
    read = set[int]()
    for node in _nodes(loss):
        if constants := {_storage(it) for it in _saved(node) if it.grad_fn is None}:
            waiting = (getattr(it, "variable", None) for it, _ in node.next_functions)
            read |= constants - set(map(_storage, waiting))
    read.discard(0)
    return {id(it) for it in params if it.requires_grad and _storage(it) in read}


def _storage(value: Any) -> int:
    is_plain = type(value) in (Tensor, torch.nn.Parameter) and value.layout is torch.strided
    return value.untyped_storage().data_ptr() if is_plain else 0


def _saved(node: Any) -> Iterator[Tensor]:
    """Not unpacked, which would recompute a checkpoint."""
    for name in (it for it in dir(node) if it.startswith("_raw_saved_")):
        try:
            saved = getattr(node, name)
        except RuntimeError:  # They have been freed, as backward will say.
            continue
        for one in saved if isinstance(saved, tuple) else [saved]:
            if isinstance(data := getattr(one, "data", None), Tensor):
                yield data
