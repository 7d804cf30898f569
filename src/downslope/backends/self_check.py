"""Checks a kernel against the torch back end on the CPU, before it may touch real weights."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from downslope.backends import transfers
from downslope.backends.launch import DTYPES, Column, Extent, Kernel, PerTensor
from downslope.backends.torch_backend import TorchKernel
from downslope.ir.graph import BLOCK, Buffer, Level, Program

_SIZES = (6, 696), (2, 37), (0, 8), (1, 40)
"""Several chunks with part of a block in each row; odd rows; nothing; one at an odd address."""
_MARGIN = 16
"""Elements on both sides of each tensor, which must stay as they are."""
_CPU = torch.device("cpu")


class Disagreement(RuntimeError):
    """A kernel gave a wrong result on the sample."""


def _spans(level: Level) -> list[slice]:
    spans, end = [], 0
    for at, (rows, columns) in enumerate(_SIZES):
        start = end + -end % 16 + _MARGIN + (at == len(_SIZES) - 1)
        end = start + rows * (-(-columns // BLOCK) if level is Level.BLOCK else columns)
        spans.append(slice(start, end))
    return spans


def _memory(name: str, buffer: Buffer, random: np.random.Generator) -> Tensor:
    """Values that keep every rule finite: only gradients are negative, and codes start at zero."""
    size = _spans(buffer.level)[-1].stop + _MARGIN
    values = random.uniform(0.25, 0.5, size)
    if name == "g":  # Large enough for a limit to act on some.
        values *= random.choice([-8, -1, 1, 8], size)
    if buffer.dtype == "i16":
        return torch.from_numpy(values).bfloat16().view(torch.int16)
    memory = torch.from_numpy(values * (1 if buffer.dtype[0] == "f" else 200))
    for span in _spans(buffer.level) if buffer.dtype[0] != "f" else ():
        memory[span] = 0
    return memory.to(DTYPES[buffer.dtype])


def _argument(program: Program, name: str, random: np.random.Generator) -> Any:
    """A value for each tensor. Integers, such as seeds, are large, and a gate is shut for one."""
    (index,) = (i for i, n in program.nodes.items() if (n.op, n.attr) == ("argument", name))
    users = [node for node in program.nodes.values() if index in node.args]
    if all(node.dtype == "i32" for node in users):
        return random.integers(2**30, 2**31, len(_SIZES)).astype(float)
    if all(node.dtype == "bool" for node in users):
        return np.arange(1, len(_SIZES) + 1) % 2.0
    return random.uniform(0.5, 0.9, len(_SIZES))


def _run(
    kernel: Kernel,
    program: Program,
    memory: dict[str, Tensor],
    arguments: dict[str, float | PerTensor],
) -> dict[str, PerTensor]:
    columns = {
        name: Column.of([memory[name][span] for span in _spans(buffer.level)])
        for name, buffer in program.buffers.items()
    }
    return kernel(Extent(_SIZES), columns, arguments)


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
    random, reference = np.random.default_rng(0), TorchKernel(program, _CPU)
    expected = {name: _memory(name, buffer, random) for name, buffer in program.buffers.items()}
    arguments = {name: _argument(program, name, random) for name in program.arguments}
    for name in program.arguments[::2]:  # These are one number for all tensors.
        arguments[name] = arguments[name][0] if arguments[name].all() else arguments[name]
    if program.blocked:  # This fills the codes.
        _run(reference, program, expected, arguments)
    memory = {name: values.to(device, copy=True) for name, values in expected.items()}
    totals, expected_totals = (
        transfers.fetch(list(_run(runner, program, its_memory, arguments).values()))
        for runner, its_memory in ((kernel, memory), (reference, expected))
    )
    for name, values in memory.items():
        if not _agree(values.cpu(), expected[name]):
            raise Disagreement(f"its {name!r} differs from the torch back end's on a sample")
    if not np.allclose(totals, expected_totals, rtol=1e-6, atol=1e-6, equal_nan=True):
        raise Disagreement("its sums differ from the torch back end's on a sample")
