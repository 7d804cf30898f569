"""KL-Shampoo: Shampoo, with each Gram matrix taken of the gradient as the others whiten it.

`gram_N`, `basis_N` and `eigenvalues_N` belong to dimension N. The eigenvalues are the diagonal of
the Gram matrix in its basis. They are kept, as it takes a matrix product to find them.
"""

from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from downslope.algorithms.adam import debiased_beta
from downslope.algorithms.base import (
    Algorithm,
    Array,
    Pass,
    Shape,
    Slot,
    Slots,
    Stage,
    Step,
    TorchStage,
    Update,
)
from downslope.algorithms.eigenbases import average_gram, eigenvectors, merged, refine, rotate
from downslope.algorithms.hints import ContractHints
from downslope.algorithms.matrices import check_matrix
from downslope.algorithms.options import (
    Beta,
    Betas,
    DecoupledDecay,
    NonNegative,
    Options,
    Positive,
    PositiveCount,
    Rate,
)
from downslope.algorithms.other_names import Argument, OtherNames, ignored, means, refused
from downslope.algorithms.products import product
from downslope.algorithms.registry import register_optimizer
from downslope.ir.graph import Value
from downslope.ir.ops import ema
from downslope.ir.tracing import Hyperparameters, State


class KLShampooOptions(Options):
    lr: Rate = 3e-3
    betas: Betas = (0.9, 0.95)
    shampoo_beta: Beta | None = None
    """Decay rate of the preconditioners. By default, beta2."""
    eps: Positive = 1e-8
    """The minimum eigenvalue to divide by."""
    weight_decay: DecoupledDecay = 0.01
    precondition_frequency: PositiveCount = 2
    """Recompute the eigenbases every this many steps."""
    max_precond_dim: PositiveCount = 2048
    """Dimensions longer than this are not preconditioned."""
    merge_dims: bool = True
    """Merge the dimensions after the first, as long as the result fits in `max_precond_dim`."""
    init_factor: NonNegative = 0.1
    """The preconditioners start as this times the identity. If 0, they start from the first
    gradient."""


class _Factor(NamedTuple):
    """One dimension's state, for a stack of tensors."""

    gram: Tensor
    basis: Tensor
    eigenvalues: Tensor


def _view(options: KLShampooOptions, shape: Shape) -> tuple[Shape, list[int]]:
    """The shape to work in, and its dimensions that have a factor."""
    if 0 in shape:
        return shape, []
    if options.merge_dims:
        shape = (shape[0], *merged(shape[:0:-1], options.max_precond_dim)[::-1])
    return shape, [dim for dim, size in enumerate(shape) if 1 < size <= options.max_precond_dim]


def _scaled(x: Tensor, scales: Mapping[int, Tensor]) -> Tensor:
    """`x`, multiplied in place along some dimensions."""
    for dim, scale in scales.items():
        x *= scale.view(len(x), *(-1 if at == dim else 1 for at in range(x.dim() - 1)))
    return x


def _update_eigenvalues(factor: _Factor) -> None:
    torch.sum(product(factor.gram, factor.basis).mul_(factor.basis), 1, out=factor.eigenvalues)


def _initialize(factor: _Factor, g: Tensor, dim: int, init_factor: float) -> None:
    if init_factor:
        factor.gram.zero_().diagonal(dim1=1, dim2=2).fill_(init_factor)
        factor.basis.zero_().diagonal(dim1=1, dim2=2).fill_(1)
        factor.eigenvalues.fill_(init_factor)
    else:
        average_gram(factor.gram, g, dim, 0)
        factor.basis.copy_(eigenvectors(factor.gram))
        _update_eigenvalues(factor)


