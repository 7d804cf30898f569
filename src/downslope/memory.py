"""How much memory an optimizer's state takes, or will take."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from torch import Tensor

from downslope.config.groups import Group, State, label, members
from downslope.distributed.sharding import local
from downslope.engine.base import Engine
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


def _predicted(engine: Engine, groups: Sequence[Group]) -> Iterator[Mapping[str, Spec]]:
    configs = engine.configs(groups)
    for at, position, param in members(groups):
        if param.requires_grad and id(param) not in engine.others:
            yield engine.entries.specs(configs[at], param, label(groups, at, position))


def memory(engine: Engine, groups: Sequence[Group], state: State) -> Memory:
    """What the state holds; or, if it is empty, what a step of all trainable weights needs."""
    entries = [entry for entry in state.values() if entry]
    sizes = Counter[str]()
    for entry in entries or _predicted(engine, groups):
        quantized = quantized_slots(entry).items()
        slots = {key: slot for slot, codec in quantized for key in codec.keys(slot)}
        for key, value in entry.items():
            sizes[slots.get(key, key)] += _nbytes(value)
    return Memory(sizes, predicted=not entries)
