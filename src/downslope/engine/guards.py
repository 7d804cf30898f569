"""Turns parameters into batches, and makes sure that nothing in them is out of date.

Kernels write through raw addresses, and torch can move a tensor's memory at any time. So every
step takes the tensors from the groups and the state afresh, and compares their fingerprints with
the bindings. Only a parameter that differs is checked in full and bound again.
"""

from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from itertools import chain, repeat
from operator import itemgetter
from typing import Any

import numpy as np
import torch
from torch import Tensor

from downslope.backends.fingerprints import DIGEST, VALUE, Inspector, Rows
from downslope.distributed.sharding import Sharding, local
from downslope.distributed.state import Placed, first_index
from downslope.engine.batch import Batch
from downslope.engine.binding import Binding, Form, Kind, Requirements, conform
from downslope.engine.gradients import SparseRows, is_in_order_of, local_gradient, usable_gradient
from downslope.engine.groups import Group, GroupConfig, Place, State, label
from downslope.engine.overlaps import sharing_memory
from downslope.engine.plan import Bucket, make_buckets
from downslope.errors import StepError
from downslope.state.conform import EXACT_COUNT

_NO_ENTRY: dict[str, Any] = {}
_NO_GRAD = None, None, False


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
        self.ids = list(map(id, params))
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

    def gradient(self, index: int, place: Place) -> tuple[Tensor | SparseRows, torch.dtype, bool]:
        """A checked gradient, its dtype, and whether kernels can read it where it lies."""
        assert self.grads is not None
        weight, given = local(self.params[index]), self.grads[index]
        if index not in self._usable:
            config, name = self.configs[place[0]], label(self.groups, *place)
            self._usable[index] = usable_gradient(weight, given, config, name)
        grad = self._usable[index]
        is_given: bool = grad is given
        return grad, given.dtype.to_real(), is_given and is_in_order_of(weight, self.grads[index])


def _is_counting(count: float, kind: Kind) -> bool:
    """A count needs a new binding at 0, when weights are copied, and where float32 ends."""
    return count > 0 and not count % 1 and (count < EXACT_COUNT or kind.count_dtype.itemsize == 8)


