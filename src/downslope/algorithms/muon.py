"""Muon: momentum, made orthogonal by Newton-Schulz steps."""

import math
from functools import cache
from typing import Annotated, Literal

import torch
from pydantic import Field
from torch import Tensor

from downslope.algorithms.base import (
    Algorithm,
    Pass,
    Shape,
    Slot,
    Slots,
    Stage,
    Step,
    TorchStage,
    Update,
)
from downslope.algorithms.hints import ContractHints
from downslope.algorithms.options import (
    Beta,
    DecoupledDecay,
    Options,
    Positive,
    PositiveCount,
    Rate,
)
from downslope.algorithms.registry import register_optimizer
from downslope.ir.graph import Value
from downslope.ir.ops import ema
from downslope.ir.tracing import Hyperparameters, State


class MuonOptions(Options):
    lr: Rate = 1e-3
    weight_decay: DecoupledDecay = 0.1
    momentum: Beta = 0.95
    """Decay of the momentum."""
    nesterov: bool = True
    """Orthogonalise a blend of the momentum and the gradient."""
    ns_coefficients: tuple[float, float, float] = (3.4445, -4.7750, 2.0315)
    """The polynomial of each Newton-Schulz step."""
    eps: Positive = 1e-7
    """The least norm that a matrix is divided by."""
    ns_steps: Annotated[int, Field(ge=0, lt=100)] = 5
    """The number of Newton-Schulz steps."""
    adjust_lr_fn: Literal["original", "match_rms_adamw", "sqrt_max"] | None = None
    """The rate's factor for an r by c matrix: sqrt(max(1, r / c)), the default; then
    0.2 * sqrt(max(r, c)); then sqrt(max(r, c))."""
    stacked: bool = False
    """Take the last two dimensions as the matrix, as for a stack of experts. Otherwise the
    first dimension stands against all the rest, as for a convolution."""
    split: PositiveCount = 1
    """Cut each matrix into this many equal ones: 3 for a fused QKV."""
    split_along: Literal["rows", "columns"] = "rows"
    """Which way to cut. transformers' Conv1D needs `columns`."""
    precision: Literal["auto", "full", "bfloat16"] = "auto"
    """Of the matrix products. `auto` is bfloat16 where the hardware has it, but never for
    float64 weights."""


def _matrix(options: MuonOptions, shape: Shape) -> tuple[int, int]:
    """Rows and columns before the split."""
    return (shape[-2], shape[-1]) if options.stacked else (shape[0], math.prod(shape[1:]))


@cache
def has_fast_bfloat16(device: torch.device) -> bool:
    """Whether the device multiplies bfloat16 matrices in hardware."""
    if device.type == "cuda":
        return bool(torch.version.hip) or torch.cuda.get_device_capability(device) >= (8, 0)
    features = torch.cpu.get_capabilities() if device.type == "cpu" else {}
    return bool(features.get("avx512_bf16") or features.get("amx_bf16"))


def _factor(gram: Tensor, options: MuonOptions, steps: int) -> Tensor:
    """What so many steps multiply a matrix by, worked out from its Gram matrix alone."""
    a, b, c = options.ns_coefficients
    for step in range(steps):
        rest = torch.baddbmm(gram, gram, gram, beta=b, alpha=c)  # The step multiplies by a + rest.
        if step == 0:
            factor = rest.clone()
            factor.diagonal(dim1=1, dim2=2).add_(a)
        else:
            factor = torch.baddbmm(factor, factor, rest, beta=a)
        if step < steps - 1:
            half = torch.baddbmm(gram, gram, rest, beta=a)
            gram = torch.baddbmm(half, rest, half, beta=a)
    return factor


def newton_schulz(x: Tensor, options: MuonOptions) -> Tensor:
    """Push each matrix's singular values towards 1, working on its short side.

    An oblong matrix takes several steps at once on its Gram matrix, which is smaller. Each of
    those magnifies that matrix's rounding errors twelvefold. So it takes three at first, while
    the errors are small beside a norm of 1, and later two.
    """
    a, b, c = options.ns_coefficients
    tall, oblong, done = x.shape[1] > x.shape[2], max(x.shape[1:]) > 1.5 * min(x.shape[1:]), 0
    while done < options.ns_steps:
        steps = min(options.ns_steps - done, 2 if done else 3) if oblong else 1
        gram = x.mT @ x if tall else x @ x.mT
        if steps == 1:
            rest = torch.baddbmm(gram, gram, gram, beta=b, alpha=c)
            x = torch.baddbmm(x, *((x, rest) if tall else (rest, x)), beta=a)
        else:
            x = x @ _factor(gram, options, steps) if tall else _factor(gram, options, steps) @ x
        done += steps
    return x


