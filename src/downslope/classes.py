"""Builds each built-in algorithm's class, such as `AdamW`, from the algorithm's options."""

import inspect
import operator
import os
import textwrap
from collections.abc import Callable, Mapping, Sequence
from functools import cache, reduce
from inspect import Parameter, Signature
from types import UnionType
from typing import Annotated, Any, ClassVar, Literal, TypedDict, Union, Unpack, get_args, get_origin

from torch import Tensor

from downslope.algorithms.base import Algorithm
from downslope.algorithms.options import Options
from downslope.algorithms.registry import ALGORITHMS, BUILT_IN, built_in_type, default_fallback
from downslope.config.blocks import spellings
from downslope.config.parameters import Params
from downslope.config.settings import Settings
from downslope.errors import ConfigError
from downslope.optimizer import Optimizer
from downslope.schedules.lengths import RunLength
from downslope.validation import Block

_Block = str | Mapping[str, Any] | None
_Arguments = dict[str, tuple[Any, Any]]
"""Each argument's type and default, by its name."""
_TAKE_TENSORS = ("lr", "betas", "weight_decay")


def _plain_type(kind: Any, number: Any) -> Any:
    """An annotation without pydantic's constraints, and with `number` in place of float."""
    origin, args = get_origin(kind), get_args(kind)
    if origin is Annotated:
        return _plain_type(args[0], number)
    if origin is None or origin is Literal:
        return number if kind is float else kind
    inner = tuple(_plain_type(arg, number) for arg in args)
    return reduce(operator.or_, inner) if origin in (Union, UnionType) else origin[inner]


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


_SCHEDULING: _Arguments = {"schedule": (_Block, None), **_arguments_of(RunLength)}
_SHARED: _Arguments = {
    **_SCHEDULING,
    **_arguments_of(Settings),
    "groups": (Sequence[Mapping[str, Any]] | None, None),
    "clip": (Mapping[str, float | None] | None, None),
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


def _signature(algorithm: Algorithm[Any]) -> Signature:
    own = _arguments_of(algorithm.options, without=Options)
    if unknown := set(algorithm.keyword_only) - algorithm.options.model_fields.keys():
        raise TypeError(f"{algorithm.name} lists {min(unknown)!r} as keyword_only, but lacks it")
    positional = {name: own[name] for name in own if name not in algorithm.keyword_only}
    positional |= {name: _SHARED[name] for name in algorithm.positional_flags}
    keywords: _Arguments = {"fallback": (_Block, algorithm.fallback)} if algorithm.fallback else {}
    keywords |= {name: own[name] for name in own if name not in positional}
    shared = Unpack[_keywords(bool(algorithm.wraps), algorithm.positional_flags)]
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


def _make_class(algorithm: Algorithm[Any]) -> type[Named]:
    title, signature = type(algorithm).__name__, _signature(algorithm)

    def __init__(self: Any, /, *args: Any, **kwargs: Any) -> None:
        try:
            bound = signature.bind(self, *args, **kwargs)
        except TypeError as error:
            raise TypeError(f"{title}(): {error}") from None
        if algorithm.fallback:
            bound.arguments.setdefault("fallback", default_fallback(algorithm))
        bound.apply_defaults()
        own = dict(bound.arguments)
        _, params, shared = own.pop("self"), own.pop("params"), own.pop("shared")
        # A subclass may name another algorithm.
        name = built_in_type(algorithm.name) if self.type_name == algorithm.name else self.type_name
        super(made, self).__init__(params, _recipe(name, own, shared))

    __init__.__qualname__ = f"{title}.__init__"
    __init__.__signature__ = signature  # type: ignore[attr-defined]
    annotated = list(signature.parameters.values())[1:]
    __init__.__annotations__ = {it.name: it.annotation for it in annotated} | {"return": None}
    about = inspect.cleandoc(type(algorithm).__doc__ or "")
    if replaces := vars(type(algorithm)).get("replaces"):
        summary, gap, details = about.partition("\n\n")
        about = f"{summary}\nIt replaces `{replaces}`.{gap}{details}"
    shared = ", ".join(_SCHEDULING if algorithm.wraps else _SHARED)
    about += "\n\n" + textwrap.fill(
        f"It also takes these keywords: {shared}. `downslope describe {algorithm.name}` explains "
        "the options.",
        96,
    )
    members = {"__init__": __init__, "__doc__": about, "__module__": __name__}
    made: Any = type(title, (Named,), members | {"type_name": algorithm.name})
    return made  # type: ignore[no-any-return]


CLASSES = {kind.__name__: kind for kind in map(_make_class, BUILT_IN.values())}
"""Each class by its name, which is that of its algorithm's class."""
globals().update(CLASSES)  # pickle looks for them here.
