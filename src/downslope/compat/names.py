"""Other libraries' spellings: type names such as `PagedAdamW8bit`, and torch's flags."""

import re
from typing import Any

from downslope.algorithms.registry import ALGORITHMS, type_names
from downslope.errors import ConfigError, Path, choices, squeezed
from downslope.validation import brief

TORCH_FLAGS = ("foreach", "fused", "capturable", "differentiable")
"""torch's choices of implementation. We have one, which is fused, so only two can be true."""


def find_type(name: object, path: Path) -> tuple[str, dict[str, Any]]:
    """The registered name for a type, however it is cased, and the options that it implies."""
    if isinstance(name, str):
        names = type_names()
        known = {squeezed(key): value for key, value in names.items()} | names
        parts = re.fullmatch("(paged)?(.*?)(?:([48])bit)?", squeezed(name), re.DOTALL)
        if name in known:
            return known[name], {}
        if parts and parts[2] in known:
            implied = {"paged": parts[1] and True, "state_bits": parts[3] and int(parts[3])}
            return known[parts[2]], {key: value for key, value in implied.items() if value}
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
