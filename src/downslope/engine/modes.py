"""Swaps training weights for evaluation weights and back, for algorithms that have both."""

import warnings
from collections.abc import Sequence

import torch

from downslope.algorithms.base import Pass
from downslope.backends.launch import Column
from downslope.distributed.sharding import local
from downslope.engine.batch import make_batches, paging_devices
from downslope.engine.binding import Binding
from downslope.engine.engine import Engine
from downslope.engine.groups import Group, members
from downslope.engine.job import Job
from downslope.engine.plan import State, Work
from downslope.engine.rounds import Rounds
from downslope.state.conform import ASIDE


def set_mode(engine: Engine, groups: Sequence[Group], state: State, training: bool) -> None:
    """Put every group into the mode. Those that are in it, or have only one, are left alone.

    Going back by formula would lose bits, so the training weights are set aside. The formula
    serves only for a checkpoint that lacks them.
    """
    if all(group.get("train_mode", training) == training for group in groups):
        return
    engine.require_whole()
    engine.check_owners(groups, state)
    configs = engine.configs(groups)
    changing = [
        at
        for at, group in enumerate(groups)
        if configs[at].algorithm.modes and group.get("train_mode", True) != training
    ]
    bindings = [
        Binding(configs, groups, (at, position), state[param])
        for at, position, param in members(groups)
        if at in changing and state.get(param, {}).get("step")
    ]
    restored = [binding for binding in bindings if training and ASIDE in binding.state]
    computed = [binding for binding in bindings if not training or ASIDE not in binding.state]
    if training and computed:
        warnings.warn(
            f"the training weights of {computed[0].name} were not in the checkpoint, so they are "
            "worked out from the evaluation weights, which is not exact. Save after train().",
            stacklevel=2,
        )
    jobs = []
    batches = make_batches(computed, configs)
    for batch in batches:
        config = configs[batch.group]
        assert config.algorithm.modes is not None
        work = Work(batch, Column.of([]), batch.scalars(["step"]) or {})
        jobs.append(Job(work, config, dict(groups[batch.group]), for_show=not training))
        stages = [Pass(config.algorithm.modes[training])]
        jobs[-1].prepare(stages, {}, engine.backends)
    if not training:
        for binding in computed:
            binding.set_weights_aside()

    with engine.writing(paging_devices(batches)):
        for binding in restored:
            binding.weight.copy_(local(binding.state.pop(ASIDE)))
        engine.commit_state(bindings, state)
        torch.autograd.graph.increment_version([binding.param for binding in bindings])
        Rounds(jobs).run()
        for at in changing:
            groups[at]["train_mode"] = training
