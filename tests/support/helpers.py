"""What most tests share. The problem to optimize is that of `downslope.testing`."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import downslope as ds
from downslope.algorithms.registry import ALGORITHMS
from downslope.testing.problem import SHAPES, random_params
from downslope.testing.problem import assert_equal as assert_equal
from downslope.testing.problem import assert_same_optimizer as assert_same_optimizer
from downslope.testing.problem import clones as clones
from downslope.testing.problem import give_gradients as give_gradients
from downslope.testing.problem import params_of as params_of
from downslope.testing.problem import through_a_file as through_a_file
from downslope.testing.problem import train as train
from downslope.testing.problem import unchanged as unchanged

ROOT = Path(__file__).parents[2]
KERNEL_TYPES = [name for name in ds.optimizer_types() if not ALGORITHMS[name].wraps]
"""An algorithm that wraps a torch optimizer is outside the contract."""
ONE_OF_EACH_KIND = ["adamw", "lion", "muon", "prodigy", "adafactor"]
"""Algorithms whose steps are built differently, and none of which refuses a transform."""
device = "cpu"
"""Where `make_params` puts its tensors. The GPU tests change it."""


def full_unless(always_runs, *values, id=None):
    """A case of a parametrized test, which is left to `make test-full` unless it always runs."""
    return pytest.param(*values, marks=() if always_runs else pytest.mark.full, id=id)


def make_params(shapes=SHAPES, dtype=torch.float32):
    return random_params(shapes, dtype, device)


def by_torch(make, steps=20):
    optimizer = torch.optim.SGD(make_params(), lr=1.0, momentum=0.9)
    scheduler, rates = make(optimizer), []
    for _ in range(steps):
        rates.append(optimizer.param_groups[0]["lr"])
        optimizer.step()
        scheduler.step()
    return pytest.approx(rates, abs=1e-12)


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
