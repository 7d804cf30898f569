"""Parameter names, apart from how the model is wrapped."""

import re

_WRAPPERS = re.compile(
    r"(^|(?<=\.))(_orig_mod|_checkpoint_wrapped_module|_fsdp_wrapped_module)\.|^module\."
)


def bare_name(name: str) -> str:
    """A parameter's name without what torch.compile, DDP and other wrappers add."""
    while (shorter := _WRAPPERS.sub("", name)) != name:
        name = shorter
    return name
