"""Builds the classes, such as `AdamW` and `AdamW8bit`, from each algorithm's options."""

import inspect
import operator
import os
import sys
import textwrap
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import cache, reduce
from inspect import Parameter, Signature
from types import UnionType
from typing import Annotated, Any, ClassVar, Literal, TypedDict, Union, Unpack, get_args, get_origin

from torch import Tensor

from downslope.algorithms.base import Algorithm
from downslope.algorithms.options import Options
from downslope.algorithms.other_names import Alias, Argument, other_names
from downslope.algorithms.registry import ALGORITHMS, BUILT_IN, built_in_type, default_fallback
from downslope.compat.arguments import ARGUMENTS, translated
from downslope.config.blocks import spellings
from downslope.config.parameters import Params
from downslope.config.settings import Settings
from downslope.errors import ConfigError, Path
from downslope.optimizer import Optimizer
from downslope.schedules.lengths import RunLength
from downslope.validation import Block

_Block = str | Mapping[str, Any] | None
_Arguments = dict[str, tuple[Any, Any]]
"""Each argument's type and default, by its name."""
_TAKE_TENSORS = ("lr", "betas", "weight_decay")
_KOHYA = "library.train_util"


def _plain_type(kind: Any, number: Any) -> Any:
    """An annotation without pydantic's constraints, and with `number` in place of float."""
    origin, args = get_origin(kind), get_args(kind)
    if origin is Annotated:
        return _plain_type(args[0], number)
    if isinstance(kind, type) and origin is None and issubclass(kind, Block):
        return Mapping[str, Any]
    if origin is None or origin is Literal:
        return number if kind is float else kind
    inner = tuple(_plain_type(arg, number) for arg in args)
    return reduce(operator.or_, inner) if origin in (Union, UnionType) else origin[inner]


@cache
def _arguments_of(model: type[Block], without: type[Block] = Block) -> _Arguments:
    """The options that leave a choice."""
    return {
        name: (
            _plain_type(field.annotation, float | Tensor if name in _TAKE_TENSORS else float),
            Parameter.empty
            if field.is_required()
            else field.get_default(call_default_factory=True),
        )
        for name, field in model.model_fields.items()
        if name not in without.model_fields and not _is_fixed(field.annotation)
    }


def _is_fixed(kind: Any) -> bool:
    return get_origin(kind) is Literal and len(get_args(kind)) == 1


_SCHEDULING: _Arguments = {
    "schedule": (_Block, None),
    "option_schedules": (Mapping[str, _Block] | None, None),
    **_arguments_of(RunLength),
}
_SHARED: _Arguments = {
    **_SCHEDULING,
    **_arguments_of(Settings),
    "groups": (Sequence[Mapping[str, Any]] | None, None),
    "clip": (float | Mapping[str, float | None] | None, None),
    "monitor": (bool | int | Mapping[str, Any] | None, None),
    **_arguments_of(Options),
    "page_dir": (str | os.PathLike[str] | None, None),
    **dict.fromkeys(("foreach", "fused"), (bool | None, None)),
    **dict.fromkeys(("capturable", "differentiable"), (bool, False)),
}
"""What every class takes by keyword. One that wraps a torch optimizer takes `_SCHEDULING` alone."""


@cache
def _keywords(wraps: bool, positional: tuple[str, ...]) -> Any:
    """The type of `**shared`, which leaves out what the class takes by position."""
    without = "".join(name.title() for name in positional)
    title = ("Scheduling" if wraps else "Shared") + (without and f"Without{without}")
    shared = _SCHEDULING if wraps else _SHARED
    make: Callable[..., Any] = TypedDict  # type: ignore[assignment]
    types = {name: kind for name, (kind, _) in shared.items() if name not in positional}
    return make(title, types, total=False)


def _own_form(algorithm: Algorithm[Any]) -> Alias:
    """The class that has the algorithm's own name."""
    if unknown := set(algorithm.keyword_only) - algorithm.options.model_fields.keys():
        raise TypeError(f"{algorithm.name} lists {min(unknown)!r} as keyword_only, but lacks it")
    later = *algorithm.keyword_only, *algorithm.positional_flags
    first = (name for name in _arguments_of(algorithm.options, Options) if name not in later)
    replaces = vars(type(algorithm)).get("replaces", "")
    positional = *first, *algorithm.positional_flags
    keywords = (*other_names(algorithm).arguments,)
    return Alias(type(algorithm).__name__, replaces, "{}", positional, keywords)


def _foreign_arguments(algorithm: Algorithm[Any]) -> dict[str, Argument]:
    return {**ARGUMENTS, **other_names(algorithm).arguments}


def _signature(algorithm: Algorithm[Any], form: Alias) -> Signature:
    own = _arguments_of(algorithm.options, Options)
    foreign = _foreign_arguments(algorithm).items()
    known = {name: (it.annotation, it.default) for name, it in foreign} | _SHARED | own
    known |= {name: (known[name][0], default) for name, default in form.defaults.items()}
    positional = {name: known[name] for name in form.positional}
    keywords: _Arguments = {"fallback": (_Block, algorithm.fallback)} if algorithm.fallback else {}
    keywords |= {name: known[name] for name in (*own, *form.keywords) if name not in positional}
    flags = tuple(name for name in positional if name in _SHARED)
    shared = Unpack[_keywords(bool(algorithm.wraps), flags)]
    either = Parameter.POSITIONAL_OR_KEYWORD
    parameters = [Parameter("self", either), Parameter("params", either, annotation=Params)]
    for kind, arguments in ((either, positional), (Parameter.KEYWORD_ONLY, keywords)):
        for name, (annotation, default) in arguments.items():
            parameters.append(Parameter(name, kind, default=default, annotation=annotation))
    parameters.append(Parameter("shared", Parameter.VAR_KEYWORD, annotation=shared))
    return Signature(parameters, return_annotation=None)


