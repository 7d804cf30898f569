"""The batches of a step, kept for as long as every tensor stays what and where it was."""

from collections.abc import Callable, Collection, Sequence
from itertools import accumulate, chain, pairwise
from operator import attrgetter
from typing import Any, NamedTuple

from torch import Tensor

from downslope.backends.fingerprints import UNUSABLE, Contents, fingerprints, identical, pack
from downslope.backends.launch import Column
from downslope.distributed.sharding import Sharding, is_dtensor, is_flat, local
from downslope.engine.batch import Batch, make_batches, paging_devices
from downslope.engine.binding import Binding, checked_layout
from downslope.engine.groups import Group, GroupConfig, members
from downslope.state.conform import EXACT_COUNT

State = dict[Tensor, dict[str, Any]]
_grad_of: Callable[[Tensor], Tensor] = attrgetter("grad")


class Work(NamedTuple):
    """A batch, with what is new at each step."""

    batch: Batch
    grads: Column
    scalars: dict[str, float]


class _Known(NamedTuple):
    """A binding, with the fingerprints of its watched tensors and its gradient's digest."""

    binding: Binding
    config: GroupConfig
    watched: list[Tensor]
    prints: list[list[int]]
    grad_type: type


def _same_layout(binding: Binding, before: GroupConfig, now: GroupConfig) -> bool:
    if now is before or now.same_but_for_rate(before):
        return True
    param = binding.param
    return now.algorithm is before.algorithm and binding.layout == checked_layout(
        now, param, binding.name
    )


def _prints(watched: Sequence[Sequence[Tensor]], grads: Sequence[Tensor]) -> list[list[list[int]]]:
    """Per parameter: the fingerprints of its tensors, then whether and how its gradient lies."""
    rows = fingerprints(pack(list(chain.from_iterable(watched)))).tolist()
    ends = pairwise([0, *accumulate(map(len, watched))])
    return [
        [*rows[start:end], [address != UNUSABLE, digest]]
        for (start, end), (address, digest) in zip(
            ends, fingerprints(pack(grads)).tolist(), strict=True
        )
    ]


