"""The model, data and loss of a comparison, seeded so that all runs get the same batches."""

import copy
import random
import zlib
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, replace
from itertools import islice
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from downslope.errors import ConfigError
from downslope.validation import brief


@dataclass(frozen=True)
class Task:
    """A model, its data and its loss. Trying recipes on it changes none of them."""

    model: nn.Module | Callable[[], nn.Module]
    """A module, which each run copies; or a function that makes one, under each run's seed."""
    data: Iterable[Any] | Callable[[int], Iterable[Any]]
    """Training batches, which repeat when they end; or a function from a seed to those."""
    loss: Callable[[Any, Any], Tensor]
    """From the model and one batch to the loss. It moves the batch to the model's device."""
    held_out: Iterable[Any] = ()
    """The batches whose mean loss ranks a run."""

    def __post_init__(self) -> None:
        expected = {
            "model": (callable(self.model), "a module, or a function that makes one"),
            "data": (callable(self.data) or _is_iterable(self.data), "batches"),
            "loss": (callable(self.loss), "a function of the model and a batch"),
            "held_out": (_is_iterable(self.held_out), "batches"),
        }
        for name, (fits, kind) in expected.items():
            if not fits:
                raise ConfigError.at(name, f"got {brief(getattr(self, name))}; expected {kind}")


def _is_iterable(value: object) -> bool:
    return isinstance(value, Iterable) or hasattr(value, "__getitem__")


def repeatable(task: Task, steps: int, eval_batches: int | None = None) -> Task:
    """The task, with lists for what an iterator could give only once, and for `eval_batches`."""
    data = list(islice(task.data, steps)) if isinstance(task.data, Iterator) else task.data
    held_out = task.held_out
    if eval_batches or isinstance(held_out, Iterator):
        with seeded(0, held_out):
            held_out = list(islice(held_out, eval_batches))
    return replace(task, data=data, held_out=held_out)


def _own_generators(data: object) -> list[torch.Generator]:
    """Those that a DataLoader or its samplers were given."""
    samplers = [getattr(data, "sampler", None), getattr(data, "batch_sampler", None)]
    holders = [data, *samplers, *(getattr(sampler, "sampler", None) for sampler in samplers)]
    found = (getattr(holder, "generator", None) for holder in holders)
    return [generator for generator in found if isinstance(generator, torch.Generator)]


@contextmanager
def seeded(seed: int, data: object) -> Iterator[None]:
    """Seed every generator that a model or `data` draws from, and put them all back afterwards."""
    generators = _own_generators(data)
    python, numpy, own = random.getstate(), np.random.get_state(), [*map(copy.deepcopy, generators)]
    with torch.random.fork_rng(range(torch.cuda.device_count() * torch.cuda.is_initialized())):
        try:
            for set_seed in (random.seed, np.random.seed, torch.manual_seed):
                set_seed(seed)
            for generator in generators:
                generator.manual_seed(seed)
            yield
        finally:
            random.setstate(python)
            np.random.set_state(numpy)
            for generator, before in zip(generators, own, strict=True):
                generator.set_state(before.get_state())


def fresh_model(task: Task) -> nn.Module:
    """A copy of the model in training mode. Submodules that were set to eval mode stay so."""
    model = copy.deepcopy(task.model if isinstance(task.model, nn.Module) else task.model())
    if not isinstance(model, nn.Module):
        raise ConfigError.at("model", f"returned {brief(model)}; expected a module")
    return model if model.training else model.train()


def batches(task: Task, seed: int) -> Iterator[Any]:
    """Training batches without end."""
    while True:
        empty = True
        for batch in task.data(seed) if callable(task.data) else task.data:
            empty = False
            yield batch
        if empty:
            raise ConfigError.at("data", "has no batches; give some")


def loss_of(task: Task, model: nn.Module, batch: Any) -> Tensor:
    """The task's loss, checked."""
    loss = task.loss(model, batch)
    if not isinstance(loss, Tensor) or loss.numel() != 1:
        raise ConfigError.at("loss", f"returned {brief(loss)}; expected a tensor of one number")
    return loss


def held_out_loss(task: Task, model: nn.Module) -> float:
    """The mean over the held-out batches. It leaves the training run's generators alone."""
    modes = {module: module.training for module in model.modules()}
    model.eval()
    with seeded(0, task.held_out), torch.no_grad():
        losses = [loss_of(task, model, batch).item() for batch in task.held_out]
    for module, training in modes.items():
        module.train(training)
    if not losses:
        raise ConfigError.at("held_out", "has no batches; give some, to rank the runs by")
    return sum(losses) / len(losses)


def checksum(batch: Any, start: int = 0) -> int:
    """Of the tensors, arrays and plain values in a batch."""
    if isinstance(batch, Mapping | list | tuple):
        for part in batch.values() if isinstance(batch, Mapping) else batch:
            start = checksum(part, start)
        return start
    if isinstance(batch, Tensor) and batch.layout is torch.strided:
        batch = batch.detach().cpu().contiguous().view(-1).view(torch.uint8).numpy()
    if isinstance(batch, np.ndarray) and not batch.dtype.hasobject:
        return zlib.crc32(batch.tobytes(), start)
    return (
        zlib.crc32(repr(batch).encode(), start) if isinstance(batch, str | int | float) else start
    )