class Named(Optimizer):
    """An optimizer whose constructor's arguments are its recipe."""

    type_name: ClassVar[str]


def _recipe(type_name: str, own: dict[str, Any], shared: Mapping[str, Any]) -> dict[str, Any]:
    if "type" in shared:
        raise ConfigError.at("type", "is set by the class; use downslope.build to choose one")
    algorithm = ALGORITHMS[type_name]
    for alias, proper in spellings(algorithm).items():
        # Another spelling may stand in for an argument that is at its default.
        if alias in shared and own.get(proper) == algorithm.options.model_fields[proper].default:
            own.pop(proper, None)
    return {"type": type_name, **own, **shared}


@contextmanager
def _reported_as(origins: Mapping[str, str]) -> Iterator[None]:
    """Errors in these options name the arguments that they came from."""
    paths: dict[Path, Path] = {("optimizer", it): ("optimizer", origins[it]) for it in origins}
    try:
        yield
    except ConfigError as error:
        if not paths:
            raise
        renamed = (it._replace(path=paths.get(it.path, it.path)) for it in error.problems)
        raise ConfigError(renamed) from None


def _warn_of_traps(optimizer: Optimizer, form: Alias, stated: Mapping[str, Any]) -> None:
    """Where changing a class's name in a config file would change the run."""
    groups = optimizer.param_groups
    is_ambiguous = form.name == "Adam8bit" and "decoupled_weight_decay" not in stated
    if is_ambiguous and any(group.get("weight_decay") for group in groups):
        warnings.warn(
            "Adam8bit decays the weights directly, as bitsandbytes' does. torchao's, and the type "
            "adam_8bit, add the decay to the gradient. Give decoupled_weight_decay=True for the "
            "first, or False for the second",
            stacklevel=3,
        )
    # kohya's scripts call `eval` by the end of the class's name, and take no other sign of it.
    is_missed = not type(optimizer).__name__.lower().endswith("schedulefree")
    if is_missed and _KOHYA in sys.modules and any("train_mode" in group for group in groups):
        remedy = ", without ema or schedule_free" * bool({"ema", "schedule_free"} & stated.keys())
        warnings.warn(
            f"kohya's scripts do not call eval() for {type(optimizer).__name__}, so they would "
            "save and sample the training weights, not their average. "
            f"Give optimizer_type as downslope.AdamWScheduleFree{remedy}",
            stacklevel=3,
        )


def _about(algorithm: Algorithm[Any], form: Alias) -> str:
    """A class's docstring."""
    explained = f"`downslope describe {algorithm.name}` explains the options."
    if (title := type(algorithm).__name__) != form.name:
        return textwrap.fill(
            f"The type `{form.storage.format(algorithm.name)}`, with the arguments of "
            f"`{form.replaces}`. It also takes `{title}`'s keywords. {explained}",
            96,
        )
    about = inspect.cleandoc(type(algorithm).__doc__ or "")
    if form.replaces:
        summary, gap, details = about.partition("\n\n")
        about = f"{summary}\nIt replaces `{form.replaces}`.{gap}{details}"
    shared = ", ".join(_SCHEDULING if algorithm.wraps else _SHARED)
    return f"{about}\n\n" + textwrap.fill(
        f"It also takes these keywords: {shared}. {explained}", 96
    )


def _make_class(algorithm: Algorithm[Any], form: Alias) -> type[Named]:
    arguments = _foreign_arguments(algorithm)
    title, signature = form.name, _signature(algorithm, form)
    foreign = {
        name: argument.default
        for name, argument in signature.parameters.items()
        if name in arguments and name not in algorithm.options.model_fields
    }

    def __init__(self: Any, /, *args: Any, **kwargs: Any) -> None:
        try:
            bound = signature.bind(self, *args, **kwargs)
        except TypeError as error:
            raise TypeError(f"{title}(): {error}") from None
        if algorithm.fallback:
            bound.arguments.setdefault("fallback", default_fallback(algorithm))
        unstated = {algorithm.selected_by} - bound.arguments.keys()
        bound.apply_defaults()
        own = {key: value for key, value in bound.arguments.items() if key not in unstated}
        _, params, shared = own.pop("self"), own.pop("params"), own.pop("shared")
        # A subclass may name another algorithm.
        name = built_in_type(algorithm.name) if self.type_name == algorithm.name else self.type_name
        given = {key: it for key, default in foreign.items() if (it := own.pop(key)) != default}
        stated = {key: it for key, it in own.items() if it is not signature.parameters[key].default}
        options, origins = translated(given, stated | shared, arguments)
        recipe = _recipe(name, own | options, shared) | {"type": form.storage.format(name)}
        with _reported_as(origins):
            super(made, self).__init__(params, recipe)
        _warn_of_traps(self, form, kwargs)

    __init__.__qualname__ = f"{title}.__init__"
    __init__.__signature__ = signature  # type: ignore[attr-defined]
    annotated = list(signature.parameters.values())[1:]
    __init__.__annotations__ = {it.name: it.annotation for it in annotated} | {"return": None}
    members = {"__init__": __init__, "__doc__": _about(algorithm, form), "__module__": __name__}
    made: Any = type(title, (Named,), members | {"type_name": algorithm.name})
    return made  # type: ignore[no-any-return]


CLASSES = {
    form.name: _make_class(it, form)
    for it in BUILT_IN.values()
    for form in (_own_form(it), *other_names(it).classes)
}
"""Each class by its name: that of its algorithm's class, or of another library's."""
globals().update(CLASSES)  # pickle looks for them here.
