"""The optimizer that `optim` names, with the arguments that Trainer gives it."""

from typing import Any, NamedTuple

from downslope.algorithms.options import Options
from downslope.algorithms.other_names import TrainerKeys, other_names
from downslope.algorithms.registry import ALGORITHMS
from downslope.compat.builder import RecipeBuilder
from downslope.compat.names import find_type
from downslope.compat.training_arguments.keys import Arguments
from downslope.errors import ConfigError, Path
from downslope.validation import Block, brief

_OWN_KEYS = ("type", "lr", "learning_rate")


class Taken(NamedTuple):
    """A value with the key that it came from, at which a mistake in it is reported."""

    value: Any
    path: Path


class _Switch(Block):
    on: bool | None = None


def _optim_args(args: Arguments, builder: RecipeBuilder) -> dict[str, Any]:
    if not isinstance(args.optim_args, str):
        return dict(args.optim_args)
    pairs = [pair.split("=") for pair in args.optim_args.replace(" ", "").split(",") if pair]
    if all(len(pair) == 2 for pair in pairs):
        return dict(pairs)
    message = f"got {brief(args.optim_args)}; expected text like 'momentum=0.9,nesterov=true'"
    builder.problems.add(("optim_args",), message)
    return {}


class Keys(TrainerKeys):
    """Notes which keys an algorithm takes."""

    def __init__(self, args: Arguments, options: type[Options], builder: RecipeBuilder) -> None:
        self.args, self.builder = args, builder
        self._options = options
        self._optim_args = _optim_args(args, builder)
        self._taken: set[Path] = set()

    def _take(self, value: Any, *path: str) -> Taken:
        self._taken.add(path)
        return Taken(value, path)

    def key(self, name: str) -> Taken:
        return self._take(getattr(self.args, name), name)

    def is_stated(self, name: str) -> bool:
        return name in self.args.model_fields_set

    def stated(self, name: str, default: Any) -> Any:
        return self.key(name) if self.is_stated(name) else default

    def optim_arg(self, name: str, default: Any) -> Any:
        return self.optim_args(name).get(name, default)

    def optim_args(self, *names: str) -> dict[str, Any]:
        given = (name for name in names if name in self._optim_args)
        return {name: self._take(self._optim_args[name], "optim_args", name) for name in given}

    def switch(self, name: str) -> bool | None:
        given = {"on": self.optim_arg(name, Taken(None, ())).value}
        return self.builder.read_scattered(_Switch, given, lambda _: ("optim_args", name)).on

    def all_optim_args(self) -> dict[str, Any]:
        return self.optim_args(*(it for it in self._optim_args if it != "weight_decay"))

    def betas(self) -> dict[str, Any]:
        return {"betas": (self.key("adam_beta1"), self.key("adam_beta2"))}

    def adam(self) -> dict[str, Any]:
        return self.betas() | {"eps": self.key("adam_epsilon")}

    def as_our_own(self) -> dict[str, Any]:
        fields, changed = self._options.model_fields, self.args.changed
        block: dict[str, Any] = {}
        if "betas" in fields and (changed("adam_beta1") or changed("adam_beta2")):
            block |= self.betas()
        if "betas" in fields and "eps" in fields and changed("adam_epsilon"):
            block["eps"] = self.key("adam_epsilon")
        return block | self.all_optim_args()

    def report_the_rest(self) -> None:
        """Warn of each key that was set and not taken."""
        args = self.args
        for key in filter(args.changed, args.for_some):
            if (key,) not in self._taken:
                message = f"is not used: as in {args.tool}, {args.optim} does not take it"
                self.builder.warn((key,), message)
        for key in self._optim_args:
            if key in _OWN_KEYS:
                own = args.at("optim" if key == "type" else "learning_rate")[0]
                self.builder.problems.add(("optim_args", key), f"cannot be set here; use {own}")
            elif ("optim_args", key) not in self._taken:
                message = f"is not used with {args.optim}; a native recipe takes every option"
                self.builder.warn(("optim_args", key), message)


def unwrapped(value: Any, path: Path, builder: RecipeBuilder) -> Any:
    """The plain value. Each `Taken` in it leaves its key in the builder's origins."""
    if isinstance(value, Taken):
        builder.origins[path] = value.path
        return value.value
    if isinstance(value, tuple):
        # A mistake is reported for the whole tuple, and the other keys are checked already.
        builder.origins[path] = ("optim_args",)
        return tuple(it.value if isinstance(it, Taken) else it for it in value)
    if isinstance(value, dict):
        return {key: unwrapped(it, (*path, key), builder) for key, it in value.items()}
    return value


def read(args: Arguments, builder: RecipeBuilder) -> tuple[str, dict[str, Any]]:
    """Put the main block into the recipe. Returns the algorithm, and what its name implies."""
    path = args.at("optim")
    try:
        name, implied = find_type(args.optim, path)
    except ConfigError as error:
        builder.problems.add(path, f"in {args.tool} arguments, {error.problems[0].message}")
        return "", {}
    algorithm = ALGORITHMS[name]
    passed = other_names(algorithm).trainer
    if algorithm.fallback and not passed:
        message = f"{args.tool} arguments cannot describe {name} and its fallback"
        message += "; write a native recipe, with a rate for each"
        builder.problems.add(path, message)
    keys = Keys(args, algorithm.options, builder)
    options = (passed or Keys.as_our_own)(keys)
    keys.report_the_rest()
    block = {"type": args.optim, "lr": keys.key("learning_rate"), "weight_decay": args.weight_decay}
    block |= {key: value for key, value in options.items() if key not in _OWN_KEYS}
    builder.put("optimizer", unwrapped(block, ("optimizer",), builder), path)
    return name, implied
