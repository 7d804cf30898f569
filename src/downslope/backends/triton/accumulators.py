"""Prints the running totals of a Triton kernel. Each gives its result as a float64.

`across` says whether the lanes of a tile share one total, or each lane has its own.
"""

from collections.abc import Iterator, Mapping

import numpy as np

from downslope.ir.graph import Node, float32_terms

_DIGITS = 20
"""Bits of a term that are added as an integer. 1024 such terms fit in an int32."""
_GUARD = 28
"""Further bits of the int64 total, which keep what a change of scale shifts out."""


class Accumulator:
    """A sum in float64, for terms that are float64."""

    def __init__(self, name: str, index: int, width: int, *, across: bool) -> None:
        self._name, self._value, self._width, self._across = name, f"v{index}", width, across

    def start(self) -> Iterator[str]:
        """The lines before the loop."""
        yield f"{self._name} = tl.zeros([{self._width}], tl.float64)"

    def add(self) -> Iterator[str]:
        """The lines that take in the lanes which are `inside`."""
        yield f"{self._name} += tl.where(inside, {self._value}, 0.0)"

    def result(self) -> str:
        """An expression, for after the loop."""
        return self._fold("sum", self._name)

    def _fold(self, function: str, lanes: str) -> str:
        return f"tl.{function}({lanes})" if self._across else f"({lanes})"


class Peak(Accumulator):
    """The largest of non-negative floats. They are compared as integers, so that NaN wins."""

    def __init__(self, name: str, index: int, width: int, dtype: str) -> None:
        super().__init__(name, index, width, across=True)
        self._bits = dtype[1:]

    def start(self) -> Iterator[str]:
        yield f"{self._name} = tl.full([], 0, tl.int{self._bits})"

    def add(self) -> Iterator[str]:
        pattern = f"{self._value}.to(tl.int{self._bits}, bitcast=True)"
        yield f"{self._name} = tl.maximum({self._name}, tl.max(tl.where(inside, {pattern}, 0)))"

    def result(self) -> str:
        return f"{self._name}.to(tl.float{self._bits}, bitcast=True).to(tl.float64)"


class ScaledSum(Accumulator):
    """A sum of up to 4096 float32 values or their squares, with no float64 work in the loop.

    Consumer GPUs run float64 at 1/64 of float32's rate. So the values are scaled by the power of
    two that brings the largest so far between 2 and 4, where nothing that matters overflows or
    vanishes. Adding a `magic` number rounds each term to a grid. The multiples of the grid are
    added exactly, as integers, and the remainders in float32. That gives about 44 bits.
    Infinities and NaNs end up among the remainders.
    """

    def __init__(self, name: str, index: int, power: int, width: int, *, across: bool) -> None:
        super().__init__(name, index, width, across=across)
        self._power, self._grid = power, 2.0 ** (2 * power - _DIGITS)

    def start(self) -> Iterator[str]:
        name, shape = self._name, [] if self._across else [self._width]
        yield f"{name}_exponent = tl.full({shape}, 1, tl.int32)"
        yield f"{name}_whole = tl.full({shape}, 0, tl.int64)"
        yield f"{name}_rest = tl.full({shape}, 0, tl.float32)"

    def add(self) -> Iterator[str]:
        name, magic = self._name, 1.5 * 2**23 * self._grid
        yield f"term = tl.where(inside, {self._value}, 0.0)"
        largest = self._fold("max", "term.to(tl.int32, bitcast=True) & 0x7F800000")
        yield f"exponent = tl.maximum({name}_exponent, tl.minimum({largest} >> 23, 254))"
        yield f"drop = tl.minimum((exponent - {name}_exponent) * {self._power}, 63)"
        yield "term *= ((255 - exponent) << 23).to(tl.float32, bitcast=True)"
        # The limits keep an infinite term from being taken from itself.
        if self._power == 2:
            yield f"rounded = fma(term, term, tl.full([{self._width}], {magic}, tl.float32))"
            yield f"rest = fma(term, term, tl.maximum({magic} - rounded, -16.0))"
        else:
            yield f"rounded = term + {magic}"
            yield f"rest = term - tl.minimum(tl.maximum(rounded - {magic}, -4.0), 4.0)"
        multiples = f"rounded.to(tl.int32, bitcast=True) - {np.float32(magic).view(np.int32)}"
        whole = f"{self._fold('sum', multiples)}.to(tl.int64) << {_GUARD}"
        factor = "((127 - drop) << 23).to(tl.float32, bitcast=True)"
        yield f"{name}_whole = ({name}_whole >> drop.to(tl.int64)) + ({whole})"
        yield f"{name}_rest = {name}_rest * {factor} + {self._fold('sum', 'rest')}"
        yield f"{name}_exponent = exponent"

    def result(self) -> str:
        name, unit = self._name, self._grid / 2**_GUARD
        total = f"{name}_whole.to(tl.float64) * {unit} + {name}_rest.to(tl.float64)"
        exponent = f"(({name}_exponent - 128) * {self._power} + 1023).to(tl.int64)"
        return f"({total}) * ({exponent} << 52).to(tl.float64, bitcast=True)"


def summation(
    name: str, nodes: Mapping[int, Node], index: int, width: int, *, across: bool
) -> Accumulator:
    """The accumulator that adds up a node."""
    if terms := float32_terms(nodes, index):
        return ScaledSum(name, *terms, width, across=across)
    return Accumulator(name, index, width, across=across)
