"""`gradients: compress`: each gradient is added to an 8-bit sum as it arrives."""

import copy
import math
import zlib
from collections.abc import Callable, Iterator
from functools import cache
from typing import Any

import torch
from torch import Tensor

from downslope.backends.launch import Column, Extent
from downslope.backends.selection import Backends
from downslope.config.groups import GroupConfig, step_count
from downslope.distributed.sharding import local_gradient
from downslope.gradients.base import HookedMode
from downslope.gradients.buckets import GradientBucket
from downslope.gradients.stand_in import Contents, InDDP, contents_of, put_stand_in
from downslope.interrupts import Uninterrupted
from downslope.ir.graph import Graph, Program
from downslope.state.codecs.half import float_codec
from downslope.state.codecs.noise import FIRST, SEED, TICK, draws
from downslope.state.codecs.quantized import GradientQuantizer
from downslope.state.tensors import as_real

CODEC = GradientQuantizer()


def is_compressed(param: Tensor, config: GroupConfig) -> bool:
    """Whether the parameter is large, and its gradient can be decoded, used and freed in one go."""
    is_large = param.numel() >= max(1, config.options.min_quantized_size)
    return is_large and not config.holds_gradients


def sum_bytes(count: int) -> int:
    """What the sum of so many real values takes."""
    return sum(math.prod(it.shape((1, count))) * it.dtype.itemsize for it in CODEC.buffers("sum"))


def decoded_dtype(dtype: torch.dtype) -> torch.dtype:
    """A sum may pass float16's range where GradScaler has seen no part do so."""
    return torch.float32 if dtype == torch.float16 else dtype


def _blank(param: Tensor) -> Tensor:
    """A tensor like the parameter's decoded sum, without its values."""
    held = local_gradient(param, param.grad)
    return torch.empty(held.shape, dtype=decoded_dtype(held.dtype), device=held.device)


@cache
def sum_program(dtype: torch.dtype, reads_sum: bool, adds: bool) -> Program:
    """Adds `g` to the sum, or writes the sum to `g`."""
    graph, plain = Graph(), float_codec(dtype)
    terms = [CODEC.load(graph, "sum") * graph.argument("factor")] if reads_sum else []
    terms += [plain.load(graph, "g").to("f32")] if adds else []
    total, noise = sum(terms[1:], terms[0]), draws(graph).__next__
    if adds:
        CODEC.store(graph, "sum", total, noise)
    else:
        plain.store(graph, "g", total.to("f64" if dtype == torch.float64 else "f32"), noise)
    return graph.finish()


class CompressedSum(Contents):
    """One parameter's gradients since `zero_grad`, as a single row of blocks."""

    mode, is_sum = "compress", True

    def __init__(self, first: Tensor, backends: Backends, seed: int) -> None:
        self._shape, self._device, self._backends = first.shape, first.device, backends
        self._dtype = decoded_dtype(first.dtype)
        row = 1, first.numel() * (1 + first.is_complex())
        self._extent, self.seed, self._count, self._factor = Extent([row]), seed, 0, 1.0
        self._buffers = {
            it.key: torch.empty(it.shape(row), dtype=it.dtype, device=first.device)
            for it in CODEC.buffers("sum")
        }
        self.add_(first)

    def _launch(self, grad: Tensor, *, adds: bool) -> None:
        program = sum_program(grad.dtype, self._count > 0, adds)
        columns = {key: Column.of([x]) for key, x in (self._buffers | {"g": grad}).items()}
        arguments = {"factor": self._factor, SEED: self.seed, TICK: self._count, FIRST: 0}
        self._backends.kernel(program, self._device)(self._extent, columns, arguments)

    def add_(self, other: Tensor) -> None:
        if other._is_zerotensor():
            return
        dense = other if other.layout is torch.strided else other.to_dense()
        grad = as_real(dense.expand(self._shape).to(self._device).resolve_neg()).contiguous()
        with Uninterrupted():
            self._launch(grad, adds=True)
            self._count, self._factor = self._count + 1, 1.0

    def read(self) -> Tensor:
        grad = torch.empty(self._shape, dtype=self._dtype, device=self._device)
        if not self._count:
            return grad.zero_()
        self._launch(as_real(grad), adds=False)
        return grad

    def to(self, device: torch.device, dtype: torch.dtype) -> Contents:
        moved = copy.copy(self)
        moved._device, moved._dtype = device, decoded_dtype(dtype)
        moved._buffers = {key: x.to(device, copy=True) for key, x in self._buffers.items()}
        return moved

    def scale_(self, operation: Callable[..., Any], number: float) -> None:
        factor = torch.tensor(self._factor, dtype=torch.float64, device="cpu")
        self._factor = float(operation(factor, number))

    def zero_(self) -> None:
        self._count = 0

    def unscale(self, found_inf: Tensor, inv_scale: Tensor) -> None:
        if self._count and self._extent.counts.any():
            found_inf.masked_fill_(CODEC.any_not_finite(self._buffers, "sum"), 1)
        self._factor *= float(inv_scale)


