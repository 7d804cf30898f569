"""The torch back end on an accelerator, and MPS. The meta device stands in for both."""

import weakref
from types import SimpleNamespace

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from downslope.algorithms import eigenbases
from downslope.backends import transfers
from downslope.backends.launch import DTYPES, Column, Extent
from downslope.backends.torch_backend import TorchKernel
from downslope.ir.graph import BLOCK, Level

from support.matrix import COVER, DefaultCase

META = torch.device("meta")


def launcher(program, sizes):
    """A function that runs the program on matrices of these sizes."""

    def tensor(dtype, level, rows, columns):
        shapes = {Level.BLOCK: (rows, -(-columns // BLOCK)), Level.ROW: rows, Level.COLUMN: columns}
        return torch.empty(shapes.get(level, (rows, columns)), dtype=DTYPES[dtype], device=META)

    columns = {
        name: Column.of([tensor(*buffer, *size) for size in sizes])
        for name, buffer in program.buffers.items()
    }
    arguments = dict.fromkeys(program.arguments, 0.5)
    return lambda: TorchKernel(program, META)(Extent(sizes), columns, arguments)


class Costs(TorchDispatchMode):
    """Counts the operations that a device would launch, and the bytes of their results alive."""

    launches = alive = peak = 0

    def _freed(self, size):
        self.alive -= size

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        result = operation(*args, **kwargs or {})
        if operation.is_view or not any(
            getattr(x, "is_meta", 0) for x in tree_leaves((args, result))
        ):
            return result
        self.launches += 1
        if not operation._schema.is_mutable:
            storage = result.untyped_storage()
            weakref.finalize(storage, self._freed, storage.nbytes())
            self.alive += storage.nbytes()
            self.peak = max(self.peak, self.alive)
        return result


@pytest.mark.parametrize(("bits", "launches"), [(32, 2_000), (8, 15_000)])
def test_an_accelerator_gets_few_launches_and_bounded_temporaries(bits, launches):
    """`launches` is for a billion weights."""
    sizes = [(32_000, 4096), (4096, 4096), (4096, 11_008), *[(1, 4096)] * 16]
    launch = launcher(DefaultCase("adamw", bits, torch.float32, None).programs()[-1], sizes)
    with Costs() as costs:
        launch()
    per_billion = costs.launches * 1e9 / sum(rows * columns for rows, columns in sizes)
    assert 0 < per_billion < launches
    assert 0 < costs.peak <= 600e6


class LikeMps(TorchDispatchMode):
    """Refuses what MPS lacks. A copy to the host gives random values."""

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        if kwargs.get("device") == torch.device("cpu") and getattr(args[0], "is_meta", False):
            result = torch.rand(args[0].shape, dtype=kwargs.get("dtype", args[0].dtype))
        else:
            result = operation(*args, **kwargs)
        tensors = [x for x in tree_leaves((args, result)) if isinstance(x, torch.Tensor)]
        if any(x.is_meta for x in tensors):
            assert "linalg" not in operation.name(), operation
            assert all(x.dtype != torch.float64 for x in tensors), operation
        return result


@pytest.fixture
def like_mps(monkeypatch):
    monkeypatch.setattr(transfers, "is_mps", lambda device: device == META)
    return LikeMps()


@pytest.mark.parametrize("case", [case for case in COVER if case.dtype != torch.float64], ids=str)
def test_no_float64_reaches_mps(case, like_mps):
    for program in case.programs():
        launch = launcher(program, [(2, 40)])
        with like_mps:
            assert all(total.dtype == torch.float32 for total in launch().values())


def test_uploads_to_mps_are_float32(like_mps):
    with like_mps:
        assert transfers.upload(0.5, META).dtype == torch.float32


def test_soap_decomposes_on_the_host_for_mps(like_mps):
    grams = torch.empty(2, 5, 5, device=META)
    with like_mps:
        basis = eigenbases.eigenvectors(grams)
        refined, _ = eigenbases.refine(grams, basis)
    for result in (basis, refined):
        assert (result.device, result.dtype, result.shape) == (META, grams.dtype, grams.shape)


def overlap(*tensors):
    first, second = sorted(map(transfers.memory_range, tensors))
    return first[0] == second[0] and second[1] < first[2]


def test_ranges_on_mps_overlap_only_within_one_buffer():
    def on_mps(buffer, offset):
        """Buffer objects are small, and lie side by side on the heap."""
        return SimpleNamespace(
            device=torch.device("mps", 0),
            data_ptr=lambda: buffer + 4 * offset,
            storage_offset=lambda: offset,
            itemsize=4,
            nbytes=4000,
        )

    assert not overlap(on_mps(4096, 0), on_mps(4160, 0))
    assert not overlap(on_mps(4096, 0), on_mps(4096, 1000))
    assert overlap(on_mps(4096, 0), on_mps(4096, 999))


def test_ranges_on_the_cpu_overlap_across_storages():
    whole = torch.zeros(10)
    assert overlap(whole[:5], torch.from_numpy(whole.numpy()[4:]))
    assert not overlap(whole[:5], whole[5:])
