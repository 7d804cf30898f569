"""Constructor arguments of other libraries that are not options of ours, and what each becomes."""

import warnings
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from downslope.errors import ConfigError
from downslope.ir.graph import BLOCK
from downslope.validation import brief


class Argument(NamedTuple):
    """At its default it has no effect."""

    annotation: Any
    default: Any
    translate: Callable[[str, Any], dict[str, Any]]
    """From its name and any other value to our options."""


def _means(option: str) -> Callable[[str, Any], dict[str, Any]]:
    return lambda _, value: {option: value}


def _refused(remedy: str) -> Callable[[str, Any], dict[str, Any]]:
    def refuse(name: str, value: Any) -> dict[str, Any]:
        raise ConfigError.at(name, f"got {brief(value)}, which is not supported; {remedy}")

    return refuse


def _flag(if_true: dict[str, Any], if_false: dict[str, Any]) -> Callable[..., dict[str, Any]]:
    def choose(name: str, value: Any) -> dict[str, Any]:
        if value not in (True, False):
            raise ConfigError.at(name, f"got {brief(value)}; expected true or false")
        return if_true if value else if_false

    return choose


def _other_block_size(name: str, value: Any) -> dict[str, Any]:
    message = f"{name}={brief(value)} is not used: state is always quantized in blocks of {BLOCK}"
    warnings.warn(f"{message}. Leave it out", stacklevel=4)
    return {}


_USE_GROUPS = "give some parameters other options with `groups`, or in their own group"
_FSDP = "leave it out. FSDP2 needs nothing, and FSDP1 needs optimizer.partition(process_group)"
ARGUMENTS = {
    # bitsandbytes
    "optim_bits": Argument(int, 32, _means("state_bits")),
    "min_8bit_size": Argument(int, 4096, _means("min_quantized_size")),
    "is_paged": Argument(bool, False, _means("paged")),
    "args": Argument(type(None), None, _refused(_USE_GROUPS)),
    "block_wise": Argument(bool, True, _refused("leave it out, as state is always in blocks")),
    # torchao. Our default for bfloat16 is stochastic, and float16 keeps its own.
    "block_size": Argument(int, BLOCK, _other_block_size),
    "bf16_stochastic_round": Argument(
        bool | None, None, _flag({"rounding": None}, {"rounding": "nearest"})
    ),
    # lion-pytorch. Triton only chooses an implementation, as torch's `fused` does.
    "use_triton": Argument(bool, False, _flag({}, {})),
    "decoupled_weight_decay": Argument(
        bool, False, _refused("leave it out, and divide weight_decay by the starting lr")
    ),
    # prodigyopt and SOAP
    "fsdp_in_use": Argument(bool, False, _refused(_FSDP)),
    "data_format": Argument(
        str, "channels_first", _refused("leave it out: weights are taken in their logical order")
    ),
}


def translated(
    given: Mapping[str, Any], stated: Mapping[str, Any]
) -> tuple[dict[str, Any], dict[str, str]]:
    """The options that the `given` arguments stand for, and the argument that each came from."""
    options, origins = {}, {}
    for name, value in given.items():
        for option, meant in ARGUMENTS[name].translate(name, value).items():
            if option in stated:
                raise ConfigError.at(name, f"means the same as {option!r}; give only one")
            options[option], origins[option] = meant, name
    return options, origins
