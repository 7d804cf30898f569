"""Runs a program with torch operations, on any device, in pages of bounded size."""

import operator
from collections.abc import Callable, Mapping

import numpy as np
import torch
from torch import Tensor

from downslope.backends import transfers
from downslope.backends.launch import DTYPES, Column, Extent, PerTensor
from downslope.backends.torch_matrices import MatrixSums, spread
from downslope.backends.torch_pages import AXES, Box, Page, Pages, has_matrices
from downslope.ir.graph import BLOCK, BLOCK_REDUCTIONS, Level, Node, Program

PAGE = 2**20
"""Elements worked on at a time on the CPU. This bounds the temporaries."""
DEVICE_PAGE = 2**24
"""The same elsewhere, where launching an operation takes longer than running it on a `PAGE`.
It also bounds the paged state in transit."""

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


def check_not_indexed(program: Program) -> None:
    """Refuse what only the CPU kernels can run."""
    if program.indexed:
        names = ", ".join(map(repr, sorted(program.indexed)))
        raise NotImplementedError(f"only the 'cpu' back end can index the rows of {names}")


def unpack(pairs: Tensor) -> Tensor:
    """The 4-bit elements of these bytes."""
    return torch.stack([pairs & 15, pairs >> 4], -1).flatten(-2)


def _pack(elements: Tensor) -> Tensor:
    return (elements[..., ::2] & 15) | (elements[..., 1::2] << 4)


def _reduce_blocks(op: str, x: Tensor) -> Tensor:
    if missing := -x.shape[2] % BLOCK:
        x = torch.cat([x, x[..., -1:].expand(-1, -1, missing)], 2)
    blocks = x.reshape(*x.shape[:2], -1, BLOCK)
    return blocks.amax(3) if op == "block_max" else blocks.amin(3)


