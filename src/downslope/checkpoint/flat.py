"""Cuts a state dict into equal flat shards, one for each rank, and joins them again.

Each parameter is flattened on its own, padded with zeros to a multiple of the world size, and
cut. Counters and the scales of blocks are small, and every shard has them whole. Where a cut falls
inside an element that packs several weights, both neighbours have that element.
"""

import math
from collections.abc import Iterable, Mapping, Sequence
from copy import deepcopy
from typing import Any

import torch
from torch import Tensor

from downslope.algorithms.base import Slot
from downslope.checkpoint.matching import other_state, parts_of
from downslope.config.groups import GroupConfig
from downslope.distributed.sharding import whole
from downslope.entries import check_flat
from downslope.errors import CheckpointError
from downslope.state.access import decode
from downslope.state.choice import WEIGHT_STATE_KEYS, quantized_slots, stored_keys, stored_quantizer
from downslope.state.codecs.base import Buffer, Shape
from downslope.state.conform import TRAIN_WEIGHTS

FLAT = "flat_shard"
"""In each group of a shard: its rank, the world size, and the weights' shape by each cut key."""


def _span(buffer: Buffer, shape: Shape, rank: int, world_size: int) -> slice:
    """The elements that cover a rank's share of the weights. All ranks have equally many."""
    share, packed = -(-math.prod(shape) // world_size), buffer.weights
    start = rank * share // packed
    return slice(start, start + (share + 2 * (packed - 1)) // packed)


def _cut(tensor: Tensor, buffer: Buffer, rank: int, world_size: int) -> Tensor:
    span = _span(buffer, buffer.weights_shape(tensor.shape), rank, world_size)
    own = tensor.detach().reshape(-1)[span]
    return torch.cat([own, own.new_zeros(span.stop - span.start - len(own))])


def _join(pieces: Mapping[int, Tensor], buffer: Buffer, shape: Shape, world_size: int) -> Tensor:
    """The reverse of `_cut`, for pieces by their ranks. Zeros stand in for the other ranks'."""
    length = _span(buffer, shape, world_size - 1, world_size).stop
    joined = next(iter(pieces.values())).new_zeros(length)
    for rank, piece in pieces.items():
        joined[_span(buffer, shape, rank, world_size)] = piece
    return joined[: math.prod(buffer.shape(shape))].view(buffer.shape(shape))


def _per_weight(entry: Mapping[str, Any], unpacked: Iterable[str]) -> dict[str, Buffer]:
    """The tensors to cut: the codes of quantized slots, and those of the keys `unpacked`."""
    buffers = [Buffer(name, entry[name].dtype) for name in unpacked if name in entry]
    buffers += [it for key, codec in quantized_slots(entry).items() for it in codec.buffers(key)]
    return {buffer.key: buffer for buffer in buffers if not buffer.per_block}


def _slots(config: GroupConfig) -> dict[str, Slot]:
    declared = {**config.algorithm.slots(config.options, (1,)), **config.added_slots}
    return {key: slot for key, slot in declared.items() if isinstance(slot, Slot)}


def _without_entries(groups: Sequence[Any], state: Mapping[Any, Any]) -> dict[str, Any]:
    return {"state": other_state(groups, state), "param_groups": list(groups)}


def shard_state(state_dict: Mapping[str, Any], rank: int, world_size: int) -> dict[str, Any]:
    """One rank's flat shard of a state dict. An optimizer over the same pieces can load it."""
    if not 0 <= rank < world_size:
        raise CheckpointError(f"rank {rank} is not among {world_size} ranks; count from 0")
    groups, state = parts_of(state_dict)
    shard: dict[str, Any] = deepcopy(_without_entries(groups, state))
    for at, group in enumerate(shard["param_groups"]):
        if "type" not in group or FLAT in group:
            raise CheckpointError(
                "shard_state takes only an unsharded state dict of downslope's. Join flat shards "
                "with join_state; load another library's into a downslope optimizer first"
            )
        config = GroupConfig(group, ("param_groups", at))
        if problem := check_flat(config):
            message = f"group {at} cannot be cut into flat shards, as {problem}"
            raise CheckpointError(f"{message}. Use FSDP2 or downslope.zero")
        group[FLAT] = {"rank": rank, "world_size": world_size, "shapes": {}}
        for key in filter(state.__contains__, group["params"]):
            entry = {name: whole(value) for name, value in state[key].items()}
            cut = _per_weight(entry, [*_slots(config), *sorted(WEIGHT_STATE_KEYS), TRAIN_WEIGHTS])
            group[FLAT]["shapes"][key] = {
                name: list(buffer.weights_shape(entry[name].shape)) for name, buffer in cut.items()
            }
            shard["state"][key] = {
                name: _cut(value, cut[name], rank, world_size) if name in cut else deepcopy(value)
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
    joined: dict[str, Any] = deepcopy(_without_entries(*parts[0]))
    for group in joined["param_groups"]:
        for key, shapes in group.pop(FLAT)["shapes"].items():
            entry = joined["state"][key] = {}
            model = parts[0][1][key]
            # An optimizer over the shards has turned any codes into floats, under the slot's key.
            shape_of = {
                name: shapes[it] for name in model for it in stored_keys(name) & set(shapes)
            }
            cut = _per_weight(model, shape_of)
            for name, first in model.items():
                values = [state.get(key, {}).get(name) for _, state in parts]
                fits = _same_shape if name in cut else _same
                if not all(value is not None and fits(value, first) for value in values):
                    message = f"the shards differ in {name!r} of parameter {key}"
                    raise CheckpointError(f"{message}; take them all from the same step")
                if name in cut:
                    shape = tuple(shape_of[name])
                    entry[name] = _join(dict(enumerate(values)), cut[name], shape, len(parts))
                else:
                    entry[name] = deepcopy(first)
    if lost := parts[0][1].keys() - joined["state"].keys():
        raise CheckpointError(
            f"parameter {min(lost)} had no state when it was sharded; call shard_state after a step"
        )
    return joined


def _same_shape(a: Tensor, b: Tensor) -> bool:
    return a.shape == b.shape


def as_floats(
    config: GroupConfig, entry: Mapping[str, Any], flat: Mapping[str, Any], key: Any
) -> dict[str, Any]:
    """A shard's entry with its codes decoded, since their blocks follow the whole rows."""
    try:
        return _decoded(_slots(config), entry, flat, key)
    except (LookupError, TypeError, AttributeError, ValueError, RuntimeError) as error:
        message = f"the flat shard of parameter {key} is damaged ({error!r})"
        raise CheckpointError(f"{message}. Use another checkpoint") from None


def _decoded(
    slots: Mapping[str, Slot], entry: Mapping[str, Any], flat: Mapping[str, Any], key: Any
) -> dict[str, Any]:
    result, rank, world_size = dict(entry), flat["rank"], flat["world_size"]
    for slot, codec in quantized_slots(entry).items():
        if slot in slots:  # Only its declaration tells which slot a ratio is relative to.
            codec = stored_quantizer(entry, slot, slots[slot]) or codec
        codes = codec.keys(slot)[0]
        shape = tuple(flat["shapes"][key][codes])
        buffers = {
            it.key: entry[it.key]
            if it.per_block
            else _join({rank: entry[it.key]}, it, shape, world_size)
            for it in codec.reads(slot)
        }
        values = decode(codec, slot, buffers, shape, buffers[codes].device)
        result = {name: value for name, value in result.items() if name not in codec.keys(slot)}
        result[slot] = _cut(values, Buffer(slot, values.dtype), rank, world_size)
    return result
