"""The program that compute-sanitizer watches: steps on tensors that end inside a vector or block.

python -m benchmarks.gpu.odd_shapes DEVICE RECIPE...
"""

import sys

import torch

from benchmarks.gpu.kernels import COMPARISONS, distance, flattened, trained
from benchmarks.workloads import make_params

_PAGED = COMPARISONS["adamw_8bit"][0] | {"paged": True, "rounding": "kahan"}
RECIPES = COMPARISONS | {
    "muon": ({"type": "muon", "precision": "full"}, torch.float32, 0.03),  # As on any CPU.
    "paged_8bit_kahan": (_PAGED, torch.bfloat16, 0.03),
}
SHAPES = [(3, 35), (), (0, 4), (3, 38), (17,), (1,), (4097,), (33, 257), (5, 513), (7, 3, 5)]
SHAPES += (70_001,), (33, 258), (5, 514)  # 4-bit codes need rows of even length.


def main(device, *names):
    """The reference runs on the CPU, where the sanitizer does not slow it down."""
    shapes = SHAPES[:4] if device == "cpu" else SHAPES
    for name in names:
        recipe, dtype, tolerance = RECIPES[name]
        params = make_params(shapes, dtype, device)
        # One starts at an odd address, and still ends with its allocation.
        shifted = params[0].detach().new_empty(params[0].numel() + 1)[1:]
        params[0].data = shifted.view_as(params[0]).copy_(params[0].detach())
        start = flattened(params)
        ours = trained(recipe | {"backend": "triton"}, params, 2)
        reference = recipe | {"backend": "torch", "paged": False}
        apart = distance(ours, trained(reference, make_params(shapes, dtype), 2), start)
        print(f"{name}: distance {apart:.3g}", flush=True)
        assert apart < tolerance


if __name__ == "__main__":
    main(*sys.argv[1:])
