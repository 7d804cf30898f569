"""Prodigy: Adam that estimates its own rate.

The first pass gathers the sums that the estimate `d` is made of, and the second takes the step.
Where the first can also update the moments, the second needs no gradient, which can then be freed.
A group's `lr` multiplies `d`. Groups that share an estimate weight the sums by their own `lr`.
"""

import math
import warnings
from collections.abc import Mapping, Sequence
from typing import Annotated, Any, ClassVar

from pydantic import Field, field_validator

from downslope.algorithms.base import (
    Algorithm,
    GlobalReduce,
    Pass,
    Sample,
    Shape,
    Slot,
    Slots,
    Stage,
    Step,
    Update,
)
from downslope.algorithms.estimates import beta3_of, by_pool, share_estimate, total
from downslope.algorithms.hints import ContractHints
from downslope.algorithms.options import Beta, Betas, Count, NonNegative, Options, Positive
from downslope.algorithms.registry import register_optimizer
from downslope.ir.ops import difference, ema, sqrt
from downslope.ir.tracing import Hyperparameters, Scaled, State
from downslope.transforms.decay import DecayMode

_ESTIMATE_KEYS = "d", "d_max", "d_numerator", "k"
_ESTIMATE_OPTIONS = "d0", "d_coef", "growth_rate", "beta3"


class ProdigyOptions(Options):
    lr: NonNegative = 1.0
    """Multiplies the estimated learning rate. Leave it at 1, or let a schedule lower it."""
    betas: Betas = (0.9, 0.999)
    beta3: Beta | None = None
    """Decay rate of the running sums that estimate `d`. By default, the square root of beta2."""
    eps: Positive = 1e-8
    """`eps * d` is added to the denominator."""
    weight_decay: NonNegative = 0.0
    """Decoupled weight decay at the estimated learning rate, or an L2 penalty if `decouple` is
    false."""
    decouple: bool = True
    """Use decoupled weight decay, as in AdamW, instead of an L2 penalty."""
    use_bias_correction: bool = False
    """Apply Adam's bias correction to the learning rate."""
    safeguard_warmup: bool = False
    """Leave `lr` out of the estimate's denominator, so that a warmup cannot inflate `d`."""
    d0: Positive = 1e-6
    """The initial value of `d`. Also spelled `initial_d`."""
    d_coef: Positive = 1.0
    """Scales the estimate. This is the option to tune, from 0.5 to 2."""
    growth_rate: Annotated[float, Field(gt=0, allow_inf_nan=True)] = math.inf
    """The largest factor by which `d` can grow in one step."""
    slice_p: Annotated[int, Field(ge=1, le=10**9)] = 1
    """Estimate `d` from only one in this many weights, which shrinks two of the four state
    tensors."""
    warmup_steps: Count = 0
    """Warm up `lr` linearly over this many steps."""
    shared_estimate: bool = True
    """Share one `d` with the other Prodigy groups. If false, the group has its own."""

    @field_validator("growth_rate")
    @classmethod
    def _warn_if_frozen(cls, rate: float) -> float:
        if rate <= 1:
            message = f"growth_rate={rate} keeps Prodigy's d from growing; use a value above 1"
            warnings.warn(message, stacklevel=2)
        return rate


def measure(state: State, hp: Hyperparameters) -> None:
    state.total("progress", state.g * difference(state.p0, state.p))
    state.s = state.s * hp.keep + state.g * hp.take
    state.total("s_norm", abs(state.s))


def moments(state: State, hp: Hyperparameters) -> None:
    state.exp_avg_sq = ema(state.exp_avg_sq, (state.g * hp.d) ** 2, hp.betas[1])
    if hp.has_momentum:
        state.exp_avg = ema(state.exp_avg, state.g * hp.d, hp.betas[0])


def measure_and_moments(state: State, hp: Hyperparameters) -> None:
    measure(state, hp)
    moments(state, hp)


def update(state: State, hp: Hyperparameters) -> Scaled:
    mean = state.exp_avg if hp.has_momentum else state.g * hp.new_d
    return Scaled(mean / (sqrt(state.exp_avg_sq) + hp.new_d * hp.eps), hp.rate * hp.moves)


def moments_and_update(state: State, hp: Hyperparameters) -> Scaled:
    moments(state, hp)
    return update(state, hp)


def _estimate(steps: Sequence[Step]) -> None:
    """Move one estimate on, from the sums of the batches that share it."""
    options, now = steps[0].options, dict(steps[0].group)
    denominator = total([step.values["s_norm"] for step in steps])
    if denominator != 0:
        progress = total([it.group["effective_lr"] * it.values["progress"] for it in steps])
        numerator = beta3_of(options) * now["d_numerator"] + now["d"] / options.d0 * progress
        d_hat = options.d_coef * numerator / denominator
        d = max(now["d"], d_hat) if now["d"] == options.d0 else now["d"]
        d_max = max(now["d_max"], d_hat)
        d = min(d_max, d * options.growth_rate)
        for group in now["pool"]:
            group.update(d=d, d_max=d_max, d_numerator=numerator, k=now["k"] + 1)
    for step in steps:
        step.values.update(new_d=step.group["d"], moves=float(denominator != 0))


