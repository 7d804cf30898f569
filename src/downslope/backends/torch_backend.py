"""Runs a program with torch operations, on any device, in pages of bounded size.

A large tensor is cut into pages. Small ones of one size are stacked into a page, so that each
operation serves them all, and `foreach` copies write them back.
"""

import operator
from collections.abc import Callable, Iterator, Mapping
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from downslope.backends import transfers
from downslope.backends.launch import DTYPES, Column, Extent, PerTensor, flat
from downslope.ir.graph import BLOCK, BLOCK_REDUCTIONS, Level, Node, Program

PAGE = 2**20
"""Elements worked on at a time. This bounds the temporaries, and the state in transit."""

_OPS: dict[str, Callable[..., Tensor]] = {
    "add": operator.add,
    "sub": operator.sub,
    "mul": operator.mul,
    "div": operator.truediv,
    "abs": torch.abs,
    # On the CPU, torch's float32 root can be wrong in its last bit.
    "sqrt": lambda x: x.double().sqrt().to(x.dtype) if x.is_cpu else x.sqrt(),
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
    """The same rectangle of some tensors of `shape`: whole rows, or whole blocks of one row."""

    places: slice
    """Of the tensors, once they are sorted by shape."""
    shape: tuple[int, int]
    rows: slice
    columns: slice

    @property
    def size(self) -> tuple[int, int]:
        return self.rows.stop - self.rows.start, self.columns.stop - self.columns.start

    def of(self, tensor: Tensor, level: Level) -> Tensor:
        table = flat(tensor).view(self.shape[0], -1)
        if level is Level.BLOCK:
            return table[self.rows, self.columns.start // BLOCK : -(-self.columns.stop // BLOCK)]
        return table[self.rows, self.columns]

    def positions(self, device: torch.device) -> Tensor:
        rows = torch.arange(self.rows.start, self.rows.stop, device=device)
        columns = torch.arange(self.columns.start, self.columns.stop, device=device)
        return (rows[:, None] * self.shape[1] + columns).to(torch.int32)[None]


class _Pages:
    """The pages of an extent, and the order of its tensors in them."""

    def __init__(self, extent: Extent, blocked: bool, device: torch.device) -> None:
        alike: dict[tuple[int, int], list[int]] = {}
        for at, (rows, columns) in enumerate(extent.sizes.tolist()):
            alike.setdefault((rows, columns) if blocked else (1, rows * columns), []).append(at)
        self._counts = {shape: len(members) for shape, members in alike.items()}
        self.order = [at for members in alike.values() for at in members]
        self.sort = transfers.upload(np.array(self.order), device)
        self.unsort = transfers.upload(np.argsort(self.order), device)

    def __iter__(self) -> Iterator[_Page]:
        end = 0
        for (rows, columns), count in self._counts.items():
            start, end = end, end + count
            if not rows * columns:
                continue
            depth, height = max(1, PAGE // (rows * columns)), max(1, PAGE // columns)
            for first in range(start, end, depth):
                for top in range(0, rows, height):
                    for left in range(0, columns, PAGE):
                        yield _Page(
                            slice(first, min(end, first + depth)),
                            (rows, columns),
                            slice(top, min(rows, top + height)),
                            slice(left, min(columns, left + PAGE)),
                        )


def _reduce_blocks(op: str, x: Tensor) -> Tensor:
    padding = x[..., -1:].expand(-1, -1, -x.shape[2] % BLOCK)
    blocks = torch.cat([x, padding], 2).view(*x.shape[:2], -1, BLOCK)
    return blocks.amax(3) if op == "block_max" else blocks.amin(3)


class TorchKernel:
    """A program as a sequence of torch operations, on values of shape (tensors, rows, columns)."""

    def __init__(self, program: Program, device: torch.device) -> None:
        self._program = program
        self._device = device
        self._blocked = program.blocked
        self._dtypes = {**DTYPES, "bool": torch.bool, "f64": transfers.widest_float(device)}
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
        program, count = self._program, len(extent.sizes)
        if self not in extent.memo:
            extent.memo[self] = _Pages(extent, self._blocked, self._device)
        pages: _Pages = extent.memo[self]
        uniform = self._uniform(arguments, count, pages.sort)
        totals = {
            name: torch.zeros(count, dtype=self._dtypes["f64"], device=self._device)
            for name in program.reductions
        }
        for page in pages:
            members = pages.order[page.places]
            views = {
                name: [page.of(columns[name].tensors[at], buffer.level) for at in members]
                for name, buffer in program.buffers.items()
            }
            values = self._evaluate(page, views, {i: x[page.places] for i, x in uniform.items()})
            for name, (kind, index) in program.reductions.items():
                total = totals[name][page.places]
                x = values[index].expand(len(members), *page.size).flatten(1)
                total.copy_(total + x.sum(1) if kind == "sum" else total.maximum(x.amax(1)))
            for name, index in program.stores.items():
                targets = views[name]
                stored = values[index].to(DTYPES[program.buffers[name].dtype])
                stored = stored.view(targets[0].dtype).expand(len(targets), *targets[0].shape)
                transfers.copy_all(targets, stored.unbind(), self._device)
        return {name: total[pages.unsort] for name, total in totals.items()}

    def _uniform(
        self, arguments: Mapping[str, float | PerTensor], count: int, order: Tensor
    ) -> dict[int, Tensor]:
        """The per-tensor values that elements meet, worked out on the host where they can be."""
        nodes = self._program.nodes
        values: dict[int, Tensor] = {}
        late: list[int] = []
        for index, node in nodes.items():
            number = arguments[node.attr] if node.op == "argument" else None
            if isinstance(number, Tensor) or any(arg in late for arg in node.args):
                late += [index] * (node.level is Level.TENSOR)
            elif node.op in ("argument", "constant"):
                numbers = np.full(count, float(node.attr) if number is None else number, float)
                values[index] = torch.from_numpy(numbers).to(DTYPES[node.dtype])
            elif node.level is Level.TENSOR:
                values[index] = _compute(node, [values[arg] for arg in node.args], DTYPES)
        needed = {*self._handed_over, *(arg for index in late for arg in nodes[index].args)}
        by_dtype: dict[str, list[int]] = {}
        for index in needed.difference(late):
            by_dtype.setdefault(nodes[index].dtype, []).append(index)
        for dtype, indices in by_dtype.items():
            table = torch.stack([values[index] for index in indices]).to(self._dtypes[dtype])
            values.update(
                zip(indices, transfers.upload(table, self._device)[:, order], strict=True)
            )
        for index in late:
            node = nodes[index]
            if isinstance(given := arguments.get(node.attr), Tensor):
                given = transfers.upload(given.to(self._dtypes["f64"]), self._device)
                values[index] = given.expand(count)[order]
            else:
                values[index] = _compute(node, [values[arg] for arg in node.args], self._dtypes)
        return {index: values[index].view(-1, 1, 1) for index in self._handed_over}

    def _evaluate(
        self, page: _Page, views: Mapping[str, list[Tensor]], values: dict[int, Tensor]
    ) -> dict[int, Tensor]:
        program = self._program
        for index, node in self._varying.items():
            args = [
                values[arg].repeat_interleave(BLOCK, 2)[..., : page.size[1]]
                if program.nodes[arg].level is Level.BLOCK and node.level is Level.ELEMENT
                else values[arg]
                for arg in node.args
            ]
            if node.op == "load":
                stacked = transfers.stack(views[node.attr], self._device)
                # A buffer that is also written is copied: another store may need its old values.
                copy = node.attr in program.stores and len(stacked) == 1
                stacked = stacked.view(DTYPES[program.buffers[node.attr].dtype])
                values[index] = stacked.to(self._dtypes[node.dtype], copy=copy)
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
