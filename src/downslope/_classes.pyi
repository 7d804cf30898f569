"""The classes that `classes.py` builds, for editors, type checkers and the API page.

Made by `make docs`; do not edit.
"""

from collections.abc import Mapping, Sequence
from math import inf
from os import PathLike
from typing import Any, Literal, TypedDict, Unpack

from torch import Tensor

from downslope.classes import Named
from downslope.config.parameters import Params

__all__ = [
    'ADOPT',
    'APOLLO',
    'APOLLOAdamW',
    'AdEMAMix',
    'AdEMAMix32bit',
    'AdEMAMix8bit',
    'Adadelta',
    'Adafactor',
    'Adagrad',
    'Adagrad32bit',
    'Adagrad8bit',
    'Adam',
    'Adam32bit',
    'Adam4bit',
    'Adam8bit',
    'AdamW',
    'AdamW32bit',
    'AdamW4bit',
    'AdamW8bit',
    'AdamWHF',
    'AdamWScheduleFree',
    'Adamax',
    'Adopt',
    'CAME',
    'GaLore',
    'GaLoreAdamW',
    'GaLoreAdamW8bit',
    'KLShampoo',
    'LAMB',
    'LARS',
    'LARS32bit',
    'LBFGS',
    'Lion',
    'Lion32bit',
    'Lion8bit',
    'Muon',
    'NAdam',
    'NorMuon',
    'PagedAdEMAMix',
    'PagedAdEMAMix32bit',
    'PagedAdEMAMix8bit',
    'PagedAdam',
    'PagedAdam32bit',
    'PagedAdam8bit',
    'PagedAdamW',
    'PagedAdamW32bit',
    'PagedAdamW8bit',
    'PagedLion',
    'PagedLion32bit',
    'PagedLion8bit',
    'Prodigy',
    'ProdigyPlusScheduleFree',
    'RAdam',
    'RAdamScheduleFree',
    'RMSprop',
    'RMSprop32bit',
    'RMSprop8bit',
    'SGD',
    'SGD32bit',
    'SGD8bit',
    'SGDScheduleFree',
    'SOAP',
    'ScheduleFreeAdamW',
    'StableAdamW',
]

class Shared(TypedDict, total=False):
    schedule: str | Mapping[str, Any] | None
    option_schedules: Mapping[str, str | Mapping[str, Any] | None] | None
    total_steps: int | None
    steps_per_epoch: int | None
    epochs: float | None
    accumulation_steps: int
    nonfinite: Literal['skip', 'raise', 'propagate'] | None
    backend: Literal['auto', 'cpu', 'triton', 'torch', 'numba']
    gradients: Literal['keep', 'release', 'compress', 'offload']
    layer_decay: float
    monitor: bool | int | Mapping[str, Any] | None
    groups: Sequence[Mapping[str, Any]] | None
    clip: float | Mapping[str, float | None] | None
    maximize: bool
    percentile_clipping: int
    cautious: bool
    cautious_decay: bool
    update_clip: float | Literal[False] | None
    schedule_free: Mapping[str, Any] | bool | None
    ema: Mapping[str, Any] | bool | float | None
    state_bits: Literal[4, 8, 16, 32]
    min_quantized_size: int
    rounding: Literal['stochastic', 'kahan', 'master', 'nearest'] | None
    paged: bool
    page_dir: str | PathLike[str] | None
    foreach: bool | None
    fused: bool | None
    capturable: bool
    differentiable: bool

class SharedWithoutForeach(TypedDict, total=False):
    schedule: str | Mapping[str, Any] | None
    option_schedules: Mapping[str, str | Mapping[str, Any] | None] | None
    total_steps: int | None
    steps_per_epoch: int | None
    epochs: float | None
    accumulation_steps: int
    nonfinite: Literal['skip', 'raise', 'propagate'] | None
    backend: Literal['auto', 'cpu', 'triton', 'torch', 'numba']
    gradients: Literal['keep', 'release', 'compress', 'offload']
    layer_decay: float
    monitor: bool | int | Mapping[str, Any] | None
    groups: Sequence[Mapping[str, Any]] | None
    clip: float | Mapping[str, float | None] | None
    maximize: bool
    percentile_clipping: int
    cautious: bool
    cautious_decay: bool
    update_clip: float | Literal[False] | None
    schedule_free: Mapping[str, Any] | bool | None
    ema: Mapping[str, Any] | bool | float | None
    state_bits: Literal[4, 8, 16, 32]
    min_quantized_size: int
    rounding: Literal['stochastic', 'kahan', 'master', 'nearest'] | None
    paged: bool
    page_dir: str | PathLike[str] | None
    fused: bool | None
    capturable: bool
    differentiable: bool

class SharedWithoutPercentile_Clipping(TypedDict, total=False):
    schedule: str | Mapping[str, Any] | None
    option_schedules: Mapping[str, str | Mapping[str, Any] | None] | None
    total_steps: int | None
    steps_per_epoch: int | None
    epochs: float | None
    accumulation_steps: int
    nonfinite: Literal['skip', 'raise', 'propagate'] | None
    backend: Literal['auto', 'cpu', 'triton', 'torch', 'numba']
    gradients: Literal['keep', 'release', 'compress', 'offload']
    layer_decay: float
    monitor: bool | int | Mapping[str, Any] | None
    groups: Sequence[Mapping[str, Any]] | None
    clip: float | Mapping[str, float | None] | None
    maximize: bool
    cautious: bool
    cautious_decay: bool
    update_clip: float | Literal[False] | None
    schedule_free: Mapping[str, Any] | bool | None
    ema: Mapping[str, Any] | bool | float | None
    state_bits: Literal[4, 8, 16, 32]
    min_quantized_size: int
    rounding: Literal['stochastic', 'kahan', 'master', 'nearest'] | None
    paged: bool
    page_dir: str | PathLike[str] | None
    foreach: bool | None
    fused: bool | None
    capturable: bool
    differentiable: bool

class Scheduling(TypedDict, total=False):
    schedule: str | Mapping[str, Any] | None
    option_schedules: Mapping[str, str | Mapping[str, Any] | None] | None
    total_steps: int | None
    steps_per_epoch: int | None
    epochs: float | None
    accumulation_steps: int

class SharedWithoutMaximizeForeach(TypedDict, total=False):
    schedule: str | Mapping[str, Any] | None
    option_schedules: Mapping[str, str | Mapping[str, Any] | None] | None
    total_steps: int | None
    steps_per_epoch: int | None
    epochs: float | None
    accumulation_steps: int
    nonfinite: Literal['skip', 'raise', 'propagate'] | None
    backend: Literal['auto', 'cpu', 'triton', 'torch', 'numba']
    gradients: Literal['keep', 'release', 'compress', 'offload']
    layer_decay: float
    monitor: bool | int | Mapping[str, Any] | None
    groups: Sequence[Mapping[str, Any]] | None
    clip: float | Mapping[str, float | None] | None
    percentile_clipping: int
    cautious: bool
    cautious_decay: bool
    update_clip: float | Literal[False] | None
    schedule_free: Mapping[str, Any] | bool | None
    ema: Mapping[str, Any] | bool | float | None
    state_bits: Literal[4, 8, 16, 32]
    min_quantized_size: int
    rounding: Literal['stochastic', 'kahan', 'master', 'nearest'] | None
    paged: bool
    page_dir: str | PathLike[str] | None
    fused: bool | None
    capturable: bool
    differentiable: bool

class SharedWithoutCapturableForeachMaximizeDifferentiable(TypedDict, total=False):
    schedule: str | Mapping[str, Any] | None
    option_schedules: Mapping[str, str | Mapping[str, Any] | None] | None
    total_steps: int | None
    steps_per_epoch: int | None
    epochs: float | None
    accumulation_steps: int
    nonfinite: Literal['skip', 'raise', 'propagate'] | None
    backend: Literal['auto', 'cpu', 'triton', 'torch', 'numba']
    gradients: Literal['keep', 'release', 'compress', 'offload']
    layer_decay: float
    monitor: bool | int | Mapping[str, Any] | None
    groups: Sequence[Mapping[str, Any]] | None
    clip: float | Mapping[str, float | None] | None
    percentile_clipping: int
    cautious: bool
    cautious_decay: bool
    update_clip: float | Literal[False] | None
    schedule_free: Mapping[str, Any] | bool | None
    ema: Mapping[str, Any] | bool | float | None
    state_bits: Literal[4, 8, 16, 32]
    min_quantized_size: int
    rounding: Literal['stochastic', 'kahan', 'master', 'nearest'] | None
    paged: bool
    page_dir: str | PathLike[str] | None
    fused: bool | None

class ADOPT(Named):
    """Normalizes each gradient by the second moment of earlier gradients, then applies momentum.
    It replaces `timm.optim.Adopt`.

    - Use: Instead of Adam, when Adam only converges with a tuned beta2.
    - Memory: Two values per weight. The second moment is stored in at least 16 bits.
    - Tuning: The same as for Adam. Set `decoupled` for AdamW-style weight decay.
    - Pitfalls: The first step only initializes the second moment, and updates no weights. That
      single gradient is forgotten slowly, so early steps depend on `clip_exp`. The authors' code,
      which axolotl runs as `adopt_adamw`, uses `clip_exp=0.25`.
    - Paper: Taniguchi and others, arXiv 2411.02853.

    It also takes these keywords: schedule, option_schedules, total_steps, steps_per_epoch, epochs,
    accumulation_steps, nonfinite, backend, gradients, layer_decay, monitor, groups, clip, maximize,
    percentile_clipping, cautious, cautious_decay, update_clip, schedule_free, ema, state_bits,
    min_quantized_size, rounding, paged, page_dir, foreach, fused, capturable, differentiable.
    `downslope describe adopt` explains the options.
    """

    def __init__(
        self,
        params: Params,
        lr: float | Tensor = 0.001,
        betas: tuple[float | Tensor, float | Tensor] = (0.9, 0.9999),
        eps: float = 1e-06,
        clip_exp: float | None = 0.333,
        weight_decay: float | Tensor = 0.0,
        decoupled: bool = False,
        corrected_weight_decay: bool = False,
        *,
        caution: bool = False,
        **shared: Unpack[Shared],
    ) -> None: ...

