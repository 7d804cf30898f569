"""Marks most of the contract's products of algorithms, storage and transforms as `full`."""

import pytest

from downslope.algorithms.options import TRANSFORMS
from downslope.testing import Contract
from downslope.testing.storage import DTYPES, FORMS

from support.helpers import KERNEL_TYPES

WIDTHS = list(dict.fromkeys(bits for bits, _ in FORMS))
PROMISES = [name for name in vars(Contract) if name.startswith("test_with_a_transform")]
TAKE_ALL = ["adamw", "lion", "muon", "prodigy", "adafactor"]
"""One algorithm of each build, none of which refuses a transform."""


def always_runs(name, bits, dtype):
    """AdamW has every form. Each other algorithm has each width and each dtype at least once."""
    turn = KERNEL_TYPES.index(name) + DTYPES.index(dtype)
    return name == "adamw" or bits == WIDTHS[turn % len(WIDTHS)]


def is_left_to_the_other_mode(test, name, dtype):
    """Of an algorithm's forms, `release` takes half and `compress` the rest."""
    modes = [at for at, mode in enumerate(["test_release", "test_compress"]) if mode in test]
    turn = KERNEL_TYPES.index(name) // len(WIDTHS) + DTYPES.index(dtype)
    return name != "adamw" and modes not in ([], [turn % 2])


def offloads(name, bits, dtype):
    """Of the forms that always run, `offload` takes one for each algorithm."""
    forms = [form for form in FORMS if always_runs(name, *form)]
    return (bits, dtype) == forms[KERNEL_TYPES.index(name) % len(forms)]


def covers(test, name, transform):
    """Each algorithm has the maths of one transform, and each promise two transforms."""
    at = TRANSFORMS.index(transform)
    if test not in PROMISES:
        return name == "adamw" or KERNEL_TYPES.index(name) % len(TRANSFORMS) == at
    turn = PROMISES.index(test)
    return (at - turn) % len(TRANSFORMS) in (0, 3) and name == TAKE_ALL[(turn + at) % len(TAKE_ALL)]


def pytest_collection_modifyitems(items):
    assert len(WIDTHS) <= len(DTYPES), "some width would be left out"
    for item in items:
        if "::TestBuiltIn::" in item.nodeid and "transform" in item.fixturenames:
            name, transform = (item.callspec.params[key] for key in ("name", "transform"))
            if not covers(item.originalname, name, transform):
                item.add_marker(pytest.mark.full)
        if "::TestBuiltIn::" in item.nodeid and "stored" in item.fixturenames:
            name, (bits, dtype) = item.callspec.params["name"], item.callspec.params["stored"]
            is_spared = is_left_to_the_other_mode(item.originalname, name, dtype)
            is_spared |= "test_offload" in item.originalname and not offloads(name, bits, dtype)
            if is_spared or not always_runs(name, bits, dtype):
                item.add_marker(pytest.mark.full)
