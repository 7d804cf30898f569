"""Row and column buffers in the torch and Triton back ends, against plain torch operations."""

import math
from dataclasses import replace

import numpy as np
import pytest
import torch

from downslope.backends import self_check, torch_backend, transfers
from downslope.backends.launch import DTYPES, Column, Extent
from downslope.backends.torch_backend import TorchKernel
from downslope.backends.torch_matrices import MatrixSums
from downslope.ir.graph import BLOCK, Graph, Level
from downslope.ir.ops import block_max

from support.helpers import assert_equal

CPU = torch.device("cpu")
STACKS = [
    (1, 3, 1100),
    (7, 3, 3),
    (3, 0, 4),
    (9, 1, 1),
    (2, 37, 24),
    (2, 4, 0),
    (7, 3, 3),
    (1, 1, 200),
    (0, 2, 2),
    (1, 200, 1),
]
EXTENT = Extent([(s, r * c) for s, r, c in STACKS], [stack[1:] for stack in STACKS])


@pytest.fixture
def triton_kernel():
    if not pytest.importorskip("downslope.backends.triton.functions").is_interpreted():
        pytest.skip("on a GPU, the self-check and Adafactor's tests run these kernels")
    from downslope.backends.triton.kernel import TritonKernel

    return TritonKernel


@pytest.fixture(params=["torch", "torch in small pages", "triton"])
def kernel(request, monkeypatch):
    if request.param == "torch in small pages":
        monkeypatch.setattr(torch_backend, "PAGE", 512)
    return request.getfixturevalue("triton_kernel") if request.param == "triton" else TorchKernel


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


def outer_difference(sums=()):
    graph = Graph()
    x = graph.load("row", "f32", Level.ROW) - graph.load("column", "f32", Level.COLUMN)
    graph.store("x", "f32", x)
    for name, level in sums:
        graph.sum_into(name, level, x)
    return graph.finish()


def run_outer_difference(kernel, stacks, paged=lambda tensors: None):
    program = outer_difference([("rows", Level.ROW), ("columns", Level.COLUMN)])
    axes = {"x": (0, 1, 2), "row": (0, 1), "column": (0, 2), "rows": (0, 1), "columns": (0, 2)}
    buffers = {
        name: [torch.randn([stack[axis] for axis in own]) for stack in stacks]
        for name, own in axes.items()
    }
    paged(buffers["row"] + buffers["column"])
    extent = Extent([(s * r, c) for s, r, c in stacks], [stack[1:] for stack in stacks])
    kernel(program, CPU)(extent, {name: Column.of(each) for name, each in buffers.items()}, {})
    pairs = zip(buffers["row"], buffers["column"], strict=True)
    expected = [row[:, :, None] - column[:, None] for row, column in pairs]
    assert_equal(buffers["x"], expected)
    assert_sums(buffers["rows"], expected, 2)
    assert_sums(buffers["columns"], expected, 1)


def test_long_sums_and_deep_stacks(kernel):
    run_outer_difference(kernel, [(1, 2, 2100), (600, 3, 3), (1100, 1, 1), (1, 2060, 2)])


def test_rows_and_columns_are_read_from_paged_state(kernel, monkeypatch):
    paged = set()
    monkeypatch.setattr("downslope.backends.triton.offload.PAGE_CHUNKS", 1)
    monkeypatch.setattr(
        transfers, "is_remote", lambda x, _: x.untyped_storage().data_ptr() in paged
    )
    stacks = [(2, 1, 9000), (1000, 3, 3), (2, 70, 90)]
    run_outer_difference(
        kernel, stacks, lambda tensors: paged.update(x.data_ptr() for x in tensors)
    )


def test_unfinished_sums_are_no_larger_than_a_page(monkeypatch):
    held, add = [], MatrixSums.add

    def spy(self, *args):
        add(self, *args)
        held.append(sum(sums.numel() for sums, _ in self._unfinished.values()))

    monkeypatch.setattr(torch_backend, "PAGE", 512)
    monkeypatch.setattr(MatrixSums, "add", spy)
    run_outer_difference(TorchKernel, [(1, 2, 9000), (1, 9000, 2)])
    assert max(held) == 512


@pytest.mark.parametrize(
    ("module", "right", "wrong"),
    [("functions", "top + down", "top + down * 0"), ("sums_source", "segment * 2048 + ", "")],
)
def test_the_self_check_notices_wrong_rows(triton_kernel, module, right, wrong, monkeypatch):
    from downslope.backends.triton import functions, sums_source

    program = outer_difference([("rows", Level.ROW)] * (module == "sums_source"))
    self_check.check(triton_kernel(program, CPU), program, CPU)
    owner = functions if module == "functions" else sums_source
    source, program = owner.source, replace(program)
    monkeypatch.setattr(owner, "source", lambda it: source(it).replace(right, wrong))
    with pytest.raises(self_check.Disagreement):
        self_check.check(triton_kernel(program, CPU), program, CPU)
