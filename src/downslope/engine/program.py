"""Traces a rule into a program, with decoding and clipping before it and encoding after it."""

from collections.abc import Mapping
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np
import torch

from downslope.algorithms.base import Rule
from downslope.ir.graph import Graph, Program, Value
from downslope.ir.ops import maximum, minimum
from downslope.state.codecs.base import FLOAT_NAMES, Codec, Plain
from downslope.state.codecs.half import float_codec
from downslope.state.codecs.noise import draws
from downslope.state.layout import Format

# The spaces keep these apart from any name that a rule can use.
SCALE, RESCALE = "gradient scale", "gradient rescale"
LIMIT, PEAK = "gradient limit", "gradient peak"
GATE = "gate open"
"""A gated kernel writes only if this is above zero."""


class _Numbers(NamedTuple):
    """Stands for a tuple of numbers among the flags."""

    length: int


class Values(NamedTuple):
    """Named values, split into kernel arguments and the flags that select a kernel."""

    numbers: dict[str, Any]
    flags: tuple[tuple[str, Any], ...]

    @classmethod
    def of(cls, values: Mapping[str, Any]) -> "Values":
        """Split `values`. Those that no rule could use, such as mappings, are left out."""
        numbers, flags = {}, list[tuple[str, Any]]()
        for name, value in values.items():
            if value is None or isinstance(value, bool | str | np.bool_):
                flags.append((name, value))
            elif isinstance(value, float | int | np.number | np.ndarray):
                numbers[name] = value
            elif isinstance(value, tuple) and all(isinstance(x, float | int) for x in value):
                numbers.update({f"{name}[{at}]": item for at, item in enumerate(value)})
                flags.append((name, _Numbers(len(value))))
        return cls(numbers, tuple(flags))

    def over(self, base: "Values") -> "Values":
        """These values, and those of `base` that they do not replace."""
        kept = tuple(flag for flag in base.flags if flag[0] not in self.numbers)
        return Values(base.numbers | self.numbers, kept + self.flags)


class _Coefficients:
    def __init__(self, graph: Graph, flags: Mapping[str, Any]) -> None:
        self.__graph, self.__flags = graph, flags

    def __getattr__(self, name: str) -> Any:
        if name not in self.__flags:
            return self.__graph.argument(name)
        if isinstance(flag := self.__flags[name], _Numbers):
            return tuple(self.__graph.argument(f"{name}[{at}]") for at in range(flag.length))
        return flag


class _Elements:
    """Loads each buffer when the rule first reads it, and notes what the rule assigns."""

    def __init__(self, graph: Graph, codecs: Mapping[str, Codec], kind: Format, g: Value) -> None:
        self.__dict__.update(_graph=graph, _codecs=codecs, _compute=FLOAT_NAMES[kind.compute])
        resolution = max((codec.resolution for _, _, codec in kind.slots), default=0.0)
        self.__dict__.update(_assigned={}, g=g, resolution=resolution)

    def __getattr__(self, name: str) -> Any:
        self._require(name)
        if name in self._assigned:
            return self._assigned[name]
        return self._codecs[name].load(self._graph, name).to(self._compute)

    def __setattr__(self, name: str, value: Value) -> None:
        self._require(name)
        if not isinstance(value, Value):
            value = self._graph.constant(value, self._compute)
        self._assigned[name] = value.to(self._compute)

    def _require(self, name: str) -> None:
        if name not in self._codecs:
            usable = ", ".join(self._codecs)
            raise AttributeError(f"this pass can read g, and read or assign {usable}; not {name!r}")

    def total(self, name: str, value: Value) -> None:
        self._graph.reduce(name, "sum", value)


def load_gradient(graph: Graph, dtype: torch.dtype) -> Value:
    """The gradient as it lies in memory."""
    return float_codec(dtype).load(graph, "g")


def _clipped_gradient(graph: Graph, dtype: torch.dtype, compute: str, limited: bool) -> Value:
    g = load_gradient(graph, dtype)
    g = g.to(max(g.dtype, compute)) * graph.argument(SCALE) * graph.argument(RESCALE)
    if limited:
        graph.reduce(PEAK, "peak", abs(g))
        g = minimum(maximum(g, -graph.argument(LIMIT)), graph.argument(LIMIT))
    return g.to(compute)


class Context(NamedTuple):
    """What decides a rule's program, beside its flags."""

    format: Format
    gradient: torch.dtype
    scratch: tuple[str, ...]
    limited: bool
    """Whether gradient values are clipped."""
    every: int
    for_show: bool
    """Whether new weights are only to be looked at, while the true ones are set aside."""
    gated: bool


@lru_cache(1024)
def trace(rule: Rule, flags: tuple[tuple[str, Any], ...], context: Context) -> Program:
    """The program that runs `rule` on parameters of one format."""
    graph, kind = Graph(), context.format
    compute = FLOAT_NAMES[kind.compute]
    codecs = {"p": kind.weight}
    codecs |= {key: codec for key, slot, codec in kind.slots if slot.every == context.every}
    if context.every == 1:
        codecs |= dict.fromkeys(context.scratch, Plain(kind.compute))
    g = _clipped_gradient(graph, context.gradient, compute, context.limited)
    elements: Any = _Elements(graph, codecs, kind, g)
    rule(elements, _Coefficients(graph, dict(flags)))
    if context.every > 1 and "p" in elements._assigned:
        raise TypeError("a Sample cannot assign the weights")
    noise = draws(graph)
    for key, value in elements._assigned.items():
        (codecs[key].param_only() if context.for_show else codecs[key]).store(
            graph, key, value, noise.__next__
        )
    if context.gated:
        graph.gate(graph.argument(GATE) > 0)
    return graph.finish()
