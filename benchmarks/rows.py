"""The rows of the speed benchmark: our recipe, the peer, and the bytes that a step must move."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import partial
from importlib import import_module
from unittest.mock import patch

import bitsandbytes
import came_pytorch
import lion_pytorch
import optimi
import prodigyopt
import pytorch_optimizer
import schedulefree
import torch
from pytorch_optimizer.optimizer.utils.matrix import zero_power_via_newton_schulz_5
from torch.optim.swa_utils import AveragedModel, get_ema_multi_avg_fn
from transformers.optimization import Adafactor

import downslope as ds
from benchmarks.timing import ClippedAdamW, fused_adamw
from benchmarks.workloads import WORKLOADS


@dataclass
class Row:
    name: str
    recipe: dict
    peer_name: str
    peers: list[Callable]
    """Each takes parameters and gives an object with `step`. The fastest counts."""
    passes: list[str]
    """What a step must read and write, as `Limit` takes it. Empty where maths is the limit."""
    widths: dict[str, int] = field(default_factory=dict)
    dtype: torch.dtype = torch.float32
    workloads: tuple[str, ...] = ("gpt", "lora")
    keeps: Callable = lambda shape: True
    """Which of the workload's shapes take part."""
    period: int = 1
    """Steps in one measurement."""
    compiles: bool = False
    """Whether the peer's first steps compile, however long that takes."""


def schedule_free(params):
    optimizer = schedulefree.AdamWScheduleFree(params)
    optimizer.train()
    return optimizer


def with_averaged_model(params):
    """torch's fused AdamW, with an update of torch's moving average after each step."""
    optimizer, model = fused_adamw(params), torch.nn.ParameterList(params)
    averaged = AveragedModel(model, multi_avg_fn=get_ema_multi_avg_fn(0.9999))
    optimizer.register_step_post_hook(lambda *_: averaged.update_parameters(model))
    return optimizer


def prodigy_plus(params):
    """With one group this is its default, which it would otherwise announce inside the table."""
    return peer("prodigyplus", "ProdigyPlusScheduleFree", split_groups=False)(params)


def peer(module, name, **options):
    """One that is imported when it is needed, as these are slow to import and not always there."""
    return lambda params: getattr(import_module(module), name)(params, **options)


def normuon(params, **options):
    """With products in float32, which it has no option for."""
    optimizer = pytorch_optimizer.NorMuon([{"params": params, "use_muon": True}], **options)
    products = partial(zero_power_via_newton_schulz_5, dtype=torch.float32)
    for module in ("base", "normuon"):
        target = f"pytorch_optimizer.optimizer.muon.{module}.zero_power_via_newton_schulz_5"
        optimizer.step = patch(target, products)(optimizer.step)
    return optimizer


def kl_shampoo(params):
    optimizer = peer("heavyball", "KLShampoo")(params)
    optimizer.step = patch("heavyball.utils.compile_mode", None)(optimizer.step)
    return optimizer


def low_rank_row(name, module, kind, **keys):
    """A refresh comes every 200 steps, and a measurement takes one in."""
    keys = {"rank": 128, "update_proj_gap": 200, "scale": 0.25, "proj_type": "std", **keys}
    make = peer(module, kind, no_deprecation_warning=True)
    peers = [lambda params: make([{"params": params, **keys}])]
    recipe = {"type": name.removesuffix("_mini"), **keys}
    return Row(name, recipe, module, peers, [], workloads=("gpt",), keeps=is_hidden, period=200)


def torch_row(name, passes):
    kind = getattr(torch.optim, name)
    peers = [partial(kind, foreach=foreach) for foreach in (False, True)]
    return Row(name.lower(), {"type": name}, "torch, loop or foreach", peers, passes)


def is_hidden(shape):
    """All matrices but gpt's two embedding tables."""
    return len(shape) == 2 and shape not in WORKLOADS["gpt"][:2]


