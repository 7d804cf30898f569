"""Marks most of the contract's products of algorithms, storage and transforms as `full`."""

import pytest

from downslope.algorithms.options import TRANSFORMS
from downslope.testing import Contract
from downslope.testing.storage import DTYPES

from support.helpers import KERNEL_TYPES, ONE_OF_EACH_KIND

NARROW_WIDTHS = [16, 8, 4]
TAKING_TURNS = ["test_release", "test_compress", "test_a_paged", "test_offload"]
PROMISES = [name for name in vars(Contract) if name.startswith("test_with_a_transform")]


def place_of(name):
    """The algorithm of docs/extending.md comes last."""
    return [*KERNEL_TYPES, name].index(name)


def covers_storage(test, name, bits, dtype):
    """AdamW has every form. Each other algorithm has each narrow width, with the dtypes in turn.

    Paging and each gradient mode take one of those three forms.
    """
    if name == "adamw":
        return True
    if bits not in NARROW_WIDTHS:
        return False
    place, width = place_of(name), NARROW_WIDTHS.index(bits)
    turns = [place + at for at, start in enumerate(TAKING_TURNS) if test.startswith(start)]
    has_its_turn = all(turn % len(NARROW_WIDTHS) == width for turn in turns)
    return has_its_turn and dtype == DTYPES[(place + width) % len(DTYPES)]


def covers_transform(test, name, transform):
    """Each algorithm has the maths of one transform, and each promise two transforms."""
    at = TRANSFORMS.index(transform)
    if test not in PROMISES:
        return name == "adamw" or place_of(name) % len(TRANSFORMS) == at
    turn = PROMISES.index(test)
    its_algorithm = ONE_OF_EACH_KIND[(turn + at) % len(ONE_OF_EACH_KIND)]
    return (at - turn) % len(TRANSFORMS) in (0, 3) and name == its_algorithm


def always_runs(test, params, name):
    if "transform" in params:
        return covers_transform(test, name, params["transform"])
    if "stored" in params:
        return covers_storage(test, name, *params["stored"])
    # For the built-in algorithms, test_references.py shows this too.
    return test != "test_each_option_changes_the_result" or name not in KERNEL_TYPES


def pytest_collection_modifyitems(items):
    for item in items:
        if item.cls and issubclass(item.cls, Contract) and item.cls.backend == "cpu":
            params = item.callspec.params if hasattr(item, "callspec") else {}
            if not always_runs(item.originalname, params, params.get("name", item.cls.algorithm)):
                item.add_marker(pytest.mark.full)
