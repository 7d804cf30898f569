"""The Triton kernels without a GPU, run by Triton's interpreter."""

import math
import runpy
import warnings
from unittest.mock import Mock

import numpy as np
import pytest
import torch

import downslope as ds
from downslope.backends import selection, self_check, transfers
from downslope.backends.launch import Column, Extent
from downslope.backends.torch_backend import TorchKernel
from downslope.backends.triton import offload, source
from downslope.backends.triton.pieces import Pieces
from downslope.ir.graph import Graph, Level
from downslope.state.codecs.noise import SEED, TICK
from downslope.testing import Contract
from downslope.transforms.clipping import LIMIT

from support.helpers import (
    KERNEL_TYPES,
    assert_equal,
    assert_same_optimizer,
    full_unless,
    give_gradients,
    make_params,
    params_of,
    train,
)
from support.matrix import ALL, COVER, WEIGHTS, Case, DefaultCase

pytest.importorskip("triton")
from downslope.backends.triton import functions
from downslope.backends.triton.kernel import TritonKernel

interpreted = pytest.mark.skipif(not functions.is_interpreted(), reason="the GPU tests run instead")
CPU = torch.device("cpu")
QUICK_COVER = [
    case if at < len(WEIGHTS) or case.name == "prodigy" else case._replace(bits=max(case.bits, 16))
    for at, case in enumerate(COVER)
]
"""The interpreter is slow at 8-bit and 4-bit codes, which know nothing of algorithms."""


@interpreted
@pytest.mark.parametrize(
    "case",
    [full_unless(case in QUICK_COVER, case) for case in ALL]
    + [DefaultCase("adamw", 4, torch.bfloat16, "stochastic")],  # Without amsgrad, it keeps ratios.
    ids=str,
)
def test_it_gives_what_the_cpu_kernel_gives(case):
    """Only float64 can show that sums are added in another order."""
    shapes = [(2, 264), (3, 35), (), (0, 4), (104,)]
    ours, theirs = (case.run(shapes, backend) for backend in ("triton", "cpu"))
    exact = case.dtype != torch.float64
    for optimizer in (ours, theirs):
        optimizer.eval()
    torch.testing.assert_close(
        *((params_of(each), each.state_dict()["state"]) for each in (ours, theirs)),
        rtol=0 if exact else 1e-12,
        atol=0 if exact else 1e-14,
    )
    assert ours.last_step.clipped == theirs.last_step.clipped


@interpreted
@pytest.mark.full
class TestContract(Contract):
    """The storage forms are left to the test above, which shows them equal to the CPU kernel's."""

    backend = "triton"
    test_narrow_storage_follows_full_width = test_memory_is_predicted_and_true = None
    test_a_paged_resume_equals_an_unpaged_run = test_any_thread_count_gives_the_same_bits = None

    @pytest.fixture(params=KERNEL_TYPES)
    def name(self, request):
        return request.param


@interpreted
@pytest.mark.parametrize("bad", [math.inf, math.nan, 1e-42, 3e38])
def test_extreme_values_go_as_on_the_cpu(bad):
    runs = []
    for backend in ("triton", "cpu"):
        params = make_params([(1, 256)])
        give_gradients(params, 0)
        params[0].grad[0, 7] = bad
        clip = {"global_norm": 1e30, "norm_type": "inf"}
        optimizer = ds.AdamW(params, clip=clip, nonfinite="propagate", backend=backend)
        optimizer.step()
        runs.append((params, optimizer.last_step.grad_norm))
    assert_equal(*runs)


@interpreted
def test_sums_span_more_chunks_than_one_tile_of_them():
    partial = torch.rand(3000, 2, dtype=torch.float64)
    bounds, totals = torch.tensor([0, 2500, 2500, 3000]), torch.empty(2, 3, dtype=torch.float64)
    functions.gather[3, 2](partial, bounds, totals, 0b10)
    parts = partial[:2500], torch.zeros(1, 2, dtype=torch.float64), partial[2500:]
    torch.testing.assert_close(totals[0], torch.stack([part[:, 0].sum() for part in parts]))
    assert_equal(totals[1], torch.stack([part[:, 1].max() for part in parts]))


