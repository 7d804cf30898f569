"""Checks one saved parameter group, and builds the group that a load puts in its place."""

from collections.abc import Mapping
from copy import deepcopy
from typing import Any

from torch import Tensor

from downslope.algorithms.declared import resizes_slots
from downslope.algorithms.options import PLACES, WIDTHS, transform_option
from downslope.algorithms.registry import ALGORITHMS, type_names
from downslope.checkpoint.flat import FLAT
from downslope.checkpoint.options import (
    STARTED_WITH,
)
from downslope.checkpoint.save import PENDING, SAVED_BITS
from downslope.compat.checkpoints import adopt
from downslope.compat.names import TORCH_FLAGS
from downslope.config.groups import Group, GroupConfig
from downslope.config.transforms import transforms_in
from downslope.errors import CheckpointError, ConfigError
from downslope.schedules.scheduler import is_progress
from downslope.validation import brief, is_number, plain

FORMAT_VERSION = 1
_NOTES = (PENDING, SAVED_BITS, STARTED_WITH)
_OURS_TO_KEEP = ("params", "param_names", *_NOTES, *TORCH_FLAGS, *WIDTHS, *PLACES)


def translate_group(
    group: Group, saved: Mapping[str, Any], entries: list[Any], name: str
) -> tuple[Mapping[str, Any], list[Any]]:
    """The saved group and its entries, if they are of the group's algorithm."""
    version = saved.get("format_version", FORMAT_VERSION)
    if not isinstance(version, int) or not 1 <= version <= FORMAT_VERSION:
        raise CheckpointError(
            f"the checkpoint has format {brief(version)}, and this downslope reads up to "
            f"{FORMAT_VERSION}. Upgrade downslope"
        )
    stated = str(saved.get("type"))
    theirs = [type_names().get(stated, stated)]
    if "format_version" not in saved:
        theirs, saved, entries = adopt(group["type"], saved, entries, group["params"])
    if group["type"] not in theirs:
        raise CheckpointError(
            f"{name} is updated by {group['type']}, but the checkpoint is from "
            f"{' or '.join(theirs)}. Build the optimizer with that algorithm, or start afresh"
        )
    return saved, entries


def check_widths(group: Group, saved: Mapping[str, Any], at: int) -> None:
    """Refuse state that was stored at another precision than the group's."""
    for key in filter(group.__contains__, WIDTHS):
        also = plain(saved.get(SAVED_BITS)) if key == "state_bits" else plain(saved.get(key))
        if group[key] not in (plain(saved.get(key, group[key])), also):
            raise CheckpointError(
                f"group {at} has {key}={group[key]!r}, but the checkpoint has {brief(saved[key])}. "
                "Build the optimizer with that to resume exactly, or load with convert=True"
            )


def has_averaged(config: GroupConfig, saved: Mapping[str, Any]) -> bool:
    """Whether the saved run had the group's average. If not, that starts with the resumed one."""
    keys = (key for name, it in config.stateful.items() if name in saved for key in it.group_state)
    return any(plain(saved.get(key)) for key in keys)


def restore_group(group: Group, saved: Mapping[str, Any], at: int) -> tuple[Group, GroupConfig]:
    """The group with the saved options, and its config. Parameters and storage stay its own."""
    taken = {
        key: value
        for key, value in saved.items()
        if key not in _OURS_TO_KEEP and not is_progress(key)
    }
    new = group | deepcopy(taken) | {"type": group["type"], "format_version": FORMAT_VERSION}
    if FLAT not in saved:
        new.pop(FLAT, None)
    if "betas" in new and "momentum" not in saved:
        new.pop("momentum", None)  # A scheduler left it, and it would hide the saved beta.
    try:
        ours = transforms_in(group, ALGORITHMS[group["type"]].options)
        config = GroupConfig(new, ("param_groups", at), ours=ours)
    except ConfigError as error:
        raise CheckpointError(f"the checkpoint does not suit {group['type']}: {error}") from None
    for key, value in config.options:
        if key in config.stateful:
            new[key] = value.model_dump()
        elif isinstance(new.get(key), list | str) and key not in config.users_keys:
            new[key] = value
    if "ema" in config.stateful and "ema" in ours:  # Its `paged` is kept, like the group's.
        paged = transform_option(GroupConfig(group, ()).options, "ema").paged
        new |= {"ema": config.stateful["ema"].model_dump() | {"paged": paged}}
        config = GroupConfig(new, ("param_groups", at))
    if not has_averaged(config, saved):
        saved = {**config.added_group_state, **saved}
    for key, start in config.initial_state.items():
        value = new[key] = plain(saved.get(key))
        kinds = (int, float) if type(start) is float else type(start)
        if not isinstance(value, kinds) or (
            isinstance(value, int | float) and not is_number(value)
        ):
            raise CheckpointError(
                f"the checkpoint's group {at} has {brief(value)} for {key!r}, which "
                f"{group['type']} needs as a {type(start).__name__}. Use another checkpoint"
            )
        if key == "k" and isinstance(value, int) and value < 0:  # The group's count of steps.
            message = f"the checkpoint's group {at} has taken {value} steps. Use another checkpoint"
            raise CheckpointError(message)
        if key in config.added_group_state and not _is_reachable(key, value):
            message = f"the checkpoint's group {at} has {value} for {key!r}. Use another checkpoint"
            raise CheckpointError(message)
    return new, config


def _is_reachable(key: str, value: Any) -> bool:
    """A transform's group state only grows from 0. The clock must fit a parameter's `ema_time`."""
    return bool(value >= 0 and (key != "ema_clock" or value < 2**63))


def check_sizes(theirs: GroupConfig, new: Group, state: Mapping[Tensor, Any], at: int) -> None:
    """Refuse an option of the recipe under which the saved slots would have another size."""
    if theirs.algorithm.wraps:
        return
    shapes = {tuple(param.shape) for param in new["params"] if param in state}
    ours = GroupConfig(new, ("param_groups", at)).options
    for name, value in (it for it in ours if it[1] != getattr(theirs.options, it[0])):
        changed = theirs.options.model_copy(update={name: value})
        if resizes_slots(theirs.algorithm, theirs.options, changed, shapes):
            raise CheckpointError(
                f"group {at} has {name}={value!r}, but the checkpoint's state has the size for "
                f"{getattr(theirs.options, name)!r}. Put that in the recipe, or start a new run"
            )
