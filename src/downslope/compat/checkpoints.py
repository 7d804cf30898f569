"""Rewrites what other libraries saved in the terms that we use."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from downslope.algorithms.options import Options
from downslope.algorithms.other_names import other_names
from downslope.algorithms.registry import ALGORITHMS, BUILT_IN, built_in_type
from downslope.algorithms.schedule_free import Averaged
from downslope.errors import CheckpointError

Entry = dict[str, Any]
_PACKED = "__bnb_optimizer_quant_state__"
_BLOCK = 256
_SLOTS = {
    **dict.fromkeys(("adam", "adamw", "lamb"), ("exp_avg", "exp_avg_sq")),
    **dict.fromkeys(("sgd", "lars"), ("momentum_buffer",)),
    "lion": ("exp_avg",),
    "rmsprop": ("square_avg",),
    "adagrad": ("sum",),
}


def likely_types(group: Mapping[str, Any]) -> list[str]:
    """The algorithms whose options best explain the keys of a group that another library saved."""
    words = {
        name: set(algorithm.options.model_fields) - set(Options.model_fields)
        for name, algorithm in ALGORITHMS.items()
    }
    seen = set(group) & set().union(*words.values())
    scores = {name: (len(seen - own), len(own - seen)) for name, own in words.items()}
    return [name for name in scores if scores[name] == min(scores.values())]


def adopt(
    name: str, saved: Mapping[str, Any], entries: list[Any], params: list[Tensor]
) -> tuple[list[str], Entry, list[Entry]]:
    """The algorithms that may have saved a group; and it and its entries, ready for `name`."""
    group, entries = dict(saved), [{**entry, **entry.get(_PACKED, {})} for entry in entries]
    try:
        for entry in entries:
            entry.update(
                {f"state{n}": _dequantized(entry, n) for n in (1, 2) if f"state{n}" in entry}
            )
        for built_in, algorithm in BUILT_IN.items():
            if (read := other_names(algorithm).checkpoint) and (ours := read(group, entries)):
                return [built_in_type(built_in)], *ours
        if any("state1" in entry for entry in entries):
            return _from_bitsandbytes(name, group, entries)
        types = likely_types(group)
        if types == ["prodigy"]:
            _from_prodigyopt(group, entries, params)
        elif len(types) == 1 and isinstance(ALGORITHMS[types[0]], Averaged):
            group["train_mode"] = group["train_mode"] or not group["k"]
            group.setdefault("scheduled_lr", 0.0)
            entries = [entry and {"step": group["k"], **entry} for entry in entries]
    except (LookupError, TypeError, ValueError, AttributeError, RuntimeError) as error:
        message = f"another library's checkpoint is damaged ({error!r}). Use another checkpoint"
        raise CheckpointError(message) from None
    return types, group, entries


def _from_prodigyopt(group: Entry, entries: list[Entry], params: list[Tensor]) -> None:
    for key in ("d_denom", "d_hat", "fsdp_in_use"):
        group.pop(key, None)
    group["effective_lr"] = group["d"] * group["lr"]
    for entry, param in zip(entries, params, strict=True):
        if entry and not entry["p0"].dim():  # It stands for a start at zero.
            entry["p0"] = torch.zeros_like(entry["s"])
        if entry and group.get("slice_p", 1) == 1 and entry["s"].numel() == param.numel():
            entry.update({key: entry[key].reshape(param.shape) for key in ("s", "p0")})


def _bitsandbytes_types(group: Entry, entries: list[Entry]) -> list[str]:
    """Its groups have the same keys for every algorithm, so only the values tell."""
    if any("state2" in entry for entry in entries):
        return ["lamb"] if any("unorm_vec" in entry for entry in entries) else ["adam", "adamw"]
    if group["eps"]:
        return ["rmsprop" if group["betas"][0] else "adagrad"]
    if any("unorm_vec" in entry for entry in entries):
        return ["lars"]
    return ["lion" if group["betas"][1] else "sgd"]


def _from_bitsandbytes(
    name: str, group: Entry, entries: list[Entry]
) -> tuple[list[str], Entry, list[Entry]]:
    types = _bitsandbytes_types(group, entries)
    if name not in types:
        return types, group, entries
    if name == "lion":
        del group["eps"]
    elif name in ("sgd", "lars"):
        group["momentum"], _ = group.pop("betas")[0], group.pop("eps")
    elif name in ("rmsprop", "adagrad"):
        first = group.pop("betas")[0]
        group |= {"alpha": first} if name == "rmsprop" else {}
    elif name == "adam":
        group["decoupled_weight_decay"] = True
    return (
        types,
        group,
        [
            entry
            and {"step": entry["step"]}
            | {key: entry[f"state{n}"] for n, key in enumerate(_SLOTS[name], 1)}
            for entry in entries
        ],
    )


def _dequantized(entry: Entry, number: int) -> Tensor:
    state: Tensor = entry[f"state{number}"]
    if state.dtype != torch.uint8:
        return state
    scales: Tensor = entry[f"absmax{number}"]
    codes = state.reshape(*scales.shape[:-1], -1)  # Two slots may be stacked, each with its scales.
    if scales.shape[-1] != -(-codes.shape[-1] // _BLOCK):
        raise RuntimeError(f"its scales are not those of blocks of {_BLOCK}")
    values: Tensor = entry[f"qmap{number}"].to(state.device)[codes.long()]
    return (values * scales.repeat_interleave(_BLOCK, -1)[..., : codes.shape[-1]]).view(state.shape)
