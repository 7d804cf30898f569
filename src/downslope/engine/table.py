"""What is known of each parameter, as a table from which any subset can be picked at once."""

from collections import defaultdict
from collections.abc import Mapping, Sequence, Set
from itertools import chain, repeat
from operator import attrgetter, is_

import numpy as np
from numpy.typing import NDArray

from downslope.backends.fingerprints import ADDRESS, BYTES, VALUE, Rows
from downslope.config.groups import GroupConfig, Place
from downslope.engine.binding import Form
from downslope.errors import StepError

KIND, GROUP, GRAD_DIGEST, FIRST_INDEX, IS_STAGED = range(5)
SIZES, WHOLE_SIZES = slice(5, 9), slice(9, 13)
UNBOUND = -1
_moved_of = attrgetter("moved")


def _only_others_moved(
    configs: Sequence[GroupConfig], known: Sequence[GroupConfig], deciding: Set[str]
) -> bool:
    """Whether the configs differ from those known in no deciding option, as under a schedule."""
    moved = list(map(_moved_of, configs))
    is_lineage = len(configs) == len(known) and all(map(is_, moved, map(_moved_of, known)))
    return is_lineage and all(map(deciding.isdisjoint, moved))


class BindingTable:
    """A row for each parameter, valid for as long as its tensors keep their fingerprints.

    It holds no tensor, so whatever leaves the optimizer is freed.
    """

    def __init__(self, places: Mapping[int, Place], old: "BindingTable | None" = None) -> None:
        """`places` goes by each parameter's `id`. What `old` knows of those is kept."""
        self.places = list(places.values())
        ids = np.array(list(places), np.uintp)
        self._order = ids.argsort()
        self._sorted_ids = np.append(ids[self._order], ~np.uintp(0))
        self.numbers = np.full((len(ids), WHOLE_SIZES.stop), UNBOUND, np.int64)
        """The number of its kind; its group; the digest of a gradient that kernels can read where
        it lies; where its shard starts; whether kernels need a copy of it; and its sizes."""
        self.fingerprints: Rows = np.zeros(
            (len(old.fingerprints) if old else 1, len(ids), VALUE), np.int64
        )
        """Of the weight and of each tensor of the state, without their values."""
        self.forms = np.full(len(ids), None, object)
        self.entry_keys = np.full(len(ids), None, object)
        if old is not None:
            theirs, known = old._find(ids)
            theirs = old._order[theirs[known]]
            self.fingerprints[:, known] = old.fingerprints[:, theirs]
            for name in ("numbers", "forms", "entry_keys"):
                getattr(self, name)[known] = getattr(old, name)[theirs]
        self.numbers[:, GROUP] = [group for group, _ in self.places]
        self._forms_of = defaultdict[int, set[Form]](set)
        for (group, _), form in zip(self.places, self.forms, strict=True):
            self._forms_of[group].update([form] if form else ())
        self._deciding_options: set[str] = old._deciding_options if old else set()
        self._configs: Sequence[GroupConfig] = ()
        self._may_overlap: bool | None = None

    def _find(self, ids: NDArray[np.uintp]) -> tuple[NDArray[np.intp], NDArray[np.bool_]]:
        found = self._sorted_ids.searchsorted(ids)
        return found, self._sorted_ids[found] == ids

    def rows_of(self, identity: bytes) -> tuple[NDArray[np.intp], NDArray[np.intp]]:
        """These parameters' rows in order and each once, and where each was in the list."""
        found, known = self._find(np.frombuffer(identity, np.uintp))
        if not known.all():
            raise StepError("a parameter is not one that this optimizer steps; add it to a group")
        rows = self._order[found]
        if (rows[1:] > rows[:-1]).all():
            return rows, np.arange(len(rows))
        return np.unique(rows, return_index=True)

    def bind(self, row: int, form: Form, keys: tuple[str, ...], prints: Rows, *facts: int) -> None:
        """Fill a parameter's row. `facts` are its columns from `GRAD_DIGEST` to `IS_STAGED`."""
        if (missing := len(prints) - len(self.fingerprints)) > 0:
            self.fingerprints = np.pad(self.fingerprints, ((0, missing), (0, 0), (0, 0)))
        self.fingerprints[:, row] = 0
        self.fingerprints[: len(prints), row] = prints[:, :VALUE]
        layouts, group = (form.layout, form.layout.of_whole or form.layout), self.places[row][0]
        sizes = (size for it in layouts for size in (*it.size, *(1, 1, *it.shape)[-2:]))
        self.numbers[row] = form.kind_number, group, *facts, *sizes
        self.forms[row], self.entry_keys[row], self._may_overlap = form, keys, None
        self._forms_of[group].add(form)
        self._deciding_options |= form.deciding_options

    def follow(self, configs: Sequence[GroupConfig]) -> bool:
        """Unbind the parameters whose groups now want other state. Returns whether any do."""
        known = self._configs
        if configs == known or _only_others_moved(configs, known, self._deciding_options):
            self._configs = configs
            return False
        unsuited = [
            (group, form)
            for group, (config, old) in enumerate(
                zip(configs, chain(known, repeat(None)), strict=False)
            )
            if config is not old
            for form in self._forms_of[group]
            if not form.suits(config)
        ]
        for group, form in unsuited:
            self.numbers[(self.forms == form) & (self.numbers[:, GROUP] == group), KIND] = UNBOUND
            self._forms_of[group].remove(form)
        self._configs = configs
        return bool(unsuited)

    def may_overlap(self) -> bool:
        """Whether any tensors share memory, if all devices are taken for one address space."""
        if self._may_overlap is None:
            rows = self.fingerprints.reshape(-1, VALUE)
            starts, ends = np.sort(rows[:, ADDRESS]), np.sort(rows[:, ADDRESS] + rows[:, BYTES])
            self._may_overlap = bool((starts[1:] < ends[:-1]).any())
        return self._may_overlap
