"""Finds which algorithm wrote a saved group, and which saved state is whose."""

from collections.abc import Mapping, Sequence
from typing import Any, TypeGuard

from downslope.algorithms.options import Options
from downslope.algorithms.registry import ALGORITHMS
from downslope.config.names import bare_name
from downslope.errors import CheckpointError
from downslope.validation import brief


def likely_types(group: Mapping[str, Any]) -> list[str]:
    """The algorithms whose options best explain the keys of a group that another library saved."""
    words = {
        name: set(algorithm.options.model_fields) - set(Options.model_fields)
        for name, algorithm in ALGORITHMS.items()
    }
    seen = set(group) & set().union(*words.values())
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
