"""Prodigy's estimate, a factored second moment, update clipping and schedule-free averaging.

A step moves the weights by the `d` that it began with, so no gradient waits for the new estimate.
In float32, the estimate's state is rounded to bfloat16 wherever the authors' code rounds it, since
that decides how `d` grows.
"""

import math
import warnings
from collections.abc import Mapping, Sequence
from statistics import harmonic_mean
from typing import Any, Self

import numpy as np
import torch
from pydantic import model_validator

from downslope.algorithms.adafactor import measure_gradient
from downslope.algorithms.adam import debiased_beta
from downslope.algorithms.base import (
    Algorithm,
    Array,
    ColumnPass,
    Factor,
    GlobalReduce,
    Pass,
    RowPass,
    Sample,
    Shape,
    Slot,
    Slots,
    Stage,
    Step,
    TorchStage,
    Update,
)
from downslope.algorithms.estimates import beta3_of, by_pool, share_estimate, total
from downslope.algorithms.hints import ContractHints
from downslope.algorithms.matrices import copy_gradient
from downslope.algorithms.options import Beta, Count, DecoupledDecay, NonNegative, Options, Positive
from downslope.algorithms.other_names import Argument, OtherNames, Saved, flag, refused
from downslope.algorithms.radam import PAPERS_LEAST_LENGTH, rectifier
from downslope.algorithms.registry import register_optimizer
from downslope.errors import CheckpointError, ConfigError
from downslope.ir.graph import Value
from downslope.ir.ops import arctan2, difference, ema, maximum, round_to_bfloat16, sqrt, where
from downslope.ir.tracing import Hyperparameters, Rule, Scaled, State, Transform
from downslope.transforms.decay import DecayMode
from downslope.transforms.schedule_free import ScheduleFree, to_evaluation, to_training

_EVERY = 11
"""The estimate is made from every so-many-th weight."""
_LEAST_FACTORED = 32
"""A tensor is factored if one of its dimensions is this long."""
_MOST_GROWTH = 2**0.25
_ATAN2_GAIN = 1.2732395
"""4 / pi, to the authors' digits: a gradient as large as its root mean square steps by 1."""
_TINY = 1e-30
_ESTIMATE_KEYS = "d", "d_prev", "d_numerator", "d_denom", "estimate_step"
_ESTIMATE_OPTIONS = "d0", "d_coef", "d_limiter", "beta3", "prodigy_steps"
_ROW, _COLUMN = "exp_avg_sq_row", "exp_avg_sq_col"
_EXPERIMENTAL = "use_speed", "use_cautious", "use_grams", "use_adopt", "use_orthograd", "use_focus"
_NEW_STATE = "load only the model's weights, and start with a new optimizer"
_UNUSED_KEYS = (
    *("running_d_numerator", "running_d_denom", "running_weight_sum", "prev_d_numerator"),
    *("max_d_numerator", "factored_fp32", "stochastic_rounding", "fused_back_pass"),
)
"""Keys of the groups in prodigyplus's checkpoints that we drop."""