class APOLLO(Named):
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

    It also takes these keywords: schedule, option_schedules, total_steps, steps_per_epoch, epochs,
    accumulation_steps, nonfinite, backend, gradients, layer_decay, monitor, groups, clip, maximize,
    percentile_clipping, cautious, cautious_decay, update_clip, schedule_free, ema, state_bits,
    min_quantized_size, rounding, paged, page_dir, foreach, fused, capturable, differentiable.
    `downslope describe apollo` explains the options.
    """

    def __init__(
        self,
        params: Params,
        lr: float | Tensor = 0.001,
        betas: tuple[float | Tensor, float | Tensor] = (0.9, 0.999),
        eps: float = 1e-06,
        weight_decay: float | Tensor = 0.0,
        correct_bias: bool = True,
        scale_front: bool = False,
        disable_nl: bool = False,
        no_deprecation_warning: bool = True,
        *,
        fallback: str | Mapping[str, Any] | None = 'adamw_hf',
        correct_eps: bool = False,
        rank: int = 128,
        update_proj_gap: int = 200,
        scale: float = 1.0,
        proj_type: Literal['std', 'reverse_std', 'left', 'right'] = 'std',
        proj: Literal['random', 'svd'] = 'random',
        scale_type: Literal['channel', 'tensor'] = 'channel',
        **shared: Unpack[Shared],
    ) -> None: ...

class APOLLOAdamW(Named):
    """The type `apollo`, with the arguments of `apollo_torch.APOLLOAdamW`. It also takes `APOLLO`'s
    keywords. `downslope describe apollo` explains the options.
    """

    def __init__(
        self,
        params: Params,
        lr: float | Tensor = 0.001,
        betas: tuple[float | Tensor, float | Tensor] = (0.9, 0.999),
        eps: float = 1e-06,
        weight_decay: float | Tensor = 0.0,
        correct_bias: bool = True,
        scale_front: bool = False,
        disable_nl: bool = False,
        no_deprecation_warning: bool = True,
        *,
        fallback: str | Mapping[str, Any] | None = 'adamw_hf',
        correct_eps: bool = False,
        rank: int = 128,
        update_proj_gap: int = 200,
        scale: float = 1.0,
        proj_type: Literal['std', 'reverse_std', 'left', 'right'] = 'std',
        proj: Literal['random', 'svd'] = 'random',
        scale_type: Literal['channel', 'tensor'] = 'channel',
        **shared: Unpack[Shared],
    ) -> None: ...

class AdEMAMix(Named):
    """AdamW with a second, slow momentum that averages over thousands of steps.
    It replaces `bitsandbytes.optim.AdEMAMix`.

    - Use: Pretraining for tens of thousands of steps.
    - Memory: Three values per weight. The slow momentum is stored in at least 16 bits.
    - Tuning: Keep AdamW's learning rate, and set `t_alpha` and `t_beta3` to the length of the run.
      For a run of a few thousand steps, lower beta3 to 0.999.
    - Pitfalls: Without `t_alpha` and `t_beta3`, training can diverge early. If the data changes,
      the slow momentum keeps pulling toward the old data.
    - Paper: Pagliardini and others, arXiv 2409.03137.

    It also takes these keywords: schedule, option_schedules, total_steps, steps_per_epoch, epochs,
    accumulation_steps, nonfinite, backend, gradients, layer_decay, monitor, groups, clip, maximize,
    percentile_clipping, cautious, cautious_decay, update_clip, schedule_free, ema, state_bits,
    min_quantized_size, rounding, paged, page_dir, foreach, fused, capturable, differentiable.
    `downslope describe ademamix` explains the options.
    """

    def __init__(
        self,
        params: Params,
        lr: float | Tensor = 0.001,
        betas: tuple[float | Tensor, float | Tensor, float | Tensor] = (0.9, 0.999, 0.9999),
        alpha: float = 5.0,
        t_alpha: int | None = None,
        t_beta3: int | None = None,
        eps: float = 1e-08,
        weight_decay: float | Tensor = 0.01,
        optim_bits: int = 32,
        min_8bit_size: int = 4096,
        is_paged: bool = False,
        **shared: Unpack[Shared],
    ) -> None: ...

class AdEMAMix32bit(Named):
    """The type `ademamix_32bit`, with the arguments of `bitsandbytes.optim.AdEMAMix32bit`. It also
    takes `AdEMAMix`'s keywords. `downslope describe ademamix` explains the options.
    """

    def __init__(
        self,
        params: Params,
        lr: float | Tensor = 0.001,
        betas: tuple[float | Tensor, float | Tensor, float | Tensor] = (0.9, 0.999, 0.9999),
        alpha: float = 5.0,
        t_alpha: int | None = None,
        t_beta3: int | None = None,
        eps: float = 1e-08,
        weight_decay: float | Tensor = 0.01,
        min_8bit_size: int = 4096,
        is_paged: bool = False,
        *,
        block_wise: bool = True,
        **shared: Unpack[Shared],
    ) -> None: ...

class AdEMAMix8bit(Named):
    """The type `ademamix_8bit`, with the arguments of `bitsandbytes.optim.AdEMAMix8bit`. It also takes
    `AdEMAMix`'s keywords. `downslope describe ademamix` explains the options.
    """

    def __init__(
        self,
        params: Params,
        lr: float | Tensor = 0.001,
        betas: tuple[float | Tensor, float | Tensor, float | Tensor] = (0.9, 0.999, 0.9999),
        alpha: float = 5.0,
        t_alpha: int | None = None,
        t_beta3: int | None = None,
        eps: float = 1e-08,
        weight_decay: float | Tensor = 0.01,
        min_8bit_size: int = 4096,
        is_paged: bool = False,
        *,
        block_wise: bool = True,
        **shared: Unpack[Shared],
    ) -> None: ...

class Adadelta(Named):
    """Scales each gradient by the ratio of recent updates to recent gradients.
    It replaces `torch.optim.Adadelta`.

    - Use: To reproduce older work.
    - Memory: Two values per weight.
    - Tuning: Leave `lr` at 1. Raise `eps` for larger first steps.
    - Pitfalls: It starts slowly.
    - Paper: Zeiler, arXiv 1212.5701.

    It also takes these keywords: schedule, option_schedules, total_steps, steps_per_epoch, epochs,
    accumulation_steps, nonfinite, backend, gradients, layer_decay, monitor, groups, clip, maximize,
    percentile_clipping, cautious, cautious_decay, update_clip, schedule_free, ema, state_bits,
    min_quantized_size, rounding, paged, page_dir, foreach, fused, capturable, differentiable.
    `downslope describe adadelta` explains the options.
    """

    def __init__(
        self,
        params: Params,
        lr: float | Tensor = 1.0,
        rho: float = 0.9,
        eps: float = 1e-06,
        weight_decay: float | Tensor = 0.0,
        foreach: bool | None = None,
        **shared: Unpack[SharedWithoutForeach],
    ) -> None: ...

class Adafactor(Named):
    """Adam without momentum, with each matrix's second moment stored as row and column means.
    It replaces `transformers.Adafactor`.

    - Use: T5-style models, and models whose Adam state would not fit in memory.
    - Memory: One value per row and per column of a matrix, and one per weight of a vector. `beta1`
      adds one value per weight.
    - Tuning: To fine-tune, set `lr=1e-3, relative_step=False, scale_parameter=False`.
    - Pitfalls: With `relative_step`, `lr` is None, so you cannot use a scheduler. This is
      transformers' algorithm, not `torch.optim.Adafactor`.
    - Paper: Shazeer and Stern, arXiv 1804.04235.

    It also takes these keywords: schedule, option_schedules, total_steps, steps_per_epoch, epochs,
    accumulation_steps, nonfinite, backend, gradients, layer_decay, monitor, groups, clip, maximize,
    percentile_clipping, cautious, cautious_decay, update_clip, schedule_free, ema, state_bits,
    min_quantized_size, rounding, paged, page_dir, foreach, fused, capturable, differentiable.
    `downslope describe adafactor` explains the options.
    """

    def __init__(
        self,
        params: Params,
        lr: float | Tensor | None = None,
        eps: tuple[float, float] = (1e-30, 0.001),
        clip_threshold: float = 1.0,
        decay_rate: float = -0.8,
        beta1: float | None = None,
        weight_decay: float | Tensor = 0.0,
        scale_parameter: bool = True,
        relative_step: bool = True,
        warmup_init: bool = False,
        **shared: Unpack[Shared],
    ) -> None: ...

class Adagrad(Named):
    """Divides each gradient by the square root of the sum of its past squares.
    It replaces `torch.optim.Adagrad`.

    - Use: Sparse features and large embedding tables. Without weight decay, a sparse gradient
      updates only its own rows.
    - Memory: One value per weight.
    - Tuning: Try learning rates from 0.01 to 0.5.
    - Pitfalls: The step size only ever shrinks, so long runs stall.
    - Paper: Duchi, Hazan and Singer, Adaptive subgradient methods, 2011.

    It also takes these keywords: schedule, option_schedules, total_steps, steps_per_epoch, epochs,
    accumulation_steps, nonfinite, backend, gradients, layer_decay, monitor, groups, clip, maximize,
    percentile_clipping, cautious, cautious_decay, update_clip, schedule_free, ema, state_bits,
    min_quantized_size, rounding, paged, page_dir, foreach, fused, capturable, differentiable.
    `downslope describe adagrad` explains the options.
    """

    def __init__(
        self,
        params: Params,
        lr: float | Tensor = 0.01,
        lr_decay: float = 0.0,
        weight_decay: float | Tensor = 0.0,
        initial_accumulator_value: float = 0.0,
        eps: float = 1e-10,
        foreach: bool | None = None,
        **shared: Unpack[SharedWithoutForeach],
    ) -> None: ...

class Adagrad32bit(Named):
    """The type `adagrad_32bit`, with the arguments of `bitsandbytes.optim.Adagrad32bit`. It also takes
    `Adagrad`'s keywords. `downslope describe adagrad` explains the options.
    """

    def __init__(
        self,
        params: Params,
        lr: float | Tensor = 0.01,
        lr_decay: float = 0.0,
        weight_decay: float | Tensor = 0.0,
        initial_accumulator_value: float = 0.0,
        eps: float = 1e-10,
        optim_bits: int = 32,
        args: None = None,
        min_8bit_size: int = 4096,
        *,
        block_wise: bool = True,
        **shared: Unpack[Shared],
    ) -> None: ...

class Adagrad8bit(Named):
    """The type `adagrad_8bit`, with the arguments of `bitsandbytes.optim.Adagrad8bit`. It also takes
    `Adagrad`'s keywords. `downslope describe adagrad` explains the options.
    """

    def __init__(
        self,
        params: Params,
        lr: float | Tensor = 0.01,
        lr_decay: float = 0.0,
        weight_decay: float | Tensor = 0.0,
        initial_accumulator_value: float = 0.0,
        eps: float = 1e-10,
        optim_bits: int = 8,
        args: None = None,
        min_8bit_size: int = 4096,
        *,
        block_wise: bool = True,
        **shared: Unpack[Shared],
    ) -> None: ...

class Adam(Named):
    """Divides a running mean of the gradient by its running root mean square.
    It replaces `torch.optim.Adam`.

    - Use: To reproduce work that used Adam. Otherwise use `adamw`.
    - Memory: Two values per weight, or three with `amsgrad`.
    - Tuning: Try learning rates from 1e-4 to 3e-3.
    - Pitfalls: `weight_decay` is an L2 penalty, which is normalized along with the gradient. It has
      little effect on weights with large gradients.
    - Paper: Kingma and Ba, arXiv 1412.6980.

    It also takes these keywords: schedule, option_schedules, total_steps, steps_per_epoch, epochs,
    accumulation_steps, nonfinite, backend, gradients, layer_decay, monitor, groups, clip, maximize,
    percentile_clipping, cautious, cautious_decay, update_clip, schedule_free, ema, state_bits,
    min_quantized_size, rounding, paged, page_dir, foreach, fused, capturable, differentiable.
    `downslope describe adam` explains the options.
    """

    def __init__(
        self,
        params: Params,
        lr: float | Tensor = 0.001,
        betas: tuple[float | Tensor, float | Tensor] = (0.9, 0.999),
        eps: float = 1e-08,
        weight_decay: float | Tensor = 0.0,
        amsgrad: bool = False,
        *,
        decoupled_weight_decay: bool = False,
        **shared: Unpack[Shared],
    ) -> None: ...

class Adam32bit(Named):
    """The type `adam_32bit`, with the arguments of `bitsandbytes.optim.Adam32bit`. It also takes
    `Adam`'s keywords. `downslope describe adam` explains the options.
    """

    def __init__(
        self,
        params: Params,
        lr: float | Tensor = 0.001,
        betas: tuple[float | Tensor, float | Tensor] = (0.9, 0.999),
        eps: float = 1e-08,
        weight_decay: float | Tensor = 0.0,
        amsgrad: bool = False,
        optim_bits: int = 32,
        args: None = None,
        min_8bit_size: int = 4096,
        is_paged: bool = False,
        *,
        decoupled_weight_decay: bool = True,
        block_wise: bool = True,
        **shared: Unpack[Shared],
    ) -> None: ...

class Adam4bit(Named):
    """The type `adam_4bit`, with the arguments of `torchao.optim.Adam4bit`. It also takes `Adam`'s
    keywords. `downslope describe adam` explains the options.
    """

    def __init__(
        self,
        params: Params,
        lr: float | Tensor = 0.001,
        betas: tuple[float | Tensor, float | Tensor] = (0.9, 0.999),
        eps: float = 1e-08,
        weight_decay: float | Tensor = 0.0,
        amsgrad: bool = False,
        *,
        decoupled_weight_decay: bool = False,
        block_size: int = 256,
        bf16_stochastic_round: bool | None = None,
        **shared: Unpack[Shared],
    ) -> None: ...

class Adam8bit(Named):
    """The type `adam_8bit`, with the arguments of `bitsandbytes.optim.Adam8bit`. It also takes
    `Adam`'s keywords. `downslope describe adam` explains the options.
    """

    def __init__(
        self,
        params: Params,
        lr: float | Tensor = 0.001,
        betas: tuple[float | Tensor, float | Tensor] = (0.9, 0.999),
        eps: float = 1e-08,
        weight_decay: float | Tensor = 0.0,
        amsgrad: bool = False,
        optim_bits: int = 32,
        args: None = None,
        min_8bit_size: int = 4096,
        is_paged: bool = False,
        *,
        decoupled_weight_decay: bool = True,
        block_wise: bool = True,
        block_size: int = 256,
        bf16_stochastic_round: bool | None = None,
        **shared: Unpack[Shared],
    ) -> None: ...

class AdamW(Named):
    """Adam with decoupled weight decay.
    It replaces `torch.optim.AdamW`.

    - Use: The default choice.
    - Memory: Two values per weight, or three with `amsgrad`.
    - Tuning: Try learning rates from 1e-4 to 3e-3, or a tenth of that to fine-tune. A beta2 of 0.95
      makes large models more stable.
    - Pitfalls: The default weight decay of 0.01 also applies to norms and biases, unless you put
      them in a group without decay.
    - Paper: Loshchilov and Hutter, arXiv 1711.05101.

    It also takes these keywords: schedule, option_schedules, total_steps, steps_per_epoch, epochs,
    accumulation_steps, nonfinite, backend, gradients, layer_decay, monitor, groups, clip, maximize,
    percentile_clipping, cautious, cautious_decay, update_clip, schedule_free, ema, state_bits,
    min_quantized_size, rounding, paged, page_dir, foreach, fused, capturable, differentiable.
    `downslope describe adamw` explains the options.
    """

    def __init__(
        self,
        params: Params,
        lr: float | Tensor = 0.001,
        betas: tuple[float | Tensor, float | Tensor] = (0.9, 0.999),
        eps: float = 1e-08,
        weight_decay: float | Tensor = 0.01,
        amsgrad: bool = False,
        **shared: Unpack[Shared],
    ) -> None: ...

class AdamW32bit(Named):
    """The type `adamw_32bit`, with the arguments of `bitsandbytes.optim.AdamW32bit`. It also takes
    `AdamW`'s keywords. `downslope describe adamw` explains the options.
    """

    def __init__(
        self,
        params: Params,
        lr: float | Tensor = 0.001,
        betas: tuple[float | Tensor, float | Tensor] = (0.9, 0.999),
        eps: float = 1e-08,
        weight_decay: float | Tensor = 0.01,
        amsgrad: bool = False,
        optim_bits: int = 32,
        args: None = None,
        min_8bit_size: int = 4096,
        is_paged: bool = False,
        *,
        block_wise: bool = True,
        **shared: Unpack[Shared],
    ) -> None: ...

class AdamW4bit(Named):
    """The type `adamw_4bit`, with the arguments of `torchao.optim.AdamW4bit`. It also takes `AdamW`'s
    keywords. `downslope describe adamw` explains the options.
    """

    def __init__(
        self,
        params: Params,
        lr: float | Tensor = 0.001,
        betas: tuple[float | Tensor, float | Tensor] = (0.9, 0.999),
        eps: float = 1e-08,
        weight_decay: float | Tensor = 0.01,
        amsgrad: bool = False,
        *,
        block_size: int = 256,
        bf16_stochastic_round: bool | None = None,
        **shared: Unpack[Shared],
    ) -> None: ...

class AdamW8bit(Named):
    """The type `adamw_8bit`, with the arguments of `bitsandbytes.optim.AdamW8bit`. It also takes
    `AdamW`'s keywords. `downslope describe adamw` explains the options.
    """

    def __init__(
        self,
        params: Params,
        lr: float | Tensor = 0.001,
        betas: tuple[float | Tensor, float | Tensor] = (0.9, 0.999),
        eps: float = 1e-08,
        weight_decay: float | Tensor = 0.01,
        amsgrad: bool = False,
        optim_bits: int = 32,
        args: None = None,
        min_8bit_size: int = 4096,
        is_paged: bool = False,
        *,
        block_wise: bool = True,
        block_size: int = 256,
        bf16_stochastic_round: bool | None = None,
        **shared: Unpack[Shared],
    ) -> None: ...

class AdamWHF(Named):
    """AdamW that adds `eps` before the bias correction, and applies weight decay after the update.

    - Use: To reproduce work that used transformers' former `AdamW` class. It is also the fallback
      optimizer of `galore` and `apollo`, as in their authors' code. Otherwise use `adamw`.
    - Memory: Two values per weight.
    - Tuning: The same as for `adamw`.
    - Pitfalls: In the first steps, `eps` has up to 30 times the effect that it has in `adamw`.
    - Paper: Kingma and Ba, arXiv 1412.6980, the end of section 2.

    It also takes these keywords: schedule, option_schedules, total_steps, steps_per_epoch, epochs,
    accumulation_steps, nonfinite, backend, gradients, layer_decay, monitor, groups, clip, maximize,
    percentile_clipping, cautious, cautious_decay, update_clip, schedule_free, ema, state_bits,
    min_quantized_size, rounding, paged, page_dir, foreach, fused, capturable, differentiable.
    `downslope describe adamw_hf` explains the options.
    """

    def __init__(
        self,
        params: Params,
        lr: float | Tensor = 0.001,
        betas: tuple[float | Tensor, float | Tensor] = (0.9, 0.999),
        eps: float = 1e-06,
        weight_decay: float | Tensor = 0.0,
        correct_bias: bool = True,
        no_deprecation_warning: bool = False,
        *,
        correct_eps: bool = False,
        **shared: Unpack[Shared],
    ) -> None: ...

class AdamWScheduleFree(Named):
    """The type `schedule_free_adamw`, with the arguments of `schedulefree.AdamWScheduleFree`. It also
    takes `ScheduleFreeAdamW`'s keywords. `downslope describe schedule_free_adamw` explains the
    options.
    """

    def __init__(
        self,
        params: Params,
        lr: float | Tensor = 0.0025,
        betas: tuple[float | Tensor, float | Tensor] = (0.9, 0.999),
        eps: float = 1e-08,
        weight_decay: float | Tensor = 0.0,
        warmup_steps: int = 0,
        r: float = 0.0,
        weight_lr_power: float = 2.0,
        foreach: bool | None = None,
        **shared: Unpack[SharedWithoutForeach],
    ) -> None: ...

class Adamax(Named):
    """Adam, dividing by a decaying maximum of the gradient's magnitude.
    It replaces `torch.optim.Adamax`.

    - Use: Gradients with rare large spikes.
    - Memory: Two values per weight.
    - Tuning: Use about twice Adam's learning rate.
    - Pitfalls: One spike slows a weight down for about 1 / (1 - beta2) steps.
    - Paper: Kingma and Ba, arXiv 1412.6980.

    It also takes these keywords: schedule, option_schedules, total_steps, steps_per_epoch, epochs,
    accumulation_steps, nonfinite, backend, gradients, layer_decay, monitor, groups, clip, maximize,
    percentile_clipping, cautious, cautious_decay, update_clip, schedule_free, ema, state_bits,
    min_quantized_size, rounding, paged, page_dir, foreach, fused, capturable, differentiable.
    `downslope describe adamax` explains the options.
    """

    def __init__(
        self,
        params: Params,
        lr: float | Tensor = 0.002,
        betas: tuple[float | Tensor, float | Tensor] = (0.9, 0.999),
        eps: float = 1e-08,
        weight_decay: float | Tensor = 0.0,
        foreach: bool | None = None,
        **shared: Unpack[SharedWithoutForeach],
    ) -> None: ...

class Adopt(Named):
    """The type `adopt`, with the arguments of `timm.optim.Adopt`. It also takes `ADOPT`'s keywords.
    `downslope describe adopt` explains the options.
    """

    def __init__(
        self,
        params: Params,
        lr: float | Tensor = 0.001,
        betas: tuple[float | Tensor, float | Tensor] = (0.9, 0.9999),
        eps: float = 1e-06,
        clip_exp: float | None = 0.333,
        weight_decay: float | Tensor = 0.0,
        decoupled: bool = False,
        corrected_weight_decay: bool = False,
        *,
        caution: bool = False,
        **shared: Unpack[Shared],
    ) -> None: ...

class CAME(Named):
    """Adafactor with momentum, scaled down where the updates vary a lot around that momentum.
    It replaces `came_pytorch.CAME`.

    - Use: Diffusion and language models, with half of AdamW's state.
    - Memory: For a matrix, one value per weight, plus two per row and per column. Two values per
      weight for a vector, and three for a 1 x 1 convolution.
    - Tuning: Use 0.5 to 0.9 times AdamW's learning rate, with a warmup.
    - Pitfalls: There is no bias correction, so a matrix's first updates are many times `lr`. A
      convolution is factored over its two kernel dimensions, so a 3 x 3 one takes more state than
      with AdamW.
    - Paper: Luo and others, arXiv 2307.02047.

    It also takes these keywords: schedule, option_schedules, total_steps, steps_per_epoch, epochs,
    accumulation_steps, nonfinite, backend, gradients, layer_decay, monitor, groups, clip, maximize,
    percentile_clipping, cautious, cautious_decay, update_clip, schedule_free, ema, state_bits,
    min_quantized_size, rounding, paged, page_dir, foreach, fused, capturable, differentiable.
    `downslope describe came` explains the options.
    """

    def __init__(
        self,
        params: Params,
        lr: float | Tensor = 0.0002,
        eps: tuple[float, float] = (1e-30, 1e-16),
        clip_threshold: float = 1.0,
        betas: tuple[float | Tensor, float | Tensor, float | Tensor] = (0.9, 0.999, 0.9999),
        weight_decay: float | Tensor = 0.0,
        **shared: Unpack[Shared],
    ) -> None: ...

class GaLore(Named):
    """Runs Adam on the gradient's projection onto its top singular vectors.

    - Use: Full-parameter training when Adam's state does not fit. If you pass the model, GaLore
      updates the hidden matrices, and the `fallback` optimizer updates the rest. The default
      fallback, `adamw_hf`, inherits the options that the two share. Set `fallback` to null to use
      none.
    - Memory: For an m by n matrix with m <= n, two moments of `rank` by n, and a projection of m by
      `rank`. `state_bits` applies to the moments.
    - Tuning: Start with a `rank` of a quarter of the model's width. The paper pretrains with a
      learning rate of 0.01.
    - Pitfalls: Recomputing the projection takes an SVD of every matrix, which is slow. The moments
      carry over to the new projection, so results depend on the signs that the SVD picks, and
      differ between kinds of hardware.
    - Paper: Zhao and others, arXiv 2403.03507.

    It also takes these keywords: schedule, option_schedules, total_steps, steps_per_epoch, epochs,
    accumulation_steps, nonfinite, backend, gradients, layer_decay, monitor, groups, clip, maximize,
    percentile_clipping, cautious, cautious_decay, update_clip, schedule_free, ema, state_bits,
    min_quantized_size, rounding, paged, page_dir, foreach, fused, capturable, differentiable.
    `downslope describe galore` explains the options.
    """

    def __init__(
        self,
        params: Params,
        lr: float | Tensor = 0.001,
        betas: tuple[float | Tensor, float | Tensor] = (0.9, 0.999),
        eps: float = 1e-06,
        weight_decay: float | Tensor = 0.0,
        correct_bias: bool = True,
        no_deprecation_warning: bool = False,
        *,
        fallback: str | Mapping[str, Any] | None = 'adamw_hf',
        correct_eps: bool = False,
        rank: int = 128,
        update_proj_gap: int = 200,
        scale: float = 0.25,
        proj_type: Literal['std', 'reverse_std', 'left', 'right', 'full'] = 'std',
        amsgrad: bool = False,
        **shared: Unpack[Shared],
    ) -> None: ...

class GaLoreAdamW(Named):
    """The type `galore`, with the arguments of `galore_torch.GaLoreAdamW`. It also takes `GaLore`'s
    keywords. `downslope describe galore` explains the options.
    """

    def __init__(
        self,
        params: Params,
        lr: float | Tensor = 0.001,
        betas: tuple[float | Tensor, float | Tensor] = (0.9, 0.999),
        eps: float = 1e-06,
        weight_decay: float | Tensor = 0.0,
        correct_bias: bool = True,
        no_deprecation_warning: bool = False,
        *,
        fallback: str | Mapping[str, Any] | None = 'adamw_hf',
        correct_eps: bool = False,
        rank: int = 128,
        update_proj_gap: int = 200,
        scale: float = 0.25,
        proj_type: Literal['std', 'reverse_std', 'left', 'right', 'full'] = 'std',
        **shared: Unpack[Shared],
    ) -> None: ...

class GaLoreAdamW8bit(Named):
    """The type `galore_8bit`, with the arguments of `galore_torch.GaLoreAdamW8bit`. It also takes
    `GaLore`'s keywords. `downslope describe galore` explains the options.
    """

    def __init__(
        self,
        params: Params,
        lr: float | Tensor = 0.001,
        betas: tuple[float | Tensor, float | Tensor] = (0.9, 0.999),
        eps: float = 1e-08,
        weight_decay: float | Tensor = 0.01,
        amsgrad: bool = False,
        optim_bits: int = 32,
        args: None = None,
        min_8bit_size: int = 4096,
        percentile_clipping: int = 100,
        block_wise: bool = True,
        is_paged: bool = False,
        *,
        fallback: str | Mapping[str, Any] | None = 'adamw_hf',
        correct_bias: bool = True,
        correct_eps: bool = True,
        rank: int = 128,
        update_proj_gap: int = 200,
        scale: float = 0.25,
        proj_type: Literal['std', 'reverse_std', 'left', 'right', 'full'] = 'std',
        **shared: Unpack[SharedWithoutPercentile_Clipping],
    ) -> None: ...

class KLShampoo(Named):
    """Shampoo that fits its two preconditioners to the gradient's covariance by KL divergence.
    It replaces `heavyball.KLShampoo`.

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

    It also takes these keywords: schedule, option_schedules, total_steps, steps_per_epoch, epochs,
    accumulation_steps, nonfinite, backend, gradients, layer_decay, monitor, groups, clip, maximize,
    percentile_clipping, cautious, cautious_decay, update_clip, schedule_free, ema, state_bits,
    min_quantized_size, rounding, paged, page_dir, foreach, fused, capturable, differentiable.
    `downslope describe kl_shampoo` explains the options.
    """

    def __init__(
        self,
        params: Params,
        lr: float | Tensor = 0.003,
        betas: tuple[float | Tensor, float | Tensor] = (0.9, 0.95),
        shampoo_beta: float | None = None,
        eps: float = 1e-08,
        weight_decay: float | Tensor = 0.01,
        cautious_weight_decay: bool = False,
        precondition_frequency: int = 2,
        max_precond_dim: int = 2048,
        merge_dims: bool = True,
        precondition_1d: bool = False,
        warmup_steps: int = 0,
        split: bool = False,
        multi_tensor: bool = True,
        mars: bool = False,
        caution: bool = False,
        mars_gamma: float = 0.0025,
        palm: bool = False,
        precond_scheduler: tuple[float, float] = (0.3333333333333333, 9),
        beta2_scale: float = 0.8,
        use_precond_schedule: bool = False,
        gradient_clipping: None = None,
        update_clipping: None = None,
        storage_dtype: str = 'float32',
        precond_grad_accum: bool = False,
        compile_step: bool = False,
        promote: bool = False,
        ecc: None = None,
        param_ecc: None = None,
        orig_shapes: None = None,
        init_factor: float = 0.1,
        dampening: float = 1e-09,
        *,
        fallback: str | Mapping[str, Any] | None = 'adamw',
        **shared: Unpack[Shared],
    ) -> None: ...

class LAMB(Named):
    """Adam, with each tensor's update rescaled to `lr` times the norm of its weights.

    - Use: Very large batches.
    - Memory: Two values per weight, or three with `amsgrad`.
    - Tuning: Try learning rates from 1e-3 to 2e-2, with a warmup.
    - Pitfalls: Tensors that start small change slowly. Unlike in bitsandbytes, an all-zero tensor
      does change, because the trust ratio is 1 when a norm is 0; and `max_unorm` measures the
      update after bias correction.
    - Paper: You and others, arXiv 1904.00962.

    It also takes these keywords: schedule, option_schedules, total_steps, steps_per_epoch, epochs,
    accumulation_steps, nonfinite, backend, gradients, layer_decay, monitor, groups, clip, maximize,
    percentile_clipping, cautious, cautious_decay, update_clip, schedule_free, ema, state_bits,
    min_quantized_size, rounding, paged, page_dir, foreach, fused, capturable, differentiable.
    `downslope describe lamb` explains the options.
    """

    def __init__(
        self,
        params: Params,
        lr: float | Tensor = 0.001,
        betas: tuple[float | Tensor, float | Tensor] = (0.9, 0.999),
        eps: float = 1e-06,
        weight_decay: float | Tensor = 0.0,
        *,
        bias_correction: bool = True,
        amsgrad: bool = False,
        adam_w_mode: bool = True,
        max_unorm: float | None = None,
        **shared: Unpack[Shared],
    ) -> None: ...

class LARS(Named):
    """SGD with momentum, with each gradient rescaled in proportion to the norm of its weights.

    - Use: Convolutional networks with very large batches.
    - Memory: One value per weight, or none without momentum.
    - Tuning: Try learning rates from 0.5 to 20, with a warmup.
    - Pitfalls: Norms and biases usually train better with `sgd`. `max_unorm` replaces the trust
      ratio with a cap on the update after momentum, so `trust_coeff` and `eps` then have no effect.
    - Paper: You, Gitman and Ginsburg, arXiv 1708.03888.

    It also takes these keywords: schedule, option_schedules, total_steps, steps_per_epoch, epochs,
    accumulation_steps, nonfinite, backend, gradients, layer_decay, monitor, groups, clip, maximize,
    percentile_clipping, cautious, cautious_decay, update_clip, schedule_free, ema, state_bits,
    min_quantized_size, rounding, paged, page_dir, foreach, fused, capturable, differentiable.
    `downslope describe lars` explains the options.
    """

    def __init__(
        self,
        params: Params,
        lr: float | Tensor = 1.0,
        momentum: float = 0.9,
        dampening: float = 0.0,
        weight_decay: float | Tensor = 0.0,
        nesterov: bool = False,
        *,
        trust_coeff: float = 0.001,
        eps: float = 1e-08,
        max_unorm: float | None = None,
        **shared: Unpack[Shared],
    ) -> None: ...

class LARS32bit(Named):
    """The type `lars_32bit`, with the arguments of `bitsandbytes.optim.LARS32bit`. It also takes
    `LARS`'s keywords. `downslope describe lars` explains the options.
    """

    def __init__(
        self,
        params: Params,
        lr: float | Tensor,
        momentum: float = 0.0,
        dampening: float = 0.0,
        weight_decay: float | Tensor = 0.0,
        nesterov: bool = False,
        args: None = None,
        min_8bit_size: int = 4096,
        max_unorm: float | None = 0.02,
        *,
        trust_coeff: float = 0.001,
        eps: float = 1e-08,
        block_wise: bool = True,
        **shared: Unpack[Shared],
    ) -> None: ...

class LBFGS(Named):
    """torch's quasi-Newton method, which calls a closure several times per step.
    It replaces `torch.optim.LBFGS`.

    - Use: Small full-batch problems with a smooth loss.
    - Memory: Two values per weight for each entry of the history.
    - Tuning: Set `line_search_fn="strong_wolfe"`.
    - Pitfalls: It supports only one parameter group, and no other algorithm beside it, clipping,
      weight decay or storage options. If the closure raises an exception, the step is left half
      done.
    - Paper: Liu and Nocedal, On the limited memory BFGS method for large scale optimization, 1989.

    It also takes these keywords: schedule, option_schedules, total_steps, steps_per_epoch, epochs,
    accumulation_steps. `downslope describe lbfgs` explains the options.
    """

    def __init__(
        self,
        params: Params,
        lr: float | Tensor = 1.0,
        max_iter: int = 20,
        max_eval: int | None = None,
        tolerance_grad: float = 1e-07,
        tolerance_change: float = 1e-09,
        history_size: int = 100,
        line_search_fn: Literal['strong_wolfe'] | None = None,
        **shared: Unpack[Scheduling],
    ) -> None: ...

class Lion(Named):
    """Moves every weight by the same amount, in the direction of its momentum's sign.
    It replaces `lion_pytorch.Lion`.

    - Use: Large batches, with half of AdamW's state.
    - Memory: One value per weight.
    - Tuning: Divide AdamW's learning rate by 3 to 10, and multiply its weight decay by the same.
    - Pitfalls: Rarely used weights, such as embedding rows, keep moving as long as their momentum
      is not zero.
    - Paper: Chen and others, arXiv 2302.06675.

    It also takes these keywords: schedule, option_schedules, total_steps, steps_per_epoch, epochs,
    accumulation_steps, nonfinite, backend, gradients, layer_decay, monitor, groups, clip, maximize,
    percentile_clipping, cautious, cautious_decay, update_clip, schedule_free, ema, state_bits,
    min_quantized_size, rounding, paged, page_dir, foreach, fused, capturable, differentiable.
    `downslope describe lion` explains the options.
    """

    def __init__(
        self,
        params: Params,
        lr: float | Tensor = 0.0001,
        betas: tuple[float | Tensor, float | Tensor] = (0.9, 0.99),
        weight_decay: float | Tensor = 0.0,
        use_triton: bool = False,
        decoupled_weight_decay: bool = False,
        **shared: Unpack[Shared],
    ) -> None: ...

class Lion32bit(Named):
    """The type `lion_32bit`, with the arguments of `bitsandbytes.optim.Lion32bit`. It also takes
    `Lion`'s keywords. `downslope describe lion` explains the options.
    """

    def __init__(
        self,
        params: Params,
        lr: float | Tensor = 0.0001,
        betas: tuple[float | Tensor, float | Tensor] = (0.9, 0.99),
        weight_decay: float | Tensor = 0.0,
        args: None = None,
        min_8bit_size: int = 4096,
        is_paged: bool = False,
        *,
        block_wise: bool = True,
        **shared: Unpack[Shared],
    ) -> None: ...

class Lion8bit(Named):
    """The type `lion_8bit`, with the arguments of `bitsandbytes.optim.Lion8bit`. It also takes
    `Lion`'s keywords. `downslope describe lion` explains the options.
    """

    def __init__(
        self,
        params: Params,
        lr: float | Tensor = 0.0001,
        betas: tuple[float | Tensor, float | Tensor] = (0.9, 0.99),
        weight_decay: float | Tensor = 0.0,
        args: None = None,
        min_8bit_size: int = 4096,
        is_paged: bool = False,
        *,
        block_wise: bool = True,
        **shared: Unpack[Shared],
    ) -> None: ...

class Muon(Named):
    """Orthogonalizes each matrix's momentum, so that the update is equally large in all directions.
    It replaces `torch.optim.Muon`.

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

    It also takes these keywords: schedule, option_schedules, total_steps, steps_per_epoch, epochs,
    accumulation_steps, nonfinite, backend, gradients, layer_decay, monitor, groups, clip, maximize,
    percentile_clipping, cautious, cautious_decay, update_clip, schedule_free, ema, state_bits,
    min_quantized_size, rounding, paged, page_dir, foreach, fused, capturable, differentiable.
    `downslope describe muon` explains the options.
    """

    def __init__(
        self,
        params: Params,
        lr: float | Tensor = 0.001,
        weight_decay: float | Tensor = 0.1,
        momentum: float = 0.95,
        nesterov: bool = True,
        ns_coefficients: tuple[float, float, float] | tuple[tuple[float, float, float], ...] | Literal['polar_express'] = (3.4445, -4.775, 2.0315),
        eps: float = 1e-07,
        ns_steps: int = 5,
        adjust_lr_fn: Literal['original', 'match_rms_adamw', 'sqrt_max'] | None = None,
        *,
        fallback: str | Mapping[str, Any] | None = 'adamw',
        stacked: bool = False,
        split: int | tuple[int, ...] = 1,
        split_along: Literal['rows', 'columns'] = 'rows',
        precision: Literal['auto', 'full', 'bfloat16'] = 'auto',
        **shared: Unpack[Shared],
    ) -> None: ...

class NAdam(Named):
    """Adam with Nesterov momentum that increases during training.
    It replaces `torch.optim.NAdam`.

    - Use: Instead of Adam, for a possible small gain.
    - Memory: Two values per weight.
    - Tuning: The same as for Adam. Set `decoupled_weight_decay` for AdamW-style weight decay.
    - Pitfalls: The momentum starts at half of beta1, and takes thousands of steps to approach
      beta1.
    - Paper: Dozat, Incorporating Nesterov momentum into Adam, 2016.

    It also takes these keywords: schedule, option_schedules, total_steps, steps_per_epoch, epochs,
    accumulation_steps, nonfinite, backend, gradients, layer_decay, monitor, groups, clip, maximize,
    percentile_clipping, cautious, cautious_decay, update_clip, schedule_free, ema, state_bits,
    min_quantized_size, rounding, paged, page_dir, foreach, fused, capturable, differentiable.
    `downslope describe nadam` explains the options.
    """

    def __init__(
        self,
        params: Params,
        lr: float | Tensor = 0.002,
        betas: tuple[float | Tensor, float | Tensor] = (0.9, 0.999),
        eps: float = 1e-08,
        weight_decay: float | Tensor = 0.0,
        momentum_decay: float = 0.004,
        decoupled_weight_decay: bool = False,
        **shared: Unpack[Shared],
    ) -> None: ...

class NorMuon(Named):
    """Muon, with each neuron's update normalized by its running root mean square.
    It replaces `pytorch_optimizer.NorMuon`.

    - Use: Wherever you would use Muon, whose options and `fallback` it takes. It differs most on
      tall matrices, where Muon's updates are uneven across rows.
    - Memory: One value per weight, plus one per neuron.
    - Tuning: Keep Muon's learning rate. With `update_scale="match_rms"`, use AdamW's; an `adamw`
      fallback then inherits the learning rate and weight decay.
    - Pitfalls: The same as Muon's. The default learning rate and weight decay differ from Muon's,
      and Muon's `eps` is called `ns_eps` here.
    - Paper: Li and others, arXiv 2510.05491.

    It also takes these keywords: schedule, option_schedules, total_steps, steps_per_epoch, epochs,
    accumulation_steps, nonfinite, backend, gradients, layer_decay, monitor, groups, clip, maximize,
    percentile_clipping, cautious, cautious_decay, update_clip, schedule_free, ema, state_bits,
    min_quantized_size, rounding, paged, page_dir, foreach, fused, capturable, differentiable.
    `downslope describe normuon` explains the options.
    """

    def __init__(
        self,
        params: Params,
        lr: float | Tensor = 0.02,
        momentum: float = 0.95,
        beta2: float = 0.95,
        weight_decay: float | Tensor = 0.0,
        weight_decouple: bool = True,
        nesterov: bool = True,
        ns_steps: int = 5,
        ns_coeffs: str | Sequence[Any] = 'original',
        update_scale: Literal['preserve_norm', 'match_rms'] = 'preserve_norm',
        use_adjusted_lr: bool = False,
        adamw_lr: float | None = None,
        adamw_betas: tuple[float, float] | None = None,
        adamw_wd: float | None = None,
        adamw_eps: float | None = None,
        eps: float = 1e-10,
        maximize: bool = False,
        foreach: bool | None = None,
        *,
        fallback: str | Mapping[str, Any] | None = 'adamw',
        ns_coefficients: tuple[float, float, float] | tuple[tuple[float, float, float], ...] | Literal['polar_express'] = (3.4445, -4.775, 2.0315),
        adjust_lr_fn: Literal['original', 'match_rms_adamw', 'sqrt_max'] | None = None,
        stacked: bool = False,
        split: int | tuple[int, ...] = 1,
        split_along: Literal['rows', 'columns'] = 'rows',
        precision: Literal['auto', 'full', 'bfloat16'] = 'auto',
        ns_eps: float = 1e-07,
        neurons: Literal['rows', 'columns', 'long_side'] = 'rows',
        **shared: Unpack[SharedWithoutMaximizeForeach],
    ) -> None: ...

class PagedAdEMAMix(Named):
    """The type `paged_ademamix`, with the arguments of `bitsandbytes.optim.PagedAdEMAMix`. It also
    takes `AdEMAMix`'s keywords. `downslope describe ademamix` explains the options.
    """

    def __init__(
        self,
        params: Params,
        lr: float | Tensor = 0.001,
        betas: tuple[float | Tensor, float | Tensor, float | Tensor] = (0.9, 0.999, 0.9999),
        alpha: float = 5.0,
        t_alpha: int | None = None,
        t_beta3: int | None = None,
        eps: float = 1e-08,
        weight_decay: float | Tensor = 0.01,
        optim_bits: int = 32,
        min_8bit_size: int = 4096,
        *,
        block_wise: bool = True,
        **shared: Unpack[Shared],
    ) -> None: ...

class PagedAdEMAMix32bit(Named):
    """The type `paged_ademamix_32bit`, with the arguments of `bitsandbytes.optim.PagedAdEMAMix32bit`.
    It also takes `AdEMAMix`'s keywords. `downslope describe ademamix` explains the options.
    """

    def __init__(
        self,
        params: Params,
        lr: float | Tensor = 0.001,
        betas: tuple[float | Tensor, float | Tensor, float | Tensor] = (0.9, 0.999, 0.9999),
        alpha: float = 5.0,
        t_alpha: int | None = None,
        t_beta3: int | None = None,
        eps: float = 1e-08,
        weight_decay: float | Tensor = 0.01,
        min_8bit_size: int = 4096,
        *,
        block_wise: bool = True,
        **shared: Unpack[Shared],
    ) -> None: ...

class PagedAdEMAMix8bit(Named):
    """The type `paged_ademamix_8bit`, with the arguments of `bitsandbytes.optim.PagedAdEMAMix8bit`. It
    also takes `AdEMAMix`'s keywords. `downslope describe ademamix` explains the options.
    """

    def __init__(
        self,
        params: Params,
        lr: float | Tensor = 0.001,
        betas: tuple[float | Tensor, float | Tensor, float | Tensor] = (0.9, 0.999, 0.9999),
        alpha: float = 5.0,
        t_alpha: int | None = None,
        t_beta3: int | None = None,
        eps: float = 1e-08,
        weight_decay: float | Tensor = 0.01,
        min_8bit_size: int = 4096,
        *,
        block_wise: bool = True,
        **shared: Unpack[Shared],
    ) -> None: ...

class PagedAdam(Named):
    """The type `paged_adam`, with the arguments of `bitsandbytes.optim.PagedAdam`. It also takes
    `Adam`'s keywords. `downslope describe adam` explains the options.
    """

    def __init__(
        self,
        params: Params,
        lr: float | Tensor = 0.001,
        betas: tuple[float | Tensor, float | Tensor] = (0.9, 0.999),
        eps: float = 1e-08,
        weight_decay: float | Tensor = 0.0,
        amsgrad: bool = False,
        optim_bits: int = 32,
        args: None = None,
        min_8bit_size: int = 4096,
        is_paged: bool = False,
        *,
        decoupled_weight_decay: bool = True,
        block_wise: bool = True,
        **shared: Unpack[Shared],
    ) -> None: ...

class PagedAdam32bit(Named):
    """The type `paged_adam_32bit`, with the arguments of `bitsandbytes.optim.PagedAdam32bit`. It also
    takes `Adam`'s keywords. `downslope describe adam` explains the options.
    """

    def __init__(
        self,
        params: Params,
        lr: float | Tensor = 0.001,
        betas: tuple[float | Tensor, float | Tensor] = (0.9, 0.999),
        eps: float = 1e-08,
        weight_decay: float | Tensor = 0.0,
        amsgrad: bool = False,
        optim_bits: int = 32,
        args: None = None,
        min_8bit_size: int = 4096,
        is_paged: bool = False,
        *,
        decoupled_weight_decay: bool = True,
        block_wise: bool = True,
        **shared: Unpack[Shared],
    ) -> None: ...

class PagedAdam8bit(Named):
    """The type `paged_adam_8bit`, with the arguments of `bitsandbytes.optim.PagedAdam8bit`. It also
    takes `Adam`'s keywords. `downslope describe adam` explains the options.
    """

    def __init__(
        self,
        params: Params,
        lr: float | Tensor = 0.001,
        betas: tuple[float | Tensor, float | Tensor] = (0.9, 0.999),
        eps: float = 1e-08,
        weight_decay: float | Tensor = 0.0,
        amsgrad: bool = False,
        optim_bits: int = 32,
        args: None = None,
        min_8bit_size: int = 4096,
        is_paged: bool = False,
        *,
        decoupled_weight_decay: bool = True,
        block_wise: bool = True,
        **shared: Unpack[Shared],
    ) -> None: ...

class PagedAdamW(Named):
    """The type `paged_adamw`, with the arguments of `bitsandbytes.optim.PagedAdamW`. It also takes
    `AdamW`'s keywords. `downslope describe adamw` explains the options.
    """

    def __init__(
        self,
        params: Params,
        lr: float | Tensor = 0.001,
        betas: tuple[float | Tensor, float | Tensor] = (0.9, 0.999),
        eps: float = 1e-08,
        weight_decay: float | Tensor = 0.01,
        amsgrad: bool = False,
        optim_bits: int = 32,
        args: None = None,
        min_8bit_size: int = 4096,
        *,
        block_wise: bool = True,
        **shared: Unpack[Shared],
    ) -> None: ...

class PagedAdamW32bit(Named):
    """The type `paged_adamw_32bit`, with the arguments of `bitsandbytes.optim.PagedAdamW32bit`. It
    also takes `AdamW`'s keywords. `downslope describe adamw` explains the options.
    """

    def __init__(
        self,
        params: Params,
        lr: float | Tensor = 0.001,
        betas: tuple[float | Tensor, float | Tensor] = (0.9, 0.999),
        eps: float = 1e-08,
        weight_decay: float | Tensor = 0.01,
        amsgrad: bool = False,
        optim_bits: int = 32,
        args: None = None,
        min_8bit_size: int = 4096,
        *,
        block_wise: bool = True,
        **shared: Unpack[Shared],
    ) -> None: ...

class PagedAdamW8bit(Named):
    """The type `paged_adamw_8bit`, with the arguments of `bitsandbytes.optim.PagedAdamW8bit`. It also
    takes `AdamW`'s keywords. `downslope describe adamw` explains the options.
    """

    def __init__(
        self,
        params: Params,
        lr: float | Tensor = 0.001,
        betas: tuple[float | Tensor, float | Tensor] = (0.9, 0.999),
        eps: float = 1e-08,
        weight_decay: float | Tensor = 0.01,
        amsgrad: bool = False,
        optim_bits: int = 32,
        args: None = None,
        min_8bit_size: int = 4096,
        *,
        block_wise: bool = True,
        **shared: Unpack[Shared],
    ) -> None: ...

class PagedLion(Named):
    """The type `paged_lion`, with the arguments of `bitsandbytes.optim.PagedLion`. It also takes
    `Lion`'s keywords. `downslope describe lion` explains the options.
    """

    def __init__(
        self,
        params: Params,
        lr: float | Tensor = 0.0001,
        betas: tuple[float | Tensor, float | Tensor] = (0.9, 0.99),
        weight_decay: float | Tensor = 0.0,
        optim_bits: int = 32,
        args: None = None,
        min_8bit_size: int = 4096,
        *,
        block_wise: bool = True,
        **shared: Unpack[Shared],
    ) -> None: ...

class PagedLion32bit(Named):
    """The type `paged_lion_32bit`, with the arguments of `bitsandbytes.optim.PagedLion32bit`. It also
    takes `Lion`'s keywords. `downslope describe lion` explains the options.
    """

    def __init__(
        self,
        params: Params,
        lr: float | Tensor = 0.0001,
        betas: tuple[float | Tensor, float | Tensor] = (0.9, 0.99),
        weight_decay: float | Tensor = 0.0,
        args: None = None,
        min_8bit_size: int = 4096,
        *,
        block_wise: bool = True,
        **shared: Unpack[Shared],
    ) -> None: ...

class PagedLion8bit(Named):
    """The type `paged_lion_8bit`, with the arguments of `bitsandbytes.optim.PagedLion8bit`. It also
    takes `Lion`'s keywords. `downslope describe lion` explains the options.
    """

    def __init__(
        self,
        params: Params,
        lr: float | Tensor = 0.0001,
        betas: tuple[float | Tensor, float | Tensor] = (0.9, 0.99),
        weight_decay: float | Tensor = 0.0,
        args: None = None,
        min_8bit_size: int = 4096,
        *,
        block_wise: bool = True,
        **shared: Unpack[Shared],
    ) -> None: ...

class Prodigy(Named):
    """Adam that estimates its own learning rate, `d`, from how far the weights have moved.
    It replaces `prodigyopt.Prodigy`.

    - Use: When you have no time to tune the learning rate, as in many LoRA runs.
    - Memory: Four values per weight. `slice_p` shrinks two of them, and a beta1 of 0 removes one.
    - Tuning: Start `lr` at 1, and decay it with a schedule. If the estimate is too high or too low,
      change `d_coef`. Groups share one estimate, which each multiplies by its `lr`. Each parameter
      group shows `d`, and the `effective_lr` of its last step.
    - Pitfalls: `d` never decreases. If you use a warmup, set `safeguard_warmup`. A group with an
      `lr` of 0 is not updated.
    - Paper: Mishchenko and Defazio, arXiv 2306.06101.

    It also takes these keywords: schedule, option_schedules, total_steps, steps_per_epoch, epochs,
    accumulation_steps, nonfinite, backend, gradients, layer_decay, monitor, groups, clip, maximize,
    percentile_clipping, cautious, cautious_decay, update_clip, schedule_free, ema, state_bits,
    min_quantized_size, rounding, paged, page_dir, foreach, fused, capturable, differentiable.
    `downslope describe prodigy` explains the options.
    """

    def __init__(
        self,
        params: Params,
        lr: float | Tensor = 1.0,
        betas: tuple[float | Tensor, float | Tensor] = (0.9, 0.999),
        beta3: float | None = None,
        eps: float = 1e-08,
        weight_decay: float | Tensor = 0.0,
        decouple: bool = True,
        use_bias_correction: bool = False,
        safeguard_warmup: bool = False,
        d0: float = 1e-06,
        d_coef: float = 1.0,
        growth_rate: float = inf,
        fsdp_in_use: bool = False,
        slice_p: int = 1,
        *,
        warmup_steps: int = 0,
        shared_estimate: bool = True,
        **shared: Unpack[Shared],
    ) -> None: ...

class ProdigyPlusScheduleFree(Named):
    """Prodigy that needs no schedule, with a factored second moment.
    It replaces `prodigyplus.ProdigyPlusScheduleFree`.

    - Use: LoRA runs in which you want neither to tune the learning rate nor to fix the length.
    - Memory: One value per weight, plus one per row and per column, plus 2/11 of a value per weight
      for the estimate, which `prodigy_steps` does not free. Between `eval()` and `train()`, also a
      copy of the weights. With bfloat16 weights, `state_bits=16` matches the precision of the
      authors' code.
    - Tuning: Leave `lr` at 1, and use no schedule or gradient clipping. Each parameter group shows
      its estimated learning rate, `d`. If that is too high or too low, change `d_coef`.
    - Pitfalls: Evaluate and export inside `with optimizer.eval_weights():`, or after `eval()`. `d`
      never decreases. As in the authors' code, a matrix with more rows than columns is normalized
      by its rows only, and float32 weights are compared with a bfloat16 copy of their initial
      values. That rounding can keep `d` at `d0` for a long time; if so, raise `d0`. The authors'
      experimental flags, such as `use_speed`, are not supported.
    - Paper: None. It follows the package prodigy-plus-schedule-free 2.0.

    It also takes these keywords: schedule, option_schedules, total_steps, steps_per_epoch, epochs,
    accumulation_steps, nonfinite, backend, gradients, layer_decay, monitor, groups, clip, maximize,
    percentile_clipping, cautious, cautious_decay, update_clip, schedule_free, ema, state_bits,
    min_quantized_size, rounding, paged, page_dir, foreach, fused, capturable, differentiable.
    `downslope describe prodigy_schedule_free` explains the options.
    """

    def __init__(
        self,
        params: Params,
        lr: float | Tensor = 1.0,
        betas: tuple[float | Tensor, float | Tensor] = (0.9, 0.99),
        beta3: float | None = None,
        weight_decay: float | Tensor = 0.0,
        weight_decay_by_lr: bool = True,
        d0: float = 1e-06,
        d_coef: float = 1.0,
        d_limiter: bool = True,
        prodigy_steps: int = 0,
        schedulefree_c: float = 0.0,
        eps: float | None = 1e-08,
        split_groups: bool = True,
        split_groups_mean: bool = False,
        factored: bool = True,
        factored_fp32: bool = True,
        use_bias_correction: bool = False,
        use_stableadamw: bool = True,
        use_schedulefree: bool = True,
        use_speed: bool = False,
        stochastic_rounding: bool = True,
        fused_back_pass: bool = False,
        use_cautious: bool = False,
        use_grams: bool = False,
        use_adopt: bool = False,
        use_orthograd: bool = False,
        use_focus: bool = False,
        **shared: Unpack[Shared],
    ) -> None: ...

class RAdam(Named):
    """Adam with a built-in warmup, based on how reliable its variance estimate is.
    It replaces `torch.optim.RAdam`.

    - Use: Instead of Adam, when you do not want to tune a warmup.
    - Memory: Two values per weight.
    - Tuning: The same as for Adam. The warmup lasts about 2 / (1 - beta2) steps.
    - Pitfalls: The first five steps use momentum without normalization, so clip very large
      gradients.
    - Paper: Liu and others, arXiv 1908.03265.

    It also takes these keywords: schedule, option_schedules, total_steps, steps_per_epoch, epochs,
    accumulation_steps, nonfinite, backend, gradients, layer_decay, monitor, groups, clip, maximize,
    percentile_clipping, cautious, cautious_decay, update_clip, schedule_free, ema, state_bits,
    min_quantized_size, rounding, paged, page_dir, foreach, fused, capturable, differentiable.
    `downslope describe radam` explains the options.
    """

    def __init__(
        self,
        params: Params,
        lr: float | Tensor = 0.001,
        betas: tuple[float | Tensor, float | Tensor] = (0.9, 0.999),
        eps: float = 1e-08,
        weight_decay: float | Tensor = 0.0,
        decoupled_weight_decay: bool = False,
        **shared: Unpack[Shared],
    ) -> None: ...

class RAdamScheduleFree(Named):
    """Schedule-free AdamW with RAdam's built-in warmup.
    It replaces `schedulefree.RAdamScheduleFree`.

    - Use: When you want to choose neither the length of the run nor a warmup.
    - Memory: Two values per weight. Between `eval()` and `train()`, also a copy of the weights.
    - Tuning: Use 1 to 10 times AdamW's learning rate. The warmup lasts about 2 / (1 - beta2) steps.
    - Pitfalls: The same as for `schedule_free_adamw`. The first four steps update no weights.
    - Paper: Defazio and others, arXiv 2405.15682; Liu and others, arXiv 1908.03265.

    It also takes these keywords: schedule, option_schedules, total_steps, steps_per_epoch, epochs,
    accumulation_steps, nonfinite, backend, gradients, layer_decay, monitor, groups, clip, maximize,
    percentile_clipping, cautious, cautious_decay, update_clip, schedule_free, ema, state_bits,
    min_quantized_size, rounding, paged, page_dir, foreach, fused, capturable, differentiable.
    `downslope describe schedule_free_radam` explains the options.
    """

    def __init__(
        self,
        params: Params,
        lr: float | Tensor = 0.0025,
        betas: tuple[float | Tensor, float | Tensor] = (0.9, 0.999),
        eps: float = 1e-08,
        weight_decay: float | Tensor = 0.0,
        r: float = 0.0,
        weight_lr_power: float = 2.0,
        foreach: bool | None = None,
        silent_sgd_phase: bool = True,
        **shared: Unpack[SharedWithoutForeach],
    ) -> None: ...

class RMSprop(Named):
    """Divides each gradient by its running root mean square.
    It replaces `torch.optim.RMSprop`.

    - Use: Reinforcement learning and recurrent networks.
    - Memory: One value per weight, plus one each for `momentum` and `centered`.
    - Tuning: Try learning rates from 1e-4 to 1e-2.
    - Pitfalls: There is no bias correction, so the first updates are ten times `lr`. With
      `centered`, the variance is kept above the state's rounding error, which avoids NaNs that
      torch's version can produce.
    - Paper: Tieleman and Hinton, Neural networks for machine learning, lecture 6.5, 2012.

    It also takes these keywords: schedule, option_schedules, total_steps, steps_per_epoch, epochs,
    accumulation_steps, nonfinite, backend, gradients, layer_decay, monitor, groups, clip, maximize,
    percentile_clipping, cautious, cautious_decay, update_clip, schedule_free, ema, state_bits,
    min_quantized_size, rounding, paged, page_dir, foreach, fused, capturable, differentiable.
    `downslope describe rmsprop` explains the options.
    """

    def __init__(
        self,
        params: Params,
        lr: float | Tensor = 0.01,
        alpha: float = 0.99,
        eps: float = 1e-08,
        weight_decay: float | Tensor = 0.0,
        momentum: float = 0.0,
        centered: bool = False,
        capturable: bool = False,
        foreach: bool | None = None,
        maximize: bool = False,
        differentiable: bool = False,
        **shared: Unpack[SharedWithoutCapturableForeachMaximizeDifferentiable],
    ) -> None: ...

class RMSprop32bit(Named):
    """The type `rmsprop_32bit`, with the arguments of `bitsandbytes.optim.RMSprop32bit`. It also takes
    `RMSprop`'s keywords. `downslope describe rmsprop` explains the options.
    """

    def __init__(
        self,
        params: Params,
        lr: float | Tensor = 0.01,
        alpha: float = 0.99,
        eps: float = 1e-08,
        weight_decay: float | Tensor = 0.0,
        momentum: float = 0.0,
        centered: bool = False,
        args: None = None,
        min_8bit_size: int = 4096,
        *,
        block_wise: bool = True,
        **shared: Unpack[Shared],
    ) -> None: ...

class RMSprop8bit(Named):
    """The type `rmsprop_8bit`, with the arguments of `bitsandbytes.optim.RMSprop8bit`. It also takes
    `RMSprop`'s keywords. `downslope describe rmsprop` explains the options.
    """

    def __init__(
        self,
        params: Params,
        lr: float | Tensor = 0.01,
        alpha: float = 0.99,
        eps: float = 1e-08,
        weight_decay: float | Tensor = 0.0,
        momentum: float = 0.0,
        centered: bool = False,
        args: None = None,
        min_8bit_size: int = 4096,
        *,
        block_wise: bool = True,
        **shared: Unpack[Shared],
    ) -> None: ...

class SGD(Named):
    """Stochastic gradient descent, with optional momentum.
    It replaces `torch.optim.SGD`.

    - Use: Convolutional networks with a tuned schedule, or when memory is very tight.
    - Memory: None, or one value per weight with momentum.
    - Tuning: Try learning rates from 0.01 to 1, with a momentum of 0.9.
    - Pitfalls: Transformers train badly with it. With momentum or weight decay, sparse gradients
      are converted to dense ones; without, they update only their own rows.
    - Paper: Sutskever and others, On the importance of initialization and momentum in deep
      learning, 2013.

    It also takes these keywords: schedule, option_schedules, total_steps, steps_per_epoch, epochs,
    accumulation_steps, nonfinite, backend, gradients, layer_decay, monitor, groups, clip, maximize,
    percentile_clipping, cautious, cautious_decay, update_clip, schedule_free, ema, state_bits,
    min_quantized_size, rounding, paged, page_dir, foreach, fused, capturable, differentiable.
    `downslope describe sgd` explains the options.
    """

    def __init__(
        self,
        params: Params,
        lr: float | Tensor = 0.001,
        momentum: float = 0.0,
        dampening: float = 0.0,
        weight_decay: float | Tensor = 0.0,
        nesterov: bool = False,
        **shared: Unpack[Shared],
    ) -> None: ...

class SGD32bit(Named):
    """The type `sgd_32bit`, with the arguments of `bitsandbytes.optim.SGD32bit`. It also takes `SGD`'s
    keywords. `downslope describe sgd` explains the options.
    """

    def __init__(
        self,
        params: Params,
        lr: float | Tensor,
        momentum: float = 0.0,
        dampening: float = 0.0,
        weight_decay: float | Tensor = 0.0,
        nesterov: bool = False,
        args: None = None,
        min_8bit_size: int = 4096,
        *,
        block_wise: bool = True,
        **shared: Unpack[Shared],
    ) -> None: ...

class SGD8bit(Named):
    """The type `sgd_8bit`, with the arguments of `bitsandbytes.optim.SGD8bit`. It also takes `SGD`'s
    keywords. `downslope describe sgd` explains the options.
    """

    def __init__(
        self,
        params: Params,
        lr: float | Tensor,
        momentum: float = 0.0,
        dampening: float = 0.0,
        weight_decay: float | Tensor = 0.0,
        nesterov: bool = False,
        args: None = None,
        min_8bit_size: int = 4096,
        *,
        block_wise: bool = True,
        **shared: Unpack[Shared],
    ) -> None: ...

class SGDScheduleFree(Named):
    """SGD that averages its iterates instead of decaying the learning rate.
    It replaces `schedulefree.SGDScheduleFree`.

    - Use: Instead of SGD with momentum, when you do not know the length of the run.
    - Memory: One value per weight. Between `eval()` and `train()`, also a copy of the weights.
    - Tuning: Use 10 to 50 times the learning rate of SGD with momentum, and set `warmup_steps`.
    - Pitfalls: The same as for `schedule_free_adamw`.
    - Paper: Defazio and others, arXiv 2405.15682.

    It also takes these keywords: schedule, option_schedules, total_steps, steps_per_epoch, epochs,
    accumulation_steps, nonfinite, backend, gradients, layer_decay, monitor, groups, clip, maximize,
    percentile_clipping, cautious, cautious_decay, update_clip, schedule_free, ema, state_bits,
    min_quantized_size, rounding, paged, page_dir, foreach, fused, capturable, differentiable.
    `downslope describe schedule_free_sgd` explains the options.
    """

    def __init__(
        self,
        params: Params,
        lr: float | Tensor = 1.0,
        momentum: float = 0.9,
        weight_decay: float | Tensor = 0.0,
        warmup_steps: int = 0,
        r: float = 0.0,
        weight_lr_power: float = 2.0,
        foreach: bool | None = None,
        **shared: Unpack[SharedWithoutForeach],
    ) -> None: ...

class SOAP(Named):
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

    It also takes these keywords: schedule, option_schedules, total_steps, steps_per_epoch, epochs,
    accumulation_steps, nonfinite, backend, gradients, layer_decay, monitor, groups, clip, maximize,
    percentile_clipping, cautious, cautious_decay, update_clip, schedule_free, ema, state_bits,
    min_quantized_size, rounding, paged, page_dir, foreach, fused, capturable, differentiable.
    `downslope describe soap` explains the options.
    """

    def __init__(
        self,
        params: Params,
        lr: float | Tensor = 0.003,
        betas: tuple[float | Tensor, float | Tensor] = (0.95, 0.95),
        shampoo_beta: float | Literal[-1] | None = None,
        eps: float = 1e-08,
        weight_decay: float | Tensor = 0.01,
        precondition_frequency: int = 10,
        max_precond_dim: int = 10000,
        merge_dims: bool = False,
        precondition_1d: bool = False,
        normalize_grads: bool = False,
        data_format: str = 'channels_first',
        correct_bias: bool = True,
        **shared: Unpack[Shared],
    ) -> None: ...

