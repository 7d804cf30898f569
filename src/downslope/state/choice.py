"""Which codec stores the weights and each slot, and which one wrote a slot that is stored."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import replace
from functools import lru_cache
from typing import Any, NamedTuple

import torch

from downslope.algorithms.base import Slot
from downslope.state.codecs.base import Codec, Plain, Shape, rows_and_columns
from downslope.state.codecs.half import Half, Kahan, Master, Stochastic
from downslope.state.codecs.nibbles import PositiveNibbles, RatioNibbles, SignedNibbles
from downslope.state.codecs.quantized import MaximumQuantizer, PositiveQuantizer, SignedQuantizer

QUANTIZERS: dict[int, dict[str, Codec]] = {
    4: {
        "signed": SignedNibbles(),
        "ratio": RatioNibbles(),
        "positive": PositiveNibbles(),
    },
    8: {
        "signed": SignedQuantizer(),
        "maximum": MaximumQuantizer(),
        "positive": PositiveQuantizer(),
    },
}
"""By `state_bits`, then by what a slot holds. A slot with no entry takes the next wider one."""
NARROWEST_QUANTIZED_ROW = 32
"""Below this, the scales of each row would eat most of what quantizing saves."""

_ROUNDINGS: dict[str, type[Half]] = {
    "stochastic": Stochastic,
    "kahan": Kahan,
    "master": Master,
    "nearest": Half,
}
WEIGHT_STATE_KEYS = frozenset(
    key for kind in _ROUNDINGS.values() for key in kind(torch.bfloat16).keys("p")[1:]
)
"""What any rounding of the weights may keep in the state."""


class Precision(NamedTuple):
    """The options that choose among codecs."""

    state_bits: int
    min_quantized_size: int
    rounding: str | None

    def weight_codec(self, dtype: torch.dtype) -> Codec:
        """The codec for real weights of this dtype."""
        if dtype.itemsize > 2:
            return Plain(dtype)
        default = "stochastic" if dtype == torch.bfloat16 else "master"
        return _ROUNDINGS[self.rounding or default](dtype)

    def slot_codecs(
        self, slots: Mapping[str, Slot], shape: Shape, dtype: torch.dtype, *, cuts_rows: bool
    ) -> dict[str, Codec]:
        """The codec for each slot of such weights. Shards that cut rows would cut blocks too."""
        codecs = {key: self._codec(slot, shape, dtype, cuts_rows) for key, slot in slots.items()}
        for key, codec in codecs.items():
            if codec.relative_to and codecs.get(codec.relative_to) != PositiveNibbles():
                codecs[key] = self._codec(replace(slots[key], min_bits=8), shape, dtype, cuts_rows)
        return codecs

    def _codec(self, slot: Slot, shape: Shape, dtype: torch.dtype, cuts_rows: bool) -> Codec:
        full = Plain(torch.promote_types(dtype, torch.float32))
        bits = slot.bits or max(self.state_bits, slot.min_bits)
        if slot.shape:  # Shards always take whole rows of a projection.
            shape, cuts_rows = slot.shape, False
        if bits > 16 or math.prod(shape) < max(1, self.min_quantized_size):
            return full
        if slot.bits:  # float16 is finer, and reaches as far as float16 weights do.
            is_finer = slot.holds == "weights" and dtype == torch.float16
            return Stochastic(dtype if is_finer else torch.bfloat16, slot.holds == "positive")
        if slot.holds == "weights":
            # Its difference from the weights is what counts, so it needs their precision.
            weight = self.weight_codec(dtype)
            is_half = isinstance(weight, Half) and not isinstance(weight, Master | Kahan)
            return Stochastic(dtype) if is_half else full
        is_matrix = len(shape) > 1 and slot.every == 1 and not cuts_rows
        if is_matrix and rows_and_columns(shape)[1] >= NARROWEST_QUANTIZED_ROW:
            for codec in _quantizers_for(slot, bits):
                if codec.fits(shape):
                    return codec
        return Stochastic(torch.bfloat16, positive=slot.holds == "positive")


def _quantizers_for(slot: Slot, least_bits: int = 0) -> Iterator[Codec]:
    kind = "maximum" if slot.maximum and slot.holds == "positive" else slot.holds
    for bits, codecs in sorted(QUANTIZERS.items()):
        if bits < least_bits:
            continue
        if slot.second_moment and "ratio" in codecs:
            yield RatioNibbles(slot.second_moment)
        elif kind in codecs:
            yield codecs[kind]


def _quantizers() -> Iterator[Codec]:
    return (codec for codecs in QUANTIZERS.values() for codec in codecs.values())


@lru_cache(256)
def stored_keys(key: str) -> frozenset[str]:
    """Every key that a slot may have in a state, whatever its width."""
    return frozenset([key, *(name for codec in _quantizers() for name in codec.keys(key))])


def stored_quantizer(state: Mapping[str, Any], key: str, slot: Slot) -> Codec | None:
    """The quantizer of which `state` has tensors for this slot, even if they are damaged."""
    present = {
        codec: [name in state for name in codec.keys(key)] for codec in _quantizers_for(slot)
    }
    return max((it for it in present if any(present[it])), key=present.__getitem__, default=None)


def quantized_slots(state: Mapping[Any, Any]) -> dict[str, Codec]:
    """The quantized slots among tensors or their specs, for when the algorithm is not at hand."""
    slots = {}
    for codec in _quantizers():
        codes = codec.buffers("")[0]
        for name, value in state.items():
            if str(name).endswith(codes.key) and getattr(value, "dtype", None) == codes.dtype:
                slots[name.removesuffix(codes.key)] = codec
    return slots
