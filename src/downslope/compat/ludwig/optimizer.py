"""Ludwig's optimizer types, with their keys and the defaults that differ from ours."""

from collections.abc import Mapping
from copy import copy
from typing import Any

from downslope.algorithms.options import Beta
from downslope.compat.builder import RecipeBuilder
from downslope.compat.ludwig.rate import BaseRate
from downslope.compat.names import find_type
from downslope.errors import Path
from downslope.validation import Block

_ADAM = "betas eps weight_decay"
_SGD = "momentum dampening nesterov weight_decay"
_KEYS = {
    "adadelta": "rho eps weight_decay",
    "adafactor": "scale_parameter relative_step warmup_init",
    "adagrad": "initial_accumulator_value lr_decay weight_decay eps",
    "adam": f"{_ADAM} amsgrad",
    "adamax": _ADAM,
    "adamw": f"{_ADAM} amsgrad",
    "lamb": f"{_ADAM} amsgrad bias_correction adam_w_mode max_unorm percentile_clipping",
    "lars": f"{_SGD} max_unorm percentile_clipping",
    "lbfgs": "max_iter max_eval tolerance_grad tolerance_change history_size line_search_fn",
    "lion": "betas weight_decay percentile_clipping",
    "muon": "momentum nesterov",
    "nadam": f"{_ADAM} momentum_decay",
    "radam": _ADAM,
    "rmsprop": "momentum alpha eps centered weight_decay",
    "schedule_free_adamw": "betas weight_decay warmup_steps",
    "sgd": _SGD,
    "soap": "betas weight_decay",
}
"""What Ludwig reads from each type's block. It ignores any other key."""
_DEFAULTS: dict[str, dict[str, Any]] = {
    "adamw": {"weight_decay": 0.0},
    "lamb": {"eps": 1e-8, "max_unorm": 1.0},
    "lars": {"max_unorm": 1.0},
    "lion": {"betas": (0.9, 0.999)},
}
_IGNORED_BY_BNB = {
    "lamb": {"bias_correction": True, "amsgrad": False, "adam_w_mode": True},
    "lars": {"nesterov": False},
    "sgd": {"nesterov": False},
    "adam": {"amsgrad": False},
    "adamw": {"amsgrad": False},
}
"""The options that bitsandbytes takes and never acts on, with the value that it acts as."""


class _Adafactor(Block):
    relative_step: bool = True


class _Muon(Block):
    momentum: Beta = 0.95
    nesterov: bool = True


def _options(
    name: str, is_bitsandbytes: bool, given: dict[str, Any], path: Path, builder: RecipeBuilder
) -> dict[str, Any]:
    """A block's options over Ludwig's defaults. Its 8-bit and paged types are bitsandbytes'."""
    given = {key: copy(value) for key, value in given.items() if key not in ("type", "lr")}
    if "block_wise" in given:
        del given["block_wise"]
        builder.note((*path, "block_wise"), "is not used: 8-bit state is always block-wise here")
    if name not in _KEYS:
        return given
    known = _KEYS[name].split() + ["percentile_clipping"] * is_bitsandbytes
    options = _DEFAULTS.get(name, {}) | builder.pick(given, known, path)
    if is_bitsandbytes and name == "adam":
        options["decoupled_weight_decay"] = True
    if is_bitsandbytes or name in ("lamb", "lars"):
        for key, fixed in _IGNORED_BY_BNB.get(name, {}).items():
            if options.get(key, fixed) != fixed:
                builder.note((*path, key), "is applied here. Under Ludwig, bitsandbytes ignores it")
    return options


def _put_muon(block: dict[str, Any], path: Path, builder: RecipeBuilder) -> dict[str, Any]:
    """Ludwig routes by dimensions alone, which needs no model. Returns the rule's own options."""
    muon = builder.read(_Muon, block, path)
    vectors = {
        "type": block["type"].lower().replace("muon", "sgd"),
        "nesterov": muon.nesterov and muon.momentum > 0,
    }
    builder.put("optimizer", block | {"momentum": muon.momentum} | vectors, path)
    return block | {"weight_decay": 0.0, "adjust_lr_fn": "sqrt_max", "fallback": None}


def _put_groups(
    block: dict[str, Any], ratio: float | None, path: Path, builder: RecipeBuilder
) -> None:
    is_muon = find_type(block["type"], path)[0] == "muon"
    match: dict[str, Any] = {"ndim": [2, 3, 4, 5]} if is_muon else {}
    own = _put_muon(block, path, builder) if is_muon else {}
    rules = [(match, own, path)] if is_muon else []
    if ratio:
        origin = ("adapter", "loraplus_lr_ratio")
        if "lr" in block:
            faster = own | {"lr": block["lr"] * ratio}
            rules.insert(0, (match | {"name": "*lora_B*"}, faster, origin))
        else:
            builder.note(origin, "is not used, as there is no learning_rate to multiply")
    if rules:
        builder.put("groups", [{"match": m, "optimizer": o} for m, o, _ in rules], path)
    for at, (_, _, source) in enumerate(rules):
        builder.origins["groups", at, "match"] = source
        builder.origins["groups", at, "optimizer"] = path


def read(data: Any, base: BaseRate, path: Path, builder: RecipeBuilder) -> Mapping[str, Any]:
    """Put the optimizer into the recipe. Returns its block, under the algorithm's own name."""
    given = builder.typed_mapping(data, path)
    name, spelled = None, given.get("type", "adam")
    with builder.problems.gather():
        name, storage = find_type(spelled, (*path, "type"))
    if name is None:
        return {}
    block = {"type": spelled, **_options(name, bool(storage), given, path, builder)}
    has_rate = base.is_stated or given.get("lr") is not None
    if name == "adafactor" and builder.read(_Adafactor, block, path).relative_step:
        message = "is not used: under relative_step, adafactor sets its own rate"
        if base.is_stated:
            builder.note((*base.path, "learning_rate"), message)
        if given.get("lr") is not None:
            builder.note((*path, "lr"), message)
        block["relative_step"] = True
    elif name not in _KEYS and not has_rate:
        builder.note((*path, "type"), f"Ludwig has no {name}, so it keeps its own default rate")
    else:
        block["lr"], builder.origins["optimizer", "lr"] = base.rate(given, builder)
    builder.put("optimizer", block, path)
    _put_groups(block, base.lora_ratio(builder), path, builder)
    return block | {"type": name}
