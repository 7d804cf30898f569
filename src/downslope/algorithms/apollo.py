"""APOLLO: the gradient itself, scaled as Adam would scale a random projection of it."""

import math
from functools import partial
from typing import ClassVar, Literal

import torch
from torch import Tensor
from torch.linalg import vector_norm

from downslope.algorithms import projections
from downslope.algorithms.adam import uncorrected_ratio
from downslope.algorithms.adamw_hf import correction, eps_at
from downslope.algorithms.base import (
    Array,
    Pass,
    ProjectedPass,
    Shape,
    Slots,
    Stage,
    Step,
    TorchStage,
    Update,
)
from downslope.algorithms.hints import ContractHints
from downslope.algorithms.matrices import copy_gradient
from downslope.algorithms.options import NonNegative
from downslope.algorithms.other_names import Alias, Argument, OtherNames, ignored
from downslope.algorithms.projections import (
    KEYS,
    LAYERWISE,
    LEFT,
    Projected,
    ProjectionOptions,
    sides,
)
from downslope.algorithms.registry import register_optimizer
from downslope.backends import transfers
from downslope.ir.graph import Value
from downslope.ir.tracing import Hyperparameters, State

_KEYS = (*KEYS, "proj", "scale_type")
_ARGUMENTS = "lr betas eps weight_decay correct_bias scale_front disable_nl no_deprecation_warning"
_GROWTH, _TINY = 1.01, 1e-8
_NORM = "scaled_grad"
"""The key of the last scaled gradient's norm."""


class APOLLOOptions(ProjectionOptions):
    scale: NonNegative = 1.0
    """The update of each projected matrix is multiplied by the square root of this."""
    proj_type: Literal["std", "reverse_std", "left", "right"] = "std"
    """Which dimension is reduced to `rank`: the shorter (`std`), the longer (`reverse_std`), the
    rows (`left`) or the columns (`right`)."""
    proj: Literal["random", "svd"] = "random"
    """Project at random, or onto the gradient's leading singular vectors."""
    scale_type: Literal["channel", "tensor"] = "channel"
    """Compute one scaling factor per channel of the longer dimension, or one per matrix."""
    scale_front: bool = False
    """Apply `scale` before the norm-growth limiter instead of after it."""
    disable_nl: bool = False
    """Turn off the norm-growth limiter, which lets the update's norm grow by at most 1% per
    step."""


def _next_seed(seed: int) -> int:
    """As apollo-torch's. The CPU's generator reads only the low 32 bits of a seed."""
    draws = torch.randint(
        2**63 - 1, (15,), generator=torch.Generator().manual_seed(seed), device="cpu"
    )
    return int(draws[-1]) % 2**32


def _draw(seed: int, rank: int, bases: dict[str, Tensor], gradients: Tensor) -> None:
    """The CPU draws for every device, so that all get the same."""
    for basis in bases.values():
        generator = torch.Generator().manual_seed(seed)
        drawn = torch.randn(basis.shape[1:], generator=generator, dtype=torch.float32, device="cpu")
        basis.copy_(transfers.upload(drawn.div_(math.sqrt(rank)), basis.device))


def adapt(state: State, hp: Hyperparameters) -> None:
    state.adapted = uncorrected_ratio(state, hp, state.projected)


def _norms(x: Tensor, dim: int | tuple[int, int]) -> Tensor:
    if dim == 1:  # torch's norm is several times slower down columns.
        return x.square_().sum(1, keepdim=True).sqrt_()
    return vector_norm(x, dim=dim, keepdim=True)


def rescale(step: Step) -> None:
    """Scale the gradients in `work`, and give the factor that limits their growth."""
    options, g = step.options, projections.matrices(step)
    along = 1 if LEFT in sides(options.proj_type, step.shape) else 2
    dim = along if options.scale_type == "channel" else (1, 2)
    adapted, projected = (_norms(step.scratch(name), dim) for name in ("adapted", "projected"))
    g *= adapted.div_(projected.add_(_TINY))
    if options.disable_nl:
        return
    norm, last = vector_norm(g, dim=(1, 2)), step.read(_NORM).squeeze(1)
    if options.scale_front:
        norm *= math.sqrt(options.scale)
    # Growth from a norm of zero, which LoRA's first gradient has, would take thousands of steps.
    limit = (_GROWTH * (last + _TINY) / norm).clamp_(max=1).masked_fill_(last == 0, 1)
    step.write(_NORM, (norm * limit).unsqueeze(1))
    step.values["limit"] = limit


