"""Writes `_classes.pyi` from the classes. `python -m downslope.tools.stub` prints it."""

import inspect
import textwrap
from types import NoneType, UnionType
from typing import Any, Literal, Union, get_args, get_origin

from downslope.classes import CLASSES, Named
from downslope.config.parameters import Params

_HEAD = '''\
"""The classes that `classes.py` builds, for editors, type checkers and the API page.

Made by `make docs`; do not edit.
"""

from collections.abc import Mapping, Sequence
from math import inf
from os import PathLike
from typing import Any, Literal, TypedDict, Unpack

from torch import Tensor

from downslope.classes import Named
from downslope.config.parameters import Params'''


def _type(kind: Any) -> str:
    origin, args = get_origin(kind), get_args(kind)
    if kind is Params:
        return "Params"
    if origin in (Union, UnionType):
        return " | ".join(map(_type, args))
    if origin is Literal:
        return f"Literal[{', '.join(map(repr, args))}]"
    if origin is not None:
        return f"{_type(origin)}[{', '.join(map(_type, args))}]"
    return {NoneType: "None", ...: "..."}.get(kind) or kind.__name__


def _class(kind: type[Named]) -> str:
    arguments, has_star = [], False
    for it in inspect.signature(kind).parameters.values():
        if it.kind is it.KEYWORD_ONLY and not has_star:
            arguments.append("*")
            has_star = True
        stars = "**" * (it.kind is it.VAR_KEYWORD)
        default = "" if it.default is it.empty else f" = {it.default!r}"
        arguments.append(f"{stars}{it.name}: {_type(it.annotation)}{default}")
    about = textwrap.indent(f'"""{kind.__doc__}\n"""', "    ")
    listed = "".join(f"        {argument},\n" for argument in ["self", *arguments])
    return (
        f"class {kind.__name__}(Named):\n{about}\n\n    def __init__(\n{listed}    ) -> None: ..."
    )


def _keywords(kind: Any) -> str:
    lines = (f"    {name}: {_type(it)}" for name, it in kind.__annotations__.items())
    return "\n".join([f"class {kind.__name__}(TypedDict, total=False):", *lines])


def stub() -> str:
    """The text of the stub."""
    classes = [CLASSES[name] for name in sorted(CLASSES)]
    shared = (get_args(inspect.signature(it).parameters["shared"].annotation)[0] for it in classes)
    names = "".join(f"    {kind.__name__!r},\n" for kind in classes)
    parts = [*map(_keywords, dict.fromkeys(shared)), *map(_class, classes)]
    return "\n\n".join([_HEAD, f"__all__ = [\n{names}]", *parts])


if __name__ == "__main__":
    print(stub())
