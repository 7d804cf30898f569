"""Other libraries' spellings: type names such as `PagedAdamW8bit`, and torch's flags."""

import re
from typing import Any

from downslope.algorithms.registry import ALGORITHMS, built_in_type, type_names
from downslope.errors import ConfigError, Path, choices, squeezed
from downslope.validation import brief

TORCH_FLAGS = ("foreach", "fused", "capturable", "differentiable")
"""torch's choices of implementation. We have one, which is fused, so only two can be true."""

_SYNONYMS = {
    "adamw": (
        "adamw_torch",
        "adamw_torch_fused",
        "adamw_torch_npu_fused",
        "adamw_torch_xla",
        "adamw_apex_fused",
        "adamw_bnb",
    ),
    "rmsprop": ("rmsprop_bnb",),
    "schedule_free_adamw": ("adamw_schedule_free",),
}
"""What transformers' `optim` and kohya call the built-in algorithms, before any width."""
_LOW_RANK = "To save memory, use adamw_8bit or adamw_4bit"
_LACKING = {
    "galore.*": f"GaLore. {_LOW_RANK}",
    "apollo.*": f"APOLLO. {_LOW_RANK}",
    "lomo": "LOMO. To update during backward, use sgd with `gradients: release`",
    "adalomo": "AdaLomo. To update during backward, use adafactor with `gradients: release`",
    "ademamix": "AdEMAMix. Use adamw, or add it with register_optimizer",
    "grokadamw": "GrokAdamW. Use adamw, or add it with register_optimizer",
    "stableadamw": "StableAdamW. Use adamw with a `clip`, or add it with register_optimizer",
    "adamwanyprecision": "torchdistx's AdamW. Use adamw; see `state_bits` and `rounding: kahan`",
    "adamwhf": "transformers' former AdamW, which adds eps before bias correction. Use adamw",
    "adamw?fp8": "float8 state. Use adamw_8bit, which is as small",
    "schedulefree(radam|sgd)|(radam|sgd)schedulefree": (
        "schedule-free SGD and RAdam. Use schedule_free_adamw"
    ),
}
"""Other libraries' algorithms that we lack, as patterns of squeezed names, with the remedy."""


def synonyms() -> dict[str, str]:
    """Other libraries' names for algorithms, each with the `type` that it means now."""
    return {other: built_in_type(name) for name, others in _SYNONYMS.items() for other in others}


def _parts(name: str) -> tuple[str, dict[str, Any]]:
    """A squeezed name without its storage, and the options that those words stand for."""
    parts = re.fullmatch("(paged)?(.*?)(?:(4|8|32)bit)?", squeezed(name), re.DOTALL)
    assert parts is not None
    implied = {"paged": parts[1] and True, "state_bits": parts[3] and int(parts[3])}
    return parts[2], {key: value for key, value in implied.items() if value}


def why_lacking(name: str) -> str | None:
    """For an optimizer of another library that has no counterpart here: what to use instead."""
    stem = _parts(name)[0]
    found = (text for pattern, text in _LACKING.items() if re.fullmatch(pattern, stem))
    return next((f"{brief(name)} is not supported: downslope lacks {it}" for it in found), None)


def find_type(name: object, path: Path) -> tuple[str, dict[str, Any]]:
    """The registered name for a type, however it is spelled, and the options that it implies."""
    if isinstance(name, str):
        names = synonyms() | type_names()
        known = {squeezed(key): value for key, value in names.items()} | names
        if name in known:
            return known[name], {}
        stem, implied = _parts(name)
        if stem in known:
            return known[stem], implied
        if squeezed(name) in known:  # An outside algorithm's name may end in a width.
            return known[squeezed(name)], {}
        if reason := why_lacking(name):
            raise ConfigError.at(path, reason)
    raise ConfigError.at(
        path,
        f"unknown optimizer {brief(name)}. {choices(name, ALGORITHMS)}; "
        "or one of those as TYPE_8bit or TYPE_4bit, or with paged_ before it",
    )


def check_flag(flag: str, value: object, path: Path) -> None:
    """Refuse a value of one of torch's flags that we cannot honour."""
    if value is not None and not isinstance(value, bool):
        raise ConfigError.at((*path, flag), f"got {brief(value)}; expected true, false or null")
    if value and flag in ("capturable", "differentiable"):
        raise ConfigError.at((*path, flag), "is not supported; leave it out, or use torch.optim")
