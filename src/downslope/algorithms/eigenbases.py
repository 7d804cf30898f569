"""The matrix work of SOAP and KL-Shampoo, on a stack of tensors: dimension 0 is the stack's."""

import math
from collections.abc import Mapping

import torch
from torch import Tensor

from downslope.algorithms.matrices import decomposable

_HALVE_FROM = 256


def rotate(x: Tensor, bases: Mapping[int, Tensor], *, back: bool = False) -> Tensor:
    """Express each tensor in `bases`, which has a stack of matrices for some of its dimensions."""
    shape = x.shape
    for dim, basis in bases.items():
        matrix = basis.mT if back else basis
        if dim == len(shape) - 2:
            x = x.reshape(len(x), -1, shape[-1]) @ matrix
        elif dim == 0:
            x = matrix.mT @ x.reshape(len(x), shape[1], -1)
        else:
            moved = x.reshape(shape).movedim(dim + 1, -1)
            x = (moved.reshape(len(x), -1, shape[dim + 1]) @ matrix).view(moved.shape)
            x = x.movedim(-1, dim + 1)
    return x.reshape(shape)


def average_gram(grams: Tensor, x: Tensor, dim: int, beta: float) -> None:
    """Move `grams` towards each tensor times itself, summed over all dimensions but `dim`."""
    _average_square(grams, x.movedim(dim + 1, 1).reshape(len(x), x.shape[dim + 1], -1), beta)


def _average_square(grams: Tensor, x: Tensor, beta: float) -> None:
    """The product is symmetric, so a large one is made of halves, and one corner is copied."""
    if len(x) > 1 or x.shape[1] < 2 * _HALVE_FROM:
        grams.baddbmm_(x, x.mT, beta=beta, alpha=1 - beta)
        return
    top, bottom = slice(x.shape[1] // 2), slice(x.shape[1] // 2, None)
    for half in (top, bottom):
        _average_square(grams[:, half, half], x[:, half], beta)
    corner = grams[0, top, bottom].addmm_(x[0, top], x[0, bottom].T, beta=beta, alpha=1 - beta)
    grams[0, bottom, top] = corner.T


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
    product = grams @ basis
    values = (basis * product).sum(1)
    order = values.argsort(dim=1, descending=True, stable=True)
    if shift:
        largest = values.abs().amax(1).clamp_(min=torch.finfo(values.dtype).tiny ** 0.5)
        product.addcmul_(basis, largest[:, None, None], value=shift)
    ordered = product.gather(2, order.unsqueeze(1).expand_as(product))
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
