"""Finishes the state dict that torch has packed."""

from collections.abc import Sequence
from typing import Any

from downslope.engine.binding import checked_layout
from downslope.engine.groups import Group, Setup, label, members
from downslope.engine.plan import State

PENDING = "pending_state"
"""A group's list of the keys that options have come to need since some parameter's last step.
Any other key that is missing from a checkpoint is damage."""


def finish(
    packed: dict[str, Any], groups: Sequence[Group], setups: Sequence[Setup], state: State
) -> None:
    """Note what is pending, and part the entries from the live ones, whose keys come and go."""
    packed["state"] = {key: dict(entry) for key, entry in packed["state"].items()}
    for at, position, param in members(groups):
        if (entry := state.get(param)) and not setups[at].algorithm.wraps:
            layout = checked_layout(setups[at], param, label(groups, at, position))
            if missing := {key for key in layout.tensors if entry.get(key) is None}:
                saved = packed["param_groups"][at]
                saved[PENDING] = sorted(missing.union(saved.get(PENDING, ())))
