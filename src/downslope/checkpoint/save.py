"""Finishes the state dict that torch has packed."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from copy import copy
from typing import Any

import torch
from torch import Tensor

from downslope.config.groups import Group, State, members, read_configs
from downslope.distributed.sharding import local, sharded_like
from downslope.engine.base import Engine
from downslope.state.layout import HISTORY
from downslope.state.tensors import moved

PENDING = "pending_state"
"""A group's list of the keys that options have come to need since some parameter's last step.
Any other key that is missing from a checkpoint is damage."""
SAVED_BITS = "saved_bits"
"""The width that a group's state was saved at, where that is not its `state_bits`."""


@contextmanager
def bound_for_host(engine: Engine | None) -> Iterator[None]:
    """In this block, any copies that `state_dict()` makes go to the host."""
    if engine is None:
        yield
        return
    engine.exports_to_host = True
    try:
        yield
    finally:
        engine.exports_to_host = False


def _to_host(value: Any) -> Any:
    if not isinstance(value, Tensor) or local(value).is_cpu or value.is_meta:
        return value
    return sharded_like(value, moved(local(value), torch.device("cpu")))


def on_one_device(entries: Sequence[dict[str, Any]]) -> None:
    """Put the tensors on one device, as torch.distributed.checkpoint needs a full state dict's.

    Percentile clipping's history is small, and joins the rest. Paged state may not fit the device,
    so beside it the rest is copied to the host.
    """
    places = [
        (entry, key)
        for entry in entries
        for key, value in entry.items()
        if isinstance(value, Tensor) and value.dim() and not value.is_meta
    ]
    devices = {local(entry[key]).device for entry, key in places if key != HISTORY}
    has_pages = any(device.type == "cpu" for device in devices)
    # MPS has no float64, and no process groups.
    home = next((it for it in devices if len(devices) == 1 and it.type != "mps"), None)
    for entry, key in places:
        if has_pages:
            entry[key] = _to_host(entry[key])
        elif key == HISTORY and home is not None:
            entry[key] = moved(entry[key], home)


def finish(
    packed: dict[str, Any], groups: Sequence[Group], engine: Engine, state: State, bits: int | None
) -> None:
    """Export each entry as a dict of its own, at `bits` if given, and list the pending keys."""
    packed["state"] = {
        key: copy(entry) if isinstance(entry, dict) else entry
        for key, entry in packed["state"].items()
    }
    configs = engine.configs(groups)
    if bits is not None:
        widths = [group | {"state_bits": bits, "paged": False} for group in groups]
        configs = read_configs(widths, on_host=engine.on_host)
    entries = []
    for at, position, param in members(groups):
        if not (live := state.get(param)):
            continue
        saved = packed["param_groups"][at]
        entry, missing = engine.entries.export_entry(
            configs[at], groups, (at, position), live, bool(bits)
        )
        if engine.exports_to_host:
            entry = {key: x if x is live.get(key) else _to_host(x) for key, x in entry.items()}
        entries.append(entry)
        packed["state"][saved["params"][position]] = entry
        if bits is not None:
            saved[SAVED_BITS] = bits
        if missing:
            saved[PENDING] = sorted(missing.union(saved.get(PENDING, ())))
    if not engine.exports_to_host:
        on_one_device(entries)
