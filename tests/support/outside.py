"""Runs programs that register algorithms, and forgets those afterwards."""

import importlib.util
import sys
from contextlib import contextmanager
from unittest import mock

from downslope.algorithms.registry import ALGORITHMS


@contextmanager
def program(path):
    """The file as a module. It stays importable, for pickle and for the options' docstrings."""
    spec = importlib.util.spec_from_file_location(path.stem, path)
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    try:
        with mock.patch.dict(ALGORITHMS):
            spec.loader.exec_module(module)
            yield module
    finally:
        del sys.modules[spec.name]
