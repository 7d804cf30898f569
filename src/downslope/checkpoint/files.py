"""Checkpoint files that are whole at every moment."""

import os
import zipfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any, cast

import numpy as np
import torch
import torch.distributed as dist
from torch.utils._pytree import tree_leaves, tree_map

from downslope.atomic import replacing
from downslope.checkpoint.options import OptionSource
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
    group = getattr(optimizer, "process_group", None)
    if group is None:
        _check_own_path(optimizer, Path(path))
        content = {"optimizer": optimizer.state_dict(**options)}
    else:
        content = {"optimizer": cast(Any, optimizer).gathered_on(0, state_bits)}
    content["extra"] = dict(extra or {})
    leaves = tree_leaves(content)
    if any(is_dtensor(leaf) or isinstance(leaf, np.generic) for leaf in leaves):
        content = tree_map(lambda x: x.item() if isinstance(x, np.generic) else whole(x), content)
    if group is None and any(map(is_dtensor, leaves)):
        group = dist.group.WORLD
    failure = None
    try:
        if group is None or dist.get_rank(group) == 0:
            _write(content, Path(path))
    except Exception as error:
        failure = error
    # The other ranks wait for the file, and hear of it if there is none.
    if failure := failure if group is None else objects_from(group, failure)[0]:
        raise failure


def _check_own_path(optimizer: torch.optim.Optimizer, path: Path) -> None:
    partition = getattr(getattr(optimizer, "_engine", None), "partition", None)
    paths = [] if partition is None else objects_from(partition, path.resolve())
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
    with open(path, "rb") as file:
        try:
            # torch writes checksums, but does not read them.
            if zipfile.is_zipfile(file) and (entry := zipfile.ZipFile(file).testzip()):
                raise zipfile.BadZipFile(entry)
            file.seek(0)
            content = torch.load(file, map_location="cpu", weights_only=True)
        except Exception as error:
            message = f"{path} is damaged, or holds more than plain data ({type(error).__name__})"
            raise CheckpointError(f"{message}. Use another checkpoint") from error
    if not (isinstance(content, dict) and "optimizer" in content):
        content = {"optimizer": content}
    if not isinstance(extra := content.get("extra") or {}, Mapping):
        raise CheckpointError(f"{path} was not written by save; use load_state_dict on its content")
    loader: Any = optimizer.load_state_dict
    chosen = {} if options is None else {"options": options}  # A subclass may not know the keyword.
    loader(content["optimizer"], convert=convert, strict=strict, **chosen)
    return dict(extra)
