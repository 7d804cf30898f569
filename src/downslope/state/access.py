"""Reads and writes stored values as floats, outside a step, through the kernels' own codecs."""

from collections.abc import Mapping
from functools import cache

import torch
from torch import Tensor

from downslope.backends import transfers
from downslope.backends.launch import Column, Extent
from downslope.backends.torch_backend import TorchKernel
from downslope.ir.graph import Graph, Program
from downslope.state.codecs.base import Codec, Shape, rows_and_columns

_FLOATS = "as floats"


@cache
def _program(codec: Codec, key: str, writes: bool) -> Program:
    graph = Graph()
    if writes:  # Noise that is always one half rounds to nearest.
        codec.store(graph, key, graph.load(_FLOATS, "f32"), lambda: graph.constant(0x8000, "i32"))
    else:
        graph.store(_FLOATS, "f32", codec.load(graph, key))
    return graph.finish()


def _run(program: Program, buffers: Mapping[str, Tensor], floats: Tensor) -> None:
    tensors = {**buffers, _FLOATS: floats}
    columns = {name: Column.of([tensors[name]]) for name in program.buffers}
    device = floats.device
    TorchKernel(program, device)(Extent([rows_and_columns(floats.shape)]), columns, {})
    if any(transfers.is_remote(tensors[name], device) for name in program.stores):
        transfers.finish(device)


def decode(
    codec: Codec, key: str, buffers: Mapping[str, Tensor], shape: Shape, device: torch.device
) -> Tensor:
    """The float32 values that a codec keeps in `buffers`."""
    floats = torch.empty(shape, dtype=torch.float32, device=device)
    stored = {it.key: buffers[it.key].contiguous() for it in codec.reads(key)}
    _run(_program(codec, key, False), stored, floats)
    return floats


def encode(codec: Codec, key: str, buffers: Mapping[str, Tensor], values: Tensor) -> None:
    """Write values into contiguous `buffers`."""
    _run(_program(codec, key, True), buffers, values.detach().resolve_neg().float().contiguous())
