"""Checks a kernel against the torch back end on the CPU, before it may touch real weights."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from downslope.backends import transfers
from downslope.backends.launch import DTYPES, Column, Extent, Kernel, PerTensor
from downslope.backends.torch_backend import TorchKernel, unpack
from downslope.ir.graph import BLOCK, Buffer, Level, Program

_STACKS = (2, 87, 24), (1, 2, 37), (1, 0, 8), (10, 2, 2)
_SIZES = (6, 696), (2, 37), (0, 8), (1, 40)
"""Several chunks with part of a block in each row; odd rows; nothing; one at an odd address."""
_LONG = {Level.ROW: (1, 2, 2100), Level.COLUMN: (1, 2100, 2)}
"""Added for a program with such sums, which are then taken in segments."""
_MARGIN = 16
"""Elements on both sides of each tensor, which must stay as they are."""
_CPU = torch.device("cpu")


class Disagreement(RuntimeError):
    """A kernel gave a wrong result on the sample."""


class _Sample:
    """Small tensors for a program. Each buffer has them all in one piece of memory."""

    def __init__(self, program: Program) -> None:
        self._program, self._random = program, np.random.default_rng(0)
        long = [_LONG[level] for level in sorted({program.buffers[x].level for x in program.sums})]
        self._stacks: list[tuple[int, ...]] = [*long, *_STACKS]
        self._sizes = [*(stack[1:] for stack in long), *_SIZES]
        if any(buffer.dtype == "u4" for buffer in program.buffers.values()):
            self._stacks = [(*stack, width + width % 2) for *stack, width in self._stacks]
            self._sizes = [(rows, columns + columns % 2) for rows, columns in self._sizes]

    def _spans(self, buffer: Buffer) -> list[slice]:
        spans, end = [], 0
        for (rows, columns), (depth, height, width) in zip(self._sizes, self._stacks, strict=True):
            start = end + -end % 16 + _MARGIN + ((rows, columns) == _SIZES[-1])
            counts = {
                Level.ELEMENT: rows * columns // (2 if buffer.dtype == "u4" else 1),
                Level.BLOCK: rows * -(-columns // BLOCK),
                Level.ROW: depth * height,
                Level.COLUMN: depth * width,
            }
            end = start + counts[buffer.level]
            spans.append(slice(start, end))
        return spans

    def memory(self, name: str) -> Tensor:
        """Values that keep every rule finite: only gradients are negative, and codes are zero."""
        buffer = self._program.buffers[name]
        spans = self._spans(buffer)
        values = self._random.uniform(0.25, 0.5, spans[-1].stop + _MARGIN)
        if name == "g":  # Large enough for a limit to act on some.
            values *= self._random.choice([-8, -1, 1, 8], len(values))
        if buffer.dtype == "i16":
            return torch.from_numpy(values).bfloat16().view(torch.int16)
        memory = torch.from_numpy(values * (1 if buffer.dtype[0] == "f" else 200))
        for span in spans if buffer.dtype[0] != "f" else ():
            memory[span] = 0
        return memory.to(DTYPES[buffer.dtype])

    def argument(self, name: str) -> Any:
        """A value for each tensor. Integers, such as seeds, are large, and conditions vary."""
        nodes, count = self._program.nodes, len(self._sizes)
        (index,) = (at for at, node in nodes.items() if (node.op, node.attr) == ("argument", name))
        users = [node for node in nodes.values() if index in node.args]
        if all(node.dtype == "i32" for node in users):
            return self._random.integers(2**30, 2**31, count).astype(float)
        if all(node.dtype == "bool" for node in users):
            return np.arange(1, count + 1) % 2.0
        return self._random.uniform(0.5, 0.9, count)

    def run(
        self, kernel: Kernel, memory: dict[str, Tensor], arguments: dict[str, float | PerTensor]
    ) -> dict[str, PerTensor]:
        columns = {
            name: Column.of([memory[name][span] for span in self._spans(buffer)])
            for name, buffer in self._program.buffers.items()
        }
        extent = Extent(self._sizes, [stack[1:] for stack in self._stacks])
        return kernel(extent, columns, arguments)


def _agree(ours: Tensor, theirs: Tensor) -> bool:
    """A float64 root that differs in its last bit may tip the odd rounding to a narrow type."""
    if ours.dtype.itemsize <= 2 and (ours != theirs).double().mean() > 0.01:
        return False
    if ours.dtype == torch.int16:
        ours, theirs = ours.view(torch.bfloat16), theirs.view(torch.bfloat16)
    if not ours.is_floating_point():
        return ours.double().allclose(theirs.double(), rtol=1e-5, atol=1)
    tolerance = 64 * torch.finfo(ours.dtype).eps if ours.itemsize > 2 else 2**-7
    return ours.double().allclose(theirs.double(), tolerance, tolerance, equal_nan=True)


def check(kernel: Kernel, program: Program, device: torch.device) -> None:
    """Run the kernel on a sample, and raise unless it does what the torch back end does."""
    sample, reference = _Sample(program), TorchKernel(program, _CPU)
    expected = {name: sample.memory(name) for name in program.buffers}
    arguments = {name: sample.argument(name) for name in program.arguments}
    for name in program.arguments[::2]:  # These are one number for all tensors.
        arguments[name] = arguments[name][0] if arguments[name].all() else arguments[name]
    if program.blocked:  # This fills the codes.
        sample.run(reference, expected, arguments)
    memory = {name: values.to(device, copy=True) for name, values in expected.items()}
    totals, expected_totals = (
        transfers.fetch(list(sample.run(runner, its_memory, arguments).values()))
        for runner, its_memory in ((kernel, memory), (reference, expected))
    )
    for name, values in memory.items():
        both = values.cpu(), expected[name]
        if not _agree(*(map(unpack, both) if program.buffers[name].dtype == "u4" else both)):
            raise Disagreement(f"its {name!r} differs from the torch back end's on a sample")
    if not np.allclose(totals, expected_totals, rtol=1e-6, atol=1e-6, equal_nan=True):
        raise Disagreement("its sums differ from the torch back end's on a sample")
