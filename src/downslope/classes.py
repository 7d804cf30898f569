"""A class for each built-in algorithm, with the signature of the optimizer that it replaces.

The options are documented, and checked, in `downslope.algorithms`.
"""

import math
from collections.abc import Mapping
from typing import Any, ClassVar, TypedDict, Unpack

from torch import Tensor

from downslope.algorithms.registry import ALGORITHMS
from downslope.config.blocks import spellings
from downslope.config.parameters import Params
from downslope.config.settings import NonFinite
from downslope.errors import ConfigError
from downslope.kernels.backends import BackendName
from downslope.optimizer import Optimizer

Number = float | Tensor
Pair = tuple[Number, Number]


class Shared(TypedDict, total=False):
    """The keyword arguments that every class takes."""

    maximize: bool
    clip: Mapping[str, float | None] | None
    nonfinite: NonFinite | None
    backend: BackendName
    foreach: bool | None
    fused: bool | None
    capturable: bool
    differentiable: bool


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
