"""What GaLore and APOLLO share: Adam's moments for a projection of each matrix's gradient.

The projection is `left_basis.T @ gradient @ right_basis.T`, with one of the bases or both.
"""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import ClassVar, Literal, TypeVar

import torch
from torch import Tensor

from downslope.algorithms.adam import moment_slots
from downslope.algorithms.adamw_hf import AdamWHFOptions
from downslope.algorithms.base import Algorithm, Array, Shape, Slots, Step, TorchStage
from downslope.algorithms.matrices import check_matrix, decomposable, matrix_shape
from downslope.algorithms.options import NonNegative, Options, PositiveCount
from downslope.algorithms.products import product
from downslope.transforms.decay import DecayMode

LEFT, RIGHT = "left_basis", "right_basis"
KEYS = "rank", "update_proj_gap", "scale", "proj_type"
"""The options that the authors' optimizers take from a group."""
LAYERWISE = "layerwise types outside a trainer's arguments. Use {} with `gradients: release`"


class ProjectionOptions(AdamWHFOptions):
    rank: PositiveCount = 128
    """The rank of the projection. If you set it only in some torch-style groups, the groups without
    it use the fallback optimizer."""
    update_proj_gap: PositiveCount = 200
    """Recompute the projection every this many steps."""
    scale: NonNegative = 0.25
    """Multiplies the update of the projected matrices."""
    proj_type: Literal["std", "reverse_std", "left", "right", "full"] = "std"
    """Which dimension is reduced to `rank`: the shorter (`std`), the longer (`reverse_std`), the
    rows (`left`), the columns (`right`) or both (`full`)."""


def sides(proj_type: str, shape: Shape) -> tuple[str, ...]:
    """The bases that a parameter has."""
    rows, columns = matrix_shape(shape)
    if proj_type in ("std", "reverse_std"):
        return (RIGHT,) if (rows >= columns) == (proj_type == "std") else (LEFT,)
    return {"left": (LEFT,), "right": (RIGHT,), "full": (LEFT, RIGHT)}[proj_type]


def matrices(step: Step) -> Tensor:
    """The buffer `work`, as a stack of matrices."""
    return step.scratch("work").flatten(2)


def _svd(x: Tensor) -> tuple[Tensor, Tensor]:
    """The singular vectors, in float32. Their signs matter, as the moments outlive them."""
    x = decomposable(x).float().nan_to_num(0, 0, 0)
    try:
        left, _, right = torch.linalg.svd(x, full_matrices=False)
    except torch.linalg.LinAlgError:  # type: ignore[attr-defined]
        left, _, right = torch.linalg.svd(x.cpu().double(), full_matrices=False)
    return left, right


def find_singular_vectors(bases: dict[str, Tensor], gradients: Tensor) -> None:
    """Fill the bases with each gradient's leading singular vectors."""
    for at, gradient in enumerate(gradients):
        found = dict(zip((LEFT, RIGHT), _svd(gradient), strict=True))
        for key, basis in bases.items():
            basis[at] = found.pop(key)[: basis.shape[1], : basis.shape[2]]


Refresh = Callable[[dict[str, Tensor], Tensor], None]


def read_bases(step: Step) -> dict[str, Tensor]:
    """The bases of all the parameters, stacked."""
    return {key: step.read(key) for key in sides(step.options.proj_type, step.shape)}


def project(step: Step, refresh: Refresh | None = None) -> None:
    """Project the gradients in `work` into `projected`."""
    x, bases, out = matrices(step), read_bases(step), step.scratch("projected")
    if refresh:
        refresh(bases, x)
        for key, basis in bases.items():
            step.write(key, basis)
    if LEFT in bases:
        x = product(bases[LEFT].mT, x, out=None if RIGHT in bases else out)
    if RIGHT in bases:
        product(x, bases[RIGHT].mT, out=out)


def is_due(step: Step) -> bool:
    """Whether this step refreshes the bases."""
    keys = sides(step.options.proj_type, step.shape)
    return (step.t - 1) % step.options.update_proj_gap == 0 or any(map(step.is_new, keys))


def projection(refresh: Refresh | None) -> TorchStage:
    """The stage that projects the gradients, after any refresh."""
    return TorchStage(partial(project, refresh=refresh)) if refresh else _PROJECT


_PROJECT = TorchStage(project, same_at_every_step=True)


P = TypeVar("P", bound=ProjectionOptions)


class Projected(Algorithm[P]):
    """An algorithm that keeps its moments for a projection."""

    options: ClassVar[type[Options]]
    elementwise = False
    scratch = ("work",)
    fallback = "adamw_hf"
    selected_by = "rank"

    def rank(self, options: P, shape: Shape) -> int:
        """The rank for one parameter, which has only so many singular vectors."""
        return min(options.rank, *matrix_shape(shape))

    def check_shape(self, options: P, shape: Shape) -> str | None:
        return check_matrix(self.name, shape)

    def shared_with_fallback(self, options: P) -> tuple[str, ...]:
        return "lr", "betas", "eps", "weight_decay", "correct_bias", "correct_eps"

    def decay_mode(self, options: P) -> DecayMode:
        return "decoupled_after"

    def slots(self, options: P, shape: Shape) -> Slots:
        if len(shape) < 2 or 0 in shape:
            return {}
        (rows, columns), rank = matrix_shape(shape), self.rank(options, shape)
        keys = sides(options.proj_type, shape)
        bases = {LEFT: Array((rows, rank)), RIGHT: Array((rank, columns))}
        projected = rank if LEFT in keys else rows, rank if RIGHT in keys else columns
        slots: Slots = {key: replace(it, shape=projected) for key, it in moment_slots().items()}
        return slots | {key: bases[key] for key in keys}