class Plan:
    """The parameters that have a gradient, bound and batched.

    A stale address is memory corruption, so `work` compares every object and every fingerprint
    with what the plan was made from, at every step.
    """

    def __init__(
        self,
        groups: Sequence[Group],
        configs: Sequence[GroupConfig],
        state: State,
        old: "Plan | None",
        others: Collection[Tensor] = (),
    ) -> None:
        """`others` are the parameters that other ranks step."""
        active = [it for it in members(groups) if it[2].grad is not None and it[2] not in others]
        kept = old.still_valid(configs, state) if old else {}
        bindings = []
        for at, position, param in active:
            binding = kept.get((at, id(param)))
            if binding is None:
                binding = Binding(configs, groups, (at, position), state.get(param, {}), param.grad)
            bindings.append(binding)
        self.batches = make_batches(bindings, configs)
        self.bindings = [binding for batch in self.batches for binding in batch.bindings]
        self.params = [binding.param for binding in self.bindings]
        self.meshes = list(dict.fromkeys(b.sharding.mesh for b in self.batches if b.sharding))
        self.has_flat = any(map(is_flat, self.params))
        self.paging_devices = paging_devices(self.batches)
        self._slices = list(pairwise([0, *accumulate(len(b.bindings) for b in self.batches)]))
        self._configs = configs
        self._remember(groups, state)

    def _remember(self, groups: Sequence[Group], state: State) -> None:
        reusable = [binding for binding in self.bindings if binding.reusable]
        watched = [binding.watched() for binding in reusable]
        grads = [local(binding.param.grad) for binding in reusable]
        self._known = [
            _Known(binding, self._configs[binding.group], tensors, prints, type(grad))
            for binding, tensors, prints, grad in zip(
                reusable, watched, _prints(watched, grads), grads, strict=True
            )
            if binding.sharding is None
        ]
        self._whole = len(reusable) == len(self.bindings) and all(
            isinstance(entry, dict) for entry in (state, *state.values())
        )
        if not self._whole:
            return
        self._lists = [list(group["params"]) for group in groups]
        self._listed = list(chain.from_iterable(self._lists))
        self._grad_types = [type(param.grad) for param in self._listed]
        place = {id(param): at for at, param in enumerate(self._listed)}
        places = [place[id(param)] for param in self.params]
        self._places = None if places == list(range(len(self._listed))) else places
        self._state = state
        sharded = [binding for binding in reusable if binding.sharding]
        self._wrappers = [x for b in sharded for x in (b.param, *b.state.values()) if is_dtensor(x)]
        self._parts = list(map(local, self._wrappers))
        self._contents = Contents([state, *(state[param] for param in self.params)])
        self._watched = pack(list(chain.from_iterable(watched)))
        self._watched_prints = fingerprints(self._watched).tobytes()
        self._digests = fingerprints(pack(grads))[:, 1].tobytes()
        self._samples = {(b.group, b.param.shape, b.param.dtype): b for b in reusable}.values()

    def still_valid(
        self, configs: Sequence[GroupConfig], state: State
    ) -> dict[tuple[int, int], Binding]:
        """The bindings that a new plan can take over, by group and parameter."""
        candidates = [
            known
            for known in self._known
            if type(known.binding.param.grad) is known.grad_type
            and known.binding.group < len(configs)
            and known.binding.holds(state.get(known.binding.param, {}))
            and _same_layout(known.binding, known.config, configs[known.binding.group])
        ]
        grads = [_grad_of(known.binding.param) for known in candidates]
        prints = _prints([known.watched for known in candidates], grads)
        return {
            (known.binding.group, id(known.binding.param)): known.binding
            for known, now in zip(candidates, prints, strict=True)
            if now == known.prints and _in_range(known.binding.state["step"].item())
        }

    def without_leftovers(self) -> "Plan":
        """The plan, less the copies and the new state that only its first step needed."""
        if not self._whole:
            self.batches, self.bindings, self.params = [], [], []
        return self

    def first_work(self) -> list[Work]:
        """The work of the step that the plan was made for."""
        grads = [
            local(b.param.grad) if b.staged_grad is None else b.staged_grad for b in self.bindings
        ]
        work = self._work(Column.of(grads), self._configs)
        assert work is not None
        return work

    def work(
        self, groups: Sequence[Group], configs: Sequence[GroupConfig], state: State
    ) -> list[Work] | None:
        """The work of a later step, or None if anything has changed."""
        if not (
            self._whole
            and state is self._state
            and self._contents.unchanged()
            and fingerprints(self._watched).tobytes() == self._watched_prints
            and len(groups) == len(self._lists)
            and all(map(identical, [group["params"] for group in groups], self._lists))
        ):
            return None
        if not identical(configs, self._configs):
            old = self._configs
            changed = {at for at, now in enumerate(configs) if not now.same_but_for_rate(old[at])}
            if any(configs[at].algorithm is not old[at].algorithm for at in changed):
                return None
            samples = [b for b in self._samples if b.group in changed]
            if not all(_same_layout(b, old[b.group], configs[b.group]) for b in samples):
                return None
            self._configs = configs
        listed = list(map(_grad_of, self._listed))
        if list(map(type, listed)) != self._grad_types:
            return None
        tensors = listed if self._places is None else list(map(listed.__getitem__, self._places))
        if self.meshes:
            if not identical(list(map(local, self._wrappers)), self._parts):
                return None
            pairs = zip(tensors, self.bindings, strict=True)
            if any(Sharding.of(grad) != binding.sharding for grad, binding in pairs):
                return None
            tensors = list(map(local, tensors))
            if any(type(grad) is not Tensor for grad in tensors):
                return None
        prints = fingerprints(pack(tensors))
        addresses = prints[:, 0]
        if prints[:, 1].tobytes() != self._digests or UNUSABLE in addresses.tolist():
            return None
        work = self._work(Column(tensors, addresses), configs)
        return work if work is None or all(_in_range(w.scalars["step"]) for w in work) else None

    def _work(self, grads: Column, configs: Sequence[GroupConfig]) -> list[Work] | None:
        work = []
        for batch, (start, end) in zip(self.batches, self._slices, strict=True):
            scalars = batch.scalars(("step", *configs[batch.group].algorithm.scalars))
            if scalars is None:
                return None
            column = Column(grads.tensors[start:end], grads.addresses[start:end])
            work.append(Work(batch, column, scalars))
        return work


def _in_range(step: float) -> bool:
    """Whether a count needs no new binding, as one does at 0 and where float32 ends."""
    return step > 0 and step != EXACT_COUNT and step % 1 == 0