def _update_factors(factors: Mapping[int, _Factor], g: Tensor, beta: float, eps: float) -> None:
    """Move each factor towards the Gram matrix of `g`, whitened along its other dimensions."""
    scales = {
        dim: it.eigenvalues.clamp(min=eps).mul_(g.shape[dim + 1]).rsqrt_()
        for dim, it in factors.items()
    }
    for dim in sorted(factors, key=lambda dim: -g.shape[dim + 1]):
        others = [other for other in factors if other != dim]
        white = rotate(g, {other: factors[other].basis for other in others})
        white = _scaled(white, {other: scales[other] for other in others})
        average_gram(factors[dim].gram, white, dim, beta)
    # The shortest dimension came last, as it is the cheapest to rotate as well.
    squares = _scaled(rotate(white, {dim: factors[dim].basis}), {dim: scales[dim]}).square_()
    for dim, factor in factors.items():
        sums = squares.sum([at for at in range(1, g.dim()) if at != dim + 1])
        factor.eigenvalues.lerp_(sums / scales[dim] / scales[dim], 1 - beta)


def _refresh(factor: _Factor, eps: float) -> None:
    """The shift keeps rounding from choosing the basis where the Gram matrix is singular."""
    rounding = 64 * factor.gram.shape[1] * torch.finfo(factor.gram.dtype).eps
    factor.basis.copy_(refine(factor.gram, factor.basis, max(eps, min(rounding, 0.125)))[0])
    _update_eigenvalues(factor)


def _balance(factors: Mapping[int, _Factor]) -> None:
    """Only the factors' product is defined. Give them one size, so that none drifts off."""
    peaks = torch.stack([it.gram.diagonal(dim1=1, dim2=2).amax(1) for it in factors.values()])
    logs = peaks.clamp_(min=torch.finfo(peaks.dtype).tiny).log_()
    for factor, scale in zip(factors.values(), (logs.mean(0) - logs).exp_(), strict=True):
        factor.gram.mul_(scale[:, None, None])
        factor.eigenvalues.mul_(scale[:, None])


def precondition(step: Step) -> None:
    """Whiten the momentum in `work`, and then learn from the gradient in `spare`."""
    options, (shape, dims) = step.options, _view(step.options, step.shape)
    m, g = (step.scratch(name).view(-1, *shape) for name in ("work", "spare"))
    factors = {dim: _Factor(*(step.read(f"{it}_{dim}") for it in _Factor._fields)) for dim in dims}
    for dim, factor in factors.items():
        if step.is_new(f"basis_{dim}"):
            _initialize(factor, g, dim, options.init_factor)
    if step.t > 1:
        bases = {dim: it.basis for dim, it in factors.items()}
        roots = {dim: it.eigenvalues.clamp(min=options.eps).rsqrt_() for dim, it in factors.items()}
        m.copy_(rotate(_scaled(rotate(m, bases), roots), bases, back=True))
        beta = options.betas[1] if options.shampoo_beta is None else options.shampoo_beta
        _update_factors(factors, g, debiased_beta(beta, step.t), options.eps)
        if step.t % options.precondition_frequency == 0:
            for factor in factors.values():
                _refresh(factor, options.eps)
        if len(factors) > 1:
            _balance(factors)
    for dim, factor in factors.items():
        for name, stacked in factor._asdict().items():
            step.write(f"{name}_{dim}", stacked)


def update_momentum(state: State, hp: Hyperparameters) -> None:
    state.spare = state.g
    if hp.moves:
        state.exp_avg = ema(state.exp_avg, state.g, hp.betas[0])
        state.work = state.exp_avg


def update(state: State, hp: Hyperparameters) -> Value:
    return state.work


def _no_noise(name: str, value: Any) -> dict[str, Any]:
    return refused("leave it out, as no noise is added")(name, value) if value else {}


