"""What the trainers log of a step: its rates, its norm, and what `monitor` has seen."""

from collections.abc import Mapping
from typing import Any

from downslope.monitoring.stats import Norms
from downslope.optimizer import Optimizer


def _flat(prefix: str, norms: Mapping[str, Norms]) -> dict[str, float]:
    return {
        f"{prefix}{key}/{name.replace(' ', '_')}": value
        for name, each in norms.items()
        for key, value in each._asdict().items()
    }


def monitor_logs(optimizer: Optimizer) -> dict[str, float]:
    """The figures of the last monitored step, unless an earlier call has had them.

    `spikes` counts those since that call, which a log of every so-many-th step would miss.
    """
    monitor = optimizer._engine.monitor
    if not (monitor and monitor.samples) or monitor.samples[-1].step == monitor.logged:
        return {}
    stats, spikes = monitor.stats(), monitor.count_spikes(after=monitor.logged)
    monitor.logged = monitor.samples[-1].step
    logs = {"monitor/step": float(monitor.logged), "monitor/spikes": float(spikes)}
    logs |= _flat("", stats.groups)
    return logs | (_flat("tensor_", stats) if monitor.settings.log == "tensors" else {})


def step_logs(optimizer: Optimizer, *, stepped: bool) -> dict[str, float]:
    """The last step's rates, of the first group and each named one, its norm, and `monitor`'s.

    A GradScaler skips a step by not calling it, so that `last_step` tells of an earlier one.
    """
    rates, norm = optimizer.last_rates, optimizer.last_step.grad_norm if stepped else None
    logs = {"learning_rate": rates[0] if rates else None, "grad_norm": norm}
    for group, rate in zip(optimizer.param_groups, rates, strict=False):  # One may be new.
        if name := group.get("name"):
            logs.setdefault(f"learning_rate/{name}", rate)
    known = {key: value for key, value in logs.items() if value is not None}
    return known | monitor_logs(optimizer)


def numbered(logs: Mapping[str, float], at: int) -> dict[str, float]:
    """The logs of a trainer's optimizer number `at`. All but the first have it after each key."""
    return {f"{key}_{at}" if at else key: value for key, value in logs.items()}


def log_to_trackers(accelerator: Any, optimizer: Optimizer) -> None:
    """Add the figures to the loop's own calls of `accelerator.log`, and so at its step numbers."""
    original, at = accelerator.log, len(accelerator._optimizers) - 1

    def log(values: Mapping[str, Any], *args: Any, **kwargs: Any) -> Any:
        return original(numbered(monitor_logs(optimizer), at) | dict(values), *args, **kwargs)

    if optimizer._engine.monitor:
        accelerator.log = log
