"""A class for each built-in algorithm, with the signature of the optimizer that it replaces.

The options are documented, and checked, in `downslope.algorithms`.
"""

import math
import os
from collections.abc import Mapping
from typing import Any, ClassVar, Literal, TypedDict, Unpack

from torch import Tensor

from downslope.algorithms.registry import ALGORITHMS
from downslope.backends.selection import BackendName
from downslope.config.blocks import spellings
from downslope.config.parameters import Params
from downslope.config.settings import NonFinite
from downslope.errors import ConfigError
from downslope.optimizer import Optimizer

Number = float | Tensor
Pair = tuple[Number, Number]


class Scheduling(TypedDict, total=False):
    """The keyword arguments that every class adds to its reference's."""

    schedule: Mapping[str, Any] | str | None
    total_steps: int | None
    steps_per_epoch: int | None


class Features(Scheduling, total=False):
    """Those, and the ones that LBFGS does not take."""

    clip: Mapping[str, float | None] | None
    percentile_clipping: int
    nonfinite: NonFinite | None
    backend: BackendName
    state_bits: Literal[8, 16, 32]
    min_quantized_size: int
    rounding: Literal["stochastic", "kahan", "master", "nearest"] | None
    paged: bool
    page_dir: str | os.PathLike[str] | None


class Common(Features, total=False):
    """Those, and torch's flags, for a class that takes `foreach` by position."""

    maximize: bool
    fused: bool | None
    capturable: bool
    differentiable: bool


class Shared(Common, total=False):
    """All keyword arguments that classes share."""

    foreach: bool | None


class Named(Optimizer):
    """An optimizer whose constructor's arguments are its recipe."""

    type_name: ClassVar[str]

    def __init__(self, arguments: Mapping[str, Any]) -> None:
        own = {k: v for k, v in arguments.items() if k not in ("self", "params", "__class__")}
        shared = own.pop("shared", {})
        if "type" in shared:
            raise ConfigError.at("type", "is set by the class; use downslope.build to choose one")
        for alias, proper in spellings(ALGORITHMS[self.type_name]).items():
            # Another spelling may stand in for an argument that is at its default.
            default = ALGORITHMS[self.type_name].options.model_fields[proper].default
            if alias in shared and own.get(proper) == default:
                del own[proper]
        super().__init__(arguments["params"], {"type": self.type_name, **own, **shared})


class SGD(Named):
    """Stochastic gradient descent. It replaces `torch.optim.SGD`."""

    type_name = "sgd"

    def __init__(
        self,
        params: Params,
        lr: Number = 1e-3,
        momentum: float = 0.0,
        dampening: float = 0.0,
        weight_decay: Number = 0.0,
        nesterov: bool = False,
        **shared: Unpack[Shared],
    ) -> None:
        super().__init__(locals())


class Adam(Named):
    """Adam. It replaces `torch.optim.Adam`."""

    type_name = "adam"

    def __init__(
        self,
        params: Params,
        lr: Number = 1e-3,
        betas: Pair = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0.0,
        amsgrad: bool = False,
        *,
        decoupled_weight_decay: bool = False,
        **shared: Unpack[Shared],
    ) -> None:
        super().__init__(locals())


class AdamW(Named):
    """Adam with decoupled weight decay. It replaces `torch.optim.AdamW`."""

    type_name = "adamw"

    def __init__(
        self,
        params: Params,
        lr: Number = 1e-3,
        betas: Pair = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 1e-2,
        amsgrad: bool = False,
        **shared: Unpack[Shared],
    ) -> None:
        super().__init__(locals())


class Lion(Named):
    """Lion. It replaces `lion_pytorch.Lion`."""

    type_name = "lion"

    def __init__(
        self,
        params: Params,
        lr: Number = 1e-4,
        betas: Pair = (0.9, 0.99),
        weight_decay: float = 0.0,
        **shared: Unpack[Shared],
    ) -> None:
        super().__init__(locals())


