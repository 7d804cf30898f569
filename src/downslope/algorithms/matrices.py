"""What the algorithms that work on whole matrices share. Their scratch buffer is `work`."""

import math

from torch import Tensor

from downslope.algorithms.base import Shape
from downslope.backends import transfers
from downslope.ir.graph import Value
from downslope.ir.tracing import Hyperparameters, State


def matrix_shape(shape: Shape) -> tuple[int, int]:
    """The rows and columns of a tensor, with all dimensions after the first flattened."""
    return shape[0], math.prod(shape[1:])


def check_matrix(algorithm: str, shape: Shape) -> str | None:
    """Why the algorithm cannot take a vector or a scalar, and the remedy."""
    if len(shape) < 2:
        return f"{algorithm} takes matrices only; give it a fallback, or use another type"
    return None


def decomposable(matrices: Tensor) -> Tensor:
    """The matrices, on a device that has `eigh`, `qr` and `svd`."""
    return matrices.cpu() if transfers.is_mps(matrices.device) else matrices


def copy_gradient(state: State, hp: Hyperparameters) -> None:
    """The rule that hands the gradient to a `TorchStage`."""
    state.work = state.g


def scaled_work(state: State, hp: Hyperparameters) -> Value:
    """The rule that takes a `TorchStage`'s result as the update, times `hp.factor`."""
    return state.work * hp.factor
