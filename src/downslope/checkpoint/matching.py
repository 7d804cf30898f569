"""Finds which algorithm wrote a saved group, and which saved state is whose."""

from collections.abc import Mapping, Sequence
from typing import Any, TypeGuard

from torch import Tensor

from downslope.config.names import bare_name
from downslope.errors import CheckpointError
from downslope.state.tensors import check_dense
from downslope.validation import brief

_REMEDY = (
    "Build the optimizer with the same parameters as when it was saved, or pass strict=False to "
    "load only those that match"
)


def parts_of(checkpoint: Any) -> tuple[Sequence[Mapping[str, Any]], Mapping[Any, Any]]:
    """The groups and the state of a state dict, if it has the form of one."""

    def require(condition: object, problem: str) -> None:
        if not condition:
            raise CheckpointError(f"this is not a whole optimizer state_dict: {problem}")

    require(isinstance(checkpoint, Mapping), f"it is a {type(checkpoint).__name__}")
    groups, state = checkpoint.get("param_groups"), checkpoint.get("state")
    require(isinstance(groups, list | tuple), "it has no list under 'param_groups'")
    require(isinstance(state, Mapping), "it has no mapping under 'state'")
    listed: set[int | str] = set()
    for at, group in enumerate(groups):
        ids = group.get("params") if isinstance(group, Mapping) else None
        require(isinstance(ids, list | tuple), f"group {at} has no list under 'params'")
        require(all(isinstance(key, int | str) for key in ids or ()), f"group {at} has bad ids")
        unreadable = [key for key, x in group.items() if isinstance(x, Tensor) and check_dense(x)]
        require(not unreadable, f"group {at} has no values under {brief(unreadable)}")
        listed.update(ids or ())
    other = other_state(groups, state)
    for key, entry in (item for item in state.items() if item[0] not in other):
        require(key in listed, f"no group lists the state under {brief(key)}")
        require(isinstance(entry, Mapping), f"the state under {key!r} is not a mapping")
    return groups, state


def other_state(groups: Sequence[Mapping[str, Any]], state: Mapping[Any, Any]) -> dict[Any, Any]:
    """What wrappers keep in the state. Anything that looks like a parameter's is not among it."""
    listed = {key for group in groups for key in group["params"]}
    names = {name for group in groups for name in saved_names(group, len(group["params"]))}
    by_name = any(isinstance(key, str) for key in listed)

    def is_stray(key: Any, value: Any) -> bool:
        is_id = by_name or key in names or isinstance(key, Tensor) or str(key).isdigit()
        return is_id and isinstance(value, Mapping)

    return {key: it for key, it in state.items() if key not in listed and not is_stray(key, it)}


def saved_names(saved: Mapping[str, Any], count: int) -> list[str]:
    """A saved group's names, if they are those of `count` parameters in the order of its ids."""
    names, ids = saved.get("param_names"), saved["params"]
    if not (_are_names(names, count) and len(ids) == count):
        return []
    return list(ids if all(isinstance(key, str) for key in ids) else names)


def saved_ids(
    group: Mapping[str, Any], saved: Mapping[str, Any], where: str, *, strict: bool
) -> list[Any]:
    """The key in the saved state for each of the group's parameters: by name, else by position.

    Without `strict`, a parameter that the checkpoint lacks has None.
    """
    ids: Sequence[Any] = saved["params"]
    # Distributed checkpoints use names as ids, beside a `param_names` that may be stale.
    named_ids = all(isinstance(key, str) for key in ids)
    theirs, ours = ids if named_ids else saved.get("param_names"), group.get("param_names")
    count = len(group["params"])
    found, problem = [*ids, *[None] * count][:count], ""
    if _are_names(theirs, len(ids)) and _are_names(ours, count):
        by_name = dict(zip(map(bare_name, theirs), ids, strict=True))
        found, problem = _by_name(list(map(bare_name, ours)), by_name, named_ids)
    elif len(ids) != count:
        problem = f"has {count} parameters, but {len(ids)} in the checkpoint"
    if problem and strict:
        raise CheckpointError(f"{where} {problem}. {_REMEDY}")
    return found


def _by_name(wanted: list[str], by_name: dict[str, Any], in_full: bool) -> tuple[list[Any], str]:
    """Each name's key, and what is wrong with the match, if anything."""
    found = [by_name.get(name) for name in wanted]
    for at, name in enumerate(wanted):
        if found[at] is None and in_full:
            found[at] = _by_ending(name, by_name)
    if None in found:
        absent = wanted[found.index(None)]
        return found, f"has {absent!r}, but the checkpoint's group has only {brief(list(by_name))}"
    used = set(found)
    extra = [name for name, key in by_name.items() if key not in used]
    return found, f"lacks {extra[0]!r}, which the checkpoint's group has" if extra else ""


def _by_ending(name: str, by_name: Mapping[str, Any]) -> Any:
    """The optimizer may know a parameter by its name within a part of the model."""
    keys = [key for known, key in by_name.items() if known.endswith(f".{name}")]
    return keys[0] if len(keys) == 1 else None


def _are_names(names: Any, count: int) -> TypeGuard[Sequence[str]]:
    """Whether these are as many names, which tell the parameters apart."""
    is_list = isinstance(names, list | tuple) and all(isinstance(name, str) for name in names)
    return is_list and len(names) == len(set(map(bare_name, names))) == count
