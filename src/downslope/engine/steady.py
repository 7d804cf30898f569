"""Keeps the batches of a step for the next ones, for as long as only numbers change.

Most steps of a run have the tensors of the step before. Then there is nothing to sort or bind,
and one native call for each batch finds its gradients and state and compares their fingerprints.
"""

from collections.abc import Callable, Sequence
from itertools import repeat
from operator import attrgetter, is_, itemgetter
from typing import Any

from torch import Tensor

from downslope.backends.native_fingerprints import NativeInspector, Rereader
from downslope.config.groups import State, identity, ids_in
from downslope.engine.batch import Batch

_grad_of = attrgetter("grad")


def _positions(packed: bytes) -> dict[int, int]:
    return {key: at for at, key in enumerate(ids_in(packed))}


def _picker(indices: list[int]) -> Callable[[list[Any]], Sequence[Any]]:
    run = range(indices[0], indices[0] + len(indices))
    return itemgetter(*([slice(run.start, run.stop)] if indices == list(run) else indices))


class SteadyBatches:
    """They hold tensors only from `find` to `release`."""

    def __init__(
        self,
        batches: Sequence[Batch],
        listed: list[Tensor],
        state: State,
        inspector: NativeInspector,
    ) -> None:
        """`batches` have just been checked, and have all `listed` parameters with a gradient."""
        self._identities = identity(listed), identity(state)
        in_list, in_state = map(_positions, self._identities)
        self.batches, self._parts = [], []
        idle = dict(in_list)
        for batch in batches:
            kind, keys = batch.kind, ids_in(identity(batch.columns["p"].tensors))
            reader = Rereader(inspector, batch.fingerprints, kind.keys, kind.device.type == "cpu")
            self.batches.append(Batch(batch.bucket, reader.lists, reader.rows))
            params_of = _picker(list(map(idle.pop, keys)))
            self._parts.append((reader, params_of, _picker([in_state[key] for key in keys])))
        self._idle = _picker(list(idle.values())) if idle else None
        self.params: list[Tensor] = []

    def find(self, listed: list[Tensor], state: State) -> bool:
        """Whether the same parameters have gradients, and all tensors are as they were."""
        if (identity(listed), identity(state)) != self._identities:
            return False
        if self._idle and not all(map(is_, map(_grad_of, self._idle(listed)), repeat(None))):
            return False
        entries = list(state.values())
        for batch, (reader, params_of, entries_of) in zip(self.batches, self._parts, strict=True):
            if not reader.matches(params := params_of(listed), entries_of(entries)):
                return False
            batch.read_counts()
            if batch.not_counting():
                return False
            self.params += params
        return True

    def release(self) -> None:
        """Let go of the tensors."""
        self.params = []
        for reader, _, _ in self._parts:
            reader.release()
