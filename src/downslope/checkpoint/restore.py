"""Checks a state dict against an optimizer, and builds what will replace its groups and state."""

import math
from collections.abc import Mapping, Sequence
from copy import deepcopy
from typing import Any, NamedTuple

from torch import Tensor

from downslope.algorithms.options import PLACES, WIDTHS
from downslope.checkpoint.matching import likely_types, saved_ids
from downslope.checkpoint.save import PENDING
from downslope.config.blocks import TORCH_FLAGS
from downslope.engine.binding import checked_layout
from downslope.engine.groups import Group, Setup, label
from downslope.engine.plan import State
from downslope.engine.wrapped import restore_wrapped
from downslope.errors import CheckpointError, ConfigError, StepError
from downslope.schedules.pace import Pace, is_progress
from downslope.storage.codes import code_keys
from downslope.storage.halves import COMPENSATION, MASTER
from downslope.storage.layout import HISTORY, ROUNDING_SEED
from downslope.storage.paging import PagingError
from downslope.storage.state import Conformed, StateError
from downslope.validation import brief, plain

FORMAT_VERSION = 1
_OURS_TO_KEEP = ("params", "param_names", PENDING, *TORCH_FLAGS, *WIDTHS, *PLACES)
_CAN_BE_MADE = {HISTORY, ROUNDING_SEED, MASTER, COMPENSATION}
"""State that another library, or weights of another dtype, had no use for."""


class Restored(NamedTuple):
    """New groups and state, which share no memory with the checkpoint."""

    groups: list[Group]
    state: State
    owners: dict[Tensor, str]


def restore(groups: Sequence[Group], checkpoint: Any, pace: Pace, *, convert: bool) -> Restored:
    """What loading `checkpoint` gives, or a CheckpointError. Nothing is changed."""
    saved_groups, saved_state = _parts(checkpoint)
    if len(saved_groups) != len(groups):
        raise CheckpointError(
            f"the optimizer has {len(groups)} parameter groups, but the checkpoint has "
            f"{len(saved_groups)}. Build the optimizer as it was built then"
        )
    result = Restored([], {}, {})
    for at, (group, saved) in enumerate(zip(groups, saved_groups, strict=True)):
        entries = [saved_state.get(key, {}) for key in saved_ids(group, saved, f"group {at}")]
        _check_type(group, saved, label(groups, at, 0) if entries else f"group {at}")
        for key in () if convert else filter(group.__contains__, WIDTHS):
            if plain(saved.get(key, group[key])) != group[key]:
                raise CheckpointError(
                    f"group {at} has {key}={group[key]!r}, but the checkpoint has "
                    f"{brief(saved[key])}. Build the optimizer with that to resume exactly, "
                    "or load with convert=True"
                )
        pending = saved.get(PENDING)
        pending = list(pending) if isinstance(pending, list | tuple) else []
        new, setup = _restore_group(group, saved, at)
        result.groups.append(new)
        for position, (param, entry) in enumerate(zip(group["params"], entries, strict=True)):
            if any(value is not None for value in entry.values()):
                name = label(groups, at, position)
                result.state[param] = _restore_entry(setup, group, position, entry, name, pending)
                result.owners[param] = setup.algorithm.name
    steps = max((int(entry.get("step", 0)) for entry in result.state.values()), default=0)
    for new, saved in zip(result.groups, saved_groups, strict=True):
        pace.resume(new, saved, steps)
    return result


def _parts(checkpoint: Any) -> tuple[Sequence[Mapping[str, Any]], Mapping[Any, Any]]:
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
        listed.update(ids or ())
    for key, entry in state.items():
        require(key in listed, f"no group lists the state under {brief(key)}")
        require(isinstance(entry, Mapping), f"the state under {key!r} is not a mapping")
    return groups, state


def _check_type(group: Group, saved: Mapping[str, Any], name: str) -> None:
    version = saved.get("format_version", FORMAT_VERSION)
    if not isinstance(version, int) or not 1 <= version <= FORMAT_VERSION:
        raise CheckpointError(
            f"the checkpoint has format {brief(version)}, and this downslope reads up to "
            f"{FORMAT_VERSION}. Upgrade downslope"
        )
    tagged = "format_version" in saved
    theirs = [str(saved.get("type"))] if tagged else likely_types(saved)
    if group["type"] not in theirs:
        raise CheckpointError(
            f"{name} is updated by {group['type']}, but the checkpoint is from "
            f"{' or '.join(theirs)}. Build the optimizer with that algorithm, or start afresh"
        )


def _restore_group(group: Group, saved: Mapping[str, Any], at: int) -> tuple[Group, Setup]:
    taken = {
        key: value
        for key, value in saved.items()
        if key not in _OURS_TO_KEEP and not is_progress(key)
    }
    new = group | deepcopy(taken) | {"type": group["type"], "format_version": FORMAT_VERSION}
    if "betas" in new and "momentum" not in saved:
        new.pop("momentum", None)  # A scheduler left it, and it would hide the saved beta.
    try:
        setup = Setup(new, ("param_groups", at))
    except ConfigError as error:
        raise CheckpointError(f"the checkpoint does not suit {group['type']}: {error}") from None
    for key, value in setup.options:
        if isinstance(new.get(key), list | str):
            new[key] = value
    for key, start in setup.running.items():
        value = new[key] = plain(saved.get(key))
        kinds = (int, float) if type(start) is float else type(start)
        if not isinstance(value, kinds) or (isinstance(value, float) and math.isnan(value)):
            raise CheckpointError(
                f"the checkpoint's group {at} has {brief(value)} for {key!r}, which "
                f"{group['type']} needs as a {type(start).__name__}. Use another checkpoint"
            )
    return new, setup


def _restore_entry(
    setup: Setup, group: Group, position: int, entry: Any, name: str, pending: list[str]
) -> dict[str, Any]:
    param = group["params"][position]
    try:
        if setup.algorithm.wraps:
            return restore_wrapped(group, entry)
        layout = checked_layout(setup, param, name)
        conformed = Conformed(setup.algorithm, layout, param, entry, position=position, copy=True)
        new = {key for slot in conformed.new for key in (slot, *code_keys(slot))}
        waiting = {key for key in new if key in pending}
        if missing := {key for key in new if key in layout.tensors} - waiting - _CAN_BE_MADE:
            raise StateError(f"{min(missing)!r} is missing")
    except PagingError:
        raise
    except (StateError, StepError) as error:
        raise CheckpointError(
            f"the checkpoint's state does not fit {name}: {error}. Check that it is from this model"
        ) from None
    state = {key: value for key, value in conformed.state.items() if key not in waiting}
    return {key: deepcopy(x) if x is entry.get(key) else x for key, x in state.items()}
