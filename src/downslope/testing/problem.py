"""A small noisy problem to optimize, and ways to compare what comes of it."""

import copy
import io
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

Shapes = Sequence[tuple[int, ...]]
SHAPES: Shapes = [(9, 20), (20, 7), (37,)]


def random_params(shapes: Shapes, dtype: torch.dtype, device: str) -> list[Tensor]:
    """The same values at every call."""
    generator = torch.Generator().manual_seed(1)
    drawn = dtype if dtype.is_complex else torch.float64
    return [
        torch.nn.Parameter(torch.randn(shape, dtype=drawn, generator=generator).to(device, dtype))
        for shape in shapes
    ]


def clones(params: Iterable[Tensor]) -> list[Tensor]:
    """New parameters with the same values."""
    return [torch.nn.Parameter(param.detach().clone()) for param in params]


def give_gradients(params: Iterable[Tensor], step: int, scale: float = 1.0) -> list[Tensor]:
    """The gradient of a quadratic bowl around 0.5, with noise that depends on the step alone."""
    generator, grads = torch.Generator().manual_seed(100 + step), []
    for param in params:
        drawn = param.dtype if param.is_complex() else torch.float64
        noise = torch.randn(param.shape, dtype=drawn, generator=generator)
        grad = scale * (param.detach() - 0.5 + 0.3 * noise.to(param.device))
        param.grad = torch.empty_like(param).copy_(grad)
        grads.append(param.grad)
    return grads


def train(
    optimizer: Optimizer, params: Sequence[Tensor], steps: int, start: int = 0, scale: float = 1.0
) -> Sequence[Tensor]:
    """Take steps on that bowl, and return `params`."""
    for step in range(start, start + steps):
        give_gradients(params, step, scale)
        optimizer.step()
    return params


def params_of(optimizer: Optimizer) -> list[Tensor]:
    """The parameters of all groups."""
    return [param for group in optimizer.param_groups for param in group["params"]]


def assert_equal(a: Any, b: Any, **options: Any) -> None:
    """To the bit, with NaN equal to NaN."""
    torch.testing.assert_close(a, b, rtol=0, atol=0, equal_nan=True, **options)


def assert_same_optimizer(a: Optimizer, b: Optimizer) -> None:
    """The weights, the state and the groups, to the bit."""
    assert_equal(params_of(a), params_of(b))
    first, second = a.state_dict(), b.state_dict()
    assert_equal(first["state"], second["state"])
    assert first["param_groups"] == second["param_groups"]


@contextmanager
def unchanged(optimizer: Optimizer) -> Iterator[None]:
    """A block that must leave the optimizer and its weights as they were."""
    before = copy.deepcopy(optimizer)
    yield
    assert_same_optimizer(optimizer, before)


def through_a_file(checkpoint: Any) -> Any:
    """What comes back from `torch.save` and a safe `torch.load`."""
    file = io.BytesIO()
    torch.save(checkpoint, file)
    file.seek(0)
    return torch.load(file, weights_only=True)
