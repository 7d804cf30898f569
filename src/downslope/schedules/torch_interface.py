"""Schedules behind torch's `LRScheduler` interface."""

from collections.abc import Mapping
from copy import deepcopy
from typing import Any

from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from downslope.algorithms.options import Count
from downslope.errors import CheckpointError, ConfigError, choices, squeezed
from downslope.schedules.base import Share, Warmup
from downslope.schedules.bound import INITIAL_LR, STEP, BoundSchedule, write
from downslope.schedules.lengths import RunLength, Span
from downslope.schedules.registry import parse_schedule, schedule_types
from downslope.schedules.scheduler import has_schedule
from downslope.schedules.torch_types import TorchSchedule
from downslope.validation import Block, brief, plain, validate


def as_metric(value: Any) -> float:
    """An observed metric as a number."""
    if not isinstance(number := plain(value), int | float):
        raise ConfigError.at("metric", f"got {brief(value)}; expected one number")
    return float(number)


class _BaseScheduler(LRScheduler):
    """A scheduler that reports the groups' rates. It skips torch's set-up, which takes a step."""

    _step_count = 0  # Accelerate adds to it while it accumulates.

    def __init__(self, optimizer: Optimizer) -> None:
        self.optimizer = optimizer

    def get_last_lr(self) -> list[Any]:
        return [plain(group["lr"]) for group in self.optimizer.param_groups]

    def get_lr(self) -> list[Any]:
        return self.get_last_lr()

    @property
    def _last_lr(self) -> list[Any]:  # type: ignore[override]
        return self.get_last_lr()


class PassiveScheduler(_BaseScheduler):
    """For frameworks that insist on a scheduler. It reads the rates and changes nothing."""

    @property
    def last_epoch(self) -> int:  # type: ignore[override]
        """The steps that the schedule has taken."""
        return int(self.optimizer.param_groups[0].get(STEP, 0))

    def step(self, epoch: Any = None) -> None:
        """Does nothing: the optimizer advances its own schedule."""

    def state_dict(self) -> dict[str, Any]:
        """Empty: the optimizer's checkpoint has the schedule's position."""
        return {}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Does nothing."""


class ScheduleLR(_BaseScheduler):
    """Drives any optimizer by one of our schedules."""

    def __init__(self, optimizer: Optimizer, schedule: BoundSchedule) -> None:
        super().__init__(optimizer)
        self._schedule = schedule
        self._progress: list[dict[str, Any]] = []
        self._set_progress([schedule.start(0)], fresh=True)

    @property
    def last_epoch(self) -> int:  # type: ignore[override]
        """The steps taken."""
        return int(self._progress[0][STEP])

    def _set_progress(self, progress: list[dict[str, Any]], *, fresh: bool = False) -> None:
        """A group that has no progress of its own joins the first."""
        groups = self.optimizer.param_groups
        own = [] if fresh else progress[: len(groups)]
        own += [
            progress[0] | {INITIAL_LR: float(g.get(INITIAL_LR, g["lr"]))}
            for g in groups[len(own) :]
        ]
        changes = [self._schedule.changes(*pair) for pair in zip(groups, own, strict=True)]
        for group, change, entry in zip(groups, changes, own, strict=True):
            write(group, change | {INITIAL_LR: entry[INITIAL_LR]})
        self._progress = own

    def step(self, epoch: None = None) -> None:  # type: ignore[override]
        """Advance by one optimizer step."""
        if epoch is not None:
            raise ConfigError.at("step", "takes no argument; give a metric to observe()")
        self._set_progress([entry | {STEP: entry[STEP] + 1} for entry in self._progress])

    def observe(self, metric: Any) -> None:
        """Report a metric, for the schedule's `plateau`."""
        value = as_metric(metric)
        self._set_progress(
            [entry | self._schedule.observed(entry, value) for entry in self._progress]
        )

    def state_dict(self) -> dict[str, Any]:
        return {"progress": deepcopy(self._progress)}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        if "progress" not in state_dict:
            raise CheckpointError("this state is from another kind of scheduler; build that kind")
        self._set_progress(deepcopy(state_dict["progress"]))