class ProdigyScheduleFreeOptions(Options):
    lr: NonNegative = 1.0
    """Multiplies the estimated learning rate. Leave it at 1."""
    betas: tuple[Beta, Beta] = (0.9, 0.99)
    """beta1 is how far the training weights are interpolated toward the average, or the first
    moment's decay rate if `use_schedulefree` is false. beta2 is the second moment's decay rate."""
    beta3: Beta | None = None
    """Decay rate of the running sums that estimate `d`. By default, the square root of beta2."""
    weight_decay: DecoupledDecay = 0.0
    weight_decay_by_lr: bool = True
    """If false, weight decay is not multiplied by the learning rate."""
    d0: Positive = 1e-6
    """The initial value of `d`."""
    d_coef: Positive = 1.0
    """Scales the estimate. This is the option to tune, from 0.5 to 2."""
    d_limiter: bool = True
    """Limit the growth of `d` per step to a factor of 1.19 times `d_coef`."""
    prodigy_steps: Count = 0
    """Freeze `d` from this step on. If 0, it is never frozen."""
    schedulefree_c: NonNegative = 0.0
    """If above 0, each step's weight in the average is multiplied by this times (1 - beta1). Larger
    values favor recent steps."""
    eps: Positive | None = 1e-8
    """`eps * d` is added to the denominator. None selects Adam-atan2's bounded update, which
    replaces both `eps` and `use_stableadamw`."""
    split_groups: bool = True
    """Estimate a separate `d` for this group. Groups that set this to false share one."""
    split_groups_mean: bool = False
    """Use the harmonic mean of `d` over all groups that set both this and `split_groups`."""
    factored: bool = True
    """Factor the second moment over the two longest dimensions, as Adafactor does, if one has a
    length of 32 or more."""
    use_bias_correction: bool = False
    """Apply bias correction to the second moment, and warm up the learning rate as RAdam does."""
    use_stableadamw: bool = True
    """If an update's root mean square is above 1, divide the update by the square root of that."""
    use_schedulefree: bool = True
    """If false, use ordinary momentum instead of averaging. You then need a schedule."""

    @model_validator(mode="after")
    def _can_train(self) -> Self:
        if self.use_schedulefree and not self.betas[0]:
            message = "the evaluation weights need a first beta above 0"
            raise ConfigError.at("betas", f"{message}; raise it, or set use_schedulefree to false")
        if self.schedulefree_c and not self.use_schedulefree:
            message = "needs use_schedulefree=True; set that, or set schedulefree_c to 0"
            raise ConfigError.at("schedulefree_c", message)
        if self.use_bias_correction and 2 / (1 - self.betas[1]) - 1 <= PAPERS_LEAST_LENGTH:
            message = "keeps the rate at 0 for ever; raise betas[1] above 0.6"
            raise ConfigError.at("use_bias_correction", message)
        return self

    @property
    def clips(self) -> bool:
        """Whether `use_stableadamw` acts."""
        return self.use_stableadamw and self.eps is not None

    def estimates(self, t: int) -> bool:
        """Whether step `t` moves the estimate."""
        return not 0 < self.prodigy_steps <= t


def _factored_dims(options: ProdigyScheduleFreeOptions, shape: Shape) -> list[int]:
    """The two longest dimensions, the longer one last. Of equal ones, that is the later."""
    if not options.factored or len(shape) < 2 or max(shape) < _LEAST_FACTORED or 0 in shape:
        return []
    return sorted(range(len(shape)), key=shape.__getitem__)[-2:]


def _form(options: ProdigyScheduleFreeOptions, shape: Shape) -> str:
    """Kernels sum along the last two dimensions only, so torch code factors along any others."""
    if not (dims := _factored_dims(options, shape)):
        return "full"
    return "matrix" if min(dims) == len(shape) - 2 else "tensor"


def measure(state: State, hp: Hyperparameters) -> None:
    is_rounded = state.g.dtype == "f32"

    def stored(x: Value) -> Value:
        return round_to_bfloat16(x) if is_rounded else x

    now = state.z if hp.use_schedulefree else state.p
    state.total("progress", state.g * difference(stored(state.p0), now))
    state.s = stored(stored(state.s * hp.keep) + state.g * hp.take)
    state.total("s_norm_to_round" if is_rounded else "s_norm", abs(state.s))


def update_rows(state: State, hp: Hyperparameters) -> None:
    """Each row's sum of squares becomes its factor in the denominator."""
    mean = state.rows * (hp.d**2 / state.num_columns)
    state.exp_avg_sq_row = ema(state.exp_avg_sq_row, mean, hp.beta2)
    state.matrix_sum("row_mean", state.exp_avg_sq_row * (1 / state.num_rows))
    state.rows = sqrt(state.exp_avg_sq_row)


def update_columns(state: State, hp: Hyperparameters) -> None:
    mean = state.columns * (hp.d**2 / state.num_rows)
    own = state.exp_avg_sq_col = ema(state.exp_avg_sq_col, mean, hp.beta2)
    # The authors' code divides a tall matrix's columns by themselves, so only its rows count.
    scale = where(state.num_rows > state.num_columns, own, state.row_mean)
    state.columns = sqrt(own) / sqrt(scale + _TINY)


