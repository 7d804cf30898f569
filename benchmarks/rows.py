"""Each comparison of the speed benchmark: our recipe, the peer, and the ratio that we aim for."""

from collections.abc import Callable
from dataclasses import dataclass, field

import lion_pytorch
import prodigyopt
import torch


@dataclass
class Row:
    name: str
    recipe: dict
    peer_name: str
    peers: list[Callable]
    """Each takes parameters and gives an object with `step`. The fastest counts."""
    targets: dict[str, float]
    passes: list[str]
    """What a step must read and write, as `Limit` takes it. Empty where maths is the limit."""
    widths: dict[str, int] = field(default_factory=dict)
    dtype: torch.dtype = torch.float32


def fused_adamw(params):
    return torch.optim.AdamW(params, fused=True)


class ClippedAdamW:
    def __init__(self, params):
        self._params, self._optimizer = params, fused_adamw(params)

    def step(self):
        torch.nn.utils.clip_grad_norm_(self._params, 1.0)
        self._optimizer.step()


def targets(gpt, lora):
    return {"gpt": gpt, "lora": lora}


ROWS = [
    Row("adamw", {"type": "adamw"}, "torch fused", [fused_adamw], targets(1.15, 3), ["gPMV"]),
    Row(
        "adamw_clip",
        {"type": "adamw", "clip": {"global_norm": 1.0}},
        "clip_grad_norm_ + fused",
        [ClippedAdamW],
        targets(1.7, 4),
        ["g", "gPMV"],
    ),
    Row("lion", {"type": "lion"}, "lion-pytorch", [lion_pytorch.Lion], targets(2.5, 4), ["gPM"]),
    Row(
        "prodigy",
        {"type": "prodigy"},
        "prodigyopt",
        [prodigyopt.Prodigy],
        targets(4, 6),
        ["gpzS", "gPMV"],
    ),
]