class Compress(HookedMode):
    """The sum stands in `.grad`, so whatever clears that clears the sum.

    Small and sparse gradients stay as they are.
    """

    name = "compress"

    def _describe(self) -> str:
        return "They are summed in 8 bits, except for small and sparse ones."

    def _on_gradient(self, param: Tensor) -> None:
        at, _ = self.places[id(param)]
        config = self.engine.configs_at_hand(self.groups)[min(at, len(self.groups) - 1)]
        assert param.grad is not None
        if param.grad.layout is not torch.strided:
            return
        if not is_compressed(param, config):
            return
        grad = local_gradient(param, param.grad)
        contents: Contents = CompressedSum(grad, self.engine.backends, self._seed(param))
        if id(param) in self.in_ddp():
            contents = InDDP(self.name, contents)
        put_stand_in(param, grad, contents)

    def _seed(self, param: Tensor) -> int:
        """The noise is the same on every replica, and after a resume."""
        count = step_count(self.state.get(param, {}))
        return zlib.crc32(repr(("gradient", *self.places[id(param)], count)).encode()) % 2**31

    def _renew_seeds(self) -> None:
        """A sum outlives its step where `zero_grad` has `set_to_none=False`."""
        for param in self.params():
            if isinstance(it := contents_of(param), CompressedSum) and id(param) in self.places:
                it.seed = self._seed(param)

    def restart(self) -> None:
        self._renew_seeds()

    def _buckets(
        self, params: list[Tensor], *, decodes: bool = True
    ) -> Iterator[tuple[list[Tensor], list[Tensor]]]:
        """The ordinary gradients, and then the sums: decoded, or else tensors of that form."""
        sums = [(param, contents_of(param)) for param in params]
        if whole := [param for param, it in sums if it is None]:
            yield whole, [param.grad for param in whole]  # type: ignore[misc]
        bucket = GradientBucket(params)
        for param, contents in sums:
            if contents and bucket.add(param, contents.read() if decodes else _blank(param)):
                yield bucket.take()
        yield bucket.take()

    def _update(self, params: list[Tensor], loss_scale: float) -> None:
        params = [param for param in params if param.grad is not None]
        sums = list(filter(contents_of, params))
        agreement = self.engine.agree(self.groups, self.state, params, sums)
        if not (agreement.facts.in_parts if agreement else sums):
            self.engine.step_all(self.groups, self.state, loss_scale, agreement)
            return
        step = self.engine.begin(self.groups, self.state, loss_scale, agreement=agreement)
        for bucket in self._buckets(params, decodes=step.needs_all_gradients):
            (step.measure if step.needs_all_gradients else step.check)(*bucket)
            del bucket
        with Uninterrupted():
            for bucket in self._buckets(params):
                step.apply(*bucket)
                del bucket
            step.end()
            self._renew_seeds()
