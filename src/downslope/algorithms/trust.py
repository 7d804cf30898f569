"""The per-tensor trust ratio that LAMB and LARS share."""

from typing import Annotated

from pydantic import Field

from downslope.algorithms.base import Coefficients, Elements
from downslope.algorithms.options import NonNegative
from downslope.ir.graph import Value
from downslope.ir.ops import equal, minimum, sqrt, to_float64, where

MaxUnorm = Annotated[
    NonNegative | None,
    Field(
        description="Use bitsandbytes' form: in place of the trust ratio, cap the update's norm "
        "at this multiple of the weight's. Unset or 0 is off."
    ),
]


def measure_norms(x: Elements, u: Value) -> None:
    """Sum the squares of the weights and of `u`."""
    x.total("p_squares", to_float64(x.p) ** 2)
    x.total("u_squares", to_float64(u) ** 2)


def norms(k: Coefficients) -> tuple[Value, Value]:
    """The two norms that `measure_norms` found."""
    return sqrt(k.p_squares), sqrt(k.u_squares)


def trusted(k: Coefficients, ratio: Value) -> Value:
    """`ratio`, or the cap under `max_unorm`; and 1 where either norm is 0."""
    p_norm, u_norm = norms(k)
    if k.capped:
        ratio = minimum(1.0, k.max_unorm * p_norm / u_norm)
    return where(equal(p_norm, 0) | equal(u_norm, 0), 1.0, ratio)
