"""The CPU kernels' launches, against plain torch: row and column buffers, indices and tables."""

import dataclasses
import math
import mmap
from concurrent.futures import ThreadPoolExecutor
from functools import cache

import numpy as np
import pytest
import torch

from downslope.backends.cpu import kernel, threads
from downslope.backends.cpu.kernel import CpuKernel
from downslope.backends.launch import DTYPES, ROW_INDICES, Column, Extent
from downslope.ir.graph import BLOCK, Graph, Level
from downslope.ir.ops import block_max

from support.guards import Guards, before_a_closed_page

COLUMNS = 1, 2, 3, 4, 5, 8, 9, 16, 33
SMALL = [(41, rows, columns) for rows in (1, 2, 3, 4, 8, 9, 17) for columns in COLUMNS]
LARGE = [
    (1, 700, 301),
    (9000, 3, 3),
    (3, 30_000, 3),
    (2, 3, 50_001),
    (3, 40, 2500),
    (1, 1, 140_000),
    (1, 140_000, 1),
    (4, 128, 512),
]
EMPTY = [(0, 3, 4), (2, 0, 4), (2, 3, 0)]
SHAPES = [*SMALL, *EMPTY, *LARGE, (1, 1, 1), (1, 2, 2)]


@pytest.fixture(autouse=True)
def three_threads():
    before = torch.get_num_threads()
    torch.set_num_threads(3)
    yield
    torch.set_num_threads(before)


@cache
def matrix_kernel(dtype, blocked):
    graph = Graph()
    x = graph.load("x", dtype) * graph.load("r", dtype, Level.ROW)
    x = x + graph.load("c", dtype, Level.COLUMN) * graph.argument("scale")
    graph.store("y", dtype, x)
    graph.sum_into("rows", Level.ROW, x)
    graph.sum_into("columns", Level.COLUMN, x)
    graph.reduce("total", "sum", x)
    if blocked:
        peak = block_max(graph.position())
        graph.store("last", "i32", peak, Level.BLOCK)
        x = (peak - graph.position()).to(dtype)
    graph.sum_into("more", Level.COLUMN, abs(x))
    return CpuKernel(graph.finish())


