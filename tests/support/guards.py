"""Tensors with guard bytes on both sides, and memory that nothing may write to any more."""

import ctypes
import mmap
from collections import deque

import torch
from torch.overrides import TorchFunctionMode

_WIDTH, _PATTERN = 64, 0xA5


class Guards(TorchFunctionMode):
    """While it is active, the library's own allocations are guarded too."""

    def __init__(self):
        self._fences, self._retired = [], deque(maxlen=40)

    def empty(self, shape, strides, dtype, shift=0):
        """`shift` moves it by so many elements from an aligned address."""
        reach = 1 + sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True))
        start, size = _WIDTH + shift * dtype.itemsize, reach * dtype.itemsize * (0 not in shape)
        memory = torch.full((start + size + _WIDTH,), _PATTERN, dtype=torch.uint8)
        self._fences += memory[:start], memory[start + size :]
        return torch.empty(0, dtype=dtype).set_(
            memory.untyped_storage(), start // dtype.itemsize, shape, strides
        )

    def copy(self, values, layout="plain"):
        """`layout` is plain, shifted, reversed (in the order of its dimensions) or spaced."""
        shape = values.shape
        strides = torch.empty(shape).stride()
        if layout == "reversed":
            strides = torch.empty(shape[::-1]).stride()[::-1]
        strides = [stride * (1 + (layout == "spaced")) for stride in strides]
        return self.empty(shape, strides, values.dtype, layout == "shifted").copy_(values.detach())

    def retire(self, tensor):
        """Keep a replaced tensor's memory, to see a write through a stale address."""
        self._retired.append((tensor.detach(), tensor.detach().clone()))

    def check(self):
        assert not self._fences or (torch.cat(self._fences) == _PATTERN).all(), "a guard is hit"
        for tensor, values in self._retired:
            is_same = torch.equal(tensor, values) or ((tensor == values) | (values != values)).all()
            assert is_same, "replaced memory is written"

    def __torch_function__(self, function, types, args=(), kwargs=None):
        result = function(*args, **kwargs or {})
        if function in (torch.empty, torch.empty_like, torch.empty_strided) and result.is_cpu:
            return self.empty(result.shape, result.stride(), result.dtype)
        return result


def before_a_closed_page(values):
    """A copy that ends where the process's readable memory does."""
    size = -(-values.nbytes // mmap.PAGESIZE) * mmap.PAGESIZE
    memory = torch.frombuffer(mmap.mmap(-1, size + mmap.PAGESIZE), dtype=torch.uint8)
    page = ctypes.c_void_p(memory.data_ptr() + size)
    assert ctypes.CDLL(None).mprotect(page, ctypes.c_size_t(mmap.PAGESIZE), 0) == 0
    return memory[size - values.nbytes : size].view(values.dtype).view(values.shape).copy_(values)
