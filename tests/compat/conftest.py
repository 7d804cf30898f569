"""The importers scale by the number of workers, which the environment must not set."""

import pytest


@pytest.fixture(autouse=True)
def one_worker(monkeypatch):
    monkeypatch.delenv("WORLD_SIZE", raising=False)