class WarmupScheduler(_BaseScheduler):
    """Multiplies another scheduler's rates, while that one runs as if it were alone."""

    def __init__(self, base: LRScheduler, warmup: Warmup, length: int) -> None:
        super().__init__(base.optimizer)
        self.base_scheduler, self._warmup, self._length = base, warmup, length
        self.last_epoch = 0
        self._warm(self.get_last_lr())

    def _set(self, rates: list[float]) -> None:
        for group, rate in zip(self.optimizer.param_groups, rates, strict=False):
            write(group, {"lr": rate})

    def _warm(self, rates: list[float]) -> None:
        self._base_rates = rates
        self._set([rate * self._warmup.multiplier(self.last_epoch, self._length) for rate in rates])

    def step(self, *args: Any, **kwargs: Any) -> None:
        """Step the base scheduler, which gets any arguments, such as a plateau's metric."""
        if self.last_epoch < self._length:
            self._set(self._base_rates)
        try:
            self.base_scheduler.step(*args, **kwargs)
            self.last_epoch += 1
        finally:
            self._warm(self.get_last_lr())

    def state_dict(self) -> dict[str, Any]:
        base = self.base_scheduler.state_dict()
        return {"last_epoch": self.last_epoch, "rates": list(self._base_rates), "base": base}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self.base_scheduler.load_state_dict(state_dict["base"])
        self.last_epoch = state_dict["last_epoch"]
        self._warm(list(state_dict["rates"]))


class _WarmupOptions(Block):
    warmup_iters: Count
    warmup_ratio: Share = 0.1


_WARMUPS = {f"{kind.title()}Warmup": kind for kind in ("constant", "linear", "exponential")}


def _wrap(config: Mapping[str, Any], base: LRScheduler | None) -> LRScheduler:
    name = config["type"]
    kinds = [kind for known, kind in _WARMUPS.items() if squeezed(known) == squeezed(name)]
    if not kinds:
        raise ConfigError.at("type", f"unknown warmup {name!r}. {choices(name, _WARMUPS)}")
    if base is None:
        raise ConfigError.at("base_scheduler", f"is missing; {name} wraps a scheduler, so pass one")
    given = validate(_WarmupOptions, {key: config[key] for key in config if key != "type"})
    warmup = validate(
        Warmup, {"type": kinds[0], "steps": given.warmup_iters, "ratio": given.warmup_ratio}
    )
    return WarmupScheduler(base, warmup, given.warmup_iters)


def build_scheduler(
    config: Mapping[str, Any] | str,
    *,
    optimizer: Optimizer | None = None,
    base_scheduler: LRScheduler | None = None,
    total_steps: int | None = None,
    steps_per_epoch: int | None = None,
) -> LRScheduler:
    """An `LRScheduler` for any torch optimizer, from a schedule block.

    One of torch's types, with only torch's arguments, gives torch's own class. `ConstantWarmup`,
    `LinearWarmup` and `ExponentialWarmup` take `warmup_iters` and `warmup_ratio`, and wrap
    `base_scheduler`. Every other type needs `optimizer`.
    """
    block = {"type": config} if isinstance(config, str) else config
    name = block.get("type") if isinstance(block, Mapping) else None
    if isinstance(name, str) and name.lower().endswith("warmup") and name not in schedule_types():
        return _wrap(block, base_scheduler)
    schedule = parse_schedule(block, ())
    if optimizer is None:
        raise ConfigError.at("optimizer", f"is missing; pass the one for {schedule.name} to drive")
    if base_scheduler is not None:
        message = f"is only for the warmup types, not for {schedule.name}; leave it out"
        raise ConfigError.at("base_scheduler", message)
    if any(map(has_schedule, optimizer.param_groups)):
        message = "has a schedule of its own; use optimizer.scheduler, or leave that schedule out"
        raise ConfigError.at("optimizer", message)
    lengths = {"total_steps": total_steps, "steps_per_epoch": steps_per_epoch}
    run = validate(RunLength, lengths)
    if isinstance(schedule, TorchSchedule) and not schedule.has_extras():
        return schedule.instance(optimizer, Span(run, "step", ()))
    return ScheduleLR(optimizer, BoundSchedule(schedule, run, ()))
