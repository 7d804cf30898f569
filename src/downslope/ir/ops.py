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


def arctan2(y: Value, x: Value) -> Value:
    """The angle of the point (x, y), where x is not negative. At the origin it is 0."""
    size = maximum(abs(y), x)
    is_origin = equal(size, 0.0)
    scale = where(is_origin, 1.0, size)
    y, x = y / scale, where(is_origin, 1.0, x / scale)
    for _ in range(2):  # Each halves the angle, so that the series soon reaches full precision.
        x = x + sqrt(x**2 + y**2)
    tangent, terms = y / x, 20 if y.dtype == "f64" else 9
    series = tangent.graph.constant(0.0, tangent.dtype)
    for n in reversed(range(terms)):
        series = 4 / (2 * n + 1) - series * tangent**2
    return tangent * series


def ema(old: Value, new: Value, beta: Value | float) -> Value:
    """One step of an exponential moving average, which keeps the share `beta` of `old`."""
    return old * beta + new * (1 - beta)


def to_float64(x: Value) -> Value:
    """`x` in float64, so that a product that is about to be summed cannot overflow."""
    return x.to("f64")


def bfloat16_bits(x: Value, increment: Value) -> Value:
    """The top 16 bits, after adding to the rest. That could turn a NaN into a number."""
    return where(equal(x, x), (x.view("i32") + increment) >> 16, 0x7FC0)


def nearest_bfloat16_bits(x: Value) -> Value:
    """Those of the nearest bfloat16."""
    return bfloat16_bits(x, ((x.view("i32") >> 16) & 1) + 0x7FFF)


def round_to_bfloat16(x: Value) -> Value:
    """A float32 value at the nearest bfloat16."""
    return (nearest_bfloat16_bits(x) << 16).view("f32")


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


def shortcut(value: Value, cheaper: Value, *conditions: Value) -> Value:
    """`value`, which `cheaper` must equal in a block where all the conditions hold.

    A condition is about the whole block, or about each element as it was loaded.
    """
    return value.graph.add("shortcut", [value, cheaper, *conditions], value.dtype, value.level)
