"""Swaps training weights for evaluation weights and back, for groups that have both."""

import math
import warnings
from collections.abc import Sequence
from typing import Any
from weakref import WeakKeyDictionary, WeakSet

import torch

from downslope.algorithms.base import Pass
from downslope.backends.fingerprints import Inspector
from downslope.config.groups import Group, Place, State, label, members, params_in, step_count
from downslope.distributed.sharding import is_dtensor, local
from downslope.ema_weights import has_average, local_average
from downslope.engine.base import Engine
from downslope.engine.cohorts import cohorts_of
from downslope.engine.guards import Guards, Subset
from downslope.engine.job import Job
from downslope.engine.kernels import Compiler
from downslope.engine.rounds import Rounds
from downslope.engine.step import commit_state
from downslope.entries import conform
from downslope.gradients.surroundings import instances_of
from downslope.interrupts import Uninterrupted
from downslope.state.conform import TRAIN_WEIGHTS

_FSDP_MODULES = WeakKeyDictionary[Engine, WeakSet[Any]]()


def _reshard(engine: Engine, groups: Sequence[Group]) -> None:
    """After a forward pass without backward, FSDP2 goes on using the weights that it gathered."""
    from torch.distributed.fsdp import FSDPModule

    if not _FSDP_MODULES.get(engine):
        _FSDP_MODULES[engine] = WeakSet(instances_of(FSDPModule, params_in(groups)))
    for module in _FSDP_MODULES[engine]:
        module.reshard()


def _warn_of_missing_weights(name: str) -> None:
    warnings.warn(
        f"the training weights of {name} were not in the checkpoint, so they are "
        "worked out from the evaluation weights, which is not exact. Save after train(). "
        "torch's broadcast_from_rank0 gives them to rank 0 alone, so that replicas differ; "
        "if you used it, give the full state dict to every rank instead.",
        stacklevel=3,
    )


def _warn_of_lost_edits(name: str) -> None:
    warnings.warn(
        f"{name} was loaded or edited after eval(), and train() replaces it with the training "
        "weights from before. To keep such a change, call train() before you make it.",
        stacklevel=3,
    )


def _jobs(engine: Engine, subset: Subset, places: dict[int, Place], training: bool) -> list[Job]:
    """The compiled passes that work out these parameters' other weights by their `modes` rule."""
    groups, configs = subset.groups, subset.configs
    guards, jobs = Guards(Inspector(), engine.host_weights), []
    guards.set_places(places)
    for whole in guards.batches(subset, engine.wait_for_pages):
        (batch,), modes = whole.staged(engine.backends), configs[whole.bucket.groups[0]].modes
        assert modes is not None
        for cohort in cohorts_of(batch, configs, groups, [Pass(modes[training])]):
            kernels = Compiler(engine.backends).kernels(cohort, (), eval_weights=not training)
            jobs.append(Job(cohort, kernels, {}))
    return jobs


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
    # Weights come from their saved copy, from the `ema` average, or from a `modes` rule.
    restored, averaged, computed, edited, places = [], [], [], [], {}
    for at, position, param in members(groups):
        if at not in changing or not (entry := state.get(param)):
            continue
        config, place = configs[at], (at, position)
        if training and TRAIN_WEIGHTS in entry:
            restored.append((param, config, conform(config, groups, place, entry)[1].state))
            if param._version > engine.eval_versions.get(id(param), math.inf) and step_count(entry):
                edited.append(place)
        elif config.modes and step_count(entry):
            computed.append(param)
            places[id(param)] = place
        elif config.stateful and not training:  # Even at step 0, so that all have the same keys.
            averaged.append((param, at, *conform(config, groups, place, entry)))
    if training and computed:
        _warn_of_missing_weights(label(groups, *places[id(computed[0])]))
    if edited:
        _warn_of_lost_edits(label(groups, *edited[0]))
    copies = []
    if (on_host := engine.host_weights) is not None:
        on_host.follow(groups, computed)
        copies = [(local(it), on_host[id(it)].copy_(local(it))) for it in computed]
    subset = Subset(computed, None, groups, configs, state)
    jobs, rounds = _jobs(engine, subset, places, training), Rounds()
    rounds.allocate(jobs)
    for placed in () if training else [*subset.fresh.values(), *(it[3] for it in averaged)]:
        placed.set_weights_aside()
    swapped = [*computed, *(it[0] for it in restored), *(it[0] for it in averaged)]
    if any(map(is_dtensor, swapped)):
        _reshard(engine, groups)

    with Uninterrupted():
        engine.partially_updated = True
        for param, _, entry in restored:
            aside = entry.pop(TRAIN_WEIGHTS)
            if entry["step"]:
                local(param).copy_(local(aside))
        for param, at, layout, placed in averaged:
            if "ema" in configs[at].stateful and has_average(groups[at], state[param]):
                local(param).copy_(local_average(groups[at], layout, placed, param))
            commit_state(engine, state, [(param, configs[at], placed.state)])
        commit_state(engine, state, [*restored, *subset.new_entries()])
        torch.autograd.graph.increment_version(swapped)
        rounds.start(jobs)
        for weight, copy in copies:
            weight.copy_(copy)
        for job in jobs:
            if job.batch.kind.is_paged:
                engine.note_pages_in_flight(job.device)
        for at in changing:
            groups[at]["train_mode"] = training
        engine.eval_versions = {} if training else {id(it): it._version for it in swapped}
        engine.partially_updated = False