def orthogonalise(step: Step) -> None:
    options, work = step.options, step.scratch("work")
    rows, columns = _matrix(options, step.shape)
    if options.split_along == "rows":
        parts = work.view(-1, 1, rows // options.split, columns)
    else:
        parts = work.view(-1, rows, options.split, columns // options.split).transpose(1, 2)
    x = parts.flatten(0, 1)
    automatic = options.precision == "auto" and x.dtype == torch.float32
    narrow = options.precision == "bfloat16" or (automatic and has_fast_bfloat16(x.device))
    x *= torch.linalg.vector_norm(x, dim=(1, 2), keepdim=True).clamp_(min=options.eps).reciprocal_()
    parts.copy_(newton_schulz(x.bfloat16() if narrow else x, options).view(parts.shape))


def blend(state: State, hp: Hyperparameters) -> None:
    state.momentum_buffer = ema(state.momentum_buffer, state.g, hp.momentum)
    state.work = (
        ema(state.momentum_buffer, state.g, hp.momentum) if hp.nesterov else state.momentum_buffer
    )


def update(state: State, hp: Hyperparameters) -> Value:
    return state.work * hp.factor


@register_optimizer
class Muon(Algorithm[MuonOptions]):
    """Makes each matrix's momentum nearly orthogonal, so that all its directions move alike.

    - Use: The hidden matrices of transformers and convolutional networks. Given the model, it
      hands all other parameters to `fallback`: an optimizer block, `adamw` by default, or null for
      none.
    - Memory: One slot.
    - Tuning: Try a rate of 0.02, or AdamW's rate with `adjust_lr_fn="match_rms_adamw"`. In
      that mode an `adamw` fallback inherits the rate and decay; otherwise it has its own. It
      always inherits `maximize`, percentile clipping and storage.
    - Pitfalls: Given bare parameters, it cannot tell embeddings and heads from hidden matrices.
      Rows and columns are those of the stored tensor, which transformers' Conv1D transposes.
    - Paper: Keller Jordan and others, Muon: an optimizer for hidden layers in neural networks,
      2024.
    """

    name = "muon"
    options = MuonOptions
    elementwise = False
    uses_step_count = False
    scratch = ("work",)
    fallback = "adamw"
    replaces = "torch.optim.Muon"
    keyword_only = ("stacked", "split", "split_along", "precision")
    contract_hints = ContractHints(
        needs={"split_along": {"split": 2}},
        values={"eps": [50.0], "adjust_lr_fn": ["match_rms_adamw", "sqrt_max"], "precision": []},
        shapes=[(8, 20), (20, 6), (8, 20), (4, 6, 4)],
    )

    def check_shape(self, options: MuonOptions, shape: Shape) -> str | None:
        if len(shape) < 2:
            return "muon takes matrices only; give it a fallback, or use another type"
        if (length := _matrix(options, shape)[options.split_along == "columns"]) % options.split:
            sides = f"{length} {options.split_along}"
            return f"its {sides} do not split {options.split} ways; change split"
        return None

    def shared_with_fallback(self, options: MuonOptions) -> tuple[str, ...]:
        return ("lr", "weight_decay") if options.adjust_lr_fn == "match_rms_adamw" else ()

    def slots(self, options: MuonOptions, shape: Shape) -> Slots:
        # Orthogonalizing would raise the noise of 4 bits to the size of the signal.
        return {"momentum_buffer": Slot(min_bits=8)}

    def stages(self, options: MuonOptions, step: Step) -> list[Stage]:
        if 0 in step.shape:
            return []
        sides = list(_matrix(options, step.shape))
        sides[options.split_along == "columns"] //= options.split
        factor = {
            "match_rms_adamw": 0.2 * math.sqrt(max(sides)),
            "sqrt_max": math.sqrt(max(sides)),
        }.get(options.adjust_lr_fn or "", math.sqrt(max(1, sides[0] / sides[1])))
        return [
            Pass(blend),
            TorchStage(orthogonalise, same_at_every_step=True),
            Update(update, factor=factor),
        ]
