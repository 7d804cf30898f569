"""How much memory an optimizer's state takes, or will take."""

from collections import Counter
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any

from torch import Tensor

from downslope.distributed.sharding import local
from downslope.engine.binding import checked_layout
from downslope.engine.groups import Group, GroupConfig, label, members
from downslope.engine.plan import State
from downslope.state.choice import quantized_slots
from downslope.state.layout import Spec
from downslope.tables import table


class Memory(dict[str, int]):
    """Bytes of state by slot. A quantized slot's scales count with its codes."""

    def __init__(self, sizes: Mapping[str, int], *, predicted: bool) -> None:
        super().__init__(sizes)
        self.predicted = predicted
        """True before the first step, when these are the bytes that it will allocate."""

    @property
    def total_bytes(self) -> int:
        """The bytes of all slots."""
        return sum(self.values())

    def __str__(self) -> str:
        rows = [
            *self.items(),
            ("total, predicted" if self.predicted else "total", self.total_bytes),
        ]
        width = len(f"{self.total_bytes:,}")
        return table((slot, f"{size:>{width},} bytes") for slot, size in rows)


def _nbytes(value: Any) -> int:
    if isinstance(value, Spec):
        return value.nbytes
    if isinstance(value, list):
        return sum(map(_nbytes, value))
    return local(value).nbytes if isinstance(value, Tensor) and not value.is_sparse else 0


def _predicted(
    groups: Sequence[Group], configs: Sequence[GroupConfig], others: Collection[Tensor]
) -> Iterator[Mapping[str, Spec]]:
    for at, position, param in members(groups):
        if configs[at].algorithm.wraps:
            history = (groups[at]["history_size"], *param.shape)
            yield dict.fromkeys(["d", "prev_flat_grad"], Spec(param.shape, param.dtype))
            yield dict.fromkeys(["old_dirs", "old_stps"], Spec(history, param.dtype))
        elif param.requires_grad and param not in others:
            yield checked_layout(configs[at], param, label(groups, at, position)).tensors


def memory(
    groups: Sequence[Group],
    configs: Sequence[GroupConfig],
    state: State,
    others: Collection[Tensor],
) -> Memory:
    """What the state holds; or, if it is empty, what a step of all trainable weights needs."""
    entries = [entry for entry in state.values() if entry]
    sizes = Counter[str]()
    for entry in entries or _predicted(groups, configs, others):
        quantized = quantized_slots(entry).items()
        slots = {key: slot for slot, codec in quantized for key in codec.keys(slot)}
        for key, value in entry.items():
            sizes[slots.get(key, key)] += _nbytes(value)
    return Memory(sizes, predicted=not entries)
