"""Triton adds float32 values and their squares without float64, against exact sums."""

import math
from functools import cache

import numpy as np
import pytest
import torch

from downslope.backends.launch import Column, Extent
from downslope.ir.graph import Graph, Level
from downslope.ir.ops import to_float64

if not pytest.importorskip("downslope.backends.triton.functions").is_interpreted():
    pytest.skip("the GPU tests run instead", allow_module_level=True)
from downslope.backends.triton.kernel import TritonKernel


@cache
def kernel(power, by_row):
    graph = Graph()
    term = to_float64(graph.load("x", "f32")) ** power
    if by_row:
        graph.sum_into("sums", Level.ROW, term)
    else:
        graph.reduce("sums", "sum", term)
    return TritonKernel(graph.finish(), torch.device("cpu"))


@pytest.fixture(params=["tensor", "row"])
def add_up(request):
    """Each row's sum. A row sum has a lane for every 16th term, so its rows are kept short."""

    def add_up(rows, power):
        rows = np.asarray(rows, np.float32)[:, :: 1 if request.param == "tensor" else 25]
        xs = [torch.tensor(row) for row in rows]
        sums = torch.empty(len(xs), 1, dtype=torch.float64)
        columns = {"x": Column.of(xs), "sums": Column.of(list(sums))}
        extent = Extent([(1, len(x)) for x in xs])
        found = kernel(power, request.param == "row")(extent, columns, {}).get("sums", sums[:, 0])
        return found.numpy(), rows.astype(np.float64) ** power

    return add_up


@pytest.mark.parametrize("power", [1, 2])
def test_nothing_overflows_or_vanishes(add_up, power):
    noise = np.random.default_rng(0).uniform(-1, 1, 5000)
    largest, ramp = np.finfo(np.float32).max, np.logspace(-37, 38, 5000)
    rows = [noise * size for size in (1e-37, 1e-25, 1, 1e25, largest, 0)]
    rows += [noise * ramp, noise * ramp[::-1], np.full(5000, largest), np.full(5000, -largest)]
    found, terms = add_up(rows, power)
    errors = abs(found - list(map(math.fsum, terms)))
    assert (errors <= 1e-12 * abs(terms).sum(1)).all()


@pytest.mark.parametrize("power", [1, 2])
def test_outliers_and_subnormals_keep_more_than_float32s_precision(add_up, power):
    outlier = np.random.default_rng(0).uniform(0, 2.0 ** (-20 / power), 1000)
    outlier[0] = 1
    found, terms = add_up([outlier, np.full(1000, 1e-45), np.full(1000, 1e-39)], power)
    np.testing.assert_allclose(found, list(map(math.fsum, terms)), rtol=1e-9)


@pytest.mark.parametrize("power", [1, 2])
def test_infinities_and_nans_show(add_up, power):
    inf, nan = math.inf, math.nan
    pairs = [(inf, 1), (1, -inf), (inf, -inf), (inf, 3e38), (nan, 3e38), (inf, nan)]
    rows = np.ones((len(pairs), 2000))
    rows[:, [0, 1600]] = pairs
    found, terms = add_up(rows, power)
    with np.errstate(invalid="ignore"):
        np.testing.assert_array_equal(found, terms.sum(1))
