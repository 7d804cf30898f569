"""A GPU's paged state, with a stand-in for the CUDA calls that pin memory."""

import contextlib
import math
import mmap
import multiprocessing

import pytest
import torch

import downslope as ds
from downslope.state import paging

GPU = torch.device("cuda", 0)


class Runtime:
    """Keeps the ranges that are pinned, and is as strict as CUDA's."""

    def __init__(self):
        self.ranges, self.error, self.calls = {}, 0, []

    def cudaHostRegister(self, address, size, flags):
        assert address % mmap.PAGESIZE == 0
        assert not self.holds(address, 1)
        if not self.error:
            self.ranges[address] = size
        return self.error

    def cudaHostUnregister(self, address):
        self.calls.append("unpin")
        del self.ranges[address]

    def holds(self, address, size):
        return any(at <= address <= at + length - size for at, length in self.ranges.items())


@pytest.fixture
def cuda(monkeypatch):
    runtime = Runtime()
    monkeypatch.setattr(torch.cuda, "cudart", lambda: runtime)
    monkeypatch.setattr(torch.cuda, "device", contextlib.nullcontext)
    monkeypatch.setattr(torch.cuda, "synchronize", lambda _: runtime.calls.append("wait"))
    monkeypatch.setattr(torch.Tensor, "is_pinned", lambda x: runtime.holds(x.data_ptr(), x.nbytes))
    return runtime


def allocate(*shape):
    return paging.allocate(torch.empty(shape, device="meta"), None, GPU)


@pytest.mark.parametrize(
    ("shape", "count"), [((1025, 4096), 20), ((65_537,), 500), ((65_000,), 2000), ((1100,), 200)]
)
def test_little_more_is_pinned_than_the_state_takes(cuda, shape, count):
    tensors = [allocate(*shape) for _ in range(count)]
    assert all(paging.is_paged(tensor, None, GPU) for tensor in tensors)
    assert not paging.is_paged(torch.ones(3), None, GPU)
    assert sum(cuda.ranges.values()) <= 1.02 * count * 4 * math.prod(shape) + 2**23


def test_tensors_that_share_a_block_do_not_overlap(cuda):
    tensors = [allocate(3, size).fill_(size) for size in range(1, 50)]
    assert len(cuda.ranges) == 1
    assert all((tensor == tensor.shape[1]).all() for tensor in tensors)


@pytest.mark.parametrize("size", [10, 10**6])
def test_memory_is_unpinned_with_its_last_view_once_copies_are_done(cuda, size):
    view = allocate(size)[3:]
    assert view.is_pinned()
    del view
    assert (cuda.ranges, cuda.calls) == ({}, ["wait", "unpin"])


def test_a_forked_child_leaves_cuda_alone(cuda):
    tensors = [allocate(10**6)]

    def drop():
        tensors.clear()
        assert not cuda.calls

    child = multiprocessing.get_context("fork").Process(target=drop)
    child.start()
    child.join(60)
    assert child.exitcode == 0
    tensors.clear()


def test_memory_that_cannot_be_pinned_is_a_clear_error(cuda):
    cuda.error = 2
    with pytest.raises(ds.StepError, match=r"cannot pin 4,000,000 bytes.*state_bits"):
        allocate(10**6)
    assert not cuda.calls
