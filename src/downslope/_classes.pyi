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
    """Divides each gradient by the second moment of the earlier ones, and then averages.
    It replaces `timm.optim.Adopt`.

    - Use: In place of Adam, where that needs its second beta tuned.
    - Memory: Two slots. The second moment takes 16 bits at least.
    - Tuning: As for Adam. Set `decoupled` for AdamW's kind of decay.
    - Pitfalls: The first step only measures. The second moment starts from that one gradient and
      forgets it slowly, so early steps rely on the clipping. The authors' code, which axolotl
      runs as `adopt_adamw`, has `clip_exp=0.25`.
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
    """Scales each channel of the gradient as Adam would scale a random projection of it.

    - Use: To train all weights where Adam's state does not fit. It needs no SVD, and its updates
      have full rank. It shares the parameters with its `fallback` as `galore` does.
    - Memory: As `galore`. APOLLO-Mini, which is `rank=1, scale_type="tensor", scale=128`, keeps
      three vectors for each matrix.
    - Tuning: A lower `rank` needs a higher `scale`. Use a warmup.
    - Pitfalls: A random projection keeps its `rank` even on a smaller matrix, such as LoRA's, and
      then takes more memory than Adam.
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
    """AdamW, plus a slow momentum that remembers thousands of steps.
    It replaces `bitsandbytes.optim.AdEMAMix`.

    - Use: Pretraining for tens of thousands of steps.
    - Memory: Three slots. The slow momentum takes 16 bits at least.
    - Tuning: Keep AdamW's rate, and set `t_alpha` and `t_beta3` to the length of the run. For a
      run of a few thousand steps, lower the third beta to 0.999.
    - Pitfalls: Without those warmups, early steps can diverge. The slow momentum keeps pulling
      towards old data after the data changes.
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
    """Scales each gradient by the ratio of recent steps to recent gradients.
    It replaces `torch.optim.Adadelta`.

    - Use: To reproduce older work.
    - Memory: Two slots.
    - Tuning: Leave `lr` at 1, and raise `eps` for longer first steps.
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
    """Adam without momentum, with each matrix's second moment kept as row and column means.
    It replaces `transformers.Adafactor`.

    - Use: T5 and its kin, and models whose optimizer state would not fit.
    - Memory: Rows plus columns for a matrix, one slot for a vector, and one more slot with
      `beta1`.
    - Tuning: To fine-tune, set `lr=1e-3, relative_step=False, scale_parameter=False`.
    - Pitfalls: `lr` is None under `relative_step`, so no scheduler can drive it. This is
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
    """Divides each gradient by the root of the sum of all its squares so far.
    It replaces `torch.optim.Adagrad`.

    - Use: Sparse features and large embedding tables. Without decay, a sparse gradient costs only
      its rows.
    - Memory: One slot.
    - Tuning: Try rates from 0.01 to 0.5.
    - Pitfalls: Steps only ever shrink, so long runs stall.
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

    - Use: To reproduce work that used it. Otherwise use `adamw`.
    - Memory: Two slots, or three with `amsgrad`.
    - Tuning: Try rates from 1e-4 to 3e-3.
    - Pitfalls: The L2 penalty is divided like the gradient, so it hardly acts on weights with
      large gradients.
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
    """Adam, with weight decay applied to the weights themselves.
    It replaces `torch.optim.AdamW`.

    - Use: The default choice.
    - Memory: Two slots, or three with `amsgrad`.
    - Tuning: Try rates from 1e-4 to 3e-3, or ten times less to fine-tune. A second beta of 0.95
      steadies large models.
    - Pitfalls: The default decay of 0.01 also shrinks norms and biases, unless a group exempts
      them.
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
    """AdamW that adds `eps` before the bias correction, and decays after the update.

    - Use: To reproduce work that used transformers' former AdamW. It is also the fallback of
      `galore` and `apollo`, as in their authors' code. Otherwise use `adamw`.
    - Memory: Two slots.
    - Tuning: As `adamw`.
    - Pitfalls: In the first steps, `eps` counts up to 30 times as much as in `adamw`.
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
    """Adam, dividing by a decaying maximum of the gradient's size.
    It replaces `torch.optim.Adamax`.

    - Use: Gradients with rare large spikes.
    - Memory: Two slots.
    - Tuning: Use about twice Adam's rate.
    - Pitfalls: One spike slows a weight for about 1 / (1 - beta2) steps.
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
    """Averages Adafactor's updates, and divides by how much they scatter around that average.
    It replaces `came_pytorch.CAME`.

    - Use: Diffusion and language models, at half of AdamW's state.
    - Memory: One slot, and twice the rows plus columns, for a matrix. Two slots for a vector,
      and three for a 1 x 1 convolution.
    - Tuning: Use 0.5 to 0.9 of AdamW's rate, with a warmup.
    - Pitfalls: No average has its bias corrected, so a matrix's first steps are many times `lr`.
      A convolution is factored over its kernel's two dimensions, which for 3 x 3 takes more
      state than AdamW.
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
    """Runs Adam on the gradient's projection onto its leading singular vectors.

    - Use: To train all weights where Adam's state does not fit. Given the model, it takes the
      hidden matrices, and hands the rest to `fallback`: an optimizer block, or null for none. The
      default, `adamw_hf`, inherits the options that it has too.
    - Memory: For an m by n matrix with m <= n, two slots of `rank` by n, and a basis of m by
      `rank`. `state_bits` narrows the slots.
    - Tuning: Start from a `rank` of a quarter of the model's width. The paper pretrains at a
      rate of 0.01.
    - Pitfalls: A refresh takes an SVD of every matrix, which is slow. The moments are kept across
      it, so the signs that the SVD picks matter, and runs on different hardware drift apart.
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
    """Whitens each matrix's momentum from both sides, by a fit to the gradient's covariance.
    It replaces `heavyball.KLShampoo`.

    - Use: Hidden matrices, when fewer steps pay for a slower optimizer. Given the model, it hands
      all other parameters to `fallback`, as Muon does.
    - Memory: One slot, and two n by n matrices for each dimension of length n up to
      `max_precond_dim`.
    - Tuning: Start from AdamW's rate and decay, which an `adamw` fallback inherits. Raise
      `precondition_frequency` to save time. With small gradients the steps start short, until the
      factors have forgotten `init_factor`; lower that for a short run.
    - Pitfalls: The first call only sets the factors up, and moves no matrix. A matrix with a side
      of length n above `max_precond_dim` is whitened on the other side alone, which makes its
      steps sqrt(n) times shorter: raise the limit, or that matrix's rate. Unlike HeavyBall's, it
      adds no noise to the gradient, uses the second beta where `shampoo_beta` is unset, and fits
      the factors to each other also for tensors that keep three or more dimensions.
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
    """Takes Adam's direction, and makes each tensor's step `lr` times the tensor's norm.

    - Use: Very large batches.
    - Memory: Two slots, or three with `amsgrad`.
    - Tuning: Try rates from 1e-3 to 2e-2, with a warmup.
    - Pitfalls: Tensors that start small move slowly. The ratio is 1 where a norm is 0, so an
      all-zero tensor moves, which it never does in bitsandbytes; and `max_unorm` measures the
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
    """SGD with momentum, on gradients scaled to a share of each tensor's norm.

    - Use: Convolutional networks at very large batches.
    - Memory: One slot, or none without momentum.
    - Tuning: Try rates from 0.5 to 20, with a warmup.
    - Pitfalls: Norms and biases usually do better under `sgd`. `max_unorm` replaces the trust
      ratio, so `trust_coeff` and `eps` then play no part; it caps the direction that momentum
      gives.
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

    - Use: Small problems with the full batch and a smooth loss.
    - Memory: Two copies of the weights for each entry of the history.
    - Tuning: Set `line_search_fn="strong_wolfe"`.
    - Pitfalls: It takes one group, and refuses mixing, clipping, decay and storage options. A
      closure that raises leaves the step half done.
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
    """Moves every weight by the same distance, along the sign of a blended momentum.
    It replaces `lion_pytorch.Lion`.

    - Use: Large batches, at half of AdamW's state.
    - Memory: One slot.
    - Tuning: Use 3 to 10 times less `lr` than AdamW, and 3 to 10 times more decay.
    - Pitfalls: Rarely used weights, such as embedding rows, keep moving for as long as their
      momentum has a sign. The Rust crate trustformers-optim runs `betas=(0.99, 0.9),
      weight_decay=0.01, clip={"tensor_norm": 1.0}` under this name.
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
    """Makes each matrix's momentum nearly orthogonal, so that all its directions move alike.
    It replaces `torch.optim.Muon`.

    - Use: The hidden matrices of transformers and convolutional networks. Given the model, it
      hands all other parameters to `fallback`: an optimizer block, `adamw` by default, or null for
      none.
    - Memory: One slot.
    - Tuning: Try a rate of 0.02, or AdamW's rate with `adjust_lr_fn="match_rms_adamw"`. In
      that mode an `adamw` fallback inherits the rate and decay; otherwise it has its own. It
      always inherits `maximize`, percentile clipping, the transforms and storage.
    - Pitfalls: Given bare parameters, it cannot tell embeddings and heads from hidden matrices.
      Rows and columns are those of the stored tensor, which transformers' Conv1D transposes.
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
    """Adam with Nesterov momentum, which rises over the run.
    It replaces `torch.optim.NAdam`.

    - Use: In place of Adam, when a small gain is worth a try.
    - Memory: Two slots.
    - Tuning: As for Adam. Set `decoupled_weight_decay` for AdamW's kind of decay.
    - Pitfalls: The momentum starts at half of the first beta, and takes thousands of steps to near
      it.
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
    """Muon, with each neuron's update divided by its running size, so that all move alike.
    It replaces `pytorch_optimizer.NorMuon`.

    - Use: As Muon, whose options and `fallback` it takes. It differs most on tall matrices, whose
      rows Muon leaves uneven.
    - Memory: One slot, and one value for each neuron.
    - Tuning: Keep Muon's rate. With `update_scale="match_rms"` use AdamW's, which an `adamw`
      fallback then inherits with the decay.
    - Pitfalls: Those of Muon. The default rate and decay are not Muon's, and Muon's `eps` is
      `ns_eps` here.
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
    """Adam that estimates its own rate `d` from how far the weights have come. Each group shows
    `d`, and the `effective_lr` of its last step.
    It replaces `prodigyopt.Prodigy`.

    - Use: When there is no time for a sweep, as in many LoRA runs.
    - Memory: Four slots. `slice_p` shrinks two of them, and a first beta of 0 drops one.
    - Tuning: Leave `lr` at 1 and decay it; change `d_coef` if the estimate is off. The rates of
      groups are multipliers on one estimate.
    - Pitfalls: `d` never falls. Set `safeguard_warmup` with a warmup. A group at a rate of 0
      rests. The Rust crate torsh-optim has another rule under this name, whose `growth_rate` is an
      exponent.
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
    """Prodigy that needs no schedule, with a factored second moment. Each group shows its `d`.
    It replaces `prodigyplus.ProdigyPlusScheduleFree`.

    - Use: LoRA runs with no rate to tune and no length to fix.
    - Memory: One slot, rows plus columns, and two elevenths of a slot, which `prodigy_steps` does
      not free. A copy of the weights between `eval()` and `train()`. Beside bfloat16 weights,
      `state_bits=16` gives the widths of the authors' code.
    - Tuning: Leave `lr` at 1, with no schedule and no gradient clipping. Change `d_coef` if the
      estimate is off.
    - Pitfalls: Evaluate and export inside `with optimizer.eval_weights():`, or after `eval()`.
      `d` never falls. As in the authors' code, a matrix with more rows than columns is normalized
      by its rows alone, and float32 weights are compared with a bfloat16 copy of their start. That
      noise can hold `d` at `d0` for long; then raise `d0`. Their experimental flags, such as
      `use_speed`, are refused.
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
    """Adam with a built-in warmup, which follows how well the variance is known.
    It replaces `torch.optim.RAdam`.

    - Use: Adam without a warmup to tune.
    - Memory: Two slots.
    - Tuning: As for Adam. The warmup lasts about 2 / (1 - beta2) steps.
    - Pitfalls: The first five steps are plain momentum, so huge gradients need clipping.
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
    """Schedule-free AdamW that needs no warmup either.
    It replaces `schedulefree.RAdamScheduleFree`.

    - Use: When neither the length of the run nor that of a warmup is known.
    - Memory: Two slots, and a copy of the weights between `eval()` and `train()`.
    - Tuning: Use 1 to 10 times AdamW's rate. The warmup lasts about 2 / (1 - beta2) steps.
    - Pitfalls: As for `schedule_free_adamw`. The first four steps move nothing.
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
    - Memory: One slot, and one more each for `momentum` and `centered`.
    - Tuning: Try rates from 1e-4 to 1e-2.
    - Pitfalls: Without bias correction the first steps are ten times the rate. With `centered`,
      the variance is kept above the state's rounding error, where torch's can turn NaN.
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
    """Steps against the gradient, or against a running sum of gradients.
    It replaces `torch.optim.SGD`.

    - Use: Convolutional networks with a tuned schedule, and wherever memory is tightest.
    - Memory: None, or one slot with momentum.
    - Tuning: Try rates from 0.01 to 1 with a momentum of 0.9.
    - Pitfalls: Transformers train badly with it. Sparse gradients cost only their rows without
      momentum and decay; otherwise they are made dense.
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
    """SGD that averages its path instead of decaying its rate.
    It replaces `schedulefree.SGDScheduleFree`.

    - Use: In place of SGD with momentum, when the length of the run is not known.
    - Memory: One slot, and a copy of the weights between `eval()` and `train()`.
    - Tuning: Use 10 to 50 times the rate of SGD with momentum, with `warmup_steps`.
    - Pitfalls: As for `schedule_free_adamw`.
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
    """Runs Adam in the eigenbases of the gradient's Gram matrices.

    - Use: When steps are costly, as with large batches, and fewer of them pay for a slower
      optimizer.
    - Memory: Two slots, and two n by n matrices for each dimension of length n up to
      `max_precond_dim`.
    - Tuning: Start from the defaults. Raise `precondition_frequency` to save time, and lower
      `max_precond_dim` to save memory.
    - Pitfalls: The first call only finds the bases and moves nothing, so `step` is one ahead of
      the authors' count. Where a Gram matrix is singular, rounding picks part of the basis, so
      runs on different hardware drift apart.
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
    """AdamW that averages its path instead of decaying its rate.
    It replaces `schedulefree.AdamWScheduleFree`.

    - Use: When the length of the run is not known.
    - Memory: Two slots, and a copy of the weights between `eval()` and `train()`.
    - Tuning: Use 1 to 10 times AdamW's rate, with `warmup_steps`. Try a first beta of 0.95 or more
      for long runs.
    - Pitfalls: Evaluate and export inside `with optimizer.eval_weights():`, or after `eval()`.
      Batch norm statistics need a few forward passes at those weights. Unlike the authors' code,
      it starts in training mode.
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
    """AdamW that lowers a tensor's rate while its gradients outgrow their second moment.
    It replaces `optimi.StableAdamW`.

    - Use: Runs with loss spikes, in place of gradient clipping.
    - Memory: Two slots.
    - Tuning: As for AdamW.
    - Pitfalls: It reads each gradient twice. Its moments are stored with their bias corrected, so
      they are not AdamW's. With `decouple_lr`, a decay of about 1e-5 is usual.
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
