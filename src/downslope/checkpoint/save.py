"""Finishes the state dict that torch has packed."""

from collections.abc import Sequence
from typing import Any

from downslope.config.groups import Group, State, members, read_configs
from downslope.engine.base import Engine

PENDING = "pending_state"
"""A group's list of the keys that options have come to need since some parameter's last step.
Any other key that is missing from a checkpoint is damage."""
SAVED_BITS = "saved_bits"
"""The width that a group's state was saved at, where that is not its `state_bits`."""


def finish(
    packed: dict[str, Any], groups: Sequence[Group], engine: Engine, state: State, bits: int | None
) -> None:
    """Note what is pending, and part the entries from the live ones, whose keys come and go."""
    packed["state"] = {key: dict(entry) for key, entry in packed["state"].items()}
    configs = engine.configs(groups)
    if bits is not None:
        widths = [group | {"state_bits": bits, "paged": False} for group in groups]
        configs = read_configs(widths, on_host=engine.on_host)
    for at, position, param in members(groups):
        if not (entry := state.get(param)):
            continue
        saved = packed["param_groups"][at]
        entry, missing = engine.entries.export_entry(
            configs[at], groups, (at, position), entry, bool(bits)
        )
        packed["state"][saved["params"][position]] = entry
        if bits is not None:
            saved[SAVED_BITS] = bits
        if missing:
            saved[PENDING] = sorted(missing.union(saved.get(PENDING, ())))