def run_matrices(shapes, dtype, blocked, place):
    """Blocks run along the whole of each matrix, across its rows."""
    generator, kind = torch.Generator().manual_seed(0), DTYPES[dtype]
    cases = []
    for stack, rows, columns in shapes:
        full, row, column = (stack, rows, columns), (stack, rows, 1), (stack, 1, columns)
        sizes = {"x": full, "y": full, "r": row, "rows": row}
        sizes |= dict.fromkeys(["c", "columns", "more"], column)
        case = {k: torch.randn(size, dtype=kind, generator=generator) for k, size in sizes.items()}
        case["last"] = torch.zeros(stack, -(-rows * columns // BLOCK), dtype=torch.int32)
        cases.append({name: place(values) for name, values in case.items()})
    extent = Extent([(s, r * c) for s, r, c in shapes], [shape[1:] for shape in shapes])
    columns = {name: Column.of([case[name] for case in cases]) for name in cases[0]}
    scales = np.arange(len(shapes)) % 5
    return cases, matrix_kernel(dtype, blocked)(extent, columns, {"scale": scales})["total"]


@pytest.mark.parametrize("blocked", [False, True])
@pytest.mark.parametrize("dtype", ["f32", "f64"])
def test_rows_and_columns_are_torchs_on_any_number_of_threads(dtype, blocked):
    guards = Guards()
    cases, totals = run_matrices(SHAPES, dtype, blocked, lambda x: guards.copy(x, "shifted"))
    torch.set_num_threads(1)
    guards.check()
    for at, (shape, case) in enumerate(zip(SHAPES, cases, strict=True)):
        y = case["x"] * case["r"] + case["c"] * (at % 5)
        assert torch.equal(case["y"], y), shape
        assert totals[at] == pytest.approx(y.double().sum().item(), abs=1e-8), shape
        more = y.abs()
        if blocked:
            size = shape[1] * shape[2]
            within = torch.arange(size)
            last = ((within // BLOCK + 1) * BLOCK).clamp(max=size) - 1
            assert torch.equal(case["last"], torch.arange(shape[0])[:, None] * size + last[::BLOCK])
            more = (last - within).view(shape[1:]).expand(shape)
        for name, values, dim in (("rows", y, 2), ("columns", y, 1), ("more", more, 1)):
            exact = values.double().sum(dim, keepdim=True)
            rounding = torch.finfo(y.dtype).eps / 2 * exact.abs()
            adding = 1e-14 * values.double().abs().sum(dim, keepdim=True)
            assert ((case[name] - exact).abs() <= rounding + adding).all(), (shape, name)
    alone, their_totals = run_matrices(SHAPES, dtype, blocked, torch.clone)
    torch.testing.assert_close(cases, alone, rtol=0, atol=0)
    assert np.array_equal(totals, their_totals)


@pytest.mark.skipif(not hasattr(mmap, "PROT_READ"), reason="needs mprotect")
def test_nothing_is_read_past_a_buffer():
    shapes = [*SMALL, *LARGE[:3]]
    found, _ = run_matrices(shapes, "f32", True, before_a_closed_page)
    expected, _ = run_matrices(shapes, "f32", True, torch.clone)
    torch.testing.assert_close(found, expected, rtol=0, atol=0)


@pytest.mark.parametrize("shape", [(50, 3, 3), (3, 5, 21), (2, 300, 301)])
def test_a_nan_stays_in_its_row_and_column(shape):
    def spoil(values):
        if values.shape == shape:
            values[1, 1, 0] = math.nan
        return values

    (case,), _ = run_matrices([shape], "f32", False, spoil)
    assert case["rows"].isnan().nonzero().tolist() == [[1, 1, 0]]
    assert case["columns"].isnan().nonzero().tolist() == [[1, 0, 0]]


@pytest.mark.parametrize("shape", [(1, 2000, 500), (1, 64, 20_000), (100_000, 3, 3)])
def test_sums_need_little_scratch(shape, monkeypatch):
    monkeypatch.setattr(kernel, "_idle", [])
    run_matrices([shape], "f32", False, torch.clone)
    for_each_column_buffer = kernel._idle[0].words.nbytes / 2
    assert for_each_column_buffer < 4 * math.prod(shape) / 10


@pytest.mark.parametrize("dtype", ["f32", "f64"])
def test_indexed_rows_are_updated_in_order(dtype):
    graph = Graph()
    g = graph.load("g", dtype)
    graph.store("p", dtype, graph.load("p", dtype) * 0.5 + g * graph.argument("rate"))
    graph.store("visits", "i16", graph.load("visits", "i16") + 1)
    graph.reduce("total", "sum", g)
    run = CpuKernel(dataclasses.replace(graph.finish(), indexed=frozenset({"p", "visits"})))
    sizes = [(5, 1), (0, 4), (3, 0), (700, 3), (3000, 67), (40, 5000), (1100, 1024)]
    guards, generator, kind = Guards(), torch.Generator().manual_seed(0), DTYPES[dtype]
    buffers = {
        "g": [torch.randn(size, dtype=kind, generator=generator) for size in sizes],
        "p": [guards.copy(torch.ones(50, length, dtype=kind)) for _, length in sizes],
        "visits": [guards.copy(torch.zeros(50, length, dtype=torch.int16)) for _, length in sizes],
        ROW_INDICES: [torch.randint(50, size[:1], generator=generator) for size in sizes],
    }
    columns = {name: Column.of(tensors) for name, tensors in buffers.items()}
    totals = run(Extent(sizes), columns, {"rate": 2.0})["total"]
    torch.set_num_threads(1)
    guards.check()
    for g, p, visits, indices, total in zip(*buffers.values(), totals, strict=True):
        expected = torch.ones_like(p)
        for index, values in zip(indices.tolist(), g, strict=True):
            expected[index] = expected[index] * 0.5 + values * 2
        assert torch.equal(p, expected)
        assert (visits == torch.bincount(indices, minlength=50)[:, None]).all()
        assert total == pytest.approx(g.double().sum().item(), abs=1e-8)


@pytest.mark.parametrize("dtype", ["f16", "u8"])
def test_narrow_row_and_column_values_are_widened_on_plain_threads(dtype, monkeypatch):
    monkeypatch.setattr(threads, "_openmp", lambda: None)
    monkeypatch.setattr(threads, "thread_number", lambda: 0)
    graph = Graph()
    row, column = graph.load("r", dtype, Level.ROW), graph.load("c", dtype, Level.COLUMN)
    graph.store("y", "f32", row * 256 + column)
    shapes = [*SMALL, *LARGE[:2]]
    buffers = {
        "r": [torch.randint(200, (s, r, 1)).to(DTYPES[dtype]) for s, r, _ in shapes],
        "c": [torch.randint(200, (s, 1, c)).to(DTYPES[dtype]) for s, _, c in shapes],
        "y": [torch.zeros(shape) for shape in shapes],
    }
    extent = Extent([(1, math.prod(shape)) for shape in shapes], [shape[1:] for shape in shapes])
    CpuKernel(graph.finish())(extent, {k: Column.of(x) for k, x in buffers.items()}, {})
    for r, c, y in zip(*buffers.values(), strict=True):
        assert torch.equal(y, r.float() * 256 + c)


def test_what_cannot_be_run_is_refused_when_it_is_compiled():
    graph = Graph()
    graph.store("p", "f32", graph.load("r", "f32", Level.ROW))
    with pytest.raises(NotImplementedError, match="'r' is not by element"):
        CpuKernel(dataclasses.replace(graph.finish(), indexed=frozenset({"p"})))
    graph.sum_into("count", Level.COLUMN, graph.position())
    with pytest.raises(NotImplementedError, match="'count' can only be filled with sums of floats"):
        CpuKernel(graph.finish())


@cache
def scaling_kernel():
    graph = Graph()
    y = graph.load("x", "f64") * graph.argument("a") + graph.argument("b")
    graph.reduce("sum", "sum", y)
    graph.reduce("peak", "peak", y)
    return CpuKernel(graph.finish())


def scaled(extent, a, b):
    tensors = [torch.ones(count, dtype=torch.float64) for count in extent.counts.tolist()]
    strided = np.repeat(Column.of(tensors).addresses, 2)[::2]
    results = scaling_kernel()(extent, {"x": Column(tensors, strided)}, {"a": a, "b": b})
    return results["sum"].tolist(), results["peak"].tolist()


@pytest.mark.parametrize(
    "a", [np.array([1, 2, 3]), np.array([1.0, 0, 2, 0, 3])[::2], torch.tensor([1.0, 2, 3])]
)
@pytest.mark.parametrize("b", [1, np.float32(1), torch.tensor(1.0), torch.ones(1), np.ones(3)])
def test_an_argument_is_one_number_or_one_for_each_tensor(a, b):
    assert scaled(Extent([(1, 5), (0, 3), (2, 70_000)]), a, b) == ([10, 0, 560_000], [2, 0, 4])


def test_a_launch_of_no_tensors_and_one_of_many(monkeypatch):
    monkeypatch.setattr(kernel, "_idle", [])
    assert scaled(Extent([]), np.ones(0), 1.0) == ([], [])
    counts = np.arange(1500)
    sums, _ = scaled(Extent([(1, count) for count in counts]), counts, 0.0)
    assert sums == (counts**2).tolist()


def test_launches_on_one_extent_from_two_threads_or_nested_share_nothing(monkeypatch):
    extent = Extent(20 * [(1, 4000)])

    def check(a):
        assert scaled(extent, np.full(20, a), 0.0) == (20 * [4000 * a], 20 * [a])

    with ThreadPoolExecutor(2) as pool:
        list(pool.map(check, range(60)))

    def interrupted(*arguments):
        monkeypatch.undo()
        check(7)
        threads.run(*arguments)

    monkeypatch.setattr(threads, "run", interrupted)
    check(5)
