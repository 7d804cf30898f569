"""Marks most of the contract's product of algorithms, state widths and dtypes as `full`."""

import pytest

from downslope.testing.storage import DTYPES, FORMS

from support.helpers import KERNEL_TYPES

WIDTHS = list(dict.fromkeys(bits for bits, _ in FORMS))


def always_runs(name, bits, dtype):
    """AdamW has every form. Each other algorithm has each width and each dtype at least once."""
    turn = KERNEL_TYPES.index(name) + DTYPES.index(dtype)
    return name == "adamw" or bits == WIDTHS[turn % len(WIDTHS)]


def pytest_collection_modifyitems(items):
    assert len(WIDTHS) <= len(DTYPES), "some width would be left out"
    for item in items:
        if "::TestBuiltIn::" in item.nodeid and "stored" in item.fixturenames:
            params = item.callspec.params
            if not always_runs(params["name"], *params["stored"]):
                item.add_marker(pytest.mark.full)
