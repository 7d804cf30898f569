"""Gets the training weights out of a trainer's checkpoint of a sharded model.

The trainers save in evaluation mode, and torch.distributed.checkpoint loads only the keys of a
fresh optimizer's state dict. It also refuses a key that the checkpoint lacks.
"""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import nn

from downslope.config.names import bare_name
from downslope.distributed.sharding import fsdp_modules, is_dtensor
from downslope.optimizer import Optimizer
from downslope.state.conform import TRAIN_WEIGHTS


def _with_training_weights(checkpoint: Path) -> set[str]:
    """The names of the parameters that have them, in a sharded checkpoint or a whole one."""
    from torch.distributed.checkpoint.filesystem import FileSystemReader

    names = set()
    for index in (*checkpoint.glob(".metadata"), *checkpoint.glob("optimizer_*/.metadata")):
        for key in FileSystemReader(index.parent).read_metadata().state_dict_metadata:
            name, _, last = key.partition(".state.")[2].rpartition(".")
            names |= {bare_name(name)} if last == TRAIN_WEIGHTS else set()
    for file in checkpoint.glob("optimizer*.bin"):
        state = torch.load(file, "cpu", weights_only=True, mmap=True)["state"]
        names |= {bare_name(str(name)) for name, entry in state.items() if TRAIN_WEIGHTS in entry}
    return names


@contextmanager
def loading_sharded(
    checkpoint: str | os.PathLike[str], model: nn.Module, optimizer: Optimizer
) -> Iterator[None]:
    """A block in which a trainer loads this checkpoint, which need not be a sharded one."""
    configs = optimizer._engine.configs(optimizer.param_groups)
    if not optimizer.state and any(it.stateful for it in configs):
        optimizer.eval()  # It then allocates them, for every parameter.
    wanted = set()
    # A schedule-free algorithm has them only for the parameters that it has stepped.
    if any(it.modes for it in configs) and any(map(is_dtensor, optimizer._gradients.params())):
        saved = [set() if dist.get_rank() else _with_training_weights(Path(checkpoint))]
        dist.broadcast_object_list(saved, 0)  # Only the first rank needs a whole checkpoint's file.
        for part in fsdp_modules(model):
            part.reshard()
        wanted = {id(it) for name, it in model.named_parameters() if bare_name(name) in saved[0]}

    def ask(_: Any, packed: dict[str, Any]) -> None:
        state = packed["state"]
        for group, listed in zip(optimizer.param_groups, packed["param_groups"], strict=True):
            for param, key in zip(group["params"], listed["params"], strict=True):
                if id(param) in wanted and key in state and TRAIN_WEIGHTS not in state[key]:
                    state[key] = state[key] | {TRAIN_WEIGHTS: torch.empty_like(param)}

    with optimizer.register_state_dict_post_hook(ask):
        yield
