"""Cuts a state dict into equal flat shards, one for each rank, and joins them again.

Each parameter is flattened on its own, padded with zeros to a multiple of the world size, and
cut. Counters and the scales of 8-bit blocks are small, and every shard has them whole.
"""

import math
from collections.abc import Mapping, Sequence
from copy import deepcopy
from typing import Any

import torch
from torch import Tensor

from downslope.algorithms.base import Slot
from downslope.checkpoint.matching import parts_of
from downslope.distributed.sharding import whole
from downslope.engine.binding import check_flat
from downslope.engine.groups import GroupConfig
from downslope.errors import CheckpointError
from downslope.state.access import decode
from downslope.state.codecs.half import COMPENSATION, MASTER
from downslope.state.codecs.quantized import PositiveQuantizer, SignedQuantizer, code_keys
from downslope.state.conform import ASIDE

FLAT = "flat_shard"
"""In each group of a shard: its rank, the world size, and the whole shape of each tensor."""


def _cut(tensor: Tensor, rank: int, world_size: int) -> Tensor:
    length = -(-tensor.numel() // world_size)
    own = tensor.detach().reshape(-1)[rank * length :][:length]
    return torch.cat([own, own.new_zeros(length - len(own))])


def shard_state(state_dict: Mapping[str, Any], rank: int, world_size: int) -> dict[str, Any]:
    """One rank's flat shard of a state dict. An optimizer over the same pieces can load it."""
    if not 0 <= rank < world_size:
        raise CheckpointError(f"rank {rank} is not among {world_size} ranks; count from 0")
    groups, state = parts_of(state_dict)
    shard: dict[str, Any] = {"state": {}, "param_groups": deepcopy(list(groups))}
    for at, group in enumerate(shard["param_groups"]):
        if "type" not in group or FLAT in group:
            raise CheckpointError(
                "only a whole state dict of ours can be cut; load it, and save it"
            )
        config = GroupConfig(group, ("param_groups", at))
        if objection := check_flat(config):
            raise CheckpointError(f"group {at} cannot be cut, as {objection}. Use FSDP2 or zero")
        slots = [
            k
            for k, slot in config.algorithm.slots(config.options, (1,)).items()
            if isinstance(slot, Slot)
        ]
        per_weight = {MASTER, COMPENSATION, ASIDE, *slots, *(code_keys(key)[0] for key in slots)}
        group[FLAT] = {"rank": rank, "world_size": world_size, "shapes": {}}
        for key in filter(state.__contains__, group["params"]):
            entry = {name: whole(value) for name, value in state[key].items()}
            shapes = group[FLAT]["shapes"][key] = {
                n: list(entry[n].shape) for n in entry if n in per_weight
            }
            shard["state"][key] = {
                name: _cut(value, rank, world_size) if name in shapes else deepcopy(value)
                for name, value in entry.items()
            }
    return shard


def _same(a: Any, b: Any) -> bool:
    return torch.equal(a, b) if isinstance(a, Tensor) else bool(a == b)


def join_state(shards: Sequence[Mapping[str, Any]]) -> dict[str, Any]:
    """The state dict that `shard_state` cut, from the shards of all ranks in any order.

    They may also be the state dicts of optimizers that loaded them, and have stepped since.
    """
    parts = [parts_of(shard) for shard in shards]
    if not parts or not all(groups and FLAT in groups[0] for groups, _ in parts):
        raise CheckpointError("these are not flat shards; make them with shard_state")
    parts.sort(key=lambda part: part[0][0][FLAT]["rank"])
    places = [(groups[0][FLAT]["rank"], groups[0][FLAT]["world_size"]) for groups, _ in parts]
    if places != [(rank, len(parts)) for rank in range(len(parts))]:
        raise CheckpointError(f"got the (rank, world size) pairs {places}; give each rank's once")
    joined: dict[str, Any] = {"state": {}, "param_groups": deepcopy(list(parts[0][0]))}
    for group in joined["param_groups"]:
        for key, shapes in group.pop(FLAT)["shapes"].items():
            entry = joined["state"][key] = {}
            for name, first in parts[0][1][key].items():
                values = [state.get(key, {}).get(name) for _, state in parts]
                # An optimizer over the shards has turned any codes into floats.
                shape = shapes.get(name, shapes.get(code_keys(name)[0]))
                fits = _same if shape is None else _same_shape
                if not all(value is not None and fits(value, first) for value in values):
                    message = f"the shards differ in {name!r} of parameter {key}"
                    raise CheckpointError(f"{message}; take them all from the same step")
                if shape is not None:
                    entry[name] = torch.cat(values)[: math.prod(shape)].view(shape)
                else:
                    entry[name] = deepcopy(first)
    if lost := parts[0][1].keys() - joined["state"].keys():
        raise CheckpointError(
            f"parameter {min(lost)} had no state when it was cut; cut after a step"
        )
    return joined


def _same_shape(a: Tensor, b: Tensor) -> bool:
    return a.shape == b.shape


def as_floats(entry: Mapping[str, Any], flat: Mapping[str, Any], key: Any) -> dict[str, Any]:
    """A shard's entry with its 8-bit codes decoded, since their blocks follow the whole rows."""
    try:
        return _decoded(entry, flat, key)
    except (LookupError, TypeError, AttributeError, ValueError, RuntimeError) as error:
        message = f"the flat shard of parameter {key} is damaged ({error!r})"
        raise CheckpointError(f"{message}. Use another checkpoint") from None


def _decoded(entry: Mapping[str, Any], flat: Mapping[str, Any], key: Any) -> dict[str, Any]:
    entry, rank, world_size = dict(entry), flat["rank"], flat["world_size"]
    for name in [name for name in entry if name.endswith("_codes")]:
        slot, shape = name.removesuffix("_codes"), tuple(flat["shapes"][key][name])
        buffers = {part: entry.pop(part) for part in code_keys(slot)}
        own = buffers[name]
        codes = own.new_zeros(world_size, len(own))
        codes[rank] = own
        buffers[name] = codes.view(-1)[: math.prod(shape)].view(shape)
        code = SignedQuantizer() if own.dtype == torch.int8 else PositiveQuantizer()
        entry[slot] = _cut(decode(code, slot, buffers, shape, own.device), rank, world_size)
    return entry
