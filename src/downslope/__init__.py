"""Optimizers, schedules and gradient clipping for PyTorch, from one validated recipe."""

from importlib import import_module as _import_module
from typing import TYPE_CHECKING

from downslope.algorithms.registry import optimizer_types, register_optimizer
from downslope.checkpoint.files import load, save
from downslope.checkpoint.flat import join_state, shard_state
from downslope.compat.aliases import hint as _hint
from downslope.config.recipe import Recipe
from downslope.config.schema import json_schema
from downslope.errors import (
    CheckpointError,
    ConfigError,
    NonFiniteError,
    SkippedStepWarning,
    StepError,
)
from downslope.optimizer import Optimizer, build
from downslope.schedules.base import Schedule
from downslope.schedules.registry import register_schedule, schedule_types
from downslope.schedules.torch_interface import build_scheduler

_ON_FIRST_USE = {
    "compare": "tools.compare.compare",
    "range_test": "tools.compare.range_test",
    "Task": "tools.compare.task",
    "zero": "distributed.zero",
}

if TYPE_CHECKING:
    from downslope.distributed.zero import zero
    from downslope.tools.compare.compare import compare
    from downslope.tools.compare.range_test import range_test
    from downslope.tools.compare.task import Task
else:

    def __getattr__(name: str) -> object:
        if name not in _ON_FIRST_USE:
            hint = _hint(name, __all__)
            raise AttributeError(f"module 'downslope' has no attribute {name!r}{hint}")
        return getattr(_import_module(f"downslope.{_ON_FIRST_USE[name]}"), name)


__all__ = [
    "CheckpointError",
    "ConfigError",
    "NonFiniteError",
    "Optimizer",
    "Recipe",
    "Schedule",
    "SkippedStepWarning",
    "StepError",
    "Task",
    "build",
    "build_scheduler",
    "compare",
    "join_state",
    "json_schema",
    "load",
    "optimizer_types",
    "range_test",
    "register_optimizer",
    "register_schedule",
    "save",
    "schedule_types",
    "shard_state",
    "zero",
]

# The classes, such as AdamW. Editors and type checkers read them from a generated stub.
if TYPE_CHECKING:
    from downslope import _classes
    from downslope._classes import *  # noqa: F403

    __all__ += _classes.__all__
else:
    from downslope.classes import CLASSES as _CLASSES

    globals().update(_CLASSES)
    __all__.extend(_CLASSES)
