"""Ludwig's base rate: `auto`, the scaling by workers, and LoRA+."""

import math
import os
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch

from downslope.algorithms.options import NonNegative
from downslope.compat.builder import RecipeBuilder
from downslope.compat.ludwig.trainer import Trainer
from downslope.errors import Path
from downslope.validation import Block

_UNSTRUCTURED = ("text", "image", "sequence", "timeseries")
_FROZEN = """
    albert auto_transformer bert camembert deberta distilbert electra gpt gpt2 longformer modernbert
    roberta t5 xlmroberta xlnet
"""
_TRAINABLE = """
    alexnet caformer clip convformer convnext convnextv2 densenet dinov2 efficientnet googlenet
    hubert inceptionv3 maxvit mnasnet mobilenetv2 mobilenetv3 poolformer regnet resnet resnext
    shufflenet_v2 siglip squeezenet swin_transformer timm vgg vit wav2vec2 whisper wide_resnet
"""
_PRETRAINED = dict.fromkeys(_FROZEN.split(), False) | dict.fromkeys(_TRAINABLE.split(), True)
"""The encoders that are pretrained by default, and whether they are then trainable."""


class _Encoder(Block):
    type: str | None = None
    use_pretrained: bool = True
    trainable: bool | None = None


class _Adapter(Block):
    loraplus_lr_ratio: NonNegative | None = None


class _Misplaced(Block):
    lr: NonNegative | None = None


def _lookup(data: Any, *keys: Any) -> Any:
    """A value deep inside a section that is not ours to check, or None."""
    for key in keys:
        data = data.get(key) if isinstance(data, Mapping) else None
    return data


def count_workers(file: Mapping[str, Any], builder: RecipeBuilder) -> int:
    """The number of processes in this run. torchrun states it before there is a process group."""
    if torch.distributed.is_available() and torch.distributed.is_initialized():
        workers = torch.distributed.get_world_size()
    else:
        stated = os.environ.get("WORLD_SIZE", "")
        workers = max(1, int(stated)) if stated.isdecimal() else 1
    path = ("backend", "trainer", "num_workers")
    if _lookup(file, *path) not in (None, workers):
        message = f"is not used: the rate and accumulation follow this run's world size, {workers}"
        builder.note(path, message)
    return workers


def _encoder(
    feature: Mapping[str, Any], shared: Any, path: Path, builder: RecipeBuilder
) -> _Encoder:
    """A feature's encoder over its type's defaults. Older files have its keys in the feature."""
    own = feature.get("encoder")
    if not isinstance(own, Mapping):
        own = {key: feature[key] for key in feature if key != "type"}
        own |= {"type": own["encoder"]} if "encoder" in own else {}
    if not isinstance(shared, Mapping):
        shared = {"type": shared}
    if own.get("type", shared.get("type")) != shared.get("type"):
        shared = {}
    return builder.read(_Encoder, {**shared, **own}, (*path, "encoder"))


def _automatic(file: Mapping[str, Any], builder: RecipeBuilder) -> tuple[float, str]:
    """The rate for a file's inputs, and the reason for it."""
    features = file.get("input_features")
    if not isinstance(features, list | tuple):
        return 1e-3, "there are no input_features to go by"
    unstructured = pretrained = trainable = False
    for at, given in enumerate(features):
        feature = builder.mapping(given, ("input_features", at))
        shared = _lookup(file, "defaults", str(feature.get("type")), "encoder")
        encoder = _encoder(feature, shared, ("input_features", at), builder)
        unstructured |= feature.get("type") in _UNSTRUCTURED
        if encoder.type in _PRETRAINED:
            pretrained |= encoder.use_pretrained or encoder.type == "auto_transformer"
            default = _PRETRAINED[encoder.type]
            trainable |= default if encoder.trainable is None else encoder.trainable
    if not unstructured:
        return 1e-3, "no input is text, an image, a sequence or a time series"
    if not pretrained:
        return 1e-4, "no encoder is pretrained"
    if trainable:
        return 1e-5, "a pretrained encoder is trainable"
    return 2e-5, "the pretrained encoders are frozen"


class BaseRate(NamedTuple):
    """All that goes into the rate, apart from the optimizer block."""

    run: Trainer
    file: Mapping[str, Any]
    workers: int
    path: Path

    @property
    def is_stated(self) -> bool:
        """Whether the trainer has a `learning_rate`."""
        return "learning_rate" in self.run.model_fields_set

    def rate(self, block: Mapping[str, Any], builder: RecipeBuilder) -> tuple[float, Path]:
        """The rate and its origin. The optimizer block's `lr` serves where there is no other."""
        lr, origin = self.run.learning_rate, (*self.path, "learning_rate")
        inner = (*self.path, "optimizer")
        if (misplaced := builder.read(_Misplaced, block, inner).lr) is not None:
            if self.is_stated:
                builder.note((*inner, "lr"), "is not used: as in Ludwig, learning_rate wins")
            else:
                lr, origin = misplaced, (*inner, "lr")
                builder.note(
                    origin, "is used as learning_rate. Ludwig ignores it, and runs at 0.001"
                )
        if lr == "auto":
            lr, reason = _automatic(self.file, builder)
            builder.note(origin, f"auto is {lr:g}, as {reason}")
        scales = {"linear": self.workers, "sqrt": math.sqrt(self.workers), "constant": 1}
        if (scale := scales[self.run.learning_rate_scaling]) != 1:
            message = f"multiplies the rate by {scale:g}, for {self.workers} workers"
            builder.note((*self.path, "learning_rate_scaling"), message)
        return lr * scale, origin

    def lora_ratio(self, builder: RecipeBuilder) -> float | None:
        """How many times the rate the B matrices of a LoRA adapter get."""
        adapter = self.file.get("adapter")
        block = adapter if isinstance(adapter, Mapping) else {}
        return builder.read(_Adapter, block, ("adapter",)).loraplus_lr_ratio