class Guards:
    """One optimizer's bindings, and the buckets of the last subset that it stepped."""

    def __init__(self, inspector: Inspector) -> None:
        self.inspector = inspector
        self._places: Mapping[int, Place] = {}
        self._bindings: dict[int, Binding] = {}
        self._kinds: dict[Kind, Form] = {}
        self._forms: dict[tuple[Any, ...], Form] = {}
        self._plan: tuple[object, list[Bucket]] = None, []

    def set_places(self, places: Mapping[int, Place]) -> None:
        """Take each parameter's place by its `id`, and forget those that have left."""
        self._places, self._plan = places, (None, [])
        self._bindings = {key: self._bindings[key] for key in places if key in self._bindings}
        if len(self._forms) > 2 * len(places) + 64:
            self._bindings, self._kinds, self._forms = {}, {}, {}

    def batches(self, subset: Subset, before_binding: Callable[[], None]) -> list[Batch]:
        """The subset's batches, which depend on nothing that earlier steps have left here."""
        key = subset.ids, [config.kernel_key for config in subset.configs]
        (planned, kept), self._plan = self._plan, (None, [])
        buckets, stale = (kept, set()) if key == planned else self._bucket(subset)
        batches = self._check(buckets, subset, stale)
        while stale:
            before_binding()
            with torch.inference_mode(False), torch.no_grad():
                for index in sorted(stale):
                    self._bind(subset, index)
            buckets, stale = self._bucket(subset)
            batches = self._check(buckets, subset, stale)
        if buckets is not kept and (sharing := sharing_memory(batches, subset.groups)):
            buckets, _ = self._bucket(subset, sharing)
            batches = self._check(buckets, subset, stale)
        self._plan = key, buckets
        return batches

    def _bucket(
        self, subset: Subset, sharing: Collection[int] = ()
    ) -> tuple[list[Bucket], set[int]]:
        """The buckets of the parameters that have a binding, and the indices of the others."""
        indices = dict(zip(subset.ids, range(len(subset.ids)), strict=True))  # Each comes once.
        if not indices.keys() <= self._places.keys():
            raise StepError("a parameter is not one that this optimizer steps; add it to a group")
        places = dict(zip(indices.values(), map(self._places.__getitem__, indices), strict=True))
        known = self._bindings
        bindings = {index: known[key] for key, index in indices.items() if key in known}
        unbound = places.keys() - bindings.keys() if len(bindings) < len(places) else set()
        return make_buckets(places, bindings, subset.configs, sharing), unbound

    def _read(self, objects: list[Any]) -> Rows:
        with torch._C.DisableTorchFunction():
            return self.inspector.read(objects)

    def _check(self, buckets: Iterable[Bucket], subset: Subset, stale: set[int]) -> list[Batch]:
        """The batches, if nothing has to be added to `stale`."""
        batches = []
        for bucket in buckets:
            batch, members = self._gather(bucket, subset)
            if batch is not None:
                members += self._changed(batch, subset)
                batches.append(batch)
            stale.update([bucket.indices[at] for at in members])
        return batches

    def _gather(self, bucket: Bucket, subset: Subset) -> tuple[Batch | None, list[int]]:
        """The bucket's tensors as they are now, and the members that it no longer describes."""
        lists: list[Any] = [subset.params, subset.entries, subset.grads or ()]
        if len(bucket.indices) < len(subset.params):
            lists = [it and list(map(it.__getitem__, bucket.indices)) for it in lists]
        params, entries, grads = lists
        if list(chain.from_iterable(entries)) != bucket.entry_keys:
            pairs = enumerate(zip(entries, bucket.bindings, strict=True))
            return None, [at for at, (entry, it) in pairs if tuple(entry) != it.entry_keys]
        members: list[int] = []
        for use in bucket.uses:
            config, form = subset.configs[use[0]], use[1]
            if form in config.checked or Requirements.of(config, form.shape) == form.requirements:
                config.checked.add(form)
            else:
                uses = enumerate(zip(bucket.groups, bucket.forms, strict=True))
                members += [at for at, its in uses if its == use]
        objects = list(params)
        for key in bucket.kind.keys:
            objects += map(itemgetter(key), entries)
        if sharding := bucket.kind.sharding:
            shards = enumerate(zip(params, bucket.forms, strict=True))
            members += [
                at for at, (p, f) in shards if (Sharding.of(p), p.shape) != (sharding, f.shape)
            ]
            objects = list(map(local, objects))
        objects += grads
        return Batch(bucket, objects, self._read(objects)), members

    def _changed(self, batch: Batch, subset: Subset) -> list[int]:
        """The members whose tensors differ from their bindings."""
        bucket, kind, members = batch.bucket, batch.kind, []
        written = batch.fingerprints[: 1 + len(kind.keys), :, :VALUE]
        if written.tobytes() != bucket.fingerprints:
            known = enumerate(bucket.bindings)
            members += [at for at, it in known if written[:, at].tobytes() != it.fingerprints]
        if not all(_is_counting(count, kind) for count in set(batch.counts)):
            counts = enumerate(zip(batch.counts, bucket.indices, strict=True))
            members += [
                at
                for at, (n, index) in counts
                if not (_is_counting(n, kind) or index in subset.fresh)
            ]
        for at, index in enumerate(bucket.indices) if subset.fresh else ():
            if index in subset.fresh:
                batch.new[at] = frozenset(subset.fresh[index].new)
        if members or kind.grad_dtype is None:
            return members
        digests = batch.fingerprints[-1, :, DIGEST]
        if digests.tobytes() != bucket.grad_digests.tobytes():
            for at in np.flatnonzero(digests != bucket.grad_digests).tolist():
                grad, dtype, is_direct = subset.gradient(bucket.indices[at], bucket.places[at])
                batch.odd_gradients[at] = grad
                if dtype != kind.grad_dtype or (is_direct and not kind.is_staged):
                    members.append(at)
        return members

    def _bind(self, subset: Subset, index: int) -> None:
        param, place = subset.params[index], self._places[subset.ids[index]]
        config = subset.configs[place[0]]
        layout, placed = conform(
            config, subset.groups, place, subset.entries[index], stepping=bool(subset.grads)
        )
        grad, grad_dtype, is_direct = subset.gradient(index, place) if subset.grads else _NO_GRAD
        kind = Kind.of(config, param, layout, placed, grad_dtype)
        rows = self._read([local(param), *map(placed.parts.__getitem__, kind.keys), grad])
        if not rows[: len(rows) - (not is_direct), DIGEST].all():
            name = label(subset.groups, *place)
            raise StepError(f"a tensor of {name} has no memory of its own; use plain tensors")

        shape = tuple(param.shape)
        needs, key = Requirements.of(config, shape), (kind, shape, param.dtype)
        if key not in self._forms or self._forms[key].requirements != needs:
            first = self._kinds.setdefault(kind, Form(kind, layout, shape, needs))
            self._forms[key] = Form(first.kind, layout, shape, needs, first.compiled)
        self._bindings[subset.ids[index]] = Binding(
            self._forms[key],
            tuple(placed.state),
            rows[:-1, :VALUE].tobytes(),
            int(rows[-1, DIGEST]) if is_direct and not kind.is_staged else -1,
            first_index(param, layout.whole_shape),
        )
        if index in subset.fresh:
            placed.new |= subset.fresh[index].new
        subset.fresh[index], subset.entries[index], subset.places[index] = (
            placed,
            placed.state,
            place,
        )