class ScheduleFreeAdamW(Named):
    """AdamW that averages its iterates instead of decaying the learning rate.
    It replaces `schedulefree.AdamWScheduleFree`.

    - Use: When you do not know the length of the run.
    - Memory: Two values per weight. Between `eval()` and `train()`, also a copy of the weights.
    - Tuning: Use 1 to 10 times AdamW's learning rate, and set `warmup_steps`. For long runs, try a
      beta1 of 0.95 or more.
    - Pitfalls: Evaluate and export inside `with optimizer.eval_weights():`, or after `eval()`. Run
      a few forward passes with those weights first, to refresh any batch norm statistics. Unlike
      the authors' code, it starts in training mode.
    - Paper: Defazio and others, arXiv 2405.15682.

    It also takes these keywords: schedule, option_schedules, total_steps, steps_per_epoch, epochs,
    accumulation_steps, nonfinite, backend, gradients, layer_decay, monitor, groups, clip, maximize,
    percentile_clipping, cautious, cautious_decay, update_clip, schedule_free, ema, state_bits,
    min_quantized_size, rounding, paged, page_dir, foreach, fused, capturable, differentiable.
    `downslope describe schedule_free_adamw` explains the options.
    """

    def __init__(
        self,
        params: Params,
        lr: float | Tensor = 0.0025,
        betas: tuple[float | Tensor, float | Tensor] = (0.9, 0.999),
        eps: float = 1e-08,
        weight_decay: float | Tensor = 0.0,
        warmup_steps: int = 0,
        r: float = 0.0,
        weight_lr_power: float = 2.0,
        foreach: bool | None = None,
        **shared: Unpack[SharedWithoutForeach],
    ) -> None: ...

