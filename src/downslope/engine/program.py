"""Gathers what decides a pass's program."""

from dataclasses import dataclass
from typing import Any

import torch

from downslope.ir.graph import Graph, Value
from downslope.ir.tracing import Context, Transform
from downslope.state.codecs.base import FLOAT_NAMES, Codec, Noise, Plain
from downslope.state.codecs.half import float_codec
from downslope.state.codecs.noise import draws
from downslope.state.layout import Format


@dataclass(frozen=True)
class _EvalWeights:
    """Reads all that is kept of a weight, but writes only the parameter."""

    codec: Codec

    def load(self, graph: Graph, key: str) -> Value:
        return self.codec.load(graph, key)

    def store(self, graph: Graph, key: str, value: Value, noise: Noise) -> None:
        self.codec.param_only().store(graph, key, value, noise)


def context(
    kind: Format,
    gradient: torch.dtype,
    scratch: tuple[str, ...],
    every: int,
    for_show: bool,
    transforms: tuple[Transform, ...],
    returns_update: bool,
) -> Context:
    """The context of a pass over parameters of one format."""
    codecs: dict[str, Any] = {"p": _EvalWeights(kind.weight) if for_show else kind.weight}
    codecs |= {key: codec for key, slot, codec in kind.slots if slot.every == every}
    if every == 1:
        codecs |= dict.fromkeys(scratch, Plain(kind.compute))
    resolution = max((codec.resolution for _, _, codec in kind.slots), default=0.0)
    compute, buffers = FLOAT_NAMES[kind.compute], tuple(codecs.items())
    return Context(
        compute,
        float_codec(gradient),
        buffers,
        (),
        (),
        transforms,
        returns_update,
        resolution,
        draws,
    )
