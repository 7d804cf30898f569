"""Step 1: the Triton kernels beside the torch back end, and the demo's training."""

from dataclasses import replace
from functools import partial

import torch

import downslope as ds
from benchmarks.workloads import make_params
from examples import demo

PARALLEL = True

_CLIPPED = {"clip": {"global_norm": 1.0}, "min_quantized_size": 64}
_MASKS = {"cautious": True, "cautious_decay": True, "update_clip": 0.5}
COMPARISONS = {
    "adamw": ({"type": "adamw"}, torch.float32, 1e-4),
    "adamw_bf16": ({"type": "adamw", "state_bits": 16}, torch.bfloat16, 0.03),
    "adamw_8bit": ({"type": "adamw_8bit"} | _CLIPPED, torch.float32, 0.03),
    "adamw_4bit": ({"type": "adamw_4bit"} | _CLIPPED, torch.bfloat16, 0.03),
    "adamw_masks": ({"type": "adamw"} | _MASKS, torch.float32, 1e-4),
    "adamw_ema": ({"type": "adamw", "ema": {"decay": 0.9, "paged": True}}, torch.float32, 1e-4),
    "sgd_schedule_free": ({"type": "sgd", "lr": 0.1, "schedule_free": True}, torch.float32, 1e-4),
    "muon": ({"type": "muon"}, torch.float32, 0.03),
    "normuon": ({"type": "normuon", "ns_coefficients": "polar_express"}, torch.float32, 0.03),
    "kl_shampoo": ({"type": "kl_shampoo"}, torch.float32, 0.03),
    "came": ({"type": "came"}, torch.float32, 1e-4),
    "galore_8bit": ({"type": "galore_8bit", "rank": 32} | _CLIPPED, torch.float32, 0.03),
    "apollo": ({"type": "apollo", "rank": 32}, torch.float32, 1e-4),
    "prodigy": ({"type": "prodigy", "d0": 1e-3} | _CLIPPED, torch.float32, 1e-4),
    "prodigy_schedule_free": ({"type": "prodigy_schedule_free", "d0": 1e-3}, torch.float32, 0.03),
}
"""A recipe, the weights' dtype, and how far apart two runs may end, over the distance moved.

Narrow storage and bfloat16 products get the contract's 0.03, since a last bit can flip a rounding.
"""


def flattened(tensors):
    return torch.cat([tensor.detach().flatten().cpu().double() for tensor in tensors])


def distance(ours, theirs, start):
    """How far apart two runs are, over how far the second has moved. NaN if it has not."""
    return ((ours - theirs).norm() / (theirs - start).norm()).item()


def backends(optimizer):
    return sorted({row.backend for row in optimizer.explain().rows})


def trained(recipe, params, steps):
    """The evaluation weights after some steps, on gradients that are the same on any device."""
    optimizer, generator = ds.build(params, recipe), torch.Generator().manual_seed(1)
    means = [torch.randn(param.shape, generator=generator) for param in params]
    for _ in range(steps):
        for param, mean in zip(params, means, strict=True):
            param.grad = (mean + torch.randn(param.shape, generator=generator)).to(param)
        optimizer.step()
    optimizer.eval()
    assert backends(optimizer) == [recipe["backend"]]
    return flattened(params)


def compare(setup, recipe, dtype, tolerance):
    shapes = [(4, 40), (7,)] if setup.dry else [(1024, 1024), (333, 2047), (8, 768), (70_001,), ()]
    make, steps = partial(make_params, shapes, dtype, setup.device), 3 if setup.dry else 20
    runs = [trained(recipe | {"backend": name}, make(), steps) for name in ("triton", "torch")]
    apart = distance(*runs, flattened(make()))
    setup.note({"distance": apart, "tolerance": tolerance, "same_bits": runs[0].equal(runs[1])})
    assert apart < tolerance


def _mostly_frozen(make_model):
    model = make_model().requires_grad_(False)
    model.norm.requires_grad_()
    return model


def train_the_demo(setup):
    """On a GPU the recipe is the demo's as it stands, so `auto` must choose Triton."""
    task, recipe, steps = demo.task_on(setup.device), ds.Recipe.load(demo.RECIPE).to_dict(), 600
    if setup.dry:
        task = replace(task, model=partial(_mostly_frozen, task.model), held_out=task.held_out[:1])
        recipe, steps = recipe | {"backend": "triton"}, 2
    ours, theirs = (demo.run(task, each, steps) for each in (recipe, recipe | {"backend": "torch"}))
    setup.note(ours._asdict() | {"loss_on_the_torch_back_end": theirs.loss})
    assert (ours.backend, theirs.backend) == ("triton", "torch")
    assert abs(ours.loss - theirs.loss) < 0.03 * (theirs.first_loss - theirs.loss)


def cases(setup):
    return {
        name: partial(compare, recipe=recipe, dtype=dtype, tolerance=tolerance)
        for name, (recipe, dtype, tolerance) in COMPARISONS.items()
    } | {"demo": train_the_demo}
