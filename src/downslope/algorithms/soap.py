"""SOAP: Adam in the eigenbases of Shampoo's matrices.

Both moments are kept in the rotated space. `gram_N` and `basis_N` belong to dimension N.
"""

import math
from typing import Literal

from torch import Tensor

from downslope.algorithms.adam import bias_corrections, moment_slots, uncorrected_ratio
from downslope.algorithms.base import (
    Algorithm,
    Array,
    Pass,
    Shape,
    Slots,
    Stage,
    Step,
    TorchStage,
    Update,
)
from downslope.algorithms.eigenbases import average_gram, eigenvectors, merged, refine, rotate
from downslope.algorithms.hints import ContractHints
from downslope.algorithms.matrices import copy_gradient
from downslope.algorithms.options import (
    Beta,
    Betas,
    DecoupledDecay,
    Eps,
    Options,
    PositiveCount,
    Rate,
)
from downslope.algorithms.registry import register_optimizer
from downslope.ir.graph import Value
from downslope.ir.ops import sqrt, to_float64
from downslope.ir.tracing import Hyperparameters, State
from downslope.transforms.decay import DecayMode


class SOAPOptions(Options):
    lr: Rate = 3e-3
    betas: Betas = (0.95, 0.95)
    shampoo_beta: Beta | Literal[-1] | None = None
    """Decay rate of the preconditioners. If unset or -1, beta2."""
    eps: Eps = 1e-8
    weight_decay: DecoupledDecay = 0.01
    precondition_frequency: PositiveCount = 10
    """Recompute the eigenbases every this many steps."""
    max_precond_dim: PositiveCount = 10000
    """Dimensions longer than this are not preconditioned."""
    merge_dims: bool = False
    """Merge adjacent dimensions, as long as the result fits in `max_precond_dim`."""
    precondition_1d: bool = False
    """Also precondition one-dimensional parameters."""
    normalize_grads: bool = False
    """Scale each update to a root mean square of 1."""
    correct_bias: bool = True
    """Apply Adam's bias correction."""


def _view(options: SOAPOptions, shape: Shape) -> tuple[Shape, list[int]]:
    """The shape to work in, and its dimensions that have a basis."""
    if 0 in shape or len(shape) < (1 if options.precondition_1d else 2):
        return shape, []
    shape = merged(shape, options.max_precond_dim) if options.merge_dims else shape
    return shape, [dim for dim, size in enumerate(shape) if size <= options.max_precond_dim]


def _scratch(step: Step, name: str) -> Tensor:
    return step.scratch(name).view(-1, *_view(step.options, step.shape)[0])


def _bases(step: Step) -> dict[int, Tensor]:
    return {dim: step.read(f"basis_{dim}") for dim in _view(step.options, step.shape)[1]}


def update_grams(step: Step) -> None:
    """Add the gradient in `work` to the Gram matrices, and rotate it."""
    options, g = step.options, _scratch(step, "work")
    beta = options.betas[1] if options.shampoo_beta in (None, -1) else options.shampoo_beta
    for dim in _view(options, step.shape)[1]:
        grams = step.read(f"gram_{dim}")
        average_gram(grams, g, dim, beta)
        step.write(f"gram_{dim}", grams)
        if step.is_new(f"basis_{dim}"):
            step.write(f"basis_{dim}", eigenvectors(grams))
    if step.t > 1:
        g.copy_(rotate(g, _bases(step)))


def rotate_back(step: Step) -> None:
    u = _scratch(step, "work")
    u.copy_(rotate(u, _bases(step), back=True))


def refresh(step: Step) -> None:
    """Move the bases on, and with them the first moment in `work` and the second in `spare`."""
    m, v, bases = _scratch(step, "work"), _scratch(step, "spare"), _bases(step)
    plain = rotate(m, bases, back=True)
    for dim in bases:
        bases[dim], order = refine(step.read(f"gram_{dim}"), bases[dim])
        step.write(f"basis_{dim}", bases[dim])
        index = order.view(len(v), *(-1 if d == dim else 1 for d in range(v.dim() - 1)))
        v.copy_(v.take_along_dim(index, dim + 1))
    m.copy_(rotate(plain, bases))


def adapt(state: State, hp: Hyperparameters) -> None:
    state.work = uncorrected_ratio(state, hp, state.work)
    if hp.normalize_grads:  # Rotating back keeps the norm.
        state.total("u_squares", to_float64(state.work) ** 2)


def update(state: State, hp: Hyperparameters) -> Value:
    scale = 1 / (hp.bias_correction1 * hp.bias_correction2_rsqrt)
    if hp.normalize_grads:
        scale = scale / (1e-30 + sqrt(hp.u_squares / hp.count))
    return state.work * scale


def copy_moments(state: State, hp: Hyperparameters) -> None:
    state.work, state.spare = state.exp_avg, state.exp_avg_sq


def store_moments(state: State, hp: Hyperparameters) -> None:
    state.exp_avg, state.exp_avg_sq = state.work, state.spare


@register_optimizer
class SOAP(Algorithm[SOAPOptions]):
    """Runs Adam in the eigenbasis of Shampoo's preconditioner.

    - Use: When each step is expensive, as with large batches, so that needing fewer steps is worth
      a slower optimizer.
    - Memory: Two values per weight, plus two n by n matrices for each dimension of length n up to
      `max_precond_dim`.
    - Tuning: Start with the defaults. Raise `precondition_frequency` to save time, and lower
      `max_precond_dim` to save memory.
    - Pitfalls: The first step only computes the eigenbases, and updates no weights, so `step` is
      one higher than in the authors' code. If a preconditioner is singular, part of its eigenbasis
      depends on rounding, so results differ between kinds of hardware.
    - Paper: Vyas and others, arXiv 2409.11321.
    """

    name = "soap"
    options = SOAPOptions
    elementwise = False
    scratch = ("work", "spare")
    positional_flags = ("data_format", "correct_bias")
    contract_hints = ContractHints(
        needs={"merge_dims": {"max_precond_dim": 6}},
        values={"max_precond_dim": [5]},
        # The result is only defined where every Gram matrix has distinct eigenvalues.
        shapes=[(8, 8), (8, 8), (2, 3, 6), (2,)],
        all_stages={"precondition_frequency": 2},
    )

    def decay_mode(self, options: SOAPOptions) -> DecayMode:
        return "decoupled_after"

    def slots(self, options: SOAPOptions, shape: Shape) -> Slots:
        sizes, dims = _view(options, shape)
        kinds = ("gram", "basis")
        return moment_slots() | {f"{k}_{d}": Array((sizes[d],) * 2) for d in dims for k in kinds}

    def stages(self, options: SOAPOptions, step: Step) -> list[Stage]:
        t, rotated = step.t - 1, bool(_view(options, step.shape)[1])
        stages: list[Stage] = [Pass(copy_gradient), *[TorchStage(update_grams)] * rotated]
        if t == 0:  # The first call only finds the bases.
            return stages
        corrections = bias_corrections(options.betas if options.correct_bias else (0, 0), t)
        stages += [Pass(adapt), *[TorchStage(rotate_back)] * rotated]
        stages.append(Update(update, count=math.prod(step.shape), **corrections))
        if rotated and t % options.precondition_frequency == 0:
            stages += [Pass(copy_moments), TorchStage(refresh), Pass(store_moments)]
        return stages
