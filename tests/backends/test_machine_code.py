"""The Triton kernels, compiled ahead of time for GPUs that need not be there."""

import json
import os
import sys

import pytest

from support.helpers import KERNEL_TYPES, output_of, start_python
from support.matrix import ALL, DEFAULTS

pytest.importorskip("triton")


def compiled(*cases, cap=""):
    """A row of figures for each kernel."""
    process = start_python(
        "from support import ahead_of_time; ahead_of_time.main()",
        *cases,
        PYTHONPATH=os.pathsep.join(sys.path),
        TRITON_INTERPRET=0,
        DOWNSLOPE_MAX_REGISTERS=cap,
    )
    rows = json.loads(output_of(process, timeout=3600).splitlines()[-1])
    assert len(rows) >= len(cases)
    return rows


def assert_lean(rows):
    """Wide and exact, with no spill. Unless its data is float64, 20 warps and no float64 work."""
    assert not [row for row in rows if row["faults"]]
    for row in (row for row in rows if row["target"].startswith("sm_") and not row["double"]):
        assert row["warps"] >= 20, row
        assert row["instructions"] > 1, row
        assert row["float64"] == 0, row


def test_a_cover_compiles_to_lean_code():
    """Each width and rounding, both half types, and sums along rows and columns."""
    rows = compiled(
        "default-adamw-32-float32",
        "default-adamw-32-float64@sm_80",
        "adadelta-8-float32@sm_80",
        "adagrad-16-float16-nearest@sm_80",
        "default-adamw-8-bfloat16-stochastic@sm_90",
        "default-adamw-4-bfloat16-stochastic@sm_90",
        "adafactor-32-float32@sm_90",
        "adam-4-bfloat16-kahan@gfx942",
        "adopt-8-float16-master@gfx942",
    )
    assert_lean(rows)
    assert any(row.get("float64") for row in rows), "the float64 case shows that it is noticed"


@pytest.mark.full
@pytest.mark.parametrize("name", KERNEL_TYPES)
def test_everything_compiles_to_lean_code(name):
    assert_lean(compiled(*(case for case in ALL + DEFAULTS if case.name == name)))


@pytest.mark.full
def test_the_sums_of_compressed_gradients_compile_to_lean_code():
    assert_lean(compiled("compress"))


@pytest.mark.full
def test_the_environment_sets_the_register_cap():
    update = compiled("default-adamw-8-float32@sm_90", cap=32)[-1]
    assert (update["registers"], update["warps"]) == (32, 64)
    assert "spill" in update["faults"][0]