def estimate(steps: Sequence[Step]) -> None:
    for pool in by_pool(steps):
        _estimate(pool)


@register_optimizer
class Prodigy(Algorithm[ProdigyOptions]):
    """Adam that estimates its own learning rate, `d`, from how far the weights have moved.

    - Use: When you have no time to tune the learning rate, as in many LoRA runs.
    - Memory: Four values per weight. `slice_p` shrinks two of them, and a beta1 of 0 removes one.
    - Tuning: Start `lr` at 1, and decay it with a schedule. If the estimate is too high or too low,
      change `d_coef`. Groups share one estimate, which each multiplies by its `lr`. Each parameter
      group shows `d`, and the `effective_lr` of its last step.
    - Pitfalls: `d` never decreases. If you use a warmup, set `safeguard_warmup`. A group with an
      `lr` of 0 is not updated.
    - Paper: Mishchenko and Defazio, arXiv 2306.06101.
    """

    name = "prodigy"
    options = ProdigyOptions
    joint = True
    aliases: ClassVar = {"initial_d": "d0"}
    replaces = "prodigyopt.Prodigy"
    keyword_only = ("warmup_steps", "shared_estimate")
    positional_flags = ("fsdp_in_use", "slice_p")
    contract_hints = ContractHints(
        needs={"safeguard_warmup": {"lr": 0.5}},
        values={"growth_rate": [1.05], "d0": [1e-3], "slice_p": [3], "shared_estimate": []},
        long_steps={"d0": 1e-3},
    )

    def decay_mode(self, options: ProdigyOptions) -> DecayMode:
        return "decoupled" if options.decouple else "coupled"

    def slots(self, options: ProdigyOptions, shape: Shape) -> Slots:
        slots: Slots = {"exp_avg": Slot(second_moment="exp_avg_sq")} if options.betas[0] else {}
        every = options.slice_p  # The estimate divides by the size of s, which noise would inflate.
        sampled = {"s": Slot(every=every, min_bits=8), "p0": Slot("weights", every=every)}
        return slots | {"exp_avg_sq": Slot("positive")} | sampled

    def init_group_state(self, options: ProdigyOptions) -> dict[str, Any]:
        return {
            "d": options.d0,
            "d_max": options.d0,
            "d_numerator": 0.0,
            "k": 0,
            "effective_lr": options.d0 * options.lr,
        }

    def update_group_state(self, groups: Sequence[tuple[ProdigyOptions, dict[str, Any]]]) -> None:
        for options, group in groups:
            if not group["k"] and group["d"] == group["d_max"]:  # d0 may have been edited.
                group.update(d=options.d0, d_max=options.d0)
            group["pool"] = [group]
        sharing = [(options, group) for options, group in groups if options.shared_estimate]
        share_estimate(sharing, _ESTIMATE_KEYS, _ESTIMATE_OPTIONS, "shared_estimate=False")
        for options, group in groups:
            t = group["k"] + 1
            rate = group["d"] * options.lr * min(1, t / max(1, options.warmup_steps))
            if options.use_bias_correction:
                rate *= math.sqrt(1 - options.betas[1] ** t) / (1 - options.betas[0] ** t)
            group["effective_lr"] = rate

    def rate(self, options: ProdigyOptions, t: int, group: Mapping[str, Any]) -> float:
        return float(group["effective_lr"])

    def stages(self, options: ProdigyOptions, step: Step) -> list[Stage]:
        d, rate = step.group["d"], step.group["effective_lr"]
        if rate == 0:  # A group at lr 0 rests, and takes no part in the estimate.
            return []
        take = d / options.d0 * (d if options.safeguard_warmup else rate)
        sums = {"keep": beta3_of(options), "take": take}
        sample = Sample(options.slice_p, Pass(measure, **sums))
        reduce = GlobalReduce(estimate, gives=("new_d", "moves"))
        # In float32 both orders give the same result, and this one moves fewer bytes.
        if self.holds_gradients(options) or (step.keeps_gradients and options.state_bits == 32):
            has_momentum = options.betas[0] > 0
            last = Update(moments_and_update, d=d, rate=rate, has_momentum=has_momentum)
            return [sample, reduce, last]
        first: list[Stage] = [Pass(measure_and_moments, d=d, has_momentum=True, **sums)]
        if options.slice_p > 1:
            first = [sample, Pass(moments, d=d, has_momentum=True)]
        return [*first, reduce, Update(update, rate=rate, has_momentum=True)]

    def holds_gradients(self, options: ProdigyOptions) -> str | None:
        if not options.betas[0]:
            return "give a first beta above 0"
        # At 8 and 16 bits, the update uses the moments before they are rounded, so it needs the
        # gradient. At 4 bits it reads the stored ones, as memory matters most there.
        return "use state_bits 4 or 32" if options.state_bits in (8, 16) else None
