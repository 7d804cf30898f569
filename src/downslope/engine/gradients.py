"""Checks a gradient that is not laid out as its weight's last one was, and makes it usable."""

from typing import NamedTuple

import torch
from torch import Tensor

from downslope.algorithms.base import works_on_matrices
from downslope.algorithms.options import measures_update
from downslope.config.groups import GroupConfig
from downslope.errors import StepError
from downslope.state.layout import WEIGHT_DTYPES
from downslope.state.tensors import check_dense


class SparseRows(NamedTuple):
    """A gradient for some rows of a weight."""

    grad: Tensor
    is_additive: bool
    """Whether the algorithm may take the entries for one row one by one."""


def usable_gradient(
    weight: Tensor, grad: Tensor, config: GroupConfig, name: str
) -> Tensor | SparseRows:
    """The gradient as a strided tensor or as rows, if it suits the weight."""
    if grad._is_zerotensor():  # Autograd's zeros, which have no memory.
        grad = torch.zeros(grad.shape, dtype=grad.dtype, device=grad.device)
    if grad.layout is torch.strided and (problem := check_dense(grad)):
        raise StepError(f"the gradient of {name} {problem}")
    same_kind = grad.dtype in WEIGHT_DTYPES and grad.is_complex() == weight.is_complex()
    if grad.shape != weight.shape or grad.device != weight.device or not same_kind:
        ours, theirs = (f"{tuple(t.shape)}, {t.dtype}, {t.device}" for t in (grad, weight))
        raise StepError(
            f"the gradient of {name} ({ours}) does not match it ({theirs}); "
            "call zero_grad() after changing a parameter"
        )
    if grad.layout is torch.strided:
        return grad
    way = config.algorithm.sparse(config.options)
    if way is None:
        raise StepError(
            f"{name} has a sparse gradient, which {config.algorithm.name} does not take; "
            "use sgd or adagrad for it, or make its layer with sparse=False"
        )
    # An average moves in the other rows too.
    way = "dense" if works_on_matrices(config.algorithm) or config.stateful else way
    if way == "dense" or not grad.is_sparse or grad.sparse_dim() != 1 or grad.dim() < 2:
        return grad.to_dense()
    indices = grad._indices()
    if indices.is_cpu and indices.numel() and indices.numpy().view("u8").max() >= len(weight):
        raise StepError(f"the sparse gradient of {name} names a row that it does not have")
    return SparseRows(grad, way == "entries" and not measures_update(config.options))
