"""Builds optimizers from Ludwig's trainer section."""

import json

import pytest
from torch import nn

import downslope as ds
from downslope.compat.dialects import convert

from support.helpers import ROOT

VECTORS = json.loads((ROOT / "tests/data/ludwig_vectors.json").read_text())
CASES, DEFAULTS = VECTORS["cases"], VECTORS["optimizers"]


def build(trainer, model=None, **lengths):
    file = {"model_type": "ecd", "trainer": trainer, "backend": "local"}
    return ds.build(model or nn.Linear(3, 2), file, **lengths)


def native(**trainer):
    imported = convert({"trainer": trainer})
    imported.problems.check()
    return imported.recipe


def notes(**trainer):
    return "\n".join(ds.Recipe.load({"model_type": "ecd", "trainer": trainer}).notes)


def close(expected):
    return pytest.approx(expected, rel=1e-9, abs=1e-15)
