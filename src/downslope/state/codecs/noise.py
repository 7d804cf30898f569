"""The random bits of stochastic rounding.

They are a hash of the parameter's seed, the step and the element's index. So they are the same on
every replica, back end and thread count, survive a resume, and leave torch's generator alone.
"""

from collections.abc import Iterator
from itertools import count

from downslope.ir.graph import Graph, Value

SEED, TICK, FIRST = "noise seed", "noise tick", "noise first"
"""Kernel arguments that fit an int32. The tick differs for every step, and every pass within one.
The first element of a shard has the index `FIRST`."""


def _scramble(x: Value) -> Value:
    x = x * 0x7FEB352D
    return (x ^ (x >> 15)) * 0x846CA68B


def _mix(x: Value) -> Value:
    x = _scramble(x)
    return x ^ (x >> 16)


def draws(graph: Graph) -> Iterator[Value]:
    """Endless independent draws of 16 bits for each element."""
    seed, tick, first = (graph.argument(name).to("i32") for name in (SEED, TICK, FIRST))
    key = _mix(_mix(seed + 1) ^ _mix(tick + 0x9E3779B9))
    for stream in count():
        # The key is new at each step and this is a bijection, so each element's bits are uniform.
        bits = _scramble(graph.position() + (first + _mix(key + stream)))
        yield bits >> 16
        yield bits & 0xFFFF
