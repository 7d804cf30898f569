"""Turns parameters into batches, and makes sure that nothing in them is out of date.

Kernels write through raw addresses, and torch can move a tensor's memory at any time. So every
step takes the tensors from the groups and the state afresh, and compares their fingerprints with
the bindings. Only a parameter that differs is checked in full and bound again.
"""

from collections.abc import Callable, Collection, Mapping, Sequence
from itertools import repeat
from operator import attrgetter
from typing import Any

import numpy as np
import torch
from torch import Tensor

from downslope.backends.fingerprints import (
    DIGEST,
    VALUE,
    Inspector,
    Rows,
    state_lists,
)
from downslope.backends.native_fingerprints import NativeInspector
from downslope.config.groups import Group, GroupConfig, Place, State, identity, label
from downslope.distributed.sharding import Sharding, local, local_gradient
from downslope.distributed.state import Placed, first_index
from downslope.engine.batch import Batch
from downslope.engine.binding import Form, Kind
from downslope.engine.gradients import SparseRows, usable_gradient
from downslope.engine.overlaps import sharing_memory
from downslope.engine.plan import Bucket, make_buckets
from downslope.engine.steady import SteadyBatches
from downslope.engine.table import KIND, UNBOUND, BindingTable
from downslope.entries import conform
from downslope.errors import StepError
from downslope.state.tensors import is_dense, is_in_order_of, is_neg_or_conj

_NO_ENTRY: dict[str, Any] = {}
_NO_GRAD = None, None, False
_NO_PLAN: tuple[bytes | None, list[Bucket]] = None, []
_kernel_key_of = attrgetter("kernel_key")


class Subset:
    """Some of an optimizer's parameters, with their state, and gradients unless those are None."""

    def __init__(
        self,
        params: list[Tensor],
        grads: list[Any] | None,
        groups: Sequence[Group],
        configs: Sequence[GroupConfig],
        state: State,
    ) -> None:
        if grads and not {torch.nn.Parameter, Tensor}.issuperset(map(type, params)):
            grads = list(map(local_gradient, params, grads))
        self.params, self.grads, self.groups, self.configs = params, grads, groups, configs
        self.identity = identity(params)
        if len(state) == len(params) and identity(state) == self.identity:
            self.entries = list(state.values())  # Hashing a tensor runs Python code.
        else:
            self.entries = list(map(state.get, params, repeat(_NO_ENTRY)))
        self.fresh: dict[int, Placed] = {}
        """The state that each newly bound parameter is to get, by its index."""
        self.places: dict[int, Place] = {}
        self._usable: dict[int, Tensor | SparseRows] = {}

    def new_entries(self) -> list[tuple[Tensor, GroupConfig, dict[str, Any]]]:
        """Each newly bound parameter, with its group's config and its state."""
        return [
            (self.params[index], self.configs[self.places[index][0]], placed.state)
            for index, placed in self.fresh.items()
        ]

    def gradient(
        self, index: int, place: Place, weight: Tensor
    ) -> tuple[Tensor | SparseRows, torch.dtype, bool]:
        """A checked gradient, its dtype, and whether kernels can read it where it lies."""
        assert self.grads is not None
        given = self.grads[index]
        if index not in self._usable:
            config, name = self.configs[place[0]], label(self.groups, *place)
            self._usable[index] = usable_gradient(weight, given, config, name)
        grad = self._usable[index]
        is_given: bool = grad is given
        return grad, given.dtype.to_real(), is_given and is_in_order_of(weight, self.grads[index])


