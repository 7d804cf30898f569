"""Checkpoint files that are whole at every moment."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.distributed as dist

from downslope.atomic import replacing
from downslope.checkpoint.leaves import Leaves
from downslope.checkpoint.options import OptionSource
from downslope.checkpoint.reading import read
from downslope.checkpoint.save import bound_for_host
from downslope.checkpoint.writers import choose_writer
from downslope.config.groups import members
from downslope.distributed.collectives import all_gather_objects
from downslope.distributed.gathering import empty_on_host, failing_together, gather_shards
from downslope.distributed.sharding import is_dtensor
from downslope.errors import CheckpointError


def _unwrapped(optimizer: Any) -> Any:
    """The optimizer inside any trainers' wrappers."""
    while isinstance(getattr(optimizer, "optimizer", None), torch.optim.Optimizer):
        optimizer = optimizer.optimizer
    return optimizer


def save(
    optimizer: torch.optim.Optimizer,
    path: str | os.PathLike[str],
    extra: Mapping[str, Any] | None = None,
    *,
    state_bits: int | None = None,
) -> None:
    """Write the optimizer's state, and any `extra` such as the model's, to one file.

    A process that dies meanwhile leaves the old file whole. `state_bits` saves at another width.
    With sharded state, all ranks must call it, and the first one writes. Ranks with weights of
    their own, such as pipeline stages, need paths of their own.
    """
    inner = _unwrapped(optimizer)
    engine, group = getattr(inner, "_engine", None), getattr(inner, "process_group", None)
    if group is not None and not hasattr(inner, "gathered_on"):
        raise CheckpointError(
            f"a {type(inner).__name__} has only this rank's shard of the state; build the "
            "optimizer with downslope.zero, or call consolidate_state_dict() and save "
            "its state_dict() with torch.save"
        )
    declared = [group, *(getattr(engine, name, None) for name in ("partition", "expert_group"))]
    declared, path = [it for it in declared if it is not None], Path(path)
    content: dict[str, Any] = {"optimizer": None, "extra": dict(extra or {})}
    if group is not None:
        content["optimizer"] = inner.gathered_on(0, state_bits)
    is_sharded = any(is_dtensor(param) for _, _, param in members(inner.param_groups))
    for ranks in declared:
        is_sharded = any(all_gather_objects(ranks, is_sharded))
    with failing_together(dist.group.WORLD if is_sharded else group):
        if group is None:
            options: dict[str, Any] = {} if state_bits is None else {"state_bits": state_bits}
            with bound_for_host(engine):
                content["optimizer"] = optimizer.state_dict(**options)
        leaves = Leaves(content)
    values = [it.item() if isinstance(it, np.generic) else it for it in leaves.values]
    if is_sharded or any(map(is_dtensor, values)):
        shards = [it for it in values if is_dtensor(it)]
        writer, group = choose_writer(inner, shards, path.resolve(), group), dist.group.WORLD
        values = _gathered(values, writer)
    else:
        writer = 0
        for ranks in declared if group is None else ():
            _check_own_path(ranks, path)
    with failing_together(group):  # The others wait for the file, and hear if there is none.
        if group is None or dist.get_rank(group) == writer:
            is_same = all(a is b for a, b in zip(values, leaves.values, strict=True))
            _write(content if is_same else leaves.replaced(values), path)


def _gathered(values: list[Any], writer: int) -> list[Any]:
    """On the writer, the values with each DTensor whole, on its host."""
    with failing_together(dist.group.WORLD):
        places = [at for at, it in enumerate(values) if is_dtensor(it)]
        own = places if dist.get_rank() == writer else []
        rooms = {at: empty_on_host(values[at].shape, values[at].dtype) for at in own}
    for at in places:
        gather_shards(values[at], rooms.get(at), writer)
    return [rooms.get(at, it) for at, it in enumerate(values)]


def _check_own_path(group: Any, path: Path) -> None:
    paths = all_gather_objects(group, path.resolve())
    if len(set(paths)) < len(paths):
        raise CheckpointError(
            "each rank of a partition has state of its own; give each its own path"
        )


def _write(content: dict[str, Any], path: Path) -> None:
    with replacing(path) as file:
        torch.save(content, file)
        file.seek(0)
        if unsafe := torch.serialization.get_unsafe_globals_in_checkpoint(file):
            raise CheckpointError(
                f"{min(unsafe)} could not be loaded back, so nothing was written; "
                "save tensors, numbers and text, in lists and dicts"
            )


def load(
    optimizer: torch.optim.Optimizer,
    path: str | os.PathLike[str],
    *,
    convert: bool = False,
    strict: bool = True,
    options: OptionSource | None = None,
) -> dict[str, Any]:
    """Load what `save` wrote, or a bare state dict, at any world size. Returns the `extra`.

    The keywords are those of `Optimizer.load_state_dict`.
    """
    inner = _unwrapped(optimizer)
    # Only what is not at its default is passed: wrappers and torch's own classes take no keywords.
    given = {"convert": convert, "strict": strict, "options": options}
    defaults = {"convert": False, "strict": True, "options": None}
    keywords: dict[str, Any] = {key: x for key, x in given.items() if x != defaults[key]}
    with open(path, "rb") as file:
        content = read(file, lazily=hasattr(inner, "_engine") or hasattr(inner, "gathered_on"))
        if not (isinstance(content, dict) and "optimizer" in content):
            content = {"optimizer": content}
        if not isinstance(extra := content.get("extra") or {}, Mapping):
            message = f"{path} was not written by downslope.save"
            raise CheckpointError(f"{message}; use load_state_dict on its content")
        optimizer.load_state_dict(content["optimizer"], **keywords)
    return dict(extra)
