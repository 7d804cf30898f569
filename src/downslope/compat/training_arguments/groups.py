"""The tools' parameter groups, as rules."""

import re
from typing import Any

from torch import nn

from downslope.compat.builder import RecipeBuilder
from downslope.compat.training_arguments.keys import Arguments, Axolotl, RateGroup, WithLoraPlus
from downslope.errors import Path

Rules = list[tuple[Path, dict[str, Any]]]
"""Each rule, with the key that it comes from."""
_NO_DECAY = r"(?i)bias|layernorm|rmsnorm|(^|[._])norm($|\.)"
_EMBEDDINGS = r"embed_tokens|lm_head|modules_to_save\.default\.weight$"
_AXOLOTL_RATES = ("embedding_lr_scale", "embedding_lr", "lr_groups")


def _rule(name: str, match: dict[str, Any], **rest: Any) -> dict[str, Any]:
    return {"name": name, "match": match, **rest}


def no_decay(regex: str = _NO_DECAY, **flags: bool) -> Rules:
    """The rules that exempt these names, and any LayerNorm, from weight decay."""
    matches: dict[str, dict[str, Any]] = {
        "no_decay": {"regex": regex},
        "layer_norm": {"module": nn.LayerNorm},
    }
    return [
        (("weight_decay",), _rule(name, match, optimizer={"weight_decay": 0}, **flags))
        for name, match in matches.items()
    ]


def _lora_plus(args: WithLoraPlus, builder: RecipeBuilder) -> Rules:
    path, scale = ("loraplus_lr_ratio",), args.loraplus_lr_ratio
    if isinstance(args, Axolotl):
        for key in filter(args.changed, _AXOLOTL_RATES):
            builder.warn((key,), "is not used: as in axolotl, loraplus_lr_ratio wins")
        if args.weight_decay:
            builder.note(("weight_decay",), "is applied. Under LoRA+, axolotl drops it")
    rate = {"lr": args.loraplus_lr_embedding}
    embeddings = {"regex": args.lora_embeddings}
    return [
        (path, _rule("lora_embedding", embeddings, optimizer=rate, optional=True)),
        (path, _rule("lora_b", {"regex": "lora_B"}, lr_scale=scale)),
        (path, _rule("vectors", {"ndim": 1}, lr_scale=scale, optional=True)),
        *(no_decay(optional=True, combine=True) if args.weight_decay else ()),
    ]


def _axolotl_rates(args: Axolotl, builder: RecipeBuilder) -> Rules:
    """As in axolotl, `lr_groups` take only what decays, and embeddings never decay."""
    rule = _rule("embeddings", {"regex": _EMBEDDINGS}, optimizer={"weight_decay": 0})
    key = next(filter(args.changed, _AXOLOTL_RATES))
    if key == "embedding_lr_scale":
        rule["lr_scale"] = args.embedding_lr_scale
        if args.changed("embedding_lr"):
            builder.warn(("embedding_lr",), "is not used: as in axolotl, embedding_lr_scale wins")
    elif key == "embedding_lr":
        rule["optimizer"]["lr"] = args.embedding_lr
    else:
        rule["optional"] = True
    rules: Rules = [((key,), rule), *no_decay(optional=True)]
    for at, data in enumerate(args.lr_groups):
        path, before = ("lr_groups", at), len(builder.problems.found)
        group = builder.read_block(RateGroup, data, path)
        if len(builder.problems.found) == before:
            match = {"regex": "|".join(map(re.escape, group.modules))}
            rules.append((path, _rule(group.name, match, optimizer={"lr": group.lr})))
    return rules


def read(args: Arguments, implied: dict[str, Any], builder: RecipeBuilder) -> None:
    """Put the rules into the recipe. `implied` has the storage that the optimizer's name gives."""
    if isinstance(args, WithLoraPlus) and args.loraplus_lr_ratio is not None:
        rules = _lora_plus(args, builder)
    else:
        if isinstance(args, WithLoraPlus) and args.changed("loraplus_lr_embedding"):
            builder.warn(("loraplus_lr_embedding",), "is not used without loraplus_lr_ratio")
        if isinstance(args, Axolotl) and any(map(args.changed, _AXOLOTL_RATES)):
            rules = _axolotl_rates(args, builder)
        else:
            rules = no_decay(optional=True) if args.weight_decay else []
    if implied.get("state_bits") == 8 and "torch" not in args.optim:
        wide = {"optimizer": {"state_bits": 32}, "optional": True, "combine": True}
        rules.append((args.at("optim"), _rule("wide_state", {"module": nn.Embedding}, **wide)))
    put(rules, builder)


def put(rules: Rules, builder: RecipeBuilder) -> None:
    """Give the recipe these rules."""
    if rules:
        builder.put("groups", [rule for _, rule in rules], ())
        builder.origins |= {("groups", at): path for at, (path, _) in enumerate(rules)}