_LEAVE_OUT = refused("leave it out")
_HEAVYBALL = {
    "cautious_weight_decay": Argument(bool, False, means("cautious_decay")),
    "precondition_1d": Argument(bool, False, refused("vectors go to `fallback`")),
    "warmup_steps": Argument(int, 0, refused("give `schedule` a warmup")),
    "split": Argument(bool, False, refused("raise max_precond_dim")),
    "multi_tensor": Argument(bool, True, ignored),
    "mars": Argument(bool, False, _LEAVE_OUT),
    "caution": Argument(bool, False, means("cautious")),
    "mars_gamma": Argument(float, 0.0025, _LEAVE_OUT),
    "palm": Argument(bool, False, _LEAVE_OUT),
    "precond_scheduler": Argument(tuple[float, float], (1 / 3, 9), _LEAVE_OUT),
    "beta2_scale": Argument(float, 0.8, _LEAVE_OUT),
    "use_precond_schedule": Argument(bool, False, refused("use option_schedules")),
    "gradient_clipping": Argument(type(None), None, refused("use clip")),
    "update_clipping": Argument(type(None), None, refused("use update_clip")),
    "storage_dtype": Argument(str, "float32", refused("use state_bits")),
    "precond_grad_accum": Argument(bool, False, _LEAVE_OUT),
    "compile_step": Argument(bool, False, ignored),
    "promote": Argument(bool, False, ignored),
    "ecc": Argument(type(None), None, refused("use state_bits")),
    "param_ecc": Argument(type(None), None, refused("use rounding")),
    "orig_shapes": Argument(type(None), None, refused("use FSDP2, which keeps the shapes")),
    "dampening": Argument(float, 1e-9, _no_noise),
}
_AFTER_DECAY = "cautious_weight_decay", "precondition_frequency", "max_precond_dim", "merge_dims"


@register_optimizer
class KLShampoo(Algorithm[KLShampooOptions]):
    """Shampoo that fits its two preconditioners to the gradient's covariance by KL divergence.

    - Use: Hidden matrices, when needing fewer steps is worth a slower optimizer. If you pass the
      model, the `fallback` optimizer updates all other parameters, as with Muon.
    - Memory: One value per weight, plus two n by n matrices for each dimension of length n up to
      `max_precond_dim`.
    - Tuning: Start with AdamW's learning rate and weight decay, which an `adamw` fallback inherits.
      Raise `precondition_frequency` to save time. With small gradients, updates stay small until
      the preconditioners have forgotten `init_factor`, so lower it for a short run.
    - Pitfalls: The first step only initializes the preconditioners, and updates no matrix. A
      dimension of length n above `max_precond_dim` is not preconditioned, which makes that matrix's
      updates sqrt(n) times smaller: raise the limit, or that matrix's learning rate. Unlike
      HeavyBall's version, this one adds no noise to the gradient, uses beta2 if `shampoo_beta` is
      unset, and fits the preconditioners jointly even for tensors with three or more dimensions.
    - Paper: Lin and others, arXiv 2509.03378.
    """

    name = "kl_shampoo"
    options = KLShampooOptions
    elementwise = False
    scratch = ("work", "spare")
    fallback = "adamw"
    replaces = "heavyball.KLShampoo"
    positional_flags = (*_AFTER_DECAY, *list(_HEAVYBALL)[1:-1], "init_factor", "dampening")
    other_names = OtherNames(arguments=_HEAVYBALL)
    contract_hints = ContractHints(
        values={"max_precond_dim": [7], "eps": [0.5], "init_factor": [1.0]},
        shapes=[(6, 8), (6, 8), (8, 5), (4, 3, 2)],
    )

    def check_shape(self, options: KLShampooOptions, shape: Shape) -> str | None:
        if problem := check_matrix(self.name, shape):
            return problem
        sides, dims = _view(options, shape)
        if not dims and 0 not in sides and (long := [side for side in sides if side > 1]):
            return (
                f"max_precond_dim={options.max_precond_dim} leaves none of its sides "
                f"preconditioned; raise it to {min(long)} at least, or use another type"
            )
        return None

    def shared_with_fallback(self, options: KLShampooOptions) -> tuple[str, ...]:
        return "lr", "weight_decay"

    def slots(self, options: KLShampooOptions, shape: Shape) -> Slots:
        sides, dims = _view(options, shape)
        # Whitening would raise the noise of 4 bits to the size of the signal.
        slots: Slots = {"exp_avg": Slot(min_bits=8)}
        for dim in dims:
            slots |= {f"{name}_{dim}": Array((sides[dim],) * 2) for name in ("gram", "basis")}
            slots[f"eigenvalues_{dim}"] = Array((sides[dim],))
        return slots

    def stages(self, options: KLShampooOptions, step: Step) -> list[Stage]:
        stages: list[Stage] = [Pass(update_momentum, moves=step.t > 1)]
        if _view(options, step.shape)[1]:
            stages.append(TorchStage(precondition))
        return [*stages, Update(update)] if step.t > 1 else stages