@interpreted
@pytest.mark.parametrize("blocked", [False, True])
def test_offsets_have_64_bits(blocked):
    """Only the last chunk of a pretended tensor is real, and only it is launched."""
    graph, size = Graph(), (2**25 + 16, 256)
    graph.store("x", "i32", graph.position())
    if blocked:
        graph.store("scale", "i32", graph.load("scale", "i32", Level.BLOCK) + 1, Level.BLOCK)
    program, pieces = graph.finish(), Pieces(Extent([size]), blocked, None)
    x, scale = torch.zeros(source.CHUNK, dtype=torch.int32), torch.zeros(16, dtype=torch.int32)
    addresses = [x.data_ptr() - 4 * 2**33, scale.data_ptr() - 4 * 2**25][: 1 + blocked]
    rows = torch.tensor([[*pieces.heads[0], *addresses]])
    owners, last = torch.from_numpy(pieces.owners()), int(pieces.bounds[-1]) - 1
    functions.kernel_function(program)[1,](owners, rows, torch.zeros(1).double(), last)
    assert x.tolist() == list(range(source.CHUNK))
    assert scale.tolist() == [blocked] * 16


@interpreted
def test_neither_tuning_nor_the_self_check_repeats_an_update(monkeypatch):
    monkeypatch.setattr(selection, "_triton_kernel", selection._triton_kernel.__wrapped__)
    param = torch.zeros(5000, requires_grad=True)
    param.grad = torch.ones_like(param)
    optimizer = ds.SGD([param], lr=1, backend="triton")
    for step in (1, 2):
        optimizer.step()
        assert (param == -step).all()


@interpreted
def test_tables_are_uploaded_only_when_they_change(monkeypatch):
    params = make_params([(8, 8), (5,)], torch.bfloat16)
    optimizer = ds.AdamW(params, backend="triton", schedule="cosine", total_steps=9)
    train(optimizer, params, 3)
    uploads, upload = [], transfers.upload
    monkeypatch.setattr(transfers, "upload", lambda *args: uploads.append(args) or upload(*args))
    optimizer.step()
    assert not uploads
    old, params[1].grad = params[1].grad, params[1].grad.clone()
    optimizer.step()
    assert len(uploads) == 1
    assert params[1].grad.data_ptr() in uploads[0][0]
    assert old.data_ptr() not in uploads[0][0]


@interpreted
def test_a_new_extent_takes_one_upload_and_a_launch_at_most_one(monkeypatch):
    uploads, upload = [], transfers.upload
    monkeypatch.setattr(transfers, "upload", lambda *args: uploads.append(args) or upload(*args))
    extent, xs = Extent([(1, 3), (1, 5)]), [torch.zeros(3), torch.zeros(5)]
    arguments = {"a": np.array([1, 2]), "b": np.array([10.0, 20.0]), "c": 100.0}
    for expected in (2, 3):
        graph = Graph()
        graph.store("x", "f32", graph.load("x", "f32") + sum(map(graph.argument, arguments)))
        TritonKernel(graph.finish(), CPU)(extent, {"x": Column.of(xs)}, arguments)
        assert len(uploads) == expected
    assert [x.unique().tolist() for x in xs] == [[222], [244]]


