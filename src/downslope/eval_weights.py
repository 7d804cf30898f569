"""Swaps training weights for evaluation weights and back, for algorithms that have both."""

import warnings
from collections.abc import Sequence

import torch

from downslope.algorithms.base import Pass
from downslope.backends.fingerprints import Inspector
from downslope.config.groups import Group, State, label, members
from downslope.distributed.sharding import local
from downslope.engine.base import Engine
from downslope.engine.cohorts import cohorts_of
from downslope.engine.guards import Guards, Subset
from downslope.engine.job import Job
from downslope.engine.kernels import Compiler
from downslope.engine.rounds import Rounds
from downslope.engine.step import commit_state
from downslope.entries import conform
from downslope.interrupts import Uninterrupted
from downslope.state.conform import ASIDE


def set_mode(engine: Engine, groups: Sequence[Group], state: State, training: bool) -> None:
    """Put every group into the mode. Those that are in it, or have only one, are left alone.

    Going back by formula would lose bits, so the training weights are set aside. The formula
    serves only for a checkpoint that lacks them.
    """
    if all(group.get("train_mode", training) == training for group in groups):
        return
    engine.require_whole()
    engine.check_types(groups, state)
    configs = engine.configs(groups)
    changing = [
        at
        for at, group in enumerate(groups)
        if configs[at].algorithm.modes and group.get("train_mode", True) != training
    ]
    restored, computed, places = [], [], {}
    for at, position, param in members(groups):
        if at in changing and state.get(param, {}).get("step"):
            if training and ASIDE in state[param]:
                entry = conform(configs[at], groups, (at, position), state[param])[1].state
                restored.append((param, configs[at], entry))
            else:
                computed.append(param)
                places[id(param)] = at, position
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
        (batch,), modes = whole.staged(engine.backends), whole.kind.algorithm.modes
        assert modes is not None
        for it in cohorts_of(batch, configs, groups, [Pass(modes[training])]):
            jobs.append(
                Job(it, Compiler(engine.backends).kernels(it, (), eval_weights=not training), {})
            )
    rounds = Rounds()
    rounds.allocate(jobs)
    for placed in () if training else subset.fresh.values():
        placed.set_weights_aside()

    with Uninterrupted():
        engine.partially_updated = True
        for param, _, entry in restored:
            local(param).copy_(local(entry.pop(ASIDE)))
        commit_state(engine, state, [*restored, *subset.new_entries()])
        torch.autograd.graph.increment_version([*computed, *(it[0] for it in restored)])
        rounds.start(jobs)
        for job in jobs:
            if job.batch.kind.is_paged:
                engine.note_pages_in_flight(job.device)
        for at in changing:
            groups[at]["train_mode"] = training
        engine.partially_updated = False
