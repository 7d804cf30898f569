"""Other libraries' spellings: type names such as `PagedAdamW8bit`, and torch's flags."""

import re
from collections.abc import Mapping
from typing import Any

from downslope.algorithms.other_names import other_names
from downslope.algorithms.registry import ALGORITHMS, BUILT_IN, built_in_type, type_names
from downslope.errors import ConfigError, Path, choices, squeezed
from downslope.validation import brief

TORCH_FLAGS = ("foreach", "fused", "capturable", "differentiable")
"""torch's choices of implementation. We have one, which is fused, so only two can be true."""

_LACKING = {
    "lomo": "LOMO. To update during backward, use sgd with `gradients: release`",
    "adalomo": "AdaLomo. To update during backward, use adafactor with `gradients: release`",
    "grokadamw": "GrokAdamW. Use adamw, or add it with register_optimizer",
    "adamwanyprecision": "torchdistx's AdamW. Use adamw; see `state_bits` and `rounding: kahan`",
    "adamw?fp8": "float8 state. Use adamw_8bit, which is as small",
}
"""Other libraries' algorithms that we lack, as patterns of squeezed names, with the remedy.
An entry lapses when a built-in algorithm has a name that it matches."""


def _other_types() -> dict[str, tuple[str, Mapping[str, Any]]]:
    return {
        other: (built_in_type(name), implied)
        for name, algorithm in BUILT_IN.items()
        for other, implied in other_names(algorithm).types.items()
    }


def synonyms() -> dict[str, str]:
    """Other libraries' names for algorithms, each with the `type` that it means now."""
    return {other: name for other, (name, _) in _other_types().items()}


def _parts(name: str) -> tuple[str, dict[str, Any]]:
    """A squeezed name without its storage, and the options that those words stand for."""
    parts = re.fullmatch("(paged)?(.*?)(?:(4|8|32)bit)?", squeezed(name), re.DOTALL)
    assert parts is not None
    implied = {"paged": parts[1] and True, "state_bits": parts[3] and int(parts[3])}
    return parts[2], {key: value for key, value in implied.items() if value}


def why_lacking(name: str) -> str | None:
    """For an optimizer of another library that has no counterpart here: what to use instead."""
    stem = _parts(name)[0]
    relatives = [item for it in BUILT_IN.values() for item in other_names(it).lacking.items()]
    ours = [squeezed(it) for it in (*BUILT_IN, *synonyms())]
    others = [it for it in _LACKING.items() if not any(re.fullmatch(it[0], our) for our in ours)]
    found = (text for pattern, text in (*relatives, *others) if re.fullmatch(pattern, stem))
    return next((f"{brief(name)} is not supported: downslope lacks {it}" for it in found), None)


def find_type(name: object, path: Path) -> tuple[str, dict[str, Any]]:
    """The registered name for a type, however it is spelled, and the options that it implies."""
    if isinstance(name, str):
        names = _other_types()
        names |= {key: (it, {}) for key, it in type_names().items()}
        known = {squeezed(key): value for key, value in names.items()} | names
        # An outside algorithm's name may end in a width.
        for key, storage in ((name, {}), _parts(name), (squeezed(name), {})):
            if key in known:
                return known[key][0], {**known[key][1], **storage}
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
