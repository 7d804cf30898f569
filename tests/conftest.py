"""Shared set-up: a kernel cache of the project's own, and seeded property tests."""

import gc
import os
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import pytest
import torch

os.environ["DOWNSLOPE_CACHE_DIR"] = str(Path(__file__).parent.parent / ".test_cache")
os.environ["HF_HUB_OFFLINE"] = "1"  # bitsandbytes would look for kernels there.
if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"
    with suppress(ImportError):
        from triton.runtime.interpreter import interpreter_builder as builder

        # It would check each integer operation for overflow, and then drop the result.
        builder.options = replace(builder.options, sanitize_overflow=False)
with suppress(ImportError):  # The GPU tests do without it.
    from hypothesis import settings

    settings.register_profile(
        "quick", derandomize=True, deadline=None, max_examples=40, database=None
    )
    settings.load_profile("quick")
pytest.register_assert_rewrite("support")
gc.set_threshold(50_000)  # Imports make millions of objects, and hardly any garbage.


def pytest_runtest_logstart():
    """What is alive between tests stays so. Collections and searches of the heap can skip it."""
    gc.collect()
    gc.freeze()


@pytest.fixture(autouse=True)
def _same_start():
    """The tests run side by side, so those that need several threads ask for them."""
    torch.default_generator.manual_seed(0)  # For an absent GPU, torch.manual_seed formats a stack.
    if torch.cuda.is_available():
        torch.cuda.manual_seed_all(0)
    torch.set_num_threads(1)


@pytest.fixture
def trainers_leave_no_trace(monkeypatch):
    """Accelerate keeps its settings in the environment and in singletons."""
    from accelerate.state import AcceleratorState, GradientState

    monkeypatch.setattr(os, "environ", os.environ.copy())
    yield
    AcceleratorState._reset_state(reset_partial_state=True)
    GradientState._reset_state()


@pytest.fixture
def fused():
    """The back end whose kernels are under test."""
    return "cpu"


@pytest.fixture(params=["fused", "torch"])
def backend(request, fused):
    return fused if request.param == "fused" else "torch"
