"""The matrix work of SOAP and KL-Shampoo, on a stack of tensors: dimension 0 is the stack's."""

import math
from collections.abc import Mapping

import torch
from torch import Tensor

from downslope.algorithms.matrices import decomposable
from downslope.algorithms.products import product, update_gram


def rotate(x: Tensor, bases: Mapping[int, Tensor], *, back: bool = False) -> Tensor:
    """Express each tensor in `bases`, which has a stack of matrices for some of its dimensions."""
    shape = x.shape
    for dim, basis in bases.items():
        matrix = basis.mT if back else basis
        if dim == len(shape) - 2:
            x = product(x.reshape(len(x), -1, shape[-1]), matrix)
        elif dim == 0:
            x = product(matrix.mT, x.reshape(len(x), shape[1], -1))
        else:
            moved = x.reshape(shape).movedim(dim + 1, -1)
            x = product(moved.reshape(len(x), -1, shape[dim + 1]), matrix).view(moved.shape)
            x = x.movedim(-1, dim + 1)
    return x.reshape(shape)


def average_gram(grams: Tensor, x: Tensor, dim: int, beta: float) -> None:
    """Move `grams` towards each tensor times itself, summed over all dimensions but `dim`."""
    update_gram(grams, x.movedim(dim + 1, 1).reshape(len(x), x.shape[dim + 1], -1), beta)


def eigenvectors(grams: Tensor) -> Tensor:
    """Each matrix's eigenvectors as columns, the largest eigenvalue's first."""
    finite = decomposable(grams.nan_to_num(0, 0, 0))
    try:
        vectors: Tensor = torch.linalg.eigh(finite).eigenvectors
    except torch.linalg.LinAlgError:  # type: ignore[attr-defined]
        vectors = torch.linalg.eigh(finite.cpu().double()).eigenvectors.to(grams.dtype)
    return vectors.flip(-1).to(grams.device)


def refine(grams: Tensor, basis: Tensor, shift: float = 0.0) -> tuple[Tensor, Tensor]:
    """One power iteration. Returns the new bases, and which old column each new one came from.

    `shift` is added to all eigenvalues, as a share of the largest.
    """
    moved = product(grams, basis)
    values = (basis * moved).sum(1)
    order = values.argsort(dim=1, descending=True, stable=True)
    if shift:
        largest = values.abs().amax(1).clamp_(min=torch.finfo(values.dtype).tiny ** 0.5)
        moved.addcmul_(basis, largest[:, None, None], value=shift)
    ordered = moved.gather(2, order.unsqueeze(1).expand_as(moved))
    return torch.linalg.qr(decomposable(ordered)).Q.to(grams.device), order


def merged(shape: tuple[int, ...], limit: int) -> tuple[int, ...]:
    """`shape`, with neighbouring dimensions joined for as long as they stay within `limit`."""
    runs: list[list[int]] = [[]]
    for size in shape:
        if math.prod(runs[-1]) > 1 and math.prod(runs[-1]) * size > limit:
            runs.append([])
        runs[-1].append(size)
    sizes = tuple(math.prod(run) for run in runs)
    return sizes[:-1] if len(sizes) > 1 and sizes[-1] == 1 else sizes
