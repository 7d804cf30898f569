"""Row and column buffers in the torch and Triton back ends, against plain torch operations."""

import math
from dataclasses import replace

import numpy as np
import pytest
import torch

from downslope.backends import torch_backend
from downslope.backends.launch import DTYPES, Column, Extent
from downslope.backends.torch_backend import TorchKernel
from downslope.ir.graph import BLOCK, Graph, Level
from downslope.ir.ops import block_max

from support.helpers import assert_equal

CPU = torch.device("cpu")
STACKS = [
    (1, 5, 1100),
    (70, 3, 3),
    (3, 0, 4),
    (300, 1, 1),
    (2, 37, 24),
    (2, 4, 0),
    (70, 3, 3),
    (1, 1, 600),
    (0, 2, 2),
    (1, 600, 1),
]
EXTENT = Extent([(s, r * c) for s, r, c in STACKS], [stack[1:] for stack in STACKS])


@pytest.fixture(params=["torch", "torch in small pages", "triton", "triton in segments"])
def kernel(request, monkeypatch):
    if request.param == "torch in small pages":
        monkeypatch.setattr(torch_backend, "PAGE", 512)
    if request.param.startswith("torch"):
        return TorchKernel
    if not pytest.importorskip("downslope.backends.triton.functions").is_interpreted():
        pytest.skip("on a GPU, the self-check and Adafactor's tests run these kernels")
    from downslope.backends.triton import functions, sums, sums_source
    from downslope.backends.triton.kernel import TritonKernel

    if request.param == "triton in segments":
        monkeypatch.setattr(functions, "sum_function", functions.sum_function.__wrapped__)
        for module in (sums, sums_source):
            monkeypatch.setattr(module, "SEGMENT", 32)
    return TritonKernel


def launch(kernel, graph, arguments=None, **buffers):
    columns = {name: Column.of(tensors) for name, tensors in buffers.items()}
    return kernel(graph.finish(), CPU)(
        Extent(EXTENT.sizes, EXTENT.matrices), columns, arguments or {}
    )


def random(dtype, *axes):
    return [torch.randn([stack[axis] for axis in axes], dtype=DTYPES[dtype]) for stack in STACKS]


def assert_sums(found, terms, axis):
    """In float32 that is exact, since sums are taken more precisely and rounded once."""
    expected = [x.double().sum(axis).to(x.dtype) for x in terms]
    tolerance = 1e-12 * (terms[0].dtype == torch.float64)
    torch.testing.assert_close(found, expected, rtol=tolerance, atol=tolerance)


@pytest.mark.parametrize("dtype", ["f32", "f64"])
def test_sums_are_of_the_values_before_the_stores(kernel, dtype):
    graph, scales = Graph(), np.arange(1.0, len(STACKS) + 1)
    x = graph.load("x", dtype) * graph.argument("scale")
    graph.sum_into("rows", Level.ROW, x * x)
    graph.sum_into("columns", Level.COLUMN, x)
    graph.reduce("total", "sum", x)
    graph.store("x", dtype, x + 1)
    xs, rows, columns = random(dtype, 0, 1, 2), random(dtype, 0, 1), random(dtype, 0, 2)
    scaled = [x * scale for x, scale in zip(xs, scales, strict=True)]
    totals = launch(kernel, graph, {"scale": scales}, x=xs, rows=rows, columns=columns)
    assert_sums(rows, [x * x for x in scaled], 2)
    assert_sums(columns, scaled, 1)
    assert_equal(xs, [x + 1 for x in scaled])
    expected = torch.stack([x.double().sum() for x in scaled])
    torch.testing.assert_close(totals["total"], expected, rtol=1e-12, atol=1e-10)


@pytest.mark.parametrize("dtype", ["f32", "f64"])
@pytest.mark.parametrize("blocked", [False, True])
def test_each_element_gets_its_row_and_column(kernel, dtype, blocked):
    graph = Graph()
    x = graph.load("row", dtype, Level.ROW) - graph.load("column", dtype, Level.COLUMN)
    graph.store("x", dtype, x)
    graph.sum_into("rows", Level.ROW, x)
    graph.sum_into("columns", Level.COLUMN, x)
    if blocked:
        graph.store("last", "i32", block_max(graph.position()), Level.BLOCK)
    row, column, rows, columns = (random(dtype, 0, axis) for axis in (1, 2, 1, 2))
    xs, last = random(dtype, 0, 1, 2), [ends(stack) * 0 for stack in STACKS]
    launch(kernel, graph, x=xs, row=row, column=column, rows=rows, columns=columns, last=last)
    expected = [a[:, :, None] - b[:, None] for a, b in zip(row, column, strict=True)]
    assert_equal(xs, expected)
    assert_sums(rows, expected, 2)
    assert_sums(columns, expected, 1)
    assert_equal(last, [ends(stack) * blocked for stack in STACKS])


def ends(stack):
    """The last position of each block, where blocks run along whole matrices."""
    size = math.prod(stack[1:])
    within = (torch.arange(1, -(-size // BLOCK) + 1) * BLOCK).clamp(max=size) - 1
    return (torch.arange(stack[0])[:, None] * size + within).int()


def test_sums_of_values_that_are_coded_in_blocks(kernel):
    graph = Graph()
    x = graph.load("x", "f32") * graph.load("scale", "i32", Level.BLOCK).to("f32")
    graph.sum_into("rows", Level.ROW, x)
    graph.sum_into("columns", Level.COLUMN, x)
    xs, rows, columns = random("f32", 0, 1, 2), random("f32", 0, 1), random("f32", 0, 2)
    scales = list(map(ends, STACKS))
    launch(kernel, graph, x=xs, scale=scales, rows=rows, columns=columns)
    decoded = [
        x * scale.repeat_interleave(BLOCK, 1)[:, : math.prod(x.shape[1:])].reshape(x.shape)
        for x, scale in zip(xs, scales, strict=True)
    ]
    assert_sums(rows, decoded, 2)
    assert_sums(columns, decoded, 1)


def test_indexed_rows_are_refused(kernel):
    graph = Graph()
    graph.store("x", "f32", graph.load("x", "f32") + 1)
    with pytest.raises(NotImplementedError, match=r"only the 'cpu' back end.*'x'"):
        kernel(replace(graph.finish(), indexed=frozenset("x")), CPU)
