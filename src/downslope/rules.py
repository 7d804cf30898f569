"""Everything that the author of an algorithm needs. See docs/extending.md."""

from downslope.algorithms.base import (
    Algorithm,
    Array,
    ColumnPass,
    Factor,
    GlobalReduce,
    Pass,
    ProjectedPass,
    RowPass,
    Shape,
    Slot,
    Slots,
    Stage,
    Step,
    TorchStage,
    Update,
)
from downslope.algorithms.hints import ContractHints
from downslope.algorithms.options import Beta, Count, NonNegative, Options, Positive
from downslope.ir.graph import Value
from downslope.ir.ops import ema, equal, maximum, minimum, sign, sqrt, to_float64, where
from downslope.ir.tracing import Hyperparameters, Scaled, State

# Other names of the same things.
Call = TorchStage
Coefficients = Hyperparameters
Elements = State
Joint = GlobalReduce
average = ema
wide = to_float64

__all__ = [
    "Algorithm",
    "Array",
    "Beta",
    "Call",
    "Coefficients",
    "ColumnPass",
    "ContractHints",
    "Count",
    "Elements",
    "Factor",
    "GlobalReduce",
    "Hyperparameters",
    "Joint",
    "NonNegative",
    "Options",
    "Pass",
    "Positive",
    "ProjectedPass",
    "RowPass",
    "Scaled",
    "Shape",
    "Slot",
    "Slots",
    "Stage",
    "State",
    "Step",
    "TorchStage",
    "Update",
    "Value",
    "average",
    "ema",
    "equal",
    "maximum",
    "minimum",
    "sign",
    "sqrt",
    "to_float64",
    "where",
    "wide",
]
