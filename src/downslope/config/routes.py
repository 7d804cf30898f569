"""The outcome of routing: parameters that make one group, and that group's options."""

from collections.abc import Collection, Mapping
from itertools import count
from typing import Any, NamedTuple, Self

from torch import Tensor

from downslope.config.blocks import OptimizerBlock
from downslope.errors import ConfigError, Path
from downslope.schedules.base import Schedule
from downslope.schedules.bound import INITIAL_LR, RULE_SCALE
from downslope.schedules.scheduler import SETS_OWN_RATE


class Route(NamedTuple):
    """Where one parameter goes, and why."""

    param: Tensor
    name: str | None
    role: str
    reason: str


class RoutedGroup(NamedTuple):
    """Parameters with the same rules, algorithm and depth, which make one group."""

    block: OptimizerBlock
    routes: list[Route]
    schedule: Schedule | None
    schedule_path: Path
    name: str | None = None
    scale: float = 1.0
    """What the block's rate is multiplied by."""
    scale_path: Path = ()
    rules: tuple[int, ...] = ()
    """The recipe's rules that apply to it, in order."""

    @property
    def trains(self) -> bool:
        """Whether any of its parameters is not frozen."""
        return any(route.param.requires_grad for route in self.routes)

    def scaled(self, factor: float, path: Path) -> Self:
        """The group at so many times its rate, as the key at `path` asks."""
        return self if factor == 1 else self._replace(scale=self.scale * factor, scale_path=path)

    def options(
        self, extras: Mapping[str, Any] = {}, taken: Collection[str] = ()
    ) -> dict[str, Any]:
        """What the parameter group holds, with the user's own keys and a name not yet `taken`."""
        options = {**self.block.values(), **extras, "type": self.block.type}
        if self.name:
            numbered = (f"{self.name}.{number}" if number > 1 else self.name for number in count(1))
            options["name"] = next(name for name in numbered if name not in taken)
        if self.scale == 1:
            return options
        if options["lr"] is None:
            raise ConfigError.at(self.scale_path, f"{self.block.type} {SETS_OWN_RATE}")
        if isinstance(options["lr"], Tensor) and self.schedule is None:
            message = "would copy the rate, which is a tensor that you may change; give a number"
            raise ConfigError.at(self.scale_path, message)
        if self.schedule is not None:
            options[RULE_SCALE] = self.scale
        rates = filter(options.__contains__, ("lr", INITIAL_LR))
        return options | {key: options[key] * self.scale for key in rates}