@interpreted
@pytest.mark.parametrize(("bits", "only_ema"), [(32, False), (8, False), (4, False), (8, True)])
def test_streamed_state_equals_resident_state(bits, only_ema, monkeypatch, tmp_path):
    """State in files stands in for state in host memory, and must not be touched in place."""
    from downslope.state.paging import is_in_a_file

    case = Case("lars", bits, torch.float16, "master")
    shapes = [(33, 250), (0,), (7,), (4500,)]
    expected = case.run(shapes, "cpu", ema={"decay": 0.5} if only_ema else None)
    monkeypatch.setattr(offload, "PAGE_CHUNKS", 1)
    monkeypatch.setattr(transfers, "is_remote", lambda tensor, _: is_in_a_file(tensor))
    rooms, allocate = [], offload.OffloadPipeline.allocate
    monkeypatch.setattr(
        offload.OffloadPipeline,
        "allocate",
        lambda *args: rooms.append(allocate(*args)) or rooms[-1],
    )
    options = {"ema": {"decay": 0.5, "paged": True}} if only_ema else {"paged": True}
    paged = case.run(shapes, "triton", **options, page_dir=tmp_path)
    assert_equal(params_of(paged), params_of(expected))
    assert_equal(paged.state_dict()["state"], expected.state_dict()["state"])
    assert 0 < max(room.nbytes for room in rooms) <= 3 * (8 * source.CHUNK + 256)


def test_pieces_tile_their_tensors():
    random = np.random.default_rng(0)
    for blocked, page in [(False, None), (False, 2), (True, 1), (True, 3)]:
        extent = Extent([tuple(size) for size in random.integers(0, [9, 3000], (30, 2)).tolist()])
        pieces = Pieces(extent, blocked, page)
        starts, ends = pieces.spans[Level.ELEMENT]
        assert np.array_equal(np.bincount(pieces.tensors, ends - starts, 30), extent.counts)
        follows = pieces.tensors[1:] == pieces.tensors[:-1]
        assert np.array_equal(starts[1:], ends[:-1] * follows)
        listed = [piece for at in range(len(pieces.pages)) for piece in pieces.of_page(at)]
        assert listed == list(range(len(starts)))


@interpreted
@pytest.mark.parametrize(
    ("right", "wrong"),
    [
        ("tl.sqrt_rn(", "tl.abs("),
        ("offset < (length)", "offset <= (length)"),
        ("(length >> 3 << 3)", "(length >> 4 << 4) - 8"),
        (" + tensor", ""),
        ("def kernel", "not Python"),
    ],
)
def test_a_wrong_kernel_never_touches_the_weights(right, wrong, monkeypatch):
    monkeypatch.setattr(functions, "source", lambda it: source.source(it).replace(right, wrong))
    monkeypatch.setattr(functions, "kernel_function", functions.kernel_function.__wrapped__)
    monkeypatch.setattr(selection, "_triton_kernel", selection._triton_kernel.__wrapped__)
    monkeypatch.setattr(
        selection.Backends, "_wanted", lambda it, _: it.choice.replace("auto", "triton")
    )
    expected, named, auto = (
        ds.AdamW(make_params(), backend=b) for b in ("torch", "triton", "auto")
    )
    with pytest.raises(ds.ConfigError, match=r"backend.*Triton kernel failed"):
        train(named, params_of(named), 1)
    assert_equal(params_of(named), make_params())
    with pytest.warns(UserWarning, match="slower torch back end") as caught:
        train(auto, params_of(auto), 3)
    train(expected, params_of(expected), 3)
    assert len(caught) == 1
    assert_same_optimizer(auto, expected)
    assert {row.backend for row in auto.explain().rows} == {"torch"}


@interpreted
@pytest.mark.parametrize(("name", "value"), [(LIMIT, 1e9), (SEED, 0.0), (TICK, 0.0)])
def test_the_self_check_notices_a_kernel_that_ignores_an_argument(name, value):
    case = Case("prodigy", 8, torch.float32, None)
    programs = case.programs(clip={"global_norm": 1, "value": 1})
    (program,) = (program for program in programs if "p" in program.stores)
    kernel = TorchKernel(program, CPU)
    self_check.check(kernel, program, CPU)
    with pytest.raises(self_check.Disagreement):
        self_check.check(lambda *args: kernel(*args[:2], args[2] | {name: value}), program, CPU)


