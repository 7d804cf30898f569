"""Shows a parameter's state and weights as floats, however they are stored, and moves them."""

from collections.abc import Sequence

import torch
from torch import Tensor

from downslope.algorithms.base import Slot
from downslope.config.groups import Group, GroupConfig, Place, State, label, members
from downslope.distributed.sharding import Sharding, local, sharded_like, whole
from downslope.distributed.state import Placed
from downslope.engine.base import Engine
from downslope.engine.step import commit_state
from downslope.entries import conform
from downslope.errors import ConfigError, choices
from downslope.state.access import decode
from downslope.state.conform import TRAIN_WEIGHTS, slot_values
from downslope.state.layout import Layout, host_keys
from downslope.state.tensors import as_real, moved


def _find(groups: Sequence[Group], param: Tensor) -> Place:
    for at, position, member in members(groups):
        if member is param:
            return at, position
    raise ConfigError.at("param", "is not among this optimizer's parameters")


def _slot(layout: Layout, key: str) -> Slot:
    slots = {name: slot for name, slot, _ in layout.format.slots}
    if key not in slots:
        raise ConfigError.at("slot", f"this parameter has no slot {key!r}. {choices(key, slots)}")
    return slots[key]


def read_slot(
    engine: Engine, groups: Sequence[Group], state: State, param: Tensor, key: str
) -> Tensor:
    """A copy of a slot as floats. Before the first step, it has the values that it starts from."""
    place = _find(groups, param)
    layout, placed = conform(engine.configs(groups)[place[0]], groups, place, state.get(param, {}))
    slot = _slot(layout, key)
    values = slot_values(placed.parts, key, slot, layout)
    assert values is not None
    values = values.to(param.device, layout.format.compute, copy=True)
    is_complex = param.is_complex() and slot.every == 1
    values = torch.view_as_complex(values.contiguous()) if is_complex else values
    if slot.shape and (sharding := Sharding.of(param)):
        return sharding.by_rows.wrap(values, slot.shape)
    return sharded_like(param, values)


def write_slot(
    engine: Engine, groups: Sequence[Group], state: State, param: Tensor, key: str, values: Tensor
) -> None:
    """Replace a slot by a copy of `values`, in the form that the slot is stored in."""
    place = _find(groups, param)
    config = engine.configs(groups)[place[0]]
    engine.check_types(groups, state)
    layout, current = conform(config, groups, place, state.get(param, {}))
    holds, entry = _slot(layout, key).holds, dict(current.state)
    if not isinstance(values, Tensor):
        raise ConfigError.at("values", f"got {type(values).__name__}; expected a tensor")
    if not entry["step"] and holds == "weights":
        raise ConfigError.at(
            "slot", f"the first step copies the weights into {key!r}; write it after that step"
        )
    if not entry["step"] and not config.algorithm.uses_step_count:
        entry["step"] = 1  # Or else the first step would start the slot afresh.
    if holds == "positive" and (as_real(whole(values)) < 0).any():
        raise ConfigError.at("values", f"{key!r} cannot hold negative values")
    _, placed = conform(config, groups, place, entry | {key: values.clone()})
    commit_state(engine, state, [(param, config, placed.state)])


def full_precision(layout: Layout, placed: Placed, weights: Tensor) -> Tensor:
    """This rank's weights, with what their rounding keeps in the state."""
    if weights.itemsize > 2:
        return weights
    buffers = placed.parts | {"p": weights.resolve_neg()}
    return decode(layout.format.weight, "p", buffers, weights.shape, weights.device)


def master_weights(
    groups: Sequence[Group], configs: Sequence[GroupConfig], state: State
) -> dict[str, Tensor]:
    """A copy of each weight at all the precision that is kept of it, and float32 at least."""
    weights = {}
    for at, position, param in members(groups):
        name, entry = label(groups, at, position), state.get(param, {})
        weights[name] = param.detach().to(
            torch.promote_types(param.dtype, torch.float32), copy=True
        )
        if entry and TRAIN_WEIGHTS not in entry and param.dtype != weights[name].dtype:
            layout, placed = conform(configs[at], groups, (at, position), entry)
            weights[name] = sharded_like(
                param, full_precision(layout, placed, local(param).detach())
            )
    return weights


def move_state(
    groups: Sequence[Group], configs: Sequence[GroupConfig], state: State, device: torch.device
) -> None:
    """Move all state but counters and what is paged or offloaded. All of it moves, or none."""
    changes = []
    for at, _, param in members(groups):
        if (entry := state.get(param)) and not (configs[at].options.paged or configs[at].on_host):
            on_host = host_keys(configs[at].algorithm, configs[at].options)
            for key, slot in configs[at].added_slots.items():
                on_host |= {key, TRAIN_WEIGHTS} if slot.paged else set()
            changes.append(
                (entry, {key: moved(entry[key], device) for key in entry.keys() - on_host})
            )
    for entry, new in changes:
        entry.update(new)
