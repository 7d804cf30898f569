"""One step's work on a plan: measuring, preparing and writing."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from downslope.backends.selection import Backends
from downslope.config.recipe import Recipe
from downslope.distributed.collectives import Ranks
from downslope.engine import clipping
from downslope.engine.groups import Group, GroupConfig
from downslope.engine.job import Job, share_workspace
from downslope.engine.outcome import Outcome
from downslope.engine.plan import Plan, Work
from downslope.engine.rounds import Rounds
from downslope.errors import ConfigError, StepError
from downslope.transforms.clipping import LIMIT, ClipNorm


class Update:
    """Call `prepare`, and then `run` if the step goes on."""

    def __init__(
        self,
        groups: Sequence[Group],
        configs: Sequence[GroupConfig],
        plan: Plan,
        work: Sequence[Work],
        recipe: Recipe,
        backends: Backends,
        partition: Any,
    ) -> None:
        self._groups, self._configs, self.plan, self._work = groups, configs, plan, work
        self._clip, self._backends = recipe.clip, backends
        self._ranks = Ranks(plan.meshes, partition)
        self._by_percentile = clipping.has_percentile(configs)
        self._clips_norm = self._by_percentile or bool(
            self._clip.global_norm or self._clip.tensor_norm
        )
        self.nonfinite = recipe.settings.nonfinite or ("skip" if self._clips_norm else "propagate")
        self._running = _advance(groups, configs)
        self._jobs = [
            Job(it, configs[it.batch.group], self._running[it.batch.group]) for it in work
        ]
        self._scalings = [clipping.Scaling()] * len(work)
        self.grad_norm: Any = None

    def prepare(self) -> bool:
        """Measure, compile and allocate. This writes nothing."""
        clip, decides = self._clip, self.nonfinite != "propagate"
        stages = [job.algorithm.stages(job.options, job) for job in self._jobs]
        shared: dict[str, Any] = {} if clip.value is None else {LIMIT: clip.value}
        if self.plan.has_flat:
            self._check_flat(self._clips_norm or decides)
        if self._clips_norm or decides:
            wait = self._by_percentile or decides
            measured = clipping.measure(
                self._work, self._configs, clip, self._backends, self._ranks, wait=wait
            )
            self.grad_norm, self._norms = measured.overall, measured.norms
            if decides and not math.isfinite(self.grad_norm):
                return False
            self._scalings = clipping.scalings(self._work, self._configs, clip, measured)
        for job, its_stages, scaling in zip(self._jobs, stages, self._scalings, strict=True):
            arguments = ClipNorm.arguments(scaling.factor) if self._clips_norm else {}
            job.prepare(its_stages, arguments | shared, self._backends)
        share_workspace(self._jobs)
        groups = list(zip(self._configs, self._running, strict=True))
        self._rounds = Rounds(self._jobs, self._ranks, groups)
        return True

    def run(self) -> Outcome:
        """Write the weights, the state and the groups' running values."""
        torch.autograd.graph.increment_version(self.plan.params)
        self._rounds.run()
        flags: list[Any] = []
        for job, scaling in zip(self._jobs, self._scalings, strict=True):
            job.count()
            scaling.remember()
            flags += scaling.acts, *job.limited
        for group, config, values in zip(self._groups, self._configs, self._running, strict=True):
            group.update({key: values[key] for key in config.running})
        differs = self._clip.value or (self._ranks.partition and self._clips_norm)
        return Outcome.of(self.grad_norm, flags, self._ranks if differs else None)

    def rates(self) -> tuple[float, ...]:
        """Each group's rate in this step."""
        counts = {job.batch.group: job.t for job in self._jobs}
        return tuple(
            config.algorithm.rate(config.options, counts.get(at, 1), self._running[at])
            for at, config in enumerate(self._configs)
        )

    def culprit(self) -> str:
        """The first parameter whose gradient is not finite."""
        names = (
            item.batch.bindings[at].name
            for item, norms in zip(self._work, self._norms, strict=True)
            for at in np.flatnonzero(~np.isfinite(norms)).tolist()
        )
        return next(names, "all parameters together")

    def _check_flat(self, measures: bool) -> None:
        joins = any(config.algorithm.joint for config in self._configs)
        if self._ranks.partition is None and (measures or joins):
            needs = "gradient norms" if measures else "sums over all weights"
            raise StepError(
                f"the parameters are flat shards, and {needs} must span their ranks; "
                "call optimizer.partition(process_group) with the group that they are sharded over"
            )
        if self._clip.tensor_norm is not None:
            raise StepError("tensor_norm needs whole tensors, and these are flat shards; use FSDP2")


def _advance(groups: Sequence[Group], configs: Sequence[GroupConfig]) -> list[dict[str, Any]]:
    """Copies of the groups' running values, moved on to this step."""
    running = []
    kin: dict[Any, list[Any]] = {}
    for group, config in zip(groups, configs, strict=True):
        running.append({key: group.get(key, start) for key, start in config.running.items()})
        kin.setdefault(config.algorithm, []).append((config.options, running[-1]))
    for algorithm, theirs in kin.items():
        try:
            algorithm.update_group_state(theirs)
        except ArithmeticError as error:
            message = f"{algorithm.name} cannot go on ({error}); lower its rate"
            raise ConfigError.at("param_groups", message) from None
    return running