class Prodigy(Named):
    """Prodigy, whose groups show `d` and `effective_lr`. It replaces `prodigyopt.Prodigy`."""

    type_name = "prodigy"

    def __init__(
        self,
        params: Params,
        lr: Number = 1.0,
        betas: Pair = (0.9, 0.999),
        beta3: float | None = None,
        eps: float = 1e-8,
        weight_decay: float = 0.0,
        decouple: bool = True,
        use_bias_correction: bool = False,
        safeguard_warmup: bool = False,
        d0: float = 1e-6,
        d_coef: float = 1.0,
        growth_rate: float = math.inf,
        *,
        slice_p: int = 1,
        warmup_steps: int = 0,
        shared_estimate: bool = True,
        **shared: Unpack[Shared],
    ) -> None:
        super().__init__(locals())


class Adadelta(Named):
    """Adadelta. It replaces `torch.optim.Adadelta`."""

    type_name = "adadelta"

    def __init__(
        self,
        params: Params,
        lr: Number = 1.0,
        rho: float = 0.9,
        eps: float = 1e-6,
        weight_decay: float = 0.0,
        foreach: bool | None = None,
        **shared: Unpack[Common],
    ) -> None:
        super().__init__(locals())


class Adagrad(Named):
    """Adagrad. It replaces `torch.optim.Adagrad`."""

    type_name = "adagrad"

    def __init__(
        self,
        params: Params,
        lr: Number = 1e-2,
        lr_decay: float = 0.0,
        weight_decay: float = 0.0,
        initial_accumulator_value: float = 0.0,
        eps: float = 1e-10,
        foreach: bool | None = None,
        **shared: Unpack[Common],
    ) -> None:
        super().__init__(locals())


class Adamax(Named):
    """Adamax. It replaces `torch.optim.Adamax`."""

    type_name = "adamax"

    def __init__(
        self,
        params: Params,
        lr: Number = 2e-3,
        betas: Pair = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0.0,
        foreach: bool | None = None,
        **shared: Unpack[Common],
    ) -> None:
        super().__init__(locals())


class NAdam(Named):
    """Adam with Nesterov momentum. It replaces `torch.optim.NAdam`."""

    type_name = "nadam"

    def __init__(
        self,
        params: Params,
        lr: Number = 2e-3,
        betas: Pair = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0.0,
        momentum_decay: float = 4e-3,
        decoupled_weight_decay: bool = False,
        **shared: Unpack[Shared],
    ) -> None:
        super().__init__(locals())


class RAdam(Named):
    """Rectified Adam. It replaces `torch.optim.RAdam`."""

    type_name = "radam"

    def __init__(
        self,
        params: Params,
        lr: Number = 1e-3,
        betas: Pair = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0.0,
        decoupled_weight_decay: bool = False,
        **shared: Unpack[Shared],
    ) -> None:
        super().__init__(locals())


class RMSprop(Named):
    """RMSprop. It replaces `torch.optim.RMSprop`."""

    type_name = "rmsprop"

    def __init__(
        self,
        params: Params,
        lr: Number = 1e-2,
        alpha: float = 0.99,
        eps: float = 1e-8,
        weight_decay: float = 0.0,
        momentum: float = 0.0,
        centered: bool = False,
        capturable: bool = False,
        foreach: bool | None = None,
        maximize: bool = False,
        differentiable: bool = False,
        **shared: Unpack[Features],
    ) -> None:
        super().__init__(locals())


class LBFGS(Named):
    """torch's L-BFGS. It takes one group and a closure, and has no clipping or storage options."""

    type_name = "lbfgs"

    def __init__(
        self,
        params: Params,
        lr: Number = 1.0,
        max_iter: int = 20,
        max_eval: int | None = None,
        tolerance_grad: float = 1e-7,
        tolerance_change: float = 1e-9,
        history_size: int = 100,
        line_search_fn: Literal["strong_wolfe"] | None = None,
        **shared: Unpack[Scheduling],
    ) -> None:
        super().__init__(locals())


