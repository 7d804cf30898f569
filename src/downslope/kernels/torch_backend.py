"""Runs a program with torch operations, on any device, in pages of bounded size."""

import operator
from collections.abc import Callable, Iterator, Mapping
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from downslope.kernels.graph import BLOCK, BLOCK_REDUCTIONS, Level, Node, Program
from downslope.kernels.launch import Column, Extent, PerTensor

PAGE = 2**20
"""Elements worked on at a time. This bounds the temporaries, and the state in transit."""

DTYPES = {
    "f16": torch.float16,
    "f32": torch.float32,
    "f64": torch.float64,
    "i8": torch.int8,
    "u8": torch.uint8,
    "i16": torch.int16,
    "i32": torch.int32,
}

_OPS: dict[str, Callable[..., Tensor]] = {
    "add": operator.add,
    "sub": operator.sub,
    "mul": operator.mul,
    "div": operator.truediv,
    "abs": torch.abs,
    "sqrt": torch.sqrt,
    "max": torch.maximum,
    "min": torch.minimum,
    "lt": operator.lt,
    "le": operator.le,
    "eq": operator.eq,
    "and": operator.and_,
    "or": operator.or_,
    "xor": operator.xor,
    "shl": operator.lshift,
    "shr": lambda x, count: (x >> count) & ~(-1 << (32 - count)),
    "where": torch.where,
}


class _Page(NamedTuple):
    """A rectangle of a tensor of `shape`: whole rows, or whole blocks of one row."""

    shape: tuple[int, int]
    rows: slice
    columns: slice

    def of(self, tensor: Tensor, dtype: str, level: Level) -> Tensor:
        real = torch.view_as_real(tensor.detach()) if tensor.is_complex() else tensor.detach()
        table = real.as_strided((real.numel(),), (1,)).view(DTYPES[dtype]).view(self.shape[0], -1)
        if level is Level.BLOCK:
            return table[self.rows, self.columns.start // BLOCK : -(-self.columns.stop // BLOCK)]
        return table[self.rows, self.columns]

    def positions(self, device: torch.device) -> Tensor:
        rows = torch.arange(self.rows.start, self.rows.stop, device=device)
        columns = torch.arange(self.columns.start, self.columns.stop, device=device)
        return (rows[:, None] * self.shape[1] + columns).to(torch.int32)


def _pages(rows: int, columns: int) -> Iterator[_Page]:
    if not rows * columns:
        return
    height = max(1, PAGE // columns)
    for top in range(0, rows, height):
        for left in range(0, columns, PAGE):
            bottom, right = min(rows, top + height), min(columns, left + PAGE)
            yield _Page((rows, columns), slice(top, bottom), slice(left, right))


def _reduce_blocks(op: str, x: Tensor) -> Tensor:
    padding = x[:, -1:].expand(-1, -x.shape[1] % BLOCK)
    blocks = torch.cat([x, padding], 1).view(x.shape[0], -1, BLOCK)
    return blocks.amax(2) if op == "block_max" else blocks.amin(2)


def fetch(page: Tensor, device: torch.device) -> Tensor:
    """Bring a page to the device that computes. Paged state comes from host memory."""
    return page.to(device, non_blocking=True)


class TorchKernel:
    """A program as a sequence of torch operations."""

    def __init__(self, program: Program, device: torch.device) -> None:
        self._program = program
        self._device = device
        self._blocked = program.blocked
        self._dtypes = {**DTYPES, "bool": torch.bool}
        if device.type == "mps":  # It has no float64.
            self._dtypes["f64"] = torch.float32
        self._varying = {i: n for i, n in program.nodes.items() if n.level is not Level.TENSOR}
        results = {*program.stores.values(), *(index for _, index in program.reductions.values())}
        last_use = {arg: i for i, node in self._varying.items() for arg in node.args}
        self._handed_over = [i for i in {*last_use, *results} if i not in self._varying]
        self._dead_after = {
            i: {arg for arg in node.args if last_use[arg] == i} - results
            for i, node in self._varying.items()
        }

    def __call__(
        self,
        extent: Extent,
        columns: Mapping[str, Column],
        arguments: Mapping[str, float | PerTensor],
    ) -> dict[str, PerTensor]:
        count = len(extent.sizes)
        uniform = self._uniform(arguments, count)
        totals = {
            name: torch.zeros(count, dtype=self._dtypes["f64"], device=self._device)
            for name in self._program.reductions
        }
        for which, (rows, width) in enumerate(extent.sizes):
            for page in _pages(rows, width) if self._blocked else _pages(1, rows * width):
                views = {
                    name: page.of(columns[name].tensors[which], *buffer)
                    for name, buffer in self._program.buffers.items()
                }
                values = self._evaluate(page, views, {i: x[which] for i, x in uniform.items()})
                for name, (kind, index) in self._program.reductions.items():
                    total, x = totals[name][which], values[index]
                    total.copy_(total + x.sum() if kind == "sum" else total.maximum(x.max()))
                for name, index in self._program.stores.items():
                    views[name].copy_(values[index])
        return {name: total.cpu().double().numpy() for name, total in totals.items()}

    def _uniform(self, arguments: Mapping[str, float | PerTensor], count: int) -> dict[int, Tensor]:
        """The per-tensor values that elements meet, worked out on the host for all tensors."""
        values: dict[int, Tensor] = {}
        for index, node in self._program.nodes.items():
            if node.op in ("argument", "constant"):
                number = arguments[node.attr] if node.op == "argument" else float(node.attr)
                values[index] = torch.from_numpy(np.full(count, number, float)).to(
                    DTYPES[node.dtype]
                )
            elif node.level is Level.TENSOR:
                values[index] = _compute(node, [values[arg] for arg in node.args], DTYPES)
        return {
            i: values[i].to(self._dtypes[self._program.nodes[i].dtype]).to(self._device)
            for i in self._handed_over
        }

    def _evaluate(
        self, page: _Page, views: Mapping[str, Tensor], values: dict[int, Tensor]
    ) -> dict[int, Tensor]:
        width = page.columns.stop - page.columns.start
        for index, node in self._varying.items():
            args = [
                values[arg].repeat_interleave(BLOCK, 1)[:, :width]
                if self._program.nodes[arg].level is Level.BLOCK and node.level is Level.ELEMENT
                else values[arg]
                for arg in node.args
            ]
            if node.op == "load":
                # A buffer that is also written is copied: another store may need its old values.
                values[index] = fetch(views[node.attr], self._device).to(
                    self._dtypes[node.dtype], copy=node.attr in self._program.stores
                )
            elif node.op == "position":
                values[index] = page.positions(self._device)
            else:
                values[index] = _compute(node, args, self._dtypes)
            for dead in self._dead_after[index]:
                del values[dead]
        return values


def _compute(node: Node, args: list[Tensor], dtypes: Mapping[str, torch.dtype]) -> Tensor:
    if node.op == "cast":
        return args[0].to(dtypes[node.dtype])
    if node.op == "bitcast":
        return args[0].view(dtypes[node.dtype])
    if node.op == "round_f16":
        return args[0].half().float()
    if node.op in BLOCK_REDUCTIONS:
        return _reduce_blocks(node.op, args[0])
    return _OPS[node.op](*args)