@interpreted
def test_the_self_check_notices_a_wrong_sum():
    graph = Graph()
    graph.reduce("total", "sum", graph.load("g", "f32"))
    program = graph.finish()
    kernel = TritonKernel(program, CPU)
    self_check.check(kernel, program, CPU)
    with pytest.raises(self_check.Disagreement, match="sums"):
        self_check.check(lambda *args: {"total": kernel(*args)["total"] * 1.001}, program, CPU)


@interpreted
@pytest.mark.parametrize("choice", ["auto", "triton"])
@pytest.mark.parametrize(
    "error",
    [
        torch.OutOfMemoryError("Tried to allocate"),
        RuntimeError("Triton Error [CUDA]: out of memory"),
    ],
)
def test_running_out_of_memory_in_the_self_check_demotes_nothing(choice, error, monkeypatch):
    monkeypatch.setattr(selection, "_triton_kernel", selection._triton_kernel.__wrapped__)
    monkeypatch.setattr(selection.Backends, "_wanted", lambda *_: "triton")
    monkeypatch.setattr(self_check, "check", Mock(side_effect=[error, None]))
    param = torch.zeros(8, requires_grad=True)
    param.grad, optimizer = torch.ones(8), ds.SGD([param], lr=1, backend=choice)
    with pytest.raises(RuntimeError) as caught:
        optimizer.step()
    assert caught.value is error
    with warnings.catch_warnings(action="error", category=UserWarning):
        optimizer.step()
    assert (param == -1).all()
    assert {row.backend for row in optimizer.explain().rows} == {"triton"}


@pytest.mark.parametrize("text", ["lots", "23", "256", "-96", "96.0"])
def test_a_bad_register_cap_is_an_error_and_demotes_nothing(text, monkeypatch):
    monkeypatch.setenv("DOWNSLOPE_MAX_REGISTERS", text)
    monkeypatch.setattr(selection, "_triton_kernel", lambda *_: runpy.run_path(source.__file__))
    monkeypatch.setattr(functions, "is_interpreted", lambda: False)
    backends, device = selection.Backends("auto"), torch.device("cuda")
    with pytest.raises(ds.ConfigError, match=r"DOWNSLOPE_MAX_REGISTERS.*from 24 to 255"):
        backends.kernel(Graph().finish(), device)
    assert backends.name(device) == "triton"


def test_which_back_end_serves_which_device(monkeypatch):
    monkeypatch.setattr(functions, "is_interpreted", lambda: False)
    devices = [torch.device(name) for name in ("cpu", "cuda:0", "cuda:1", "mps")]
    auto = selection.Backends("auto")
    assert list(map(auto.name, devices)) == ["cpu", "triton", "triton", "torch"]
    with pytest.raises(ds.ConfigError, match="TRITON_INTERPRET=1"):
        ds.AdamW(make_params(), backend="triton")

    program = Graph().finish()
    monkeypatch.setattr(selection, "_triton_kernel", lambda _, device: 1 / device.index)
    with pytest.warns(UserWarning, match="ZeroDivisionError"):
        auto.kernel(program, devices[1])
    with warnings.catch_warnings(action="error"):
        assert auto.kernel(program, devices[2]) == 1
    assert list(map(auto.name, devices[1:3])) == ["torch", "triton"]

    monkeypatch.setattr(selection, "_has_triton", lambda: False)
    with pytest.warns(UserWarning, match="pip install triton"):
        selection.Backends("auto").kernel(program, devices[2])


def test_no_name_reaches_the_source():
    graph = Graph()
    graph.store("'; buffer", "f32", graph.load("'; buffer", "f32") * graph.argument("'; argument"))
    graph.reduce("'; sum", "sum", graph.load("'; buffer", "f32"))
    assert "'" not in source.source(graph.finish())
