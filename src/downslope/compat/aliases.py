"""Classes of other libraries that one of our algorithms serves, under their names."""

from collections.abc import Iterable, Iterator, Mapping
from inspect import Parameter
from typing import Any, NamedTuple

from downslope.compat.names import why_lacking
from downslope.errors import nearest


class Alias(NamedTuple):
    """The name and signature of a class. Options that it does not list are keywords."""

    name: str
    replaces: str
    algorithm: str
    storage: str
    """The recipe type, with `{}` for the algorithm."""
    positional: tuple[str, ...]
    keywords: tuple[str, ...] = ()
    """More arguments of the other library."""
    defaults: Mapping[str, Any] = {}
    """Those that differ from the algorithm's."""


_ADAM = "lr betas eps weight_decay amsgrad"
_SGD = "lr momentum dampening weight_decay nesterov"
_SIZES = "args min_8bit_size"
_REQUIRED = Parameter.empty
_BITSANDBYTES: dict[str, tuple[str, dict[str, Any]]] = {
    "Adam": (f"{_ADAM} optim_bits {_SIZES} is_paged", {"decoupled_weight_decay": True}),
    "AdamW": (f"{_ADAM} optim_bits {_SIZES} is_paged", {}),
    "Lion": (f"lr betas weight_decay {_SIZES} is_paged", {}),
    "Adagrad": (f"lr lr_decay weight_decay initial_accumulator_value eps optim_bits {_SIZES}", {}),
    "RMSprop": (f"lr alpha eps weight_decay momentum centered {_SIZES}", {}),
    "SGD": (f"{_SGD} {_SIZES}", {"lr": _REQUIRED}),
    "LARS": (f"{_SGD} {_SIZES} max_unorm", {"lr": _REQUIRED, "momentum": 0.0, "max_unorm": 0.02}),
}
"""The arguments and defaults of each `NAME8bit` and `NAME32bit`."""
_TORCHAO = ("block_size", "bf16_stochastic_round")
_LAMB = "steps by another rule than ours. Use LAMB, with any state_bits, and tune lr afresh"
UNLIKE = {
    "LAMB8bit": _LAMB,
    "LAMB32bit": _LAMB,
    "LARS8bit": "is SGD8bit on large tensors. Use that, or LARS with state_bits=8",
}
"""Classes of bitsandbytes whose names would promise steps that ours do not take."""


def _bitsandbytes(stem: str, paged: str, width: str) -> Alias:
    name, (arguments, defaults) = paged + stem + width, _BITSANDBYTES[stem]
    if paged and stem != "Adam":
        arguments = arguments.removesuffix("is_paged")
    if name == "PagedLion":
        arguments = arguments.replace("args", "optim_bits args")
    if name == "Adagrad8bit":
        defaults = {"optim_bits": 8}
    storage = "_".join(filter(None, [paged.lower(), "{}", width]))
    keywords = ("block_wise", *(_TORCHAO if name in ("Adam8bit", "AdamW8bit") else ()))
    replaces = f"bitsandbytes.optim.{name}"
    return Alias(name, replaces, stem.lower(), storage, (*arguments.split(),), keywords, defaults)


def _aliases() -> Iterator[Alias]:
    for stem in _BITSANDBYTES:
        named = (_bitsandbytes(stem, "", width) for width in ("8bit", "32bit"))
        yield from (alias for alias in named if alias.name not in UNLIKE)
    for stem in ("Adam", "AdamW", "Lion"):
        yield from (_bitsandbytes(stem, "Paged", width) for width in ("", "8bit", "32bit"))
    for name in ("Adam4bit", "AdamW4bit"):
        algorithm = name.removesuffix("4bit").lower()
        yield Alias(
            name, f"torchao.optim.{name}", algorithm, "{}_4bit", (*_ADAM.split(),), _TORCHAO
        )
    yield Alias(
        "AdamWScheduleFree",
        "schedulefree.AdamWScheduleFree",
        "schedule_free_adamw",
        "{}",
        ("lr", "betas", "eps", "weight_decay", "warmup_steps", "r", "weight_lr_power", "foreach"),
    )


ALIASES = tuple(_aliases())


def hint(name: str, public: Iterable[str]) -> str:
    """The end of the message about a name that the package lacks."""
    if name in UNLIKE:
        return f". bitsandbytes' {name} {UNLIKE[name]}"
    if reason := why_lacking(name):
        return f". {reason}"
    guess = nearest(name, public, cutoff=0.6)
    return f". Did you mean {guess!r}?" if guess else ""
