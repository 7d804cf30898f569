"""NorMuon: Muon, with each neuron's update divided by its running size."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, Literal

import torch
from pydantic import ValidationInfo, field_validator
from torch.linalg import vector_norm

from downslope.algorithms.base import Array, Pass, Shape, Slots, Stage, Step, TorchStage, Update
from downslope.algorithms.matrices import scaled_work
from downslope.algorithms.muon import (
    Muon,
    MuonOptions,
    orthogonal_parts,
    part_shapes,
    rate_factor,
    update_momentum,
)
from downslope.algorithms.options import Beta, DecoupledDecay, Positive, Rate
from downslope.algorithms.other_names import Argument, OtherNames, flag, refused
from downslope.algorithms.registry import register_optimizer

_SECOND = "second_momentum_buffer"
_POSITIONAL = (
    "lr momentum beta2 weight_decay weight_decouple nesterov ns_steps ns_coeffs update_scale "
    "use_adjusted_lr adamw_lr adamw_betas adamw_wd adamw_eps eps maximize foreach"
)


class NorMuonOptions(MuonOptions):
    lr: Rate = 0.02
    weight_decay: DecoupledDecay = 0.0
    eps: Positive = 1e-10
    """Added to each neuron's root mean square, and to the update's norm, before dividing by
    them."""
    beta2: Beta = 0.95
    """Decay rate of each neuron's mean square."""
    ns_eps: Positive = 1e-7
    """The minimum norm to divide a matrix by. In Muon, this is `eps`."""
    update_scale: Literal["preserve_norm", "match_rms"] = "preserve_norm"
    """`preserve_norm` rescales the update to the norm of Muon's update, and `match_rms` to a root
    mean square of 0.2."""
    neurons: Literal["rows", "columns", "long_side"] = "rows"
    """Which dimension holds the neurons. `long_side` means the rows of a tall or square matrix and
    the columns of a wide one, as in nanochat. Use `columns` for transformers' Conv1D."""

    @field_validator("update_scale")
    @classmethod
    def _one_scale(cls, scale: str, info: ValidationInfo) -> str:
        if scale == "match_rms" and info.data.get("adjust_lr_fn"):
            raise ValueError("it and adjust_lr_fn both set the update's size; give only one")
        return scale


def _by_rows(options: NorMuonOptions, rows: int, columns: int) -> bool:
    return rows >= columns if options.neurons == "long_side" else options.neurons == "rows"


def _neurons(options: NorMuonOptions, shape: Shape) -> list[int]:
    """The number of neurons in each run of `part_shapes`."""
    return [
        count * (rows if _by_rows(options, rows, columns) else columns)
        for count, rows, columns in part_shapes(options, shape)
    ]


def normalise(step: Step) -> None:
    options, second = step.options, step.read(_SECOND)
    counts = _neurons(options, step.shape)
    runs = second.view(-1, sum(counts)).split(counts, 1)
    for parts, means in zip(orthogonal_parts(step, options.ns_eps), runs, strict=True):
        rows, columns = parts.shape[2:]
        dim = 3 if _by_rows(options, rows, columns) else 2
        norms = vector_norm(parts, dim=dim, keepdim=True)
        means = means.view(norms.shape).mul_(options.beta2)
        means.addcmul_(norms, norms, value=(1 - options.beta2) / parts.shape[dim])
        sizes = means.sqrt().add_(options.eps)
        wanted: torch.Tensor | float = 0.2 * math.sqrt(rows * columns)
        if options.update_scale == "preserve_norm":
            factor = rate_factor(options, rows, columns)
            wanted = vector_norm(norms, dim=(2, 3), keepdim=True).mul_(factor)
        found = vector_norm(norms / sizes, dim=(2, 3), keepdim=True).add_(options.eps)
        parts /= sizes.mul_(found / wanted).clamp_(min=torch.finfo(parts.dtype).tiny)
    step.write(_SECOND, second)


def _coefficients(name: str, value: Any) -> dict[str, Any]:
    """pytorch_optimizer's tables are not ours, even where they have the same name."""
    if isinstance(value, str):
        return refused("list the triples, or give ns_coefficients='polar_express'")(name, value)
    return {"ns_coefficients": value}


def _of_fallback(option: str, kind: Any = float) -> Argument:
    return Argument(kind | None, None, lambda _, value: {"fallback": {option: value}})


@register_optimizer
class NorMuon(Muon):
    """Muon, with each neuron's update normalized by its running root mean square.

    - Use: Wherever you would use Muon, whose options and `fallback` it takes. It differs most on
      tall matrices, where Muon's updates are uneven across rows.
    - Memory: One value per weight, plus one per neuron.
    - Tuning: Keep Muon's learning rate. With `update_scale="match_rms"`, use AdamW's; an `adamw`
      fallback then inherits the learning rate and weight decay.
    - Pitfalls: The same as Muon's. The default learning rate and weight decay differ from Muon's,
      and Muon's `eps` is called `ns_eps` here.
    - Paper: Li and others, arXiv 2510.05491.
    """

    name = "normuon"
    options = NorMuonOptions
    keyword_only = tuple(NorMuonOptions.model_fields)
    replaces = "pytorch_optimizer.NorMuon"
    positional_flags = tuple(_POSITIONAL.split())
    other_names = OtherNames(
        arguments={
            "weight_decouple": Argument(bool, True, refused("add an L2 penalty to the loss")),
            "ns_coeffs": Argument(str | Sequence[Any], "original", _coefficients),
            "use_adjusted_lr": Argument(bool, False, flag({"adjust_lr_fn": "match_rms_adamw"}, {})),
            "adamw_lr": _of_fallback("lr"),
            "adamw_betas": _of_fallback("betas", tuple[float, float]),
            "adamw_wd": _of_fallback("weight_decay"),
            "adamw_eps": _of_fallback("eps"),
        }
    )
    contract_hints = replace(
        Muon.contract_hints,
        values={
            **Muon.contract_hints.values,
            "eps": [0.1],
            "ns_eps": [50.0],
            "ns_coefficients": ["polar_express"],
        },
    )

    def shared_with_fallback(self, options: NorMuonOptions) -> tuple[str, ...]:  # type: ignore[override]
        is_adamws = options.update_scale == "match_rms"
        return ("lr", "weight_decay") if is_adamws else super().shared_with_fallback(options)

    def slots(self, options: NorMuonOptions, shape: Shape) -> Slots:  # type: ignore[override]
        matrices = math.prod(shape[:-2]) if options.stacked else 1
        neurons = matrices * sum(_neurons(options, shape))
        return super().slots(options, shape) | {_SECOND: Array((neurons, 1))}

    def stages(self, options: MuonOptions, step: Step) -> list[Stage]:
        if 0 in step.shape:
            return []
        stage = TorchStage(normalise, same_at_every_step=True)
        return [Pass(update_momentum), stage, Update(scaled_work, factor=1.0)]
