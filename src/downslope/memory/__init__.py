"""How much memory an optimizer's state takes, and what a whole training step needs."""

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from downslope.config.groups import Group, State, entries_in
from downslope.gradients.base import GradientMode
from downslope.memory.peak import Peak, predict_peak
from downslope.memory.weights import list_weights, nbytes
from downslope.state.choice import quantized_slots
from downslope.tables import table


class Memory(dict[str, int]):
    """Bytes of state by slot. A quantized slot's scales count with its codes.

    The other figures are predictions for this process, when all trainable weights are in use.
    """

    def __init__(
        self, sizes: Mapping[str, int], *, predicted: bool, peak: Peak | None = None
    ) -> None:
        super().__init__(sizes)
        peak = peak or Peak(total=self.total_bytes)
        self.predicted = predicted
        """True before the first step, when these are the bytes that it will allocate."""
        self.weight_bytes = peak.weights
        """Of all parameters, trainable or frozen."""
        self.gradient_bytes = peak.gradients
        """The most that gradients take at one time."""
        self.scratch_bytes = peak.scratch
        """The most that the temporaries of a step take."""
        self.paged_bytes = peak.paged
        """The part of the state that is paged, and so is not in `peak_bytes`."""
        self.peak_bytes = peak.total
        """The most that weights, state, gradients and scratch take together."""
        self.host_bytes = peak.host
        """What `gradients: offload` keeps on the host beside a device, and so not in `peak_bytes`:
        the state, the scratch, and a copy of each trainable weight and its gradient."""
        self.notes = peak.notes
        """What could not be predicted."""

    @property
    def total_bytes(self) -> int:
        """The bytes of all slots."""
        return sum(self.values())

    def __str__(self) -> str:
        rows = [
            *self.items(),
            ("total, predicted" if self.predicted else "total", self.total_bytes),
            *[("of which paged", self.paged_bytes)] * bool(self.paged_bytes),
            ("weights", self.weight_bytes),
            ("gradients", self.gradient_bytes),
            ("scratch", self.scratch_bytes),
            ("peak, without activations", self.peak_bytes),
            *[("on the host, with the state", self.host_bytes)] * bool(self.host_bytes),
        ]
        width = len(f"{max(size for _, size in rows):,}")
        text = table((name, f"{size:>{width},} bytes") for name, size in rows)
        return "\n".join([text, *self.notes])


def _by_slot(entries: Sequence[Mapping[str, Any]]) -> Counter[str]:
    sizes = Counter[str]()
    for entry in entries:
        quantized = quantized_slots(entry).items()
        slots = {key: slot for slot, codec in quantized for key in codec.keys(slot)}
        for key, value in entry.items():
            sizes[slots.get(key, key)] += nbytes(value)
    return sizes


def memory(
    mode: GradientMode,
    groups: Sequence[Group],
    state: State,
    is_tied: Callable[[Tensor], bool],
    device: torch.device | None,
    accumulating: bool,
) -> Memory:
    """What the state holds; or, if it is empty, what a step of all trainable weights needs.

    With `device`, the peak is for parameters that lie there. With `accumulating`, it is for steps
    of several micro-batches.
    """
    entries = entries_in(state)
    weights = list_weights(mode.engine, groups, state, is_tied, device)
    sizes = _by_slot(entries or [weight.state for weight in weights])
    return Memory(sizes, predicted=not entries, peak=predict_peak(mode, weights, accumulating))
