"""The engine of every algorithm that is written as rules."""

import os
from collections.abc import Collection, Iterable, Sequence
from itertools import compress, repeat
from operator import attrgetter, is_not, itemgetter
from typing import Any

import torch
from torch import Tensor
from torch._compile import _disable_dynamo

from downslope.backends import transfers
from downslope.backends.fingerprints import Inspector
from downslope.backends.native_fingerprints import fastest_inspector
from downslope.config.groups import (
    Group,
    GroupConfig,
    Place,
    State,
    entries_in,
    identity,
    members,
    params_in,
)
from downslope.distributed.sharding import local
from downslope.engine.agreement import Agreement
from downslope.engine.base import Closure, Engine
from downslope.engine.clipping import Clipper
from downslope.engine.guards import Guards
from downslope.engine.kernels import Compiler
from downslope.engine.step import Prepared, Step, commit_state
from downslope.entries import conform
from downslope.errors import StepError
from downslope.interrupts import Uninterrupted
from downslope.state.tensors import check_dense
from downslope.validation import plain

_grad_of, _algorithm_of = attrgetter("grad"), attrgetter("algorithm")
_params_of = itemgetter("params")


def read_amp(amp: Sequence[Any]) -> float | None:
    """The loss scale that GradScaler leaves to the step, or None if it wants the step skipped."""
    loss_scale, found_inf = amp if amp[1] is None else transfers.fetch(amp)
    if found_inf:
        return None
    return 1.0 if loss_scale is None else float(loss_scale)


def _only_asks_for_state(groups: Sequence[Group], state: State) -> bool:
    """Whether this is torch.distributed.checkpoint's call to make a fresh optimizer allocate.

    All three signs are needed, since a real warmup also starts at a rate of 0. One rank's share
    can show them by chance, so the ranks must agree.
    """
    for group in groups:
        if not (isinstance(rate := plain(group.get("lr")), int | float) and rate == 0):
            return False
    grads = (local(param.grad) for _, _, param in members(groups) if param.grad is not None)
    return not (entries_in(state) or any(check_dense(grad) or grad.any() for grad in grads))


def _finish(step: Step, prepared: Prepared | None) -> None:
    with Uninterrupted():
        step.write(prepared)
        step.end()


