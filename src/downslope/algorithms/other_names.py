"""How an algorithm declares what other libraries and trainers call it, and what they pass it."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from inspect import Parameter
from typing import Any, NamedTuple, Protocol

from downslope.errors import ConfigError
from downslope.validation import brief

Translate = Callable[[str, Any], dict[str, Any]]
Saved = tuple[dict[str, Any], list[dict[str, Any]]]
"""A group of a state dict, and the state of each of its parameters."""
REQUIRED = Parameter.empty
"""The default of an argument that has none."""


class Argument(NamedTuple):
    """A constructor argument that is not an option of ours. At its default it has no effect."""

    annotation: Any
    default: Any
    translate: Translate
    """From its name and any other value to our options."""


def means(option: str) -> Translate:
    """The argument is one of our options."""
    return lambda _, value: {option: value}


def refused(remedy: str) -> Translate:
    """The argument asks for what we do not offer."""

    def refuse(name: str, value: Any) -> dict[str, Any]:
        raise ConfigError.at(name, f"got {brief(value)}, which is not supported; {remedy}")

    return refuse


def flag(if_true: dict[str, Any], if_false: dict[str, Any]) -> Translate:
    """The argument chooses between two sets of options."""

    def choose(name: str, value: Any) -> dict[str, Any]:
        if value not in (True, False):
            raise ConfigError.at(name, f"got {brief(value)}; expected true or false")
        return if_true if value else if_false

    return choose


ignored = flag({}, {})
"""The argument is a switch that changes no result, such as the choice of a kernel."""


class Alias(NamedTuple):
    """The name and signature of a class. Options that it does not list are keywords."""

    name: str
    replaces: str
    storage: str
    """The recipe type, with `{}` for the algorithm."""
    positional: tuple[str, ...]
    keywords: tuple[str, ...] = ()
    """More arguments of the other library."""
    defaults: Mapping[str, Any] = {}
    """Those that differ from the algorithm's."""


def bitsandbytes(
    names: str, arguments: str, keywords: Sequence[str] = (), **defaults: Any
) -> Iterator[Alias]:
    """Classes of bitsandbytes that share these arguments. Both are lists of words."""
    for name in names.split():
        width = next((f"_{it}" for it in ("8bit", "32bit") if name.endswith(it)), "")
        storage = "paged_" * name.startswith("Paged") + "{}" + width
        replaces, positional = f"bitsandbytes.optim.{name}", (*arguments.split(),)
        yield Alias(name, replaces, storage, positional, ("block_wise", *keywords), defaults)


class TrainerKeys(Protocol):
    """The keys of transformers, axolotl or LLaMA-Factory.

    A value comes wrapped with its key, for error messages. Put it into the options as it is.
    """

    args: Any
    """The plain values. Reading one here does not count as using it."""
    builder: Any
    """The recipe in the making, which takes notes and problems."""

    def key(self, name: str) -> Any:
        """One of the arguments, such as `adam_beta1`, at the trainer's default if it is not set."""

    def is_stated(self, name: str) -> bool:
        """Whether the file has this key."""

    def stated(self, name: str, default: Any) -> Any:
        """The argument if the file has it, and else `default`."""

    def optim_arg(self, name: str, default: Any) -> Any:
        """A key of `optim_args`, or `default`."""

    def optim_args(self, *names: str) -> dict[str, Any]:
        """Those of these keys that `optim_args` has."""

    def switch(self, name: str) -> bool | None:
        """A key of `optim_args` as a plain bool, or None if it is not given."""

    def all_optim_args(self) -> dict[str, Any]:
        """`optim_args`, without `weight_decay`, which Trainer's groups override."""

    def betas(self) -> dict[str, Any]:
        """The option `betas`, from Adam's keys."""

    def adam(self) -> dict[str, Any]:
        """The options `betas` and `eps`, from Adam's keys."""

    def as_our_own(self) -> dict[str, Any]:
        """For a type that the trainer lacks. It keeps its defaults, and takes any `optim_args`."""


@dataclass(frozen=True)
class OtherNames:
    """What a built-in algorithm is elsewhere. A subclass of the algorithm does not inherit it."""

    types: Mapping[str, Mapping[str, Any]] = field(default_factory=dict)
    """Names such as transformers' `optim`, with the options that each implies. `paged_` before
    a name, and a width after it, need no entry."""
    classes: Sequence[Alias] = ()
    """More classes for `downslope`, beside the one with the algorithm's own name."""
    arguments: Mapping[str, Argument] = field(default_factory=dict)
    """What the replaced classes take beside our options. Each is a keyword of the algorithm's own
    class, unless `positional_flags` gives it a place."""
    trainer: Callable[[TrainerKeys], dict[str, Any]] | None = None
    """The options that a trainer gives it, beside `lr` and `weight_decay`. A key that the user
    set and this function does not ask for is warned about."""
    checkpoint: Callable[[dict[str, Any], list[dict[str, Any]]], Saved | None] | None = None
    """A group that another library saved, in our terms; or None if it is not this algorithm's.
    bitsandbytes' state arrives as floats. State with our keys needs no such function."""
    lacking: Mapping[str, str] = field(default_factory=dict)
    """Relatives that we lack: a pattern of the name in lower case, without underscores or storage,
    and the end of the sentence "downslope lacks ...", with a remedy."""


def other_names(algorithm: object) -> OtherNames:
    """What the algorithm's own class declares."""
    declared = vars(type(algorithm)).get("other_names")
    return declared if isinstance(declared, OtherNames) else OtherNames()