def update(state: State, hp: Hyperparameters) -> Value:
    return state.work * (hp.factor if hp.disable_nl else hp.factor * hp.limit)


@register_optimizer
class APOLLO(Projected[APOLLOOptions]):
    """Scales each channel of the gradient by Adam's scaling of a random low-rank projection.

    - Use: Full-parameter training when Adam's state does not fit. It needs no SVD, and its updates
      have full rank. As with `galore`, a `fallback` optimizer updates everything except the hidden
      matrices.
    - Memory: The same as `galore`. APOLLO-Mini (`rank=1, scale_type="tensor", scale=128`) stores
      three vectors per matrix.
    - Tuning: Raise `scale` when you lower `rank`. Use a warmup.
    - Pitfalls: A random projection keeps its full `rank` even on a smaller matrix, such as a LoRA
      adapter. It then takes more memory than Adam.
    - Paper: Zhu and others, arXiv 2412.05270.
    """

    name = "apollo"
    options = APOLLOOptions
    projected_scratch = ("projected", "adapted")
    scalars: ClassVar[dict[str, float]] = {"seed": 1.0}
    keyword_only = ("correct_eps", *_KEYS)
    positional_flags = ("no_deprecation_warning",)
    other_names = OtherNames(
        types={"apollo_adamw": {}},
        classes=[Alias("APOLLOAdamW", "apollo_torch.APOLLOAdamW", "{}", (*_ARGUMENTS.split(),))],
        arguments={"no_deprecation_warning": Argument(bool, True, ignored)},
        trainer=lambda keys: keys.adam() | keys.optim_args(*_KEYS),
        lacking={"apolloadamwlayerwise": LAYERWISE.format("apollo")},
    )
    contract_hints = ContractHints(
        needs={"proj_type": {"scale_type": "tensor"}, "proj": {"rank": 3}},
        # `scale_front` only moves the update by way of the 1e-8 in the limit.
        values={
            "rank": [1, 3],
            "update_proj_gap": [5],
            "scale_front": [],
        },
        shapes=[(9, 20), (20, 7), (9, 20), (8, 8)],
        all_stages={"update_proj_gap": 2},
    )

    def initial_scalars(self, index: int) -> dict[str, float]:
        return {"seed": index + 1.0}

    def rank(self, options: APOLLOOptions, shape: Shape) -> int:
        return options.rank if options.proj == "random" else super().rank(options, shape)

    def check_shape(self, options: APOLLOOptions, shape: Shape) -> str | None:
        if problem := super().check_shape(options, shape):
            return problem
        if options.scale_type == "tensor" or sides(options.proj_type, shape) == sides("std", shape):
            return None
        remedy = "use proj_type 'std', or scale_type 'tensor'"
        problem = "shrinks its longer side, whose channels scale_type 'channel' has to scale"
        return f"proj_type {options.proj_type!r} {problem}; {remedy}"

    def slots(self, options: APOLLOOptions, shape: Shape) -> Slots:
        slots = super().slots(options, shape)
        return slots if options.disable_nl or not slots else slots | {_NORM: Array((1,))}

    def stages(self, options: APOLLOOptions, step: Step) -> list[Stage]:
        if 0 in step.shape:
            return []
        refresh: projections.Refresh | None = None
        if projections.is_due(step):
            refresh = projections.find_singular_vectors
            if options.proj == "random":
                seed = int(step.scalars["seed"])
                refresh, step.scalars["seed"] = partial(_draw, seed, options.rank), _next_seed(seed)
        gives = () if options.disable_nl else ("limit",)
        return [
            Pass(copy_gradient),
            projections.projection(refresh),
            ProjectedPass(adapt, eps=eps_at(options, step.t)),
            TorchStage(rescale, gives, same_at_every_step=True),
            Update(update, factor=math.sqrt(options.scale) * correction(options, step.t)),
        ]
