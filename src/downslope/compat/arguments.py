"""Constructor arguments of other libraries that are not options of ours, and what each becomes."""

import warnings
from collections.abc import Mapping
from typing import Any

from downslope.algorithms.other_names import Argument, flag, ignored, means, refused
from downslope.errors import ConfigError
from downslope.ir.graph import BLOCK
from downslope.validation import brief


def _other_block_size(name: str, value: Any) -> dict[str, Any]:
    message = f"{name}={brief(value)} is not used: state is always quantized in blocks of {BLOCK}"
    warnings.warn(f"{message}. Leave it out", stacklevel=4)
    return {}


_USE_GROUPS = "give some parameters other options with `groups`, or in their own group"
_FSDP = "leave it out. FSDP2 needs nothing, and FSDP1 needs optimizer.partition(process_group)"
ARGUMENTS = {
    # bitsandbytes
    "optim_bits": Argument(int, 32, means("state_bits")),
    "min_8bit_size": Argument(int, 4096, means("min_quantized_size")),
    "is_paged": Argument(bool, False, means("paged")),
    "args": Argument(type(None), None, refused(_USE_GROUPS)),
    "block_wise": Argument(bool, True, refused("leave it out, as state is always in blocks")),
    # torchao. Our default for bfloat16 is stochastic, and float16 keeps its own.
    "block_size": Argument(int, BLOCK, _other_block_size),
    "bf16_stochastic_round": Argument(
        bool | None, None, flag({"rounding": None}, {"rounding": "nearest"})
    ),
    # lion-pytorch. Triton only chooses an implementation, as torch's `fused` does.
    "use_triton": Argument(bool, False, ignored),
    "decoupled_weight_decay": Argument(
        bool, False, refused("leave it out, and divide weight_decay by the starting lr")
    ),
    # prodigyopt and SOAP
    "fsdp_in_use": Argument(bool, False, refused(_FSDP)),
    "data_format": Argument(
        str, "channels_first", refused("leave it out: weights are taken in their logical order")
    ),
}


def translated(
    given: Mapping[str, Any], stated: Mapping[str, Any], known: Mapping[str, Argument]
) -> tuple[dict[str, Any], dict[str, str]]:
    """The options that the `given` arguments stand for, and the argument that each came from."""
    options, origins = dict[str, Any](), {}
    for name, value in given.items():
        for option, meant in known[name].translate(name, value).items():
            if option in stated:
                raise ConfigError.at(name, f"means the same as {option!r}; give only one")
            if isinstance(meant, dict):  # Several arguments may fill one block.
                meant = options.get(option, {}) | meant
            options[option], origins[option] = meant, name
    return options, origins
