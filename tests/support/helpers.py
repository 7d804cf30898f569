"""A small noisy problem to optimize, and ways to compare what comes of it."""

import copy
import io
import os
import re
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

import pytest
import torch

import downslope as ds

ROOT = Path(__file__).parents[2]
KERNEL_TYPES = [name for name in ds.optimizer_types() if name != "lbfgs"]
"""LBFGS is the one algorithm outside the contract."""
SHAPES = [(9, 20), (20, 7), (37,)]
device = "cpu"
"""Where `make_params` puts its tensors. The GPU tests change it."""


def make_params(shapes=SHAPES, dtype=torch.float32):
    generator = torch.Generator().manual_seed(1)
    drawn = dtype if dtype.is_complex else torch.float64
    return [
        torch.nn.Parameter(torch.randn(shape, dtype=drawn, generator=generator).to(device, dtype))
        for shape in shapes
    ]


def clones(params):
    return [torch.nn.Parameter(param.detach().clone()) for param in params]


def give_gradients(params, step, scale=1.0):
    """The gradient of a quadratic bowl around 0.5, with noise that depends on the step alone."""
    generator = torch.Generator().manual_seed(100 + step)
    for param in params:
        drawn = param.dtype if param.is_complex() else torch.float64
        noise = torch.randn(param.shape, dtype=drawn, generator=generator)
        grad = scale * (param.detach() - 0.5 + 0.3 * noise.to(param.device))
        param.grad = torch.empty_like(param).copy_(grad)


def train(optimizer, params, steps, start=0, scale=1.0):
    for step in range(start, start + steps):
        give_gradients(params, step, scale)
        optimizer.step()
    return params


def by_torch(make, steps=20):
    optimizer = torch.optim.SGD(make_params(), lr=1.0, momentum=0.9)
    scheduler, rates = make(optimizer), []
    for _ in range(steps):
        rates.append(optimizer.param_groups[0]["lr"])
        optimizer.step()
        scheduler.step()
    return pytest.approx(rates, abs=1e-12)


def params_of(optimizer):
    return [param for group in optimizer.param_groups for param in group["params"]]


def assert_equal(a, b, **options):
    torch.testing.assert_close(a, b, rtol=0, atol=0, equal_nan=True, **options)


def assert_same_optimizer(a, b):
    """The weights, the state and the groups, to the bit."""
    assert_equal(params_of(a), params_of(b))
    a, b = a.state_dict(), b.state_dict()
    assert_equal(a["state"], b["state"])
    assert a["param_groups"] == b["param_groups"]


@contextmanager
def unchanged(optimizer):
    before = copy.deepcopy(optimizer)
    yield
    assert_same_optimizer(optimizer, before)


def through_a_file(checkpoint):
    file = io.BytesIO()
    torch.save(checkpoint, file)
    file.seek(0)
    return torch.load(file, weights_only=True)


def start_python(code, *args, cwd=None, **environment):
    return subprocess.Popen(
        [sys.executable, "-c", code, *map(str, args)],
        env=os.environ | {key: str(value) for key, value in environment.items()},
        cwd=cwd,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
    )


def output_of(process, timeout=240):
    try:
        output, errors = process.communicate(timeout=timeout)
    finally:
        process.kill()
    assert process.returncode == 0, errors
    return output.strip()


def code_blocks(page, language="python"):
    return re.findall(rf"```{language}\n(.*?)```", (ROOT / page).read_text(), re.DOTALL)
