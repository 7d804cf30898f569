"""Everything that the author of an algorithm needs. See docs/extending.md."""

from downslope.algorithms.base import (
    Algorithm,
    Array,
    Call,
    Coefficients,
    Elements,
    Joint,
    Pass,
    Shape,
    Slot,
    Slots,
    Stage,
    Step,
)
from downslope.algorithms.options import Beta, Count, NonNegative, Options, Positive
from downslope.ir.graph import Value
from downslope.ir.ops import average, equal, maximum, minimum, sign, sqrt, where, wide

__all__ = [
    "Algorithm",
    "Array",
    "Beta",
    "Call",
    "Coefficients",
    "Count",
    "Elements",
    "Joint",
    "NonNegative",
    "Options",
    "Pass",
    "Positive",
    "Shape",
    "Slot",
    "Slots",
    "Stage",
    "Step",
    "Value",
    "average",
    "equal",
    "maximum",
    "minimum",
    "sign",
    "sqrt",
    "where",
    "wide",
]
