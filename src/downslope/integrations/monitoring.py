"""What the trainers log of the steps that `monitor` has seen."""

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


def log_to_trackers(accelerator: Any, optimizer: Optimizer) -> None:
    """Add the figures to the loop's own calls of `accelerator.log`, and so at its step numbers."""
    original, at = accelerator.log, len(accelerator._optimizers) - 1

    def log(values: Mapping[str, Any], *args: Any, **kwargs: Any) -> Any:
        logs = {f"{key}_{at}" if at else key: x for key, x in monitor_logs(optimizer).items()}
        return original(logs | dict(values), *args, **kwargs)

    if optimizer._engine.monitor:
        accelerator.log = log
