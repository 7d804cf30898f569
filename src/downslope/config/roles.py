"""Tells what each parameter of a model is for, from the modules around it."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import pairwise
from typing import Literal

from torch import Tensor, nn
from torch.nn.parameter import is_lazy

Role = Literal["embedding", "head", "norm", "bias", "hidden", "other"]

HEAD = re.compile(r"(\w+_)?head|classifier|score|logits|qa_outputs|seq_relationship")
_TABLE = re.compile(r"emb|token|^pos|^w[tp]e$")
_NORM = re.compile(r"Norm(Act)?(\dd)?$|Normalization")
_BIAS = re.compile(r"(^|_)bias(_|$)")
CONTAINERS = (nn.Sequential, nn.ModuleList)


@dataclass
class ParamInfo:
    """What is known of one parameter. Without a model, that is at most a name."""

    names: list[str] = field(default_factory=list)
    roles: list[Role] = field(default_factory=list)
    """All that apply, the main one first: a norm's bias is both, and so is a tied head."""
    modules: set[str] = field(default_factory=set)
    """The class names, bare and qualified, of all modules around it and of their bases."""
    tied: bool = False


ModulePath = list[tuple[str, nn.Module]]
"""The modules from the model down to one of its parts, each with its attribute's name."""


def _module_paths(path: ModulePath) -> Iterator[ModulePath]:
    yield path
    for name, child in path[-1][1]._modules.items():
        if child is not None and all(child is not module for _, module in path):
            yield from _module_paths([*path, (name, child)])


def _is_matrix(param: Tensor) -> bool:
    """A lazy module's parameter counts as one, unless it is a bias or a norm's."""
    return is_lazy(param) or param.dim() >= 2


def _is_layer(module: nn.Module) -> bool:
    """A linear map or a convolution, which includes transformers' Conv1D."""
    weight = module._parameters.get("weight")
    is_matrix = weight is not None and _is_matrix(weight)
    is_table = isinstance(module, nn.Embedding | nn.EmbeddingBag)
    return isinstance(module, nn.Linear) or (is_matrix and not is_table and not is_norm(module))


def is_norm(module: nn.Module) -> bool:
    """Whether its class, or a base of it, is named like a normalization."""
    return any(_NORM.search(kind.__name__) for kind in type(module).__mro__)


def _in_repeated_block(path: ModulePath) -> bool:
    for (_, parent), (_, block) in pairwise(path[:-1]):
        if isinstance(parent, nn.ModuleList):
            return True
        alike = sum(type(sibling) is type(block) for sibling in parent.children())
        if isinstance(parent, nn.Sequential) and not isinstance(block, CONTAINERS) and alike > 1:
            return True
    return False


def _declared_head(module: nn.Module) -> nn.Module | None:
    try:
        head = module.get_output_embeddings()  # type: ignore[operator]
    except (AttributeError, NotImplementedError):
        return None
    return head if isinstance(head, nn.Module) else None


def _heads(paths: list[ModulePath]) -> set[nn.Module]:
    """The heads that the model declares or names; else its last layer, outside repeated blocks."""
    heads = {head for path in paths if (head := _declared_head(path[-1][1])) is not None}
    layers = [path for path in paths if _is_layer(path[-1][1])]
    for path in paths:
        name, module = path[-1]
        if HEAD.fullmatch(name) and not _in_repeated_block(path):
            is_stack = isinstance(module, nn.Sequential)
            heads.update(
                [part for part in module.modules() if _is_layer(part)][-1:]
                if is_stack
                else [module]
            )
    matrices = sum(map(_is_matrix, paths[0][0][1].parameters()))
    if not heads and layers and matrices > 1 and not _in_repeated_block(layers[-1]):
        heads.add(layers[-1][-1][1])
    return heads


def _roles(name: str, param: Tensor, path: ModulePath, heads: set[nn.Module]) -> list[Role]:
    owner = path[-1][1]
    bias: list[Role] = ["bias"] if _BIAS.search(name) else []
    if is_norm(owner):
        return ["norm", *bias]
    if bias or not _is_matrix(param):
        return bias or ["other"]
    if any(isinstance(module, nn.Embedding | nn.EmbeddingBag) for _, module in path):
        return ["embedding"]
    if any(module in heads for _, module in path):
        return ["head"]
    if _is_layer(owner):
        return ["hidden"]
    if _TABLE.search(path[-1][0] if isinstance(owner, nn.ParameterDict) else name):
        return ["embedding"]
    return [
        "hidden" if not is_lazy(param) and sum(size > 1 for size in param.shape) >= 2 else "other"
    ]


def inspect_model(model: nn.Module) -> dict[Tensor, ParamInfo]:
    """The names, roles and enclosing modules of each parameter of a model."""
    paths = list(_module_paths([("", model)]))
    heads = _heads(paths)
    found: dict[Tensor, ParamInfo] = {}
    owners: dict[Tensor, nn.Module] = {}
    for path in paths:
        owner = path[-1][1]
        kinds = {kind for _, module in path for kind in type(module).__mro__}
        for name, param in owner.named_parameters(recurse=False):
            info = found.setdefault(param, ParamInfo())
            info.names.append(".".join([*(step for step, _ in path[1:]), name]))
            info.roles = list(dict.fromkeys(info.roles + _roles(name, param, path, heads)))
            info.modules.update(class_names(kinds))
            info.tied |= owners.setdefault(param, owner) is not owner
    for info in found.values():
        if len(info.roles) > 1 and "hidden" in info.roles:
            info.roles.remove("hidden")
    return found


def class_names(kinds: set[type]) -> Iterator[str]:
    """The names that a recipe may call these classes by."""
    for kind in kinds:
        yield from (kind.__name__, f"{kind.__module__}.{kind.__qualname__}")
        if getattr(nn, kind.__name__, None) is kind:
            yield from (f"nn.{kind.__name__}", f"torch.nn.{kind.__name__}")
