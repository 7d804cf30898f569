"""What a rule may call, beside arithmetic, comparisons and `abs`."""

import math

from downslope.ir.graph import Level, Value, apply


def sqrt(x: Value) -> Value:
    """The square root."""
    return apply("sqrt", x)


def maximum(a: Value | float, b: Value | float) -> Value:
    """The larger value, or NaN if either is."""
    return apply("max", a, b)


def minimum(a: Value | float, b: Value | float) -> Value:
    """The smaller value, or NaN if either is."""
    return apply("min", a, b)


def equal(a: Value | float, b: Value | float) -> Value:
    """Whether two values are the same."""
    return apply("eq", a, b)


def where(condition: Value, a: Value | float, b: Value | float) -> Value:
    """`a` where the condition holds, else `b`."""
    return apply("where", a, b, condition=condition)


def sign(x: Value) -> Value:
    """-1, 0 or 1. NaN gives 0, as in torch."""
    return where(x > 0, 1.0, where(x < 0, -1.0, 0.0)).to(x.dtype)


def ema(old: Value, new: Value, beta: Value | float) -> Value:
    """One step of an exponential moving average, which keeps the share `beta` of `old`."""
    return old * beta + new * (1 - beta)


def to_float64(x: Value) -> Value:
    """`x` in float64, so that a product that is about to be summed cannot overflow."""
    return x.to("f64")


def difference(a: Value, b: Value) -> Value:
    """`a - b`, which is 0 for a weight that is infinite on purpose and its copy."""
    return where(equal(a, b), 0.0, a - b)


def finite_square(p: Value) -> Value:
    """A weight's square in float64. One that is infinite on purpose stays out of the norm."""
    return to_float64(where(equal(abs(p), math.inf), 0.0, p)) ** 2


def block_max(x: Value) -> Value:
    """The largest integer in each block."""
    return x.graph.add("block_max", [x], "i32", Level.BLOCK)


def block_min(x: Value) -> Value:
    """The smallest integer in each block."""
    return x.graph.add("block_min", [x], "i32", Level.BLOCK)