class KernelEngine(Engine):
    """A step is `begin`, then `apply` for any subsets of the parameters, then `end`."""

    _guards: Guards | None = None
    _compiler: Compiler
    _listing: tuple[Any, ...] = ()
    _process = 0

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {
            "_guards": None,
            "_compiler": None,
            "_listing": (),
            "_process": 0,
        }

    @property
    def inspector(self) -> Inspector:
        """What takes the fingerprints. With the torch back end, nothing is compiled for that."""
        if self.backends.choice == "torch":
            return Inspector("backend='torch' compiles nothing")
        return fastest_inspector()

    def share_with(self, process_group: Any, others: Iterable[Tensor]) -> None:
        super().share_with(process_group, others)
        self._listing = ()

    def set_experts(self, process_group: Any, params: Iterable[Tensor]) -> None:
        super().set_experts(process_group, params)
        self._guards = None

    def guards(
        self, groups: Sequence[Group], configs: Sequence[GroupConfig], state: State
    ) -> Guards:
        """The guards, told of any change in which group has which parameters."""
        if self._guards is None or self._process != os.getpid():  # A fork shares paged files.
            self._guards = Guards(self.inspector, self.host_weights, self.experts)
            self._listing, self._process = (), os.getpid()
            self._compiler = Compiler(self.backends)
        sizes = list(map(len, map(_params_of, groups)))
        listing = identity(params_in(groups)), sizes, list(map(_algorithm_of, configs))
        if listing != self._listing:
            self.check_types(groups, state)
            places = {id(param): (at, position) for at, position, param in members(groups)}
            self.others = {key: param for key, param in self.others.items() if key in places}
            self._guards.set_places({k: x for k, x in places.items() if k not in self.others})
            self._listing = listing
        return self._guards

    def begin(
        self,
        groups: Sequence[Group],
        state: State,
        loss_scale: float = 1.0,
        *,
        skips: bool = False,
        agreement: Agreement | None = None,
    ) -> Step:
        """Read the groups, and work out their next rates and state. Nothing is changed yet.

        With `skips`, a gradient that is not finite skips the step, whatever the recipe says.
        Without the `agreement` that `agree` gives, the ranks compare each part as it comes.
        """
        self.require_whole()
        if torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing():
            raise StepError("a CUDA graph would freeze the rate and step count; step outside it")
        if not all(group.get("train_mode", True) for group in groups):
            raise StepError("the parameters hold evaluation weights; call train() before step()")
        next_rates = self.scheduler.before_step(groups)
        configs = self.configs(groups)
        guards = self.guards(groups, configs, state)
        if agreement is None and (agreement := Agreement.of(self, groups, state)):
            agreement.begin_early(skips=skips)
        clipper = Clipper(
            self.recipe,
            configs,
            self.backends,
            loss_scale,
            skips=skips,
            measures=self.reports_norm,
            agreement=agreement,
        )
        return Step(
            self, guards, self._compiler, groups, configs, state, next_rates, clipper, agreement
        )

    def step(
        self, groups: Sequence[Group], state: State, closure: Closure | None, amp: Sequence[Any]
    ) -> Any:
        loss = None
        if closure is not None:
            with torch.enable_grad():
                loss = closure()
        if (loss_scale := read_amp(amp)) is None:
            self.note_overflow(groups, state, _grad_of)
        else:
            self.step_all(groups, state, loss_scale)
        return loss

    @_disable_dynamo
    def step_all(
        self,
        groups: Sequence[Group],
        state: State,
        loss_scale: float,
        agreement: Agreement | None = None,
    ) -> None:
        """A whole step of the parameters that have a gradient."""
        listed = params = params_in(groups)
        with torch.no_grad():
            if agreement is None and self._took_steady_step(groups, state, loss_scale, listed):
                return
            if self.others:
                params = [param for param in params if id(param) not in self.others]
            grads = list(map(_grad_of, params))
            if not all(has_grad := list(map(is_not, grads, repeat(None)))):
                params, grads = list(compress(params, has_grad)), list(compress(grads, has_grad))
            agreement = agreement or self.agree(groups, state, params)
            if not self.allocates_only(groups, state, agreement):
                step = self.begin(groups, state, loss_scale, agreement=agreement)
                _finish(step, step.prepare(params, grads, among=None if self.others else listed))

    def _took_steady_step(
        self, groups: Sequence[Group], state: State, loss_scale: float, listed: list[Tensor]
    ) -> bool:
        """Step with the batches that were kept, if they still serve. Otherwise nothing changes."""
        if (guards := self._guards) is None or (steady := guards.steady) is None:
            return False
        guards.steady = None  # No other thread may fill them meanwhile.
        try:
            if Agreement.of(self, groups, state) or not steady.find(listed, state):
                return False
            step = self.begin(groups, state, loss_scale)
            if guards is not self._guards or not guards.still_suit(steady.batches, self._configs):
                return False
            _finish(step, step.prepare_batches(steady.batches, steady.params))
        finally:
            steady.release()
        guards.steady = steady
        return True

    def allocates_only(
        self, groups: Sequence[Group], state: State, agreement: Agreement | None
    ) -> bool:
        """If the step is only meant to allocate the state, do that and return True."""
        asks = not agreement.facts.is_real if agreement else _only_asks_for_state(groups, state)
        if asks:
            self.require_whole()
            self.allocate(groups, state, having_grads=True)
        return asks

    def agree(
        self,
        groups: Sequence[Group],
        state: State,
        params: Sequence[Tensor],
        apart: Collection[Tensor] = (),
    ) -> Agreement | None:
        """Check with the other ranks, if there are any, that these are all that have gradients.

        `apart` are those whose gradients are not in `.grad`, and will come in later parts.
        """
        if agreement := Agreement.of(self, groups, state):
            self.require_whole()
            is_real = bool(apart) or not _only_asks_for_state(groups, state)
            agreement.check(params, is_real=is_real, apart=apart)
        return agreement

    def allocate(
        self, groups: Sequence[Group], state: State, *, having_grads: bool = False
    ) -> None:
        configs = self.configs(groups)
        new = [
            (param, configs[at], self._new_entry(configs, groups, (at, position)))
            for at, position, param in members(groups)
            if (param.grad is not None if having_grads else param.requires_grad)
            and not (
                state.get(param) or id(param) in self.others or torch.nn.parameter.is_lazy(param)
            )
        ]
        commit_state(self, state, new)

    def _new_entry(
        self, configs: Sequence[GroupConfig], groups: Sequence[Group], place: Place
    ) -> Any:
        placed = conform(configs[place[0]], groups, place, {})[1]
        # A distributed checkpoint from evaluation mode loads only the keys that are there.
        if configs[place[0]].stateful and not groups[place[0]].get("train_mode", True):
            placed.set_weights_aside()
        return placed.state

    def notes(self) -> list[str]:
        reason = self.inspector.slow_because
        note = f"The checks before each step run in Python, which is slow: {reason}."
        return [note] * bool(reason) + ([self.monitor.note()] if self.monitor else [])
