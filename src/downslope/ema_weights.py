"""Reads the moving averages of the weights, as floats and brought up to date."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from downslope.config.groups import Group, State, label, members, step_count
from downslope.distributed.sharding import local, sharded_like
from downslope.distributed.state import Placed
from downslope.engine.base import Engine
from downslope.entries import conform
from downslope.errors import ConfigError
from downslope.slots import full_precision
from downslope.state.conform import TRAIN_WEIGHTS
from downslope.state.layout import Layout
from downslope.transforms.ema import AVERAGE, TIME, missed_share


def local_average(group: Group, layout: Layout, placed: Placed, param: Tensor) -> Tensor:
    """This rank's part of a parameter's `ema`, with the updates that it missed while it rested."""
    parts, own = placed.parts, local(param).detach()
    wide = torch.promote_types(own.dtype, torch.float32)
    average: Tensor = parts[AVERAGE].to(own.device)
    if own.is_complex() and not average.is_complex():
        average = torch.view_as_complex(average.to(wide.to_real()).contiguous())
    average = average.to(wide, copy=True)
    if missed := missed_share(group["ema_clock"], float(parts[TIME])):
        weights = full_precision(layout, placed, parts.get(TRAIN_WEIGHTS, own).to(own.device))
        return torch.where(weights == average, average, average.lerp(weights, missed))
    return average


def has_average(group: Group, entry: Mapping[str, Any]) -> bool:
    """Whether a parameter has been stepped under `ema`."""
    return bool(group.get("ema_step") and step_count(entry) and AVERAGE in entry)


def ema_weights(engine: Engine, groups: Sequence[Group], state: State) -> dict[str, Tensor]:
    """A copy of each average, in float32 at least. Until its first step, that is the weight."""
    configs, averages = engine.configs(groups), {}
    if not any("ema" in config.stateful for config in configs):
        raise ConfigError.at("ema", "is not on in any group; add it to the recipe")
    for at, position, param in members(groups):
        if "ema" in configs[at].stateful and id(param) not in engine.others:
            if has_average(groups[at], entry := state.get(param, {})):
                placed = conform(configs[at], groups, (at, position), entry)
                average = sharded_like(param, local_average(groups[at], *placed, param))
            else:
                wide = torch.promote_types(param.dtype, torch.float32)
                average = param.detach().to(wide, copy=True)
            averages[label(groups, at, position)] = average
    return averages