def factor_tensors(step: Step) -> None:
    """Turn the gradients in `work` into denominators, as the passes above do for matrices."""
    work, beta2, means = step.scratch("work").square_(), step.group["beta2"], {}
    short, long = (dim + 1 for dim in _factored_dims(step.options, step.shape))
    for key, dim in ((_ROW, max(short, long)), (_COLUMN, min(short, long))):
        weight = (1 - beta2) * step.group["d"] ** 2
        mean = step.read(key).mul_(beta2).add_(work.mean(dim), alpha=weight)
        step.write(key, mean)
        means[dim] = mean.unsqueeze(dim)
    scale = means[long].mean(short - (short > long), keepdim=True) + _TINY
    torch.mul((means[long] / scale).sqrt_(), means[short].sqrt(), out=work)


def _normalized(state: State, hp: Hyperparameters, *, stores: bool) -> Value:
    mean = state.g * hp.d
    if hp.form == "full":
        squares = ema(state.exp_avg_sq, mean**2, hp.beta2)
        root = sqrt(squares)
        if stores:
            state.exp_avg_sq = squares
    else:
        root = state.rows * state.columns if hp.form == "matrix" else state.work
    if not hp.use_schedulefree:
        mean = ema(state.exp_avg, mean, hp.betas[0])
        if stores:
            state.exp_avg = mean
    return arctan2(mean, root) * _ATAN2_GAIN if hp.eps is None else mean / (root + hp.d * hp.eps)


def measure_update(state: State, hp: Hyperparameters) -> None:
    state.total("u_squares", _normalized(state, hp, stores=False) ** 2)


def update(state: State, hp: Hyperparameters) -> Value:
    u = _normalized(state, hp, stores=True)
    return u * (1 / sqrt(sqrt(maximum(1.0, hp.u_squares / state.numel)))) if hp.clips else u


def _s_norms(values: Mapping[str, Any]) -> Any:
    """Each tensor's sum of `abs(s)`, rounded to bfloat16 where `s` is."""
    if "s_norm" in values:
        return values["s_norm"]
    fraction, exponent = np.frexp(values["s_norm_to_round"])
    return np.ldexp(np.round(fraction * 2**8), exponent - 8)  # bfloat16 has 8 significant bits.


def _estimate(steps: Sequence[Step]) -> None:
    """Move one estimate on, from the sums of the batches that share it."""
    options, now = steps[0].options, steps[0].group
    d, numerator = now["d"], now["d_numerator"]
    progress = now["take"] * total([step.values["progress"] for step in steps])
    if d > options.d0 or progress > 0:  # Steps back count only once `d` has begun to grow.
        numerator += progress
    if (denominator := total([_s_norms(step.values) for step in steps])) > 0:
        most = d * _MOST_GROWTH if options.d_limiter else math.inf
        d = max(d, min(most, numerator / denominator) * options.d_coef)
    for group in now["pool"]:
        group.update(d=d, d_numerator=numerator, d_denom=denominator)


def finish(steps: Sequence[Step]) -> None:
    """Count the step in the average of each group that had gradients, and estimate."""
    for step in steps:
        step.group.update(step.group["if_stepped"])
    for pool in by_pool([step for step in steps if "progress" in step.values]):
        _estimate(pool)
    if averaged := steps[0].group["averaged"]:
        mean = harmonic_mean([group["d"] for group in averaged])
        for group in averaged:
            group["shared_d"] = mean


def _begin(options: ProdigyScheduleFreeOptions, group: dict[str, Any]) -> None:
    """Work out the numbers of a group's step, which is step `k`, and move `k` on."""
    t, d, (beta1, beta2) = group["k"], group["d"], options.betas
    rate = options.lr * group["shared_d"]
    if options.use_bias_correction:
        rate *= rectifier(beta2, t, PAPERS_LEAST_LENGTH)
        beta2 = debiased_beta(beta2, t)
    weight_sum = group["weight_sum"] + rate**2
    share = rate**2 / weight_sum if weight_sum else 0.0
    if options.schedulefree_c:
        share = min(1.0, share * (1 - beta1) * options.schedulefree_c)
    group.update(k=t + 1, rate=rate, beta2=beta2, share=share, take=d**2 / math.sqrt(options.d0))
    if options.use_schedulefree:
        effective_lr = options.lr * (1 - beta1 * (1 - share))
        group["if_stepped"] = {"weight_sum": weight_sum, "effective_lr": effective_lr}
    else:
        group.update(if_stepped={}, effective_lr=options.lr)


