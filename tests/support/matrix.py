"""Every algorithm in every storage form, and a subset that has each algorithm and form once."""

import itertools
from typing import NamedTuple

import torch

import downslope as ds
from downslope.algorithms.registry import ALGORITHMS
from downslope.backends.selection import Backends
from downslope.testing.storage import ROUNDINGS
from downslope.testing.variants import fullest

from support.helpers import KERNEL_TYPES, make_params, train

WEIGHTS = [
    (torch.float32, None),
    (torch.float64, None),
    *itertools.product([torch.bfloat16, torch.float16], ROUNDINGS),
]
BITS = [8, 32, 16, 4]
CLIPS = [{"global_norm": 9.0}, {"value": 0.5}, {}, {"global_norm": 2.0, "norm_type": "inf"}]


class Case(NamedTuple):
    name: str
    bits: int
    dtype: torch.dtype
    rounding: str | None

    def __str__(self):
        return "-".join(str(part).removeprefix("torch.") for part in self if part)

    @property
    def recipe(self):
        """The clippings take turns, as they know nothing of algorithms or storage."""
        turn = KERNEL_TYPES.index(self.name) + BITS.index(self.bits) + WEIGHTS.index(self[2:])
        storage = {"state_bits": self.bits, "rounding": self.rounding, "min_quantized_size": 100}
        stages = dict(ALGORITHMS[self.name].contract_hints.all_stages)
        return fullest(self.name) | stages | storage | {"clip": CLIPS[turn % len(CLIPS)]}

    def run(self, shapes, backend, **options):
        params = make_params(shapes, self.dtype)
        optimizer = ds.build(params, self.recipe | {"backend": backend} | options)
        train(optimizer, params, 3)
        return optimizer

    def programs(self, **options):
        """All that a GPU would compile for a matrix, the swap of weights included."""
        found, build = {}, Backends.kernel
        Backends.kernel = lambda *args: found.setdefault(args[1], build(*args))
        try:
            optimizer = self.run([(4, 32)], "torch", **options)
            optimizer.eval()
        finally:
            Backends.kernel = build
        return list(found)


class DefaultCase(Case):
    """The kernels that most runs use: no option is set but the storage and a global norm."""

    def __str__(self):
        return f"default-{super().__str__()}"

    @property
    def recipe(self):
        storage = {"state_bits": self.bits, "rounding": self.rounding, "min_quantized_size": 100}
        return {"type": self.name, "clip": {"global_norm": 1.0}} | storage


DEFAULTS = [DefaultCase("adamw", bits, *weights) for bits in BITS for weights in WEIGHTS]
ALL = [Case(name, bits, *weights) for name in KERNEL_TYPES for bits in BITS for weights in WEIGHTS]
COVER = [
    Case(name, BITS[at % len(BITS)], *WEIGHTS[at % len(WEIGHTS)])
    for at, name in enumerate(KERNEL_TYPES)
]