class Guards:
    """One optimizer's bindings, and the buckets of the last subset that it stepped.

    If there are `copies` of the weights, by each parameter's `id`, kernels get those instead.
    """

    def __init__(
        self,
        inspector: Inspector,
        copies: Mapping[int, Tensor] | None = None,
        experts: Collection[int] = (),
    ) -> None:
        self._copies, self._experts = copies, experts
        self.inspector, self._table = inspector, BindingTable({})
        self._kinds: dict[Kind, int] = {}
        self._forms: dict[tuple[Any, ...], Form] = {}
        self._plan, self._repeats, self._kernel_keys = _NO_PLAN, 0, list[object]()
        self.steady: SteadyBatches | None = None

    @property
    def places(self) -> Sequence[Place]:
        """The place of each row of the table. It is a new list after each `set_places`."""
        return self._table.places

    def _weight(self, param: Tensor) -> Tensor:
        weight: Tensor = local(param) if self._copies is None else self._copies[id(param)]
        return weight

    def set_places(self, places: Mapping[int, Place]) -> None:
        """Take each parameter's place by its `id`, and forget those that have left."""
        if len(self._forms) > 2 * len(places) + 64:
            self._table, self._kinds, self._forms = BindingTable({}), {}, {}
        self._table, self._plan = BindingTable(places, self._table), _NO_PLAN

    def batches(self, subset: Subset, before_binding: Callable[[], None]) -> list[Batch]:
        """The subset's batches, which depend on nothing that earlier steps have left here."""
        self._follow(subset.configs)
        table, (planned, buckets), self._plan = self._table, self._plan, _NO_PLAN
        stale: dict[int, int] = {}
        is_new, self.steady = subset.identity != planned, None
        batches = [] if is_new else self._check(buckets, subset, stale)
        is_repeat = not (is_new or stale or any(batch.odd_gradients for batch in batches))
        self._repeats = self._repeats + 1 if is_repeat else 0
        if is_new or stale:
            rows, indices = table.rows_of(subset.identity)
            unbound = table.numbers[rows, KIND] == UNBOUND
            stale |= zip(rows[unbound].tolist(), indices[unbound].tolist(), strict=True)
            while is_new or stale:
                self._bind_all(subset, stale, before_binding)
                buckets, stale, is_new = (
                    make_buckets(table, rows, indices, subset.configs),
                    {},
                    False,
                )
                batches = self._check(buckets, subset, stale)
            if table.may_overlap() and (sharing := sharing_memory(batches, subset.groups)):
                buckets = make_buckets(table, rows, indices, subset.configs, sharing)
                batches = self._check(buckets, subset, stale)
        self._plan = subset.identity, buckets
        return batches

    def _follow(self, configs: Sequence[GroupConfig]) -> None:
        """Drop the plan if the groups now want other state or other kernels."""
        known, self._kernel_keys = self._kernel_keys, list(map(_kernel_key_of, configs))
        if self._table.follow(configs) or self._kernel_keys != known:
            self._plan = _NO_PLAN

    def keep(self, batches: Sequence[Batch], listed: list[Tensor], state: State) -> None:
        """Make the last batches `steady`, if they repeated those before and need no copies.

        They have all `listed` parameters with a gradient. Some are never found again, such as
        tensor subclasses, so each attempt waits twice as long as the last.
        """
        if self._repeats.bit_count() == 1 and isinstance(self.inspector, NativeInspector):
            is_direct = not any(it.kind.sharding or it.bucket.staged for it in batches)
            if batches and is_direct and self._copies is None:
                self.steady = SteadyBatches(batches, listed, state, self.inspector)

    def still_suit(self, batches: Sequence[Batch], configs: Sequence[GroupConfig]) -> bool:
        """Whether the groups would sort the same tensors into these batches again."""
        self._follow(configs)
        return batches[0].bucket in self._plan[1][:1]

    def _check(self, buckets: list[Bucket], subset: Subset, stale: dict[int, int]) -> list[Batch]:
        """The batches, unless it has to add the rows and indices of parameters to `stale`."""
        batches = []
        for bucket in buckets:
            batch, members = self._gather(bucket, subset)
            if batch is not None:
                members = members or self._changed(batch, subset)
                batches.append(batch)
            for at in members:
                stale[bucket.rows.item(at)] = bucket.indices.item(at)
        return batches

    def _gather(self, bucket: Bucket, subset: Subset) -> tuple[Batch | None, list[int]]:
        """The bucket's tensors as they are now, and the members that it no longer describes."""
        lists: list[Any] = [subset.params, subset.entries, subset.grads]
        if not bucket.is_whole(len(subset.params)):
            lists = [it and list(map(it.__getitem__, bucket.index_list)) for it in lists]
        (params, entries, grads), keys = lists, bucket.kind.keys
        if sharding := bucket.kind.sharding:
            shards = enumerate(zip(params, bucket.forms, strict=True))
            if changed := [
                at for at, (p, it) in shards if (Sharding.of(p), p.shape) != (sharding, it.shape)
            ]:
                return None, changed
        try:
            tensors, prints = self._read(bucket.kind, params, entries, grads)
            has_only_those = sum(map(len, entries)) == len(entries) * len(keys)
        except KeyError:
            has_only_those = False
        if not has_only_those:
            pairs = enumerate(zip(entries, self._table.entry_keys[bucket.rows], strict=True))
            if changed := [at for at, (entry, known) in pairs if tuple(entry) != known]:
                return None, changed
        return Batch(bucket, tensors, prints), []

    def _read(
        self, kind: Kind, params: list[Tensor], entries: list[Any], grads: list[Any] | None
    ) -> tuple[list[list[Any]], Rows]:
        """The weights, each key's tensors and any gradients, with their fingerprints."""
        if kind.sharding or self._copies is not None:
            params = list(map(self._weight, params))
        last, team = [grads] if grads else [], kind.device.type == "cpu"
        if not kind.sharding:
            return self.inspector.read_with_state([params, *last], entries, kind.keys, team)
        state = [list(map(local, each)) for each in state_lists(entries, kind.keys)]
        tensors = [params, *state, *last]
        return tensors, self.inspector.read(tensors, team)

    def _changed(self, batch: Batch, subset: Subset) -> list[int]:
        """The members whose tensors differ from their bindings."""
        bucket, kind, members = batch.bucket, batch.kind, []
        written = batch.fingerprints[: 1 + len(kind.keys), :, :VALUE]
        if written.tobytes() != bucket.fingerprints:
            known = np.frombuffer(bucket.fingerprints, np.int64).reshape(written.shape)
            members += np.flatnonzero((written != known).any((0, 2))).tolist()
        if (stopped := batch.not_counting()) or subset.fresh:
            for at, (count, index) in enumerate(zip(batch.counts, bucket.index_list, strict=True)):
                if index in subset.fresh:
                    batch.new[at] = frozenset(subset.fresh[index].new)
                elif count in stopped:
                    members.append(at)
        if members or kind.grad_dtype is None:
            return members
        digests = batch.fingerprints[-1, :, DIGEST]
        if digests.tobytes() != bucket.grad_digests.tobytes():
            for at in np.flatnonzero(digests != bucket.grad_digests).tolist():
                index, weight = bucket.indices.item(at), batch.columns["p"].tensors[at]
                grad, dtype, is_direct = subset.gradient(index, bucket.place(at), weight)
                batch.odd_gradients[at] = grad
                if dtype != kind.grad_dtype or (is_direct and at not in bucket.staged):
                    members.append(at)
        return members

    def _bind_all(self, subset: Subset, stale: dict[int, int], before: Callable[[], None]) -> None:
        if stale:
            before()
            with torch.inference_mode(False), torch.no_grad():
                for row, index in sorted(stale.items()):
                    self._bind(subset, row, index)

    def _bind(self, subset: Subset, row: int, index: int) -> None:
        param, entry, place = subset.params[index], subset.entries[index], self._table.places[row]
        config, stepping = subset.configs[place[0]], bool(subset.grads)
        layout, placed = conform(config, subset.groups, place, entry, stepping=stepping)
        weight = self._weight(param)
        grad, grad_dtype, is_direct = (
            subset.gradient(index, place, weight) if stepping else _NO_GRAD
        )
        kind = Kind.of(config, param, layout, placed, grad_dtype)
        if id(param) in self._experts:
            kind = kind._replace(is_expert=True)
        (prints,) = self.inspector.read([[weight, *map(placed.parts.get, kind.keys), grad]])
        if not prints[: len(prints) - (not is_direct), DIGEST].all():
            name = label(subset.groups, *place)
            raise StepError(f"a tensor of {name} has no memory of its own; use plain tensors")

        form = self._forms.get(key := (kind, param.shape, param.dtype))
        if form is None or not form.suits(config):
            number = self._kinds.setdefault(kind, len(self._kinds))
            form = self._forms[key] = Form(kind, number, layout, tuple(param.shape), config)
        staged = is_neg_or_conj(weight) or not (
            weight.is_contiguous() if layout.ordered else is_dense(weight)
        )
        digest = prints.item(-1, DIGEST) if is_direct and not staged else -1
        start = first_index(param, layout.whole_shape)
        self._table.bind(row, form, tuple(placed.state), prints[:-1], digest, start, staged)
        if index in subset.fresh:
            placed.new |= subset.fresh[index].new
        subset.fresh[index], subset.entries[index], subset.places[index] = (
            placed,
            placed.state,
            place,
        )
