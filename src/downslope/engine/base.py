"""What an optimizer keeps between steps, beside its groups and its state."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping, Sequence
from types import MappingProxyType
from typing import Any, ClassVar

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from downslope.backends import transfers
from downslope.backends.selection import Backends
from downslope.config.groups import Group, GroupConfig, State, label, members, read_configs
from downslope.config.recipe import Recipe
from downslope.engine.host_weights import HostWeights
from downslope.engine.monitor import Monitor
from downslope.engine.outcome import Outcome
from downslope.engine.skips import last_overflow
from downslope.entries import Entries
from downslope.errors import ConfigError, StepError
from downslope.monitoring.roster import Roster
from downslope.schedules.scheduler import Scheduler

Closure = Callable[[], Any]


class Engine(ABC):
    """Steps an optimizer's groups and state. It holds nothing that a checkpoint needs."""

    entries: ClassVar[Entries] = Entries()
    reports_norm = False
    """Whether to measure the gradient norm for a trainer's log, though no clipping needs it."""
    monitor: Monitor | None = None
    listed: tuple[str, ...] = ()
    """The parameters' names, in the order in which they were given."""
    shares_list = False
    """Whether the ranks of the partition list the same parameters, and each steps some."""
    expert_group: Any = None
    """The process group whose ranks each have other `experts`, if there is one."""
    experts: Mapping[int, Tensor] = MappingProxyType({})
    """The parameters that differ between its ranks, by their `id`."""
    eval_versions: Mapping[int, int] = MappingProxyType({})
    """The version of each parameter as `eval` left it, by its `id`."""
    has_warned_of_skip = False
    on_host = False
    """Whether the state lies on the host, and the kernels step `host_weights` there."""
    host_weights: HostWeights | None = None
    exports_to_host = False
    """Whether the state dict that is being made is on its way to a host, as for a file."""

    def __init__(self, recipe: Recipe) -> None:
        self.recipe, self.backends = recipe, Backends(recipe.settings.backend)
        self.scheduler = Scheduler(recipe.settings)
        self.is_mixture = False
        """Whether some groups have betas and others have not."""
        self.partition: Any = None
        """The process group whose ranks each step weights of their own, if there is one."""
        self.others: dict[int, Tensor] = {}
        """The listed parameters that other ranks of the partition step, by their `id`."""
        self.on_host = recipe.settings.gradients == "offload"
        self.host_weights = HostWeights() if self.on_host else None
        self._configs: list[GroupConfig] = []
        self._in_flight: dict[torch.device, Any] = {}
        self.restart([])

    def __getstate__(self) -> dict[str, Any]:
        weights = HostWeights() if self.on_host else None
        anew: dict[str, Any] = {"_configs": [], "_in_flight": {}, "host_weights": weights}
        return vars(self) | anew | {"made_by": [*self.made_by.items()], "eval_versions": {}}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, made_by=WeakIdKeyDictionary(state["made_by"]))
        self.others = {id(param): param for param in self.others.values()}

    def restart(self, made_by: list[tuple[Tensor, str]]) -> None:
        """Forget the old state, all of which has been replaced."""
        self.made_by: Any = WeakIdKeyDictionary(made_by)
        """The algorithm that made each entry of the state, by the entry's `step` tensor."""
        self.outcome, self.rates, self.skips = Outcome(), tuple[float, ...](), 0
        settings = self.recipe.settings.monitoring
        self.monitor = Monitor(settings) if settings else None
        self.eval_versions = {}
        self.partially_updated = False
        self.awaits_step = False
        """Whether a backward pass has updated the weights, and `step` has yet to end that step."""

    def device_for(self, device: torch.device) -> torch.device:
        """Where the kernels step a parameter that is on `device`."""
        return torch.device("cpu") if self.on_host else device

    def note_skip(
        self, groups: Sequence[Group], state: State, norm: Any, culprit: str | None
    ) -> None:
        """Record a step that has changed nothing."""
        self.outcome = Outcome(norm, skipped=True, culprit=culprit)
        if self.monitor:
            self.monitor.note_skip(groups, state, culprit)

    def note_overflow(
        self, groups: Sequence[Group], state: State, gradient_of: Callable[[Tensor], Any]
    ) -> None:
        """Record a step that a GradScaler wants skipped."""
        culprit = last_overflow(groups, Roster.of(groups, self.listed), gradient_of)
        self.note_skip(groups, state, None, culprit)

    def wait_for_pages(self) -> None:
        """Wait until the devices have written paged state back, so that the host may use it."""
        for device in list(self._in_flight):
            self._in_flight[device].synchronize()
            del self._in_flight[device]

    def note_pages_in_flight(self, device: torch.device) -> None:
        """Say that the device's queue ends in copies of paged state to the host."""
        if transfers.has_streams(device):
            stream = transfers.streams_of(device).current_stream(device)
            self._in_flight[device] = stream.record_event()

    def require_between_steps(self) -> None:
        """Refuse what cannot be done between an updating backward pass and its `step`."""
        if self.awaits_step:
            raise StepError("with gradients: release, backward began a step; call step() first")

    def require_whole(self) -> None:
        """Refuse to go on from a step that has not ended, or failed midway."""
        self.require_between_steps()
        if self.partially_updated:
            raise StepError(
                "an earlier step or load failed midway, so some parameters are ahead of others; "
                "load a checkpoint of both model and optimizer, or call reset_state()"
            )

    def configs(self, groups: Sequence[Group]) -> list[GroupConfig]:
        """The groups' algorithms and options, checked."""
        self._configs = read_configs(
            groups, self._configs, mixture=self.is_mixture, on_host=self.on_host
        )
        return self._configs

    def configs_at_hand(self, groups: Sequence[Group]) -> list[GroupConfig]:
        """The configs that were read last, for options that need not be the latest."""
        return self._configs if len(self._configs) == len(groups) else self.configs(groups)

    def check_types(self, groups: Sequence[Group], state: State) -> None:
        """Refuse state that another algorithm made."""
        names = [config.algorithm.name for config in self.configs(groups)]
        for at, position, param in members(groups):
            if (
                isinstance(step := state.get(param, {}).get("step"), Tensor)
                and (maker := self.made_by.get(step, names[at])) != names[at]
            ):
                raise ConfigError.at(
                    ("param_groups", at, "type"),
                    f"is {names[at]!r}, but the state of {label(groups, at, position)} belongs to "
                    f"{maker!r}; change it back, or call reset_state() to start afresh",
                )

    def notes(self) -> list[str]:
        """What `explain()` says below its table."""
        return []

    def share_with(self, process_group: Any, others: Iterable[Tensor]) -> None:
        """Leave `others` to the other ranks of a partition."""
        self.partition, self.others = process_group, {id(param): param for param in others}

    def set_experts(self, process_group: Any, params: Iterable[Tensor]) -> None:
        """Say that the other ranks of a group have other parameters in place of these."""
        self.expert_group, self.experts = process_group, {id(param): param for param in params}

    @abstractmethod
    def step(
        self, groups: Sequence[Group], state: State, closure: Closure | None, amp: Sequence[Any]
    ) -> Any:
        """Take a whole step, and return what `closure` does. `amp` is what GradScaler has set."""

    @abstractmethod
    def allocate(self, groups: Sequence[Group], state: State) -> None:
        """Give state, at step 0, to the trainable parameters that have none."""
