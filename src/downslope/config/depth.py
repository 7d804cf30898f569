"""Numbers a model's layers from input to output, for layer-wise rate decay."""

import math
import re
from collections.abc import Iterator, Mapping
from typing import Any, Literal, NamedTuple

from torch import Tensor, nn

from downslope.config.names import bare_name
from downslope.config.roles import CONTAINERS, HEAD, is_norm

_EARLY = re.compile(r"emb|^w[tp]e$")
_LATE = re.compile(r"(^|_)(final|last|out|output|up)(_|$)")
_STACK = re.compile(r"blocks|layers|layer\d+")
_WITH_PREVIOUS = 99999
"""How timm's `group_matcher` marks what belongs to the layer before it."""
Place = tuple[str, ...]


class _Part(NamedTuple):
    kind: Literal["block", "norm", "table", "other"]
    params: list[Tensor]
    place: Place
    """The way to its module. For a block, to the module that holds the list of blocks."""


def _parts_of(module: nn.Module) -> list[tuple[str, nn.Module]]:
    """The children that have parameters. Models often define theirs out of the order of use."""

    def stage(item: tuple[str, nn.Module]) -> int:
        if HEAD.fullmatch(item[0]):
            return 2
        return -1 if _EARLY.search(item[0]) else bool(_LATE.search(item[0]))

    found = [it for it in module.named_children() if next(it[1].parameters(), None) is not None]
    return found if isinstance(module, CONTAINERS) else sorted(found, key=stage)


def _is_single(module: nn.Module) -> bool:
    """Whether it is one layer, with any adapters or parametrizations of its weight."""
    has_weight = "weight" in module._parameters or hasattr(type(module), "weight")
    return has_weight or not _parts_of(module)


def _blocks_in(module: nn.Module, *, repeated: bool) -> list[nn.Module]:
    """The items of a list that are made of several layers; or only the `repeated` ones."""
    if not isinstance(module, CONTAINERS):
        return []
    items = [item for _, item in _parts_of(module) if not _is_single(item)]
    kinds = list(map(type, items))
    return [it for it in items if not repeated or kinds.count(type(it)) > 1]


def _is_stage(module: nn.Module) -> bool:
    """Whether an item of a list is itself a run of blocks."""
    return "Stage" in type(module).__name__ or bool(_blocks_in(module, repeated=True))


def _declared(module: Any) -> list[list[Tensor]]:
    """The layers by a timm model's `group_matcher`: patterns that capture a name's position."""
    matcher = module.group_matcher(coarse=False)

    def position(name: str) -> tuple[float, ...]:
        if not isinstance(matcher, Mapping):
            given = matcher(name)
            return tuple(given) if isinstance(given, list | tuple) else (given,)
        for number, patterns in enumerate(matcher.values()):
            for pattern, end in [(patterns, ())] if isinstance(patterns, str) else patterns or ():
                if found := re.match(pattern, name):
                    return (number, *map(float, found.groups()), *(end or ()))
        return (math.inf,)

    by_position: dict[tuple[float, ...], list[Tensor]] = {}
    for name, param in module.named_parameters():
        by_position.setdefault(position(bare_name(name)), []).append(param)
    layers: list[list[Tensor]] = []
    for key in sorted(by_position):
        if key[-1] != _WITH_PREVIOUS or not layers:
            layers.append([])
        layers[-1] += by_position[key]
    return layers


def _walk(module: nn.Module, place: Place, holder: Place | None, plain: bool) -> Iterator[_Part]:
    """The model in order. If it is `plain`, each layer in a list stands for a block."""
    if hasattr(type(module), "group_matcher"):
        yield from (_Part("block", layer, place) for layer in _declared(module))
    elif _is_single(module) or (place and HEAD.fullmatch(place[-1])):
        params: list[Tensor] = list(module.parameters())
        if is_norm(module):
            yield _Part("norm", params, place)
        elif plain and holder is not None:
            yield _Part("block", params, holder)
        else:
            yield _Part("table" if isinstance(module, nn.Embedding) else "other", params, place)
    else:
        if own := list[Tensor](module.parameters(recurse=False)):
            yield _Part("other", own, place)
        if holder is None and isinstance(module, CONTAINERS):
            holder = place[:-1]
        is_stack = isinstance(module, nn.ModuleList) or (place and _STACK.fullmatch(place[-1]))
        blocks = _blocks_in(module, repeated=not is_stack)
        for name, child in _parts_of(module):
            if child in blocks and not _is_stage(child):
                yield _Part("block", list(child.parameters()), holder or ())
            else:
                yield from _walk(child, (*place, name), holder, plain)


def _layers(parts: list[_Part]) -> tuple[list[list[Tensor]], list[Tensor]]:
    """One tower's layers, with its stem as the first, and its head."""
    layers: list[list[Tensor]] = []
    waiting: list[Tensor] = []
    for part in parts:
        if part.kind == "block":
            if waiting and not layers:
                layers, waiting = [waiting], []
            layers.append(waiting + part.params)
            waiting = []
        elif part.kind == "norm" and layers and not waiting:
            layers[-1] += part.params
        else:
            waiting += part.params
    return layers, waiting


def layers_above(model: nn.Module) -> dict[int, int]:
    """How many layers lie between each parameter and the output, by its `id`.

    The stem is one layer, so is each block, and so is the head. Towers that stand side by side,
    as for text and images, are counted apart. It is empty if the model shows no depth.
    """
    parts = list(_walk(model, (), None, plain=False))
    if not any(part.kind == "block" for part in parts):
        parts = list(_walk(model, (), None, plain=True))
    seen: set[int] = set()
    for part in parts:  # A shared weight counts where it is first used.
        part.params[:] = [param for param in part.params if id(param) not in seen]
        seen.update(map(id, part.params))

    holders = {part.place for part in parts if part.kind == "block"}
    holders = {it[:-1] if it[-1:] in (("encoder",), ("decoder",)) else it for it in holders}
    towers: dict[Place | None, list[_Part]] = {}
    outermost = sorted(holders, key=len)

    def tower_of(place: Place) -> Place | None:
        return next((it for it in outermost if place[: len(it)] == it), None)

    is_one = len(set(map(tower_of, holders))) == 1
    for part in (part for part in parts if part.params):
        towers.setdefault(() if is_one else tower_of(part.place), []).append(part)
    outside = towers.pop(None, [])
    found = list(map(_layers, towers.values()))
    has_head = any(head for _, head in found) or any(it.kind != "table" for it in outside)
    above = {id(param): 0 for _, head in found for param in head}
    for layers, _ in found:
        for count, layer in enumerate(reversed(layers), has_head):
            above |= dict.fromkeys(map(id, layer), count)
    deepest = max(above.values(), default=0)
    for part in outside:
        above |= dict.fromkeys(map(id, part.params), deepest if part.kind == "table" else 0)
    return above if deepest else {}
