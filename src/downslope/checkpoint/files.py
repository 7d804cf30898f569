"""Checkpoint files that are whole at every moment."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch.utils._pytree import tree_leaves, tree_map

from downslope.atomic import replacing
from downslope.distributed.collectives import objects_from
from downslope.distributed.sharding import is_dtensor, whole
from downslope.errors import CheckpointError


def save(
    optimizer: torch.optim.Optimizer,
    path: str | os.PathLike[str],
    extra: Mapping[str, Any] | None = None,
    *,
    state_bits: int | None = None,
) -> None:
    """Write the optimizer's state, and any `extra` such as the model's, to one file.

    A process that dies meanwhile leaves the old file whole. `state_bits` saves at another width.
    With sharded state, all ranks must call it, and the first one writes.
    """
    options: dict[str, Any] = {} if state_bits is None else {"state_bits": state_bits}
    content = {"optimizer": optimizer.state_dict(**options), "extra": dict(extra or {})}
    group = getattr(optimizer, "process_group", None)
    if group is None and any(map(is_dtensor, tree_leaves(content))):
        group, content = dist.group.WORLD, tree_map(whole, content)
    failure = None
    try:
        if group is None or dist.get_rank(group) == 0:
            with replacing(Path(path)) as file:
                torch.save(content, file)
    except Exception as error:
        failure = error
    # The other ranks wait for the file, and hear of it if there is none.
    if failure := failure if group is None else objects_from(group, failure)[0]:
        raise failure


def load(
    optimizer: torch.optim.Optimizer,
    path: str | os.PathLike[str],
    *,
    convert: bool = False,
    strict: bool = True,
) -> dict[str, Any]:
    """Load what `save` wrote, or a bare state dict, at any world size. Returns the `extra`."""
    with open(path, "rb") as file:
        try:
            content = torch.load(file, map_location="cpu", weights_only=True)
        except Exception as error:
            message = f"{path} is damaged, or holds more than plain data ({type(error).__name__})"
            raise CheckpointError(f"{message}. Use another checkpoint") from error
    if not (isinstance(content, dict) and "optimizer" in content):
        content = {"optimizer": content}
    loader: Any = optimizer.load_state_dict
    loader(content["optimizer"], convert=convert, strict=strict)
    return dict(content.get("extra", {}))
