"""Muon: momentum, made orthogonal by Newton-Schulz steps."""

import math
from collections.abc import Iterator, Sequence
from itertools import groupby
from typing import Annotated, Any, ClassVar, Literal

import torch
from pydantic import Field, ValidationInfo, field_validator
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
from downslope.algorithms.matrices import check_matrix, matrix_shape, scaled_work
from downslope.algorithms.newton_schulz import (
    Triple,
    has_fast_bfloat16,
    newton_schulz,
    polar_express,
)
from downslope.algorithms.options import (
    Beta,
    DecoupledDecay,
    Options,
    Positive,
    PositiveCount,
    Rate,
)
from downslope.algorithms.registry import register_optimizer
from downslope.errors import ConfigError
from downslope.ir.ops import ema
from downslope.ir.tracing import Hyperparameters, State

_Sizes = Annotated[tuple[PositiveCount, ...], Field(min_length=2)]


def _is_list(coefficients: Any) -> bool:
    return isinstance(coefficients, tuple) and all(isinstance(it, tuple) for it in coefficients)


class MuonOptions(Options):
    lr: Rate = 1e-3
    weight_decay: DecoupledDecay = 0.1
    momentum: Beta = 0.95
    """Decay rate of the momentum."""
    nesterov: bool = True
    """Use Nesterov momentum."""
    ns_coefficients: Triple | tuple[Triple, ...] | Literal["polar_express"] = (
        3.4445,
        -4.7750,
        2.0315,
    )
    """Coefficients of the Newton-Schulz iteration: one triple, a list with a triple per iteration,
    or `polar_express`, which computes them for `ns_steps`."""
    eps: Positive = 1e-7
    """The minimum norm to divide a matrix by."""
    ns_steps: Annotated[int, Field(ge=0, lt=100, validate_default=True)] = 5
    """The number of Newton-Schulz iterations."""
    adjust_lr_fn: Literal["original", "match_rms_adamw", "sqrt_max"] | None = None
    """How the learning rate is scaled for an r by c matrix. `original`, the default: sqrt(max(1, r
    / c)). `match_rms_adamw`: 0.2 * sqrt(max(r, c)). `sqrt_max`: sqrt(max(r, c))."""
    stacked: bool = False
    """Treat the last two dimensions as the matrix, as for stacked experts. If false, all dimensions
    after the first are flattened, as for a convolution."""
    split: PositiveCount | _Sizes = 1
    """Orthogonalize each matrix in parts. Give their number, such as 3 for a fused QKV matrix, or
    their sizes, such as [4096, 1024, 1024] for grouped-query attention. `adjust_lr_fn` applies to
    each part."""
    split_along: Literal["rows", "columns"] = "rows"
    """The dimension that `split` divides. Use `columns` for transformers' Conv1D."""
    precision: Literal["auto", "full", "bfloat16"] = "auto"
    """The precision of the matrix products. `auto` uses bfloat16 if the hardware supports it,
    except for float64 weights."""

    @field_validator("ns_steps")
    @classmethod
    def _one_step_for_each_triple(cls, steps: int, info: ValidationInfo) -> int:
        if _is_list(given := info.data.get("ns_coefficients", "")) and len(given) != steps:
            message = f"is {steps}, but ns_coefficients lists {len(given)} steps; make them agree"
            raise ConfigError.at((), message)
        return steps


def _matrix(options: MuonOptions, shape: Shape) -> tuple[int, int]:
    """Rows and columns before the split."""
    return (shape[-2], shape[-1]) if options.stacked else matrix_shape(shape)


def _triples(options: MuonOptions) -> Sequence[Triple]:
    given: Any = options.ns_coefficients
    if given == "polar_express":
        return polar_express(options.ns_steps)
    return given if _is_list(given) else options.ns_steps * [given]