class StableAdamW(Named):
    """AdamW with update clipping: it lowers a tensor's learning rate when its gradients jump.
    It replaces `optimi.StableAdamW`.

    - Use: Runs with loss spikes, instead of gradient clipping.
    - Memory: Two values per weight.
    - Tuning: The same as for AdamW.
    - Pitfalls: It reads each gradient twice. Its moments are stored with bias correction applied,
      so they are not interchangeable with AdamW's. With `decouple_lr`, a typical weight decay is
      1e-5.
    - Paper: Wortsman and others, arXiv 2304.13013.

    It also takes these keywords: schedule, option_schedules, total_steps, steps_per_epoch, epochs,
    accumulation_steps, nonfinite, backend, gradients, layer_decay, monitor, groups, clip, maximize,
    percentile_clipping, cautious, cautious_decay, update_clip, schedule_free, ema, state_bits,
    min_quantized_size, rounding, paged, page_dir, foreach, fused, capturable, differentiable.
    `downslope describe stable_adamw` explains the options.
    """

    def __init__(
        self,
        params: Params,
        lr: float | Tensor = 0.001,
        betas: tuple[float | Tensor, float | Tensor] = (0.9, 0.99),
        weight_decay: float | Tensor = 0.01,
        eps: float = 1e-06,
        decouple_lr: bool = False,
        max_lr: float | None = None,
        kahan_sum: bool | None = None,
        foreach: bool | None = None,
        triton: bool | None = None,
        gradient_release: bool = False,
        **shared: Unpack[SharedWithoutForeach],
    ) -> None: ...