class LAMB(Named):
    """LAMB: Adam's direction, with a trust ratio for each tensor."""

    type_name = "lamb"

    def __init__(
        self,
        params: Params,
        lr: Number = 1e-3,
        betas: Pair = (0.9, 0.999),
        eps: float = 1e-6,
        weight_decay: float = 0.0,
        *,
        bias_correction: bool = True,
        amsgrad: bool = False,
        adam_w_mode: bool = True,
        max_unorm: float | None = None,
        **shared: Unpack[Shared],
    ) -> None:
        super().__init__(locals())


class LARS(Named):
    """LARS: SGD, with a trust ratio for each tensor."""

    type_name = "lars"

    def __init__(
        self,
        params: Params,
        lr: Number = 1.0,
        momentum: float = 0.9,
        dampening: float = 0.0,
        weight_decay: float = 0.0,
        nesterov: bool = False,
        *,
        trust_coeff: float = 1e-3,
        eps: float = 1e-8,
        max_unorm: float | None = None,
        **shared: Unpack[Shared],
    ) -> None:
        super().__init__(locals())


class Adafactor(Named):
    """Adafactor. It replaces transformers' `Adafactor`; torch's is another algorithm."""

    type_name = "adafactor"

    def __init__(
        self,
        params: Params,
        lr: Number | None = None,
        eps: tuple[float, float] = (1e-30, 1e-3),
        clip_threshold: float = 1.0,
        decay_rate: float = -0.8,
        beta1: float | None = None,
        weight_decay: float = 0.0,
        scale_parameter: bool = True,
        relative_step: bool = True,
        warmup_init: bool = False,
        **shared: Unpack[Shared],
    ) -> None:
        super().__init__(locals())


class ScheduleFreeAdamW(Named):
    """Schedule-free AdamW. It replaces `schedulefree.AdamWScheduleFree`."""

    type_name = "schedule_free_adamw"

    def __init__(
        self,
        params: Params,
        lr: Number = 2.5e-3,
        betas: Pair = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0.0,
        warmup_steps: int = 0,
        r: float = 0.0,
        weight_lr_power: float = 2.0,
        foreach: bool | None = None,
        **shared: Unpack[Common],
    ) -> None:
        super().__init__(locals())


class Muon(Named):
    """Muon. It replaces `torch.optim.Muon`, and hands what is no hidden matrix to `fallback`."""

    type_name = "muon"

    def __init__(
        self,
        params: Params,
        lr: Number = 1e-3,
        weight_decay: float = 0.1,
        momentum: float = 0.95,
        nesterov: bool = True,
        ns_coefficients: tuple[float, float, float] = (3.4445, -4.7750, 2.0315),
        eps: float = 1e-7,
        ns_steps: int = 5,
        adjust_lr_fn: Literal["original", "match_rms_adamw", "sqrt_max"] | None = None,
        *,
        fallback: str | Mapping[str, Any] | None = "adamw",
        stacked: bool = False,
        split: int = 1,
        split_along: Literal["rows", "columns"] = "rows",
        precision: Literal["auto", "full", "bfloat16"] = "auto",
        **shared: Unpack[Shared],
    ) -> None:
        super().__init__(locals())


class SOAP(Named):
    """SOAP: Adam in the eigenbases of Shampoo's matrices."""

    type_name = "soap"

    def __init__(
        self,
        params: Params,
        lr: Number = 3e-3,
        betas: Pair = (0.95, 0.95),
        shampoo_beta: float | None = None,
        eps: float = 1e-8,
        weight_decay: float = 0.01,
        precondition_frequency: int = 10,
        max_precond_dim: int = 10000,
        merge_dims: bool = False,
        precondition_1d: bool = False,
        normalize_grads: bool = False,
        *,
        correct_bias: bool = True,
        **shared: Unpack[Shared],
    ) -> None:
        super().__init__(locals())