def part_shapes(options: MuonOptions, shape: Shape) -> list[tuple[int, int, int]]:
    """How a matrix is split: the count, rows and columns of each run of equal parts."""
    (rows, columns), split = _matrix(options, shape), options.split
    by_rows = options.split_along == "rows"
    if isinstance(split, int):
        runs = [(split, (rows if by_rows else columns) // split)]
    else:
        runs = [(len(list(run)), size) for size, run in groupby(split)]
    return [(count, size, columns) if by_rows else (count, rows, size) for count, size in runs]


def rate_factor(options: MuonOptions, rows: int, columns: int) -> float:
    """What `adjust_lr_fn` multiplies the rate of such a matrix by."""
    return {
        "match_rms_adamw": 0.2 * math.sqrt(max(rows, columns)),
        "sqrt_max": math.sqrt(max(rows, columns)),
    }.get(options.adjust_lr_fn or "", math.sqrt(max(1, rows / columns)))


def orthogonal_parts(step: Step, least_norm: float) -> Iterator[Tensor]:
    """Orthogonalise `work` in place. Yields each run of parts: (matrices, count, rows, columns)."""
    options, work = step.options, step.scratch("work")
    automatic = options.precision == "auto" and work.dtype == torch.float32
    narrow = options.precision == "bfloat16" or (automatic and has_fast_bfloat16(work.device))
    matrices, start = work.view(-1, *_matrix(options, step.shape)), 0
    dim = 1 if options.split_along == "rows" else 2
    for count, *sides in part_shapes(options, step.shape):
        run = matrices.narrow(dim, start, count * sides[dim - 1])
        parts, start = run.unflatten(dim, (count, -1)).movedim(dim, 1), start + run.shape[dim]
        x = parts.flatten(0, 1)
        norms = torch.linalg.vector_norm(x, dim=(1, 2), keepdim=True)
        x *= norms.clamp_(min=least_norm).reciprocal_()
        x = newton_schulz(x.bfloat16() if narrow else x, _triples(options))
        parts.copy_(x.view(parts.shape))
        del x
        yield parts


def orthogonalise(step: Step) -> None:
    """The update applies the first part's factor to all, so other parts make up for that here."""
    first = None
    for parts in orthogonal_parts(step, step.options.eps):
        factor = rate_factor(step.options, *parts.shape[2:])
        first = first or factor
        if factor != first:
            parts *= factor / first


def update_momentum(state: State, hp: Hyperparameters) -> None:
    state.momentum_buffer = ema(state.momentum_buffer, state.g, hp.momentum)
    state.work = (
        ema(state.momentum_buffer, state.g, hp.momentum) if hp.nesterov else state.momentum_buffer
    )


@register_optimizer
class Muon(Algorithm[MuonOptions]):
    """Orthogonalizes each matrix's momentum, so that the update is equally large in all directions.

    - Use: The hidden matrices of transformers and convolutional networks. If you pass the model,
      the `fallback` optimizer updates all other parameters. It is `adamw` by default; set it to
      null to use none.
    - Memory: One value per weight.
    - Tuning: Try a learning rate of 0.02. Or keep AdamW's, and set
      `adjust_lr_fn="match_rms_adamw"`; only then does an `adamw` fallback inherit the learning rate
      and weight decay. The fallback always inherits `maximize`, percentile clipping, the transforms
      and the storage options.
    - Pitfalls: If you pass parameters instead of the model, Muon cannot tell embeddings and heads
      from hidden matrices. "Rows" and "columns" refer to the stored tensor, which is transposed in
      transformers' Conv1D.
    - Paper: Keller Jordan and others, Muon: an optimizer for hidden layers in neural networks,
      2024. For Polar Express, Amsel and others, arXiv 2505.16932.
    """

    name = "muon"
    options = MuonOptions
    elementwise = False
    uses_step_count = False
    scratch = ("work",)
    fallback = "adamw"
    replaces = "torch.optim.Muon"
    keyword_only: ClassVar[tuple[str, ...]] = ("stacked", "split", "split_along", "precision")
    contract_hints = ContractHints(
        needs={"split_along": {"split": 2}},
        values={
            "eps": [50.0],
            "adjust_lr_fn": ["match_rms_adamw", "sqrt_max"],
            "ns_coefficients": [(3.0, -3.2, 1.2), "polar_express"],
            "precision": [],
        },
        shapes=[(8, 20), (20, 6), (8, 20), (4, 6, 4)],
    )

    def check_shape(self, options: MuonOptions, shape: Shape) -> str | None:
        if problem := check_matrix(self.name, shape):
            return problem
        length, split = _matrix(options, shape)[options.split_along == "columns"], options.split
        sides = f"its {length} {options.split_along}"
        if isinstance(split, int):
            return f"{sides} do not split {split} ways; change split" if length % split else None
        if sum(split) != length:
            remedy = "change split, or give it in a rule that matches only the fused matrices"
            return f"{sides} are not the {sum(split)} that {list(split)} adds up to; {remedy}"
        return None

    def shared_with_fallback(self, options: MuonOptions) -> tuple[str, ...]:
        return ("lr", "weight_decay") if options.adjust_lr_fn == "match_rms_adamw" else ()

    def slots(self, options: MuonOptions, shape: Shape) -> Slots:
        # Orthogonalizing would raise the noise of 4 bits to the size of the signal.
        return {"momentum_buffer": Slot(min_bits=8)}

    def stages(self, options: MuonOptions, step: Step) -> list[Stage]:
        if 0 in step.shape:
            return []
        factor = rate_factor(options, *part_shapes(options, step.shape)[0][1:])
        return [
            Pass(update_momentum),
            TorchStage(orthogonalise, same_at_every_step=True),
            Update(scaled_work, factor=factor),
        ]
