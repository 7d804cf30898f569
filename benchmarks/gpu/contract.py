"""Step 4: the contract suite and the other GPU tests, in parts that run side by side."""

import os
from collections import Counter
from functools import partial
from importlib.util import find_spec
from pathlib import Path

import torch

PARALLEL = True
TESTS = Path(__file__).parents[2] / "tests/backends/test_gpu.py"
_PARTS_PER_JOB = 3
"""More parts even out the load, and a fault that ends one takes fewer tests with it."""
_DRY_SELECTION = "adagrad and (skipped_step or without_a_gradient)"


class Part:
    """A pytest plugin that keeps every `count`th test, and notes each one's outcome."""

    def __init__(self, setup, index, count):
        self._setup, self._slice = setup, slice(index, None, count)
        self.outcomes = Counter()

    def pytest_collection_finish(self, session):
        self._session, session.items = session, session.items[self._slice]

    def pytest_runtest_logreport(self, report):
        if report.passed and report.when != "call":
            return
        self.outcomes[report.outcome] += 1
        finding = {"test": report.nodeid, "outcome": report.outcome}
        self._setup.note(finding | ({} if report.passed else {"why": report.longreprtext[-1500:]}))
        if report.failed and not self._device_works():
            self._session.shouldfail = "the device is unusable in this process"
            left = len(self._session.items) - self.outcomes.total()
            self._setup.note({"tests_not_run": left, "reason": self._session.shouldfail})

    def _device_works(self):
        try:
            return torch.ones((), device=self._setup.device).item() == 1
        except RuntimeError:
            return False


def run_part(setup, index, count):
    assert find_spec("pytest"), "this step needs pytest: pip install pytest"
    import pytest

    os.environ["PYTEST_DISABLE_PLUGIN_AUTOLOAD"] = "1"
    arguments = [str(TESTS), "-q", "--tb=short", "-p", "no:cacheprovider"]
    if setup.dry:
        os.environ["DOWNSLOPE_TEST_DEVICE"] = "cpu"
        arguments += ["-k", _DRY_SELECTION]
    code = pytest.main(arguments, [part := Part(setup, index, count)])
    setup.note({"tests": dict(part.outcomes)})
    assert code == pytest.ExitCode.OK, f"pytest ended with {code!r}"
    assert part.outcomes["passed"], "no test ran"


def cases(setup):
    count = 2 if setup.dry else _PARTS_PER_JOB * setup.jobs
    return {
        f"part {at + 1}/{count}": partial(run_part, index=at, count=count) for at in range(count)
    }
