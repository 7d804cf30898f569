"""Optimizers, schedules and gradient clipping for PyTorch, from one validated recipe."""

from downslope.algorithms.registry import optimizer_types
from downslope.classes import SGD, Adam, AdamW, Lion, Prodigy
from downslope.config.recipe import Recipe
from downslope.errors import CheckpointError, ConfigError, NonFiniteError, StepError
from downslope.optimizer import Optimizer, build

__all__ = [
    "SGD",
    "Adam",
    "AdamW",
    "CheckpointError",
    "ConfigError",
    "Lion",
    "NonFiniteError",
    "Optimizer",
    "Prodigy",
    "Recipe",
    "StepError",
    "build",
    "optimizer_types",
]
