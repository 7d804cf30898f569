"""The per-tensor trust ratio that LAMB and LARS share."""

from typing import Annotated

from pydantic import Field

from downslope.algorithms.options import NonNegative
from downslope.ir.graph import Value
from downslope.ir.ops import equal, finite_square, minimum, sqrt, to_float64, where
from downslope.ir.tracing import Hyperparameters, State

MaxUnorm = Annotated[
    NonNegative | None,
    Field(
        description="As in bitsandbytes, cap the update's norm at this multiple of the weight's "
        "norm, instead of using the trust ratio. Off if unset or 0."
    ),
]


def measure_norms(state: State, u: Value) -> None:
    """Sum the squares of the weights and of `u`."""
    state.total("p_squares", finite_square(state.p))
    state.total("u_squares", to_float64(u) ** 2)


def norms(hp: Hyperparameters) -> tuple[Value, Value]:
    """The two norms that `measure_norms` found."""
    return sqrt(hp.p_squares), sqrt(hp.u_squares)


def trusted(hp: Hyperparameters, ratio: Value) -> Value:
    """`ratio`, or the cap under `max_unorm`; and 1 where either norm is 0."""
    p_norm, u_norm = norms(hp)
    if hp.capped:
        ratio = minimum(1.0, hp.max_unorm * p_norm / u_norm)
    return where(equal(p_norm, 0) | equal(u_norm, 0), 1.0, ratio)
