"""ModelScope's `optimizer` block: a torch class with its arguments, accumulation and clipping."""

from collections.abc import Mapping
from typing import Annotated, Any

from pydantic import Field

from downslope.algorithms.options import Positive, PositiveCount
from downslope.compat.builder import RecipeBuilder
from downslope.compat.modelscope.hooks import Hook
from downslope.compat.names import TORCH_FLAGS
from downslope.errors import Path, squeezed
from downslope.validation import Block

_HOOK = Hook(
    "optimizer",
    keys=("cumulative_iters", "grad_clip"),
    adding=("TorchAMPOptimizerHook", "ApexAMPOptimizerHook"),
    replacing=("OptimizerHook",),
)
_UNSUPPORTED = {
    "asgd": "ASGD is not offered; use SGD, or torch.optim",
    "rprop": "Rprop is not offered; use RMSprop, or torch.optim",
    "sparseadam": "SparseAdam is not offered; use Adam or Adagrad, or torch.optim",
    "adafactor": "torch's Adafactor differs from downslope's; for ours, use a native recipe",
}


class _Accumulation(Block):
    cumulative_iters: PositiveCount = 1


class _Clip(Block):
    max_norm: Positive
    norm_type: Annotated[float, Field(ge=1, allow_inf_nan=True)] = 2.0
    error_if_nonfinite: bool = False


def _put_clip(data: Any, path: Path, builder: RecipeBuilder) -> None:
    clip = builder.read_block(_Clip, data, path)
    if "max_norm" in clip.model_fields_set:
        order = {} if clip.norm_type == 2 else {"norm_type": clip.norm_type}
        builder.put("clip", {"global_norm": clip.max_norm, **order}, path)
    if clip.error_if_nonfinite:
        builder.put("nonfinite", "raise", (*path, "error_if_nonfinite"))


def read(section: Mapping[str, Any], train: Path, builder: RecipeBuilder) -> int:
    """Put the optimizer and its options into the recipe. Returns the micro-batches per step."""
    data, path = section.get("optimizer"), (*train, "optimizer")
    block = builder.typed_mapping(data, path)
    if data is None:
        builder.problems.add(
            path, "is missing; expected a mapping with a torch.optim class as type"
        )
    options = _HOOK.options(section, block.pop("options", None), train, builder)
    if options.hook in _HOOK.adding:
        builder.note(
            (*train, "optimizer_hook"), "asks for mixed precision, which is up to your loop"
        )
    name = squeezed(str(block.get("type")))
    if name in _UNSUPPORTED:
        builder.problems.add((*path, "type"), _UNSUPPORTED[name])
    elif name == "muon":
        block.setdefault("fallback", None)  # torch's takes every matrix, and refuses the rest.
    for flag in TORCH_FLAGS:
        if block.pop(flag, None):
            builder.note((*path, flag), "is not used: it picks one of torch's implementations")
    if name not in _UNSUPPORTED and (block or isinstance(data, Mapping)):
        builder.put("optimizer", block, path)
    if (clip := options.values.get("grad_clip")) is not None:
        _put_clip(clip, options.origins["grad_clip"], builder)
    if (k := options.read(_Accumulation, builder).cumulative_iters) > 1:
        builder.put("accumulation_steps", k, options.origins["cumulative_iters"])
    return k