class _Averaging(Transform):
    def update(self, state: State, hp: Hyperparameters, step: Scaled) -> Scaled | None:
        if not hp.use_schedulefree:
            return step
        ScheduleFree().update(state, hp, step)
        return None


def _always_float32(name: str, value: Any) -> dict[str, Any]:
    message = f"{name}={value} is not used: the factors are small, and always kept in float32"
    warnings.warn(f"{message}. Leave it out", stacklevel=4)
    return {}


def _experimental(name: str) -> Argument:
    near = ". For cautious updates, set cautious=True and use_schedulefree=False"
    remedy = "it is experimental, so leave it out" + near * (name == "use_cautious")
    return Argument(bool, False, refused(remedy))


def _from_checkpoint(group: dict[str, Any], entries: list[dict[str, Any]]) -> Saved | None:
    if "use_stableadamw" not in group:
        return None
    if group.pop("optimiser_version", (1,))[0] != 2:
        raise CheckpointError(f"only checkpoints of prodigyplus 2 can be loaded; {_NEW_STATE}")
    if used := [name for name in _EXPERIMENTAL if group.pop(name)]:
        problem = f"the checkpoint has {used[0]}=True, which is not supported"
        raise CheckpointError(f"{problem}; {_NEW_STATE}")
    for key in _UNUSED_KEYS:
        group.pop(key, None)
    group.setdefault("weight_sum", 0.0)
    group["shared_d"] = group["shared_d"] or group["d"]
    if group["eps"] is None:  # prodigyplus then sets this to False, which a recipe need not.
        del group["use_stableadamw"]
    for entry in filter(None, entries):
        count = -(-entry["z" if "z" in entry else "exp_avg"].numel() // _EVERY)
        for key in ("s", "p0"):  # prodigyplus frees both once `d` is fixed, or keeps a single 0.
            entry[key] = entry.get(key, torch.zeros(())).expand(count)
        if dims := entry.pop("exp_avg_sq_metadata", None):
            means = dict(zip(dims, (entry[_ROW], entry[_COLUMN]), strict=True))
            for key, dim in ((_ROW, max(dims)), (_COLUMN, min(dims))):
                entry[key] = means[dim].squeeze(dim)
        entry["step"] = group["k"] - 1
    return group, entries


@register_optimizer
class ProdigyPlusScheduleFree(Algorithm[ProdigyScheduleFreeOptions]):
    """Prodigy that needs no schedule, with a factored second moment.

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
    """

    name = "prodigy_schedule_free"
    options = ProdigyScheduleFreeOptions
    elementwise = False
    joint = True
    row_and_column_sums = True
    _update_transforms = (_Averaging(),)
    modes = (to_evaluation, to_training)
    replaces = "prodigyplus.ProdigyPlusScheduleFree"
    positional_flags = (
        *("factored_fp32", "use_bias_correction", "use_stableadamw", "use_schedulefree"),
        *("use_speed", "stochastic_rounding", "fused_back_pass"),
        *_EXPERIMENTAL[1:],
    )
    other_names = OtherNames(
        types={"prodigy_plus_schedule_free": {}},
        arguments={
            "factored_fp32": Argument(bool, True, _always_float32),
            "stochastic_rounding": Argument(bool, True, flag({}, {"rounding": "nearest"})),
            "fused_back_pass": Argument(
                bool, False, refused("leave it out, and give gradients='release'")
            ),
            **{name: _experimental(name) for name in _EXPERIMENTAL},
        },
        checkpoint=_from_checkpoint,
    )
    contract_hints = ContractHints(
        needs={"weight_decay_by_lr": {"weight_decay": 0.01}, "beta3": {"d_limiter": False}},
        values={
            "eps": [0.1, None],
            "d0": [1e-3],
            "prodigy_steps": [10],
            "schedulefree_c": [20],
            "split_groups": [],
            "split_groups_mean": [],
        },
        shapes=((3, 32), (32, 3), (23,)),
        long_steps={"d0": 1e-2},
    )

    def modes_for(self, options: ProdigyScheduleFreeOptions) -> tuple[Rule, Rule] | None:
        return self.modes if options.use_schedulefree else None

    def updates_last(self, options: ProdigyScheduleFreeOptions) -> bool:
        return False

    def decay_mode(self, options: ProdigyScheduleFreeOptions) -> DecayMode:
        return "in_update" if options.use_schedulefree else "decoupled"

    def slots(self, options: ProdigyScheduleFreeOptions, shape: Shape) -> Slots:
        form = _form(options, shape)
        mean = Slot(second_moment="exp_avg_sq" if form == "full" else None)
        slots: Slots = {"z": Slot("weights")} if options.use_schedulefree else {"exp_avg": mean}
        if form == "full":
            slots["exp_avg_sq"] = Slot("positive")
        elif form == "matrix":
            slots |= {_ROW: Factor.of(shape, "row"), _COLUMN: Factor.of(shape, "column")}
        else:
            dims = zip((_COLUMN, _ROW), sorted(_factored_dims(options, shape)), strict=True)
            slots |= {key: Array(shape[:dim] + shape[dim + 1 :]) for key, dim in dims}
        return slots | {"s": Slot(every=_EVERY, min_bits=16), "p0": Slot("weights", every=_EVERY)}

    def scratch_for(self, options: ProdigyScheduleFreeOptions, shape: Shape) -> tuple[str, ...]:
        return ("work",) if _form(options, shape) == "tensor" else ()

    def init_group_state(self, options: ProdigyScheduleFreeOptions) -> dict[str, Any]:
        return {
            **dict.fromkeys(("d", "d_prev", "shared_d"), options.d0),
            **dict.fromkeys(("d_numerator", "d_denom", "weight_sum"), 0.0),
            "k": 1,
            "effective_lr": options.lr,
        } | ({"train_mode": True} if options.use_schedulefree else {})

    def update_group_state(
        self, groups: Sequence[tuple[ProdigyScheduleFreeOptions, dict[str, Any]]]
    ) -> None:
        for options, group in groups:
            if group["k"] == 1 and group["d"] == group["d_prev"]:  # d0 may have been edited.
                group.update(dict.fromkeys(("d", "d_prev", "shared_d"), options.d0))
            if options.estimates(group["k"]):
                numerator = group["d_numerator"] * beta3_of(options)
                group.update(d_prev=group["d"], d_numerator=numerator, d_denom=0.0)
            group.update(pool=[group], estimate_step=group["k"])
        sharing = [(options, group) for options, group in groups if not options.split_groups]
        share_estimate(sharing, _ESTIMATE_KEYS, _ESTIMATE_OPTIONS, "split_groups=True")
        averaged = [group for it, group in groups if it.split_groups and it.split_groups_mean]
        for options, group in groups:
            if not (options.split_groups and options.split_groups_mean):
                group["shared_d"] = group["d"]
            group["averaged"] = averaged
            _begin(options, group)

    def rate(self, options: ProdigyScheduleFreeOptions, t: int, group: Mapping[str, Any]) -> float:
        return float(group["rate"])

    def stages(self, options: ProdigyScheduleFreeOptions, step: Step) -> list[Stage]:
        group, form = step.group, _form(options, step.shape)
        values = {"d": group["d"], "beta2": group["beta2"]}
        stages: list[Stage] = []
        if options.estimates(group["estimate_step"]):
            stages.append(Sample(_EVERY, Pass(measure, keep=beta3_of(options), take=group["take"])))
        if form == "matrix":
            factors = RowPass(update_rows, **values), ColumnPass(update_columns, **values)
            stages += [Pass(measure_gradient), *factors]
        elif form == "tensor":
            stages += [Pass(copy_gradient), TorchStage(factor_tensors, same_at_every_step=True)]
        values |= {"form": form, "clips": options.clips}
        if options.clips:
            stages.append(Pass(measure_update, **values))
        values |= {"lr": group["rate"], "share": group["share"]}
        if options.weight_decay and not options.weight_decay_by_lr:  # It acts at a rate of 0 too.
            lr = max(group["rate"], _TINY)
            values |= {"lr": lr, "weight_decay": options.weight_decay / lr}
        return [*stages, Update(update, **values), GlobalReduce(finish, gives=())]
