"""Swaps training weights for evaluation weights and back, for groups that have both."""

import warnings
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from downslope.algorithms.base import Pass
from downslope.backends.fingerprints import Inspector
from downslope.config.groups import Group, State, label, members
from downslope.distributed.sharding import local
from downslope.distributed.state import Placed
from downslope.engine.base import Engine
from downslope.engine.cohorts import cohorts_of
from downslope.engine.guards import Guards, Subset
from downslope.engine.job import Job
from downslope.engine.kernels import Compiler
from downslope.engine.rounds import Rounds
from downslope.engine.step import commit_state
from downslope.entries import conform
from downslope.errors import ConfigError
from downslope.interrupts import Uninterrupted
from downslope.slots import full_precision, like
from downslope.state.conform import ASIDE
from downslope.state.layout import Layout
from downslope.transforms.ema import AVERAGE, TIME, missed_share


def _average(group: Group, layout: Layout, placed: Placed, param: Tensor) -> Tensor:
    """This rank's part of a parameter's `ema`, with the updates that it missed while it rested."""
    parts, own = placed.parts, local(param).detach()
    wide = torch.promote_types(own.dtype, torch.float32)
    average: Tensor = parts[AVERAGE].to(own.device)
    if own.is_complex() and not average.is_complex():
        average = torch.view_as_complex(average.to(wide.to_real()).contiguous())
    average = average.to(wide, copy=True)
    if missed := missed_share(group["ema_clock"], float(parts[TIME])):
        weights = full_precision(layout, placed, parts.get(ASIDE, own).to(own.device))
        return torch.where(weights == average, average, average.lerp(weights, missed))
    return average


def _has_average(group: Group, entry: Mapping[str, Any]) -> bool:
    return bool(group.get("ema_step") and entry.get("step") and AVERAGE in entry)


def ema_weights(engine: Engine, groups: Sequence[Group], state: State) -> dict[str, Tensor]:
    """A copy of each average, in float32 at least. Until its first step, that is the weight."""
    configs, averages = engine.configs(groups), {}
    if not any("ema" in config.stateful for config in configs):
        raise ConfigError.at("ema", "is not on in any group; add it to the recipe")
    for at, position, param in members(groups):
        if "ema" in configs[at].stateful and id(param) not in engine.others:
            if _has_average(groups[at], entry := state.get(param, {})):
                placed = conform(configs[at], groups, (at, position), entry)
                average = like(param, _average(groups[at], *placed, param))
            else:
                wide = torch.promote_types(param.dtype, torch.float32)
                average = param.detach().to(wide, copy=True)
            averages[label(groups, at, position)] = average
    return averages


def set_mode(engine: Engine, groups: Sequence[Group], state: State, training: bool) -> None:
    """Put every group into the mode. Those that are in it, or have only one, are left alone.

    Going back by formula would lose bits, so the training weights are set aside. The formula
    serves only for a schedule-free checkpoint that lacks them.
    """
    if all(group.get("train_mode", training) == training for group in groups):
        return
    engine.require_whole()
    engine.check_types(groups, state)
    configs = engine.configs(groups)
    changing = [
        at
        for at, group in enumerate(groups)
        if group.get("train_mode", True) != training
        and (training or configs[at].modes or configs[at].stateful)
    ]
    restored, averaged, computed, places = [], [], [], {}
    for at, position, param in members(groups):
        if at not in changing or not (entry := state.get(param)):
            continue
        config, place = configs[at], (at, position)
        if training and ASIDE in entry:
            restored.append((param, config, conform(config, groups, place, entry)[1].state))
        elif "ema" in config.stateful:
            if not training:
                averaged.append((param, at, *conform(config, groups, place, entry)))
        elif config.modes and entry.get("step"):
            computed.append(param)
            places[id(param)] = place
    if training and computed:
        name = label(groups, *places[id(computed[0])])
        warnings.warn(
            f"the training weights of {name} were not in the checkpoint, so they are "
            "worked out from the evaluation weights, which is not exact. Save after train().",
            stacklevel=2,
        )
    guards, subset, jobs = Guards(Inspector()), Subset(computed, None, groups, configs, state), []
    guards.set_places(places)
    for whole in guards.batches(subset, engine.wait_for_pages):
        (batch,), modes = whole.staged(engine.backends), configs[whole.bucket.groups[0]].modes
        assert modes is not None
        for it in cohorts_of(batch, configs, groups, [Pass(modes[training])]):
            jobs.append(
                Job(it, Compiler(engine.backends).kernels(it, (), eval_weights=not training), {})
            )
    rounds = Rounds()
    rounds.allocate(jobs)
    for placed in () if training else [*subset.fresh.values(), *(it[3] for it in averaged)]:
        placed.set_weights_aside()

    with Uninterrupted():
        engine.partially_updated = True
        for param, _, entry in restored:
            aside = entry.pop(ASIDE)
            if entry["step"]:
                local(param).copy_(local(aside))
        for param, at, layout, placed in averaged:
            has_average = _has_average(groups[at], state[param])
            commit_state(engine, state, [(param, configs[at], placed.state)])
            if has_average:
                local(param).copy_(_average(groups[at], layout, placed, param))
        commit_state(engine, state, [*restored, *subset.new_entries()])
        torch.autograd.graph.increment_version([*computed, *(it[0] for it in restored + averaged)])
        rounds.start(jobs)
        for job in jobs:
            if job.batch.kind.is_paged:
                engine.note_pages_in_flight(job.device)
        for at in changing:
            groups[at]["train_mode"] = training
        engine.partially_updated = False