_APOLLO = "apollo_torch", "APOLLOAdamW"
ROWS = [
    Row("adamw", {"type": "adamw"}, "torch fused", [fused_adamw], ["gPMV"]),
    Row(
        "adamw_clip",
        {"type": "adamw", "clip": {"global_norm": 1.0}},
        "clip_grad_norm_ + fused",
        [ClippedAdamW],
        ["g", "gPMV"],
    ),
    Row(
        "adamw_ema",
        {"type": "adamw", "ema": True},
        "torch fused + AveragedModel",
        [with_averaged_model],
        ["gPMVE"],
        workloads=("gpt",),
    ),
    Row(
        "adamw_bf16",
        {"type": "adamw", "state_bits": 16},
        "optimi, Kahan",
        [partial(optimi.AdamW, lr=1e-3, kahan_sum=True)],
        ["gPMV"],
        dict.fromkeys("gpmv", 2),
        torch.bfloat16,
    ),
    Row(
        "adamw_8bit",
        {"type": "adamw_8bit"},
        "bitsandbytes",
        [bitsandbytes.optim.AdamW8bit],
        ["gPMV"],
        dict.fromkeys("mv", 1),
    ),
    Row(
        "lion_8bit",
        {"type": "lion_8bit"},
        "bitsandbytes",
        [bitsandbytes.optim.Lion8bit],
        ["gPM"],
        {"m": 1},
    ),
    Row(
        "adamw_4bit",
        {"type": "adamw_4bit"},
        "our adamw_8bit",
        [partial(ds.AdamW, state_bits=8)],
        ["gPM"],
        {"m": 1},  # Both moments together.
    ),
    Row(
        "adamw_monitor",
        {"type": "adamw", "monitor": True},
        "our adamw",
        [ds.AdamW],
        ["gPMV"],
    ),
    Row(
        "adamw_cautious_decay",
        {"type": "adamw", "cautious_decay": True},
        "our adamw",
        [ds.AdamW],
        ["gPMV"],
    ),
    Row("lion", {"type": "lion"}, "lion-pytorch", [lion_pytorch.Lion], ["gPM"]),
    Row(
        "prodigy",
        {"type": "prodigy"},
        "prodigyopt",
        [prodigyopt.Prodigy],
        ["gpzS", "gPMV"],
    ),
    Row(
        "prodigy_schedule_free",
        {"type": "prodigy_schedule_free"},
        "prodigyplus",
        [prodigy_plus],
        ["gz", "g", "gPZ"],
    ),
    Row(
        "schedule_free_adamw",
        {"type": "schedule_free_adamw"},
        "schedulefree",
        [schedule_free],
        ["gPZV"],
    ),
    *(torch_row(name, ["gPMV"]) for name in ("NAdam", "RAdam", "Adamax", "Adadelta")),
    torch_row("RMSprop", ["gPV"]),
    Row(
        "ademamix",
        {"type": "ademamix"},
        "bitsandbytes",
        [bitsandbytes.optim.AdEMAMix],
        ["gPMVS"],
    ),
    Row(
        "stable_adamw",
        {"type": "stable_adamw"},
        "optimi",
        [partial(optimi.StableAdamW, lr=1e-3, triton=False, foreach=it) for it in (False, True)],
        ["gv", "gPMV"],
    ),
    Row(
        "adopt",
        {"type": "adopt"},
        "pytorch_optimizer",
        [pytorch_optimizer.ADOPT],
        ["gPMV"],
    ),
    Row(
        "came",
        {"type": "came"},
        "came-pytorch",
        [partial(came_pytorch.CAME, lr=2e-4)],
        ["g", "gM", "mP"],
        workloads=("gpt", "conv"),
    ),
    Row(
        "lamb",
        {"type": "lamb"},
        "pytorch_optimizer",
        [pytorch_optimizer.Lamb],
        ["gpmv", "gPMV"],
    ),
    Row(
        "lars",
        {"type": "lars"},
        "pytorch_optimizer",
        [pytorch_optimizer.LARS],
        ["gp", "gPM"],
    ),
    Row("adafactor", {"type": "adafactor"}, "transformers", [Adafactor], ["gp", "gP"]),
    Row("muon", {"type": "muon"}, "torch", [torch.optim.Muon], [], keeps=is_hidden),
    Row(
        "soap",
        {"type": "soap"},
        "pytorch_optimizer",
        [pytorch_optimizer.SOAP],
        [],
        workloads=("gpt",),
        period=10,
    ),
    Row(
        "normuon",
        {"type": "normuon", "precision": "full"},
        "pytorch_optimizer, float32",
        [partial(normuon, foreach=foreach) for foreach in (False, True)],
        [],
        keeps=is_hidden,
    ),
    Row(
        "kl_shampoo",
        {"type": "kl_shampoo"},
        "HeavyBall, not compiled",
        [kl_shampoo],
        [],
        keeps=is_hidden,
        period=2,
    ),
    low_rank_row("galore", "galore_torch", "GaLoreAdamW"),
    low_rank_row("apollo", *_APOLLO, proj="random", scale_type="channel"),
    low_rank_row("apollo_mini", *_APOLLO, proj="random", scale_type="tensor", rank=1),
]
_BY_NAME = {row.name: row for row in ROWS}


def rival(row, peer_name, make, workloads=("gpt", "lora")):
    """A row again, beside another peer."""
    changes = {"peer_name": peer_name, "peers": [make], "workloads": workloads}
    return replace(_BY_NAME[row], **changes, compiles=True)


ROWS.insert(5, rival("adamw_8bit", "torch fused, float32", fused_adamw))
RIVALS = [
    rival("adamw", "DeepSpeed", peer("deepspeed.ops.adam", "DeepSpeedCPUAdam")),
    rival("adamw", "HeavyBall", peer("heavyball", "AdamW")),
    rival("adamw_bf16", "torchao", peer("torchao.optim", "_AdamW", bf16_stochastic_round=True)),
    rival("adamw_8bit", "torchao", peer("torchao.optim", "AdamW8bit")),
    rival("adamw_4bit", "torchao", peer("torchao.optim", "AdamW4bit"), ("gpt",)),
    rival("muon", "HeavyBall", peer("heavyball", "Muon"), ("gpt",)),
]
"""These need the `bench` extra and a C++ compiler."""