class TorchKernel:
    """A program as a sequence of torch operations, on values of shape (tensors, rows, columns)."""

    def __init__(self, program: Program, device: torch.device) -> None:
        check_not_indexed(program)
        self._program = program
        self._device = device
        self._has_matrices = has_matrices(program)
        self._dtypes = {**DTYPES, "bool": torch.bool, "f64": transfers.widest_float(device)}
        self._varying = {i: n for i, n in program.nodes.items() if n.level is not Level.TENSOR}
        results = {*program.stores.values(), *(index for _, index in program.reductions.values())}
        results.update(program.sums.values())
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
            limit = PAGE if self._device.type == "cpu" else DEVICE_PAGE
            extent.memo[self] = Pages(extent, program, limit, self._device)
        pages: Pages = extent.memo[self]
        uniform = self._uniform(arguments, pages)
        totals = {
            name: torch.zeros(count, dtype=self._dtypes["f64"], device=self._device)
            for name in program.reductions
        }
        sums = {
            name: MatrixSums(program.buffers[name].level, self._device) for name in program.sums
        }
        for name, each in sums.items():
            for at in np.flatnonzero(extent.counts == 0).tolist():
                each.clear(columns[name].tensors[at])
        for page in pages:
            members = pages.order[page.places]
            boxes = list(page.boxes(pages.limit)) if self._has_matrices else []
            views = {
                name: [
                    tensor if buffer.level in AXES else page.of(tensor, buffer)
                    for tensor in map(columns[name].tensors.__getitem__, members)
                ]
                for name, buffer in program.buffers.items()
            }
            values = {index: x[page.places] for index, x in uniform.items()}
            self._evaluate(page, boxes, views, values)
            for name, (kind, index) in program.reductions.items():
                total, x = totals[name][page.places], self._terms(page, values, index)
                total.copy_(total + x.sum(1) if kind == "sum" else total.maximum(x.amax(1)))
            for name, index in program.sums.items():
                for box in boxes:
                    sums[name].add(views[name], box, page.matrix, self._terms(page, values, index))
            for name, index in program.stores.items():
                dtype = program.buffers[name].dtype
                stacked = values[index].to(DTYPES[dtype])
                if dtype == "u4":
                    stacked = _pack(stacked.expand(len(members), *page.size))
                self._store(views[name], stacked)
        return {name: pages.unsort(total) for name, total in totals.items()}

    def _store(self, targets: list[Tensor], stacked: Tensor) -> None:
        stacked = stacked.view(targets[0].dtype).expand(len(targets), *targets[0].shape)
        transfers.copy_all(targets, stacked.unbind(), self._device)

    def _by_element(self, page: Page, values: Mapping[int, Tensor], index: int) -> Tensor:
        if self._program.nodes[index].level is Level.BLOCK:
            return values[index].repeat_interleave(BLOCK, 2)[..., : page.size[1]]
        return values[index]

    def _terms(self, page: Page, values: Mapping[int, Tensor], index: int) -> Tensor:
        """A value for each element, in one row for each tensor."""
        depth = page.places.stop - page.places.start
        return self._by_element(page, values, index).expand(depth, *page.size).flatten(1)

    def _uniform(
        self, arguments: Mapping[str, float | PerTensor], pages: Pages
    ) -> dict[int, Tensor]:
        """The per-tensor values that elements meet, worked out on the host where they can be."""
        nodes, count = self._program.nodes, len(pages.order)
        values: dict[int, Tensor] = {}
        late: list[int] = []
        for index, node in nodes.items():
            number = arguments[node.attr] if node.op == "argument" else None
            if isinstance(number, Tensor) or any(arg in late for arg in node.args):
                late += [index] * (node.level is Level.TENSOR)
            elif node.op in ("argument", "constant"):
                numbers = np.full(count, float(node.attr) if number is None else number, float)
                values[index] = torch.from_numpy(numbers[pages.order]).to(DTYPES[node.dtype])
            elif node.level is Level.TENSOR:
                values[index] = _compute(node, [values[arg] for arg in node.args], DTYPES)
        needed = {*self._handed_over, *(arg for index in late for arg in nodes[index].args)}
        by_dtype: dict[str, list[int]] = {}
        for index in needed.difference(late):
            by_dtype.setdefault(nodes[index].dtype, []).append(index)
        for dtype, indices in by_dtype.items():
            table = torch.stack([values[index] for index in indices]).to(self._dtypes[dtype])
            values.update(zip(indices, transfers.upload(table, self._device), strict=True))
        for index in late:
            node = nodes[index]
            if isinstance(given := arguments.get(node.attr), Tensor):
                given = transfers.upload(given.to(self._dtypes["f64"]), self._device)
                values[index] = pages.sort(given.expand(count))
            else:
                values[index] = _compute(node, [values[arg] for arg in node.args], self._dtypes)
        return {index: values[index].view(-1, 1, 1) for index in self._handed_over}

    def _evaluate(
        self,
        page: Page,
        boxes: list[Box],
        views: Mapping[str, list[Tensor]],
        values: dict[int, Tensor],
    ) -> None:
        """Add the page's results to `values`."""
        program = self._program
        for index, node in self._varying.items():
            args = [
                self._by_element(page, values, arg) if node.level is Level.ELEMENT else values[arg]
                for arg in node.args
            ]
            if node.op == "load":
                if (level := program.buffers[node.attr].level) in AXES:
                    stacked = spread(views[node.attr], level, boxes, self._device)
                    stacked = stacked.unflatten(1, page.size)
                else:
                    stacked = transfers.stack(views[node.attr], self._device)
                # A buffer that is also written is copied: another store may need its old values.
                copy = node.attr in program.stores and len(stacked) == 1
                stacked = stacked.view(DTYPES[program.buffers[node.attr].dtype])
                if program.buffers[node.attr].dtype == "u4":
                    stacked = unpack(stacked)
                values[index] = stacked.to(self._dtypes[node.dtype], copy=copy)
            elif node.op == "position":
                values[index] = page.positions(self._device)
            else:
                values[index] = _compute(node, args, self._dtypes)
            for dead in self._dead_after[index]:
                del values[dead]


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
