"""StableAdamW: AdamW, with a lower rate for a tensor whose second moment is out of date."""

from typing import Any, Self

from pydantic import model_validator

from downslope.algorithms.adam import debiased_beta, moment_slots, next_moments, uncorrected_ratio
from downslope.algorithms.base import Algorithm, Pass, Shape, Slots, Step, Update
from downslope.algorithms.hints import ContractHints
from downslope.algorithms.options import Betas, DecoupledDecay, Eps, Options, Positive, Rate
from downslope.algorithms.other_names import (
    Argument,
    OtherNames,
    Saved,
    TrainerKeys,
    flag,
    ignored,
    refused,
)
from downslope.algorithms.registry import register_optimizer
from downslope.errors import ConfigError
from downslope.ir.ops import maximum, sqrt
from downslope.ir.tracing import Hyperparameters, Scaled, State


class StableAdamWOptions(Options):
    lr: Rate = 1e-3
    betas: Betas = (0.9, 0.99)
    weight_decay: DecoupledDecay = 1e-2
    eps: Eps = 1e-6
    decouple_lr: bool = False
    """Divide the weight decay by `max_lr`, so that it follows the schedule but is independent of
    the size of `lr`."""
    max_lr: Positive | None = None
    """The peak learning rate, for `decouple_lr`. By default, the `lr` of the optimizer or group
    that sets `decouple_lr`."""

    @model_validator(mode="wrap")
    @classmethod
    def _peak_rate(cls, data: Any, check: Any) -> Self:
        options: Self = check(data)
        if not options.decouple_lr or options.max_lr:
            return options
        if not options.lr:
            raise ConfigError.at(
                "max_lr", "is needed with decouple_lr when lr is 0; give the peak rate"
            )
        return options.model_copy(update={"max_lr": options.lr})


def measure(state: State, hp: Hyperparameters) -> None:
    _, square, _ = next_moments(state, hp, state.g, False)
    state.total("ratios", state.g**2 / maximum(square, hp.eps**2))


def update(state: State, hp: Hyperparameters) -> Scaled:
    ratio = uncorrected_ratio(state, hp, state.g)
    lr = hp.lr / maximum(1.0, sqrt(hp.ratios / state.numel))
    return Scaled(ratio, lr, lr / hp.max_lr if hp.decouple_lr else None)


def _from_trainer(keys: TrainerKeys) -> dict[str, Any]:
    options = keys.adam() | keys.optim_args("decouple_lr", "max_lr")
    if keys.switch("decouple_lr") is False:
        keys.builder.warn(("optim_args", "decouple_lr"), _ANY_TEXT)
    if (kahan := keys.switch("kahan_sum")) is False:
        keys.builder.warn(("optim_args", "kahan_sum"), _ANY_TEXT)
    return options if kahan is None else options | _KAHAN_SUM.translate("kahan_sum", kahan)


def _from_optimi(group: dict[str, Any], entries: list[dict[str, Any]]) -> Saved | None:
    if not any("eps_sq" in entry for entry in entries):
        return None

    def ours(entry: dict[str, Any]) -> dict[str, Any]:
        return {key: entry[key] for key in moment_slots()} | {
            "step": entry.get("step", group.get("step"))
        }

    dropped = "beta1", "beta2", "step", "setup", "kahan_sum", "triton", "gradient_release"
    options = {key: value for key, value in group.items() if key not in dropped}
    options["betas"] = group["beta1"], group["beta2"]
    return options, [it and ours(it) for it in entries]


_ANY_TEXT = "is read as false here. transformers' Trainer reads any text as true, even 'False'"
_KAHAN_SUM = Argument(bool | None, None, flag({"rounding": "kahan"}, {"rounding": "nearest"}))


@register_optimizer
class StableAdamW(Algorithm[StableAdamWOptions]):
    """AdamW with update clipping: it lowers a tensor's learning rate when its gradients jump.

    - Use: Runs with loss spikes, instead of gradient clipping.
    - Memory: Two values per weight.
    - Tuning: The same as for AdamW.
    - Pitfalls: It reads each gradient twice. Its moments are stored with bias correction applied,
      so they are not interchangeable with AdamW's. With `decouple_lr`, a typical weight decay is
      1e-5.
    - Paper: Wortsman and others, arXiv 2304.13013.
    """

    name = "stable_adamw"
    options = StableAdamWOptions
    elementwise = False
    replaces = "optimi.StableAdamW"
    positional_flags = ("kahan_sum", "foreach", "triton", "gradient_release")
    other_names = OtherNames(
        arguments={
            "kahan_sum": _KAHAN_SUM,
            "triton": Argument(bool | None, None, ignored),
            "gradient_release": Argument(bool, False, refused("give gradients='release'")),
        },
        trainer=_from_trainer,
        checkpoint=_from_optimi,
    )
    contract_hints = ContractHints(needs={"max_lr": {"decouple_lr": True}})

    def slots(self, options: StableAdamWOptions, shape: Shape) -> Slots:
        return moment_slots()

    def stages(self, options: StableAdamWOptions, step: Step) -> list[Pass]:
        betas = tuple(debiased_beta(beta, step.t) for beta in options.betas)
        return [Pass(measure, betas=betas), Update(update, betas=betas)]
