"""Finishes the state dict that torch has packed."""

from collections.abc import Sequence
from typing import Any

from downslope.engine.binding import Binding, checked_layout
from downslope.engine.groups import Group, GroupConfig, label, members, read_configs
from downslope.engine.plan import State

PENDING = "pending_state"
"""A group's list of the keys that options have come to need since some parameter's last step.
Any other key that is missing from a checkpoint is damage."""
SAVED_BITS = "saved_bits"
"""The width that a group's state was saved at, where that is not its `state_bits`."""


def finish(
    packed: dict[str, Any],
    groups: Sequence[Group],
    configs: Sequence[GroupConfig],
    state: State,
    bits: int | None,
) -> None:
    """Note what is pending, and part the entries from the live ones, whose keys come and go."""
    packed["state"] = {key: dict(entry) for key, entry in packed["state"].items()}
    if bits is not None:
        configs = read_configs([group | {"state_bits": bits, "paged": False} for group in groups])
    for at, position, param in members(groups):
        saved = packed["param_groups"][at]
        if not (entry := state.get(param)) or configs[at].algorithm.wraps:
            continue
        if bits is not None:
            saved[SAVED_BITS] = bits
            entry = Binding(configs, groups, (at, position), entry).state
            packed["state"][saved["params"][position]] = entry
        layout = checked_layout(configs[at], param, label(groups, at, position))
        if missing := {key for key in layout.tensors if entry.get(key) is None}:
            saved[PENDING] = sorted(missing.union(saved.get(PENDING, ())))
