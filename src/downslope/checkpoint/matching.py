"""Finds which algorithm wrote a saved group, and which saved state is whose."""

import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, TypeGuard

from downslope.algorithms.base import Algorithm
from downslope.algorithms.registry import ALGORITHMS
from downslope.errors import CheckpointError
from downslope.validation import brief

_WRAPPERS = re.compile(
    r"(^|(?<=\.))(_orig_mod|_checkpoint_wrapped_module|_fsdp_wrapped_module)\.|^module\."
)


def bare_name(name: str) -> str:
    """A parameter's name without what torch.compile, DDP and other wrappers add."""
    while (shorter := _WRAPPERS.sub("", name)) != name:
        name = shorter
    return name


def _vocabulary(algorithm: Algorithm[Any]) -> set[str]:
    options = algorithm.options.model_construct()
    fields = set(algorithm.options.model_fields)
    required = any(field.is_required() for field in algorithm.options.model_fields.values())
    return fields if required else fields | set(algorithm.slots(options, (2, 2)))


def likely_types(group: Mapping[str, Any], entries: Iterable[Mapping[str, Any]]) -> list[str]:
    """The algorithms that best explain the keys of a group that another library saved."""
    words = {name: _vocabulary(algorithm) for name, algorithm in ALGORITHMS.items()}
    shared = set.intersection(*words.values())
    seen = set(group).union(*entries) & set().union(*words.values()) - shared
    scores = {name: (len(seen - own), len(own - seen)) for name, own in words.items()}
    return [name for name in scores if scores[name] == min(scores.values())]


def saved_ids(group: Mapping[str, Any], saved: Mapping[str, Any], where: str) -> list[Any]:
    """The key in the saved state for each of the group's parameters: by name, else by position."""
    ids: Sequence[Any] = saved["params"]
    # Distributed checkpoints use names as ids, beside a `param_names` that may be stale.
    named_ids = all(isinstance(key, str) for key in ids)
    theirs, ours = ids if named_ids else saved.get("param_names"), group.get("param_names")
    if _are_names(theirs, len(ids)) and _are_names(ours, len(group["params"])):
        by_name = dict(zip(map(bare_name, theirs), ids, strict=True))
        wanted = list(map(bare_name, ours))
        if len(by_name) == len(ids) and len(set(wanted)) == len(wanted):
            if absent := [name for name in wanted if name not in by_name]:
                raise CheckpointError(
                    f"{where} has {absent[0]!r}, but the checkpoint's has not: it has "
                    f"{brief(list(by_name))}. Build the optimizer as it was built then"
                )
            if extra := by_name.keys() - set(wanted):
                raise CheckpointError(
                    f"the checkpoint's {where} has {min(extra)!r}, but the optimizer's has not. "
                    "Build the optimizer as it was built then"
                )
            return [by_name[name] for name in wanted]
    if len(ids) != len(group["params"]):
        raise CheckpointError(
            f"{where} has {len(group['params'])} parameters, but {len(ids)} in the checkpoint. "
            "Build the optimizer as it was built then"
        )
    return list(ids)


def _are_names(names: Any, count: int) -> TypeGuard[Sequence[str]]:
    is_list = isinstance(names, list | tuple) and len(names) == count
    return is_list and all(isinstance(name, str) for name in names)
