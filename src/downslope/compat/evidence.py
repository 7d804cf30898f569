"""What the keys of a file say of the tool that it is for."""

import re
from collections.abc import Collection, Iterator, Mapping
from itertools import chain
from typing import Any

from downslope.compat.builder import RecipeBuilder
from downslope.errors import Path, did_you_mean

_RATE = re.compile(r"(^|_)(lrs?|learning_?rates?)$")
_BEARS = re.compile(
    r"(^|_)(lrs?|learning_?rates?|warm_?up|optim|optimi[sz]ers?|scheduler|weight_decay|wd|adamw?"
    r"|betas|momentum|grad_norm|(grad|gradient)_clip(ping)?|clip_(grad|norm))(_|$)"
)
_UNREAD = {
    "DeepSpeed": """zero_optimization train_micro_batch_size_per_gpu steps_per_print
        wall_clock_breakdown optimizer.params scheduler.params""",
    "kohya": """optimizer_type network_module unet_lr text_encoder_lr use_8bit_adam
        enable_bucket max_bucket_reso learning_rate_te *.optimizer_type *.network_module
        *.enable_bucket datasets.subsets datasets.*.subsets""",
    "ms-swift": "train_type tuner_type sft_type",
    "LLaMA-Factory v1": "optim_config dist_config peft_config",
    "Accelerate": "compute_environment distributed_type",
    "torchtune": "optimizer._component_",
    "Hydra": "optimizer._target_",
    "Lightning CLI": "optimizer.class_path seed_everything",
}
"""Formats that we know and do not read, each with keys that are particular to it."""


def _words(key: object) -> str:
    return re.sub(r"(?<=[a-z])(?=[A-Z])|[-. ]", "_", str(key)).lower()


def bears_on_the_optimizer(key: object) -> bool:
    """Whether a key's name speaks of the optimizer, its schedule or its clipping."""
    return bool(_BEARS.search(_words(key)))


def rates(data: Any, path: Path = ()) -> Iterator[Path]:
    """Where learning rates are stated, at any depth of mappings."""
    for key, value in data.items() if isinstance(data, Mapping) else ():
        if isinstance(value, Mapping) and not _RATE.search(_words(key)):
            yield from rates(value, (*path, str(key)))
        elif value is not None and _RATE.search(_words(key)):
            yield (*path, str(key))


def stray_key(data: Mapping[str, Any], known: Collection[str]) -> Path | None:
    """Outside the known keys, a rate at any depth, or a key that bears on the optimizer."""
    rest = {key: data[key] for key in data if key not in known and data[key] is not None}
    return next(chain(rates(rest), ((str(k),) for k in rest if bears_on_the_optimizer(k))), None)


def report_strays(
    block: Mapping[str, Any],
    known: Collection[str],
    path: Path,
    builder: RecipeBuilder,
    *,
    has_rate: bool,
) -> list[str]:
    """Report and return the keys that seem to bear on the optimizer, and that the tool ignores.

    A rate is a mistake, unless the tool `has_rate` from its proper key.
    """
    strays = [k for k in block if k not in known and block[k] and bears_on_the_optimizer(k)]
    for key in strays:
        hint = did_you_mean(key, known, 0.7)
        if not has_rate and any(rates({key: block[key]})):
            message = "would be ignored, and the default rate used; move it to the tool's own key"
            builder.problems.add((*path, str(key)), message + hint)
        else:
            builder.warn((*path, str(key)), f"is not used{hint}")
    return strays


def _find(data: Any, keys: list[str]) -> Path | None:
    if not keys:
        return ()
    for block in data if isinstance(data, list) else [data]:
        for key in block if isinstance(block, Mapping) else ():
            if keys[0] in (key, "*") and (rest := _find(block[key], keys[1:])) is not None:
                return (str(key), *rest)
    return None


def unread_format(data: Mapping[str, Any]) -> tuple[str, Path] | None:
    """A format that we do not read, if the file has a key of it; and that key."""
    for tool, marks in _UNREAD.items():
        for mark in marks.split():
            if found := _find(data, mark.split(".")):
                return tool, found
    return None
