"""GaLore and its kin as the tools run them: on the linear layers named, beside their fallback.

Trainer's `optim` reaches every algorithm that has a `selected_by`. LLaMA-Factory has keys by name.
"""

import re
from typing import Any

from torch import nn

from downslope.algorithms.other_names import other_names
from downslope.algorithms.registry import BUILT_IN, built_in_type
from downslope.compat.builder import RecipeBuilder
from downslope.compat.names import find_type
from downslope.compat.training_arguments import groups
from downslope.compat.training_arguments.keys import Arguments, LlamaFactory
from downslope.compat.training_arguments.optimizer import Keys, unwrapped
from downslope.errors import ConfigError, Path

_WEIGHT = r"\.weight$"
_ADAMW = ("adamw_torch", "adamw_torch_fused")
_FACTORY_OPTIMS = {
    "galore": (*_ADAMW, "adamw_bnb_8bit", "adamw_8bit", "paged_adamw_8bit"),
    "apollo": _ADAMW,
}
"""What LLaMA-Factory's `use_NAME` goes with."""
_OTHER_GROUPS = ("loraplus_lr_ratio", "embedding_lr", "embedding_lr_scale", "lr_groups")


def _containing(words: list[str] | tuple[str, ...]) -> str:
    return f"(?:{'|'.join(map(re.escape, words))}).*{_WEIGHT}"


def _named(pattern: str) -> str:
    """The weight of a module whose whole name fits the pattern."""
    inner = re.sub(r"\\.|\$", lambda it: f"(?={_WEIGHT})" if it[0] == "$" else it[0], pattern)
    return f"^(?:{inner}){_WEIGHT}"


def _target_regex(targets: str | tuple[str, ...]) -> str:
    if isinstance(targets, str):
        return _WEIGHT if targets.replace("_", "-") == "all-linear" else _named(targets)
    return "|".join([_containing(targets), *map(_named, targets)])


def _factory_keys(name: str) -> list[str]:
    return [key for key in LlamaFactory.model_fields if key.startswith(f"{name}_")]


def _put(
    keys: Keys,
    name: str,
    both: dict[str, Any],
    own: dict[str, Any],
    target: tuple[Path, dict[str, Any]],
    rules: groups.Rules,
) -> None:
    """The options of all parameters, and those of the targets alone, which come last as there."""
    args, builder = keys.args, keys.builder
    keys.report_the_rest()
    for key in _OTHER_GROUPS:
        if key in type(args).model_fields and args.changed(key):
            message = f"cannot be combined with {name}; leave it out, or write a native recipe"
            builder.problems.add((key,), message)
    both = {"lr": keys.key("learning_rate"), **both}
    main = {"type": built_in_type(str(BUILT_IN[name].fallback)), **both}
    builder.put("optimizer", unwrapped(main, ("optimizer",), builder), args.at("optim"))
    path, match = target
    block = {"type": built_in_type(name), **both, **own, "fallback": None}
    rules = [
        *rules,
        # A head that is tied to the embedding goes by the embedding's name.
        (path, {"name": "embeddings", "match": {"role": "embedding"}, "optional": True}),
        (path, {"name": name, "match": {"module": nn.Linear, **match}, "optimizer": block}),
    ]
    groups.put(
        [(at, unwrapped(it, ("groups", n), builder)) for n, (at, it) in enumerate(rules)], builder
    )
    builder.origins["groups", len(rules) - 1, "match"] = path


def _layerwise(args: Arguments, path: Path, builder: RecipeBuilder) -> Arguments:
    """The tools update in backward, before there is a norm to clip by."""
    builder.put("gradients", "release", path)
    if args.gradient_accumulation_steps != 1:
        message = f"must be 1, as in {args.tool}, for layerwise updates; or turn those off"
        builder.problems.add(("gradient_accumulation_steps",), message)
    if args.max_grad_norm > 0:
        report = builder.warn if args.changed("max_grad_norm") else builder.note
        report(("max_grad_norm",), f"is not used: as in {args.tool}, layerwise runs do not clip")
    return args.model_copy(update={"max_grad_norm": 0.0})


def _as_trainer(args: Arguments, name: str, implied: Any, builder: RecipeBuilder) -> Arguments:
    algorithm = BUILT_IN[name]
    keys, passed = Keys(args, algorithm.options, builder), other_names(algorithm).trainer
    assert passed
    if not (targets := keys.key("optim_target_modules").value):
        message = f"is missing; list the linear layers for {args.optim}, or give 'all-linear'"
        builder.problems.add(("optim_target_modules",), message)
    both = dict(implied)
    for alias in other_names(algorithm).classes:  # Trainer builds the class of that width.
        both |= alias.defaults if alias.storage == f"{{}}_{implied.get('state_bits')}bit" else {}
    decay = both.get("weight_decay", 0)
    if args.weight_decay != decay:
        report = builder.warn if args.changed("weight_decay") else builder.note
        message = f"is not used: as in {args.tool}, {args.optim} decays all weights by {decay}"
        report(("weight_decay",), f"{message}. A native recipe takes every option")
    target = ("optim_target_modules",), {"regex": _target_regex(targets or "")}
    _put(keys, name, both, passed(keys), target, [])
    is_layerwise = args.optim.endswith("_layerwise")
    return _layerwise(args, args.at("optim"), builder) if is_layerwise else args


def _as_factory(args: Arguments, name: str, builder: RecipeBuilder) -> Arguments:
    keys = Keys(args, BUILT_IN[name].options, builder)
    both = keys.adam() | {"weight_decay": keys.key("weight_decay")}
    if args.optim not in _FACTORY_OPTIMS[name]:
        message = f"got {args.optim!r}; use_{name} runs with {', '.join(_FACTORY_OPTIMS[name])}"
        builder.problems.add(("optim",), message)
    elif args.optim not in _ADAMW:
        both |= find_type(args.optim, ())[1] | {"correct_eps": True}
    own = {key.removeprefix(f"{name}_"): keys.key(key) for key in _factory_keys(name)}
    own["update_proj_gap"] = own.pop("update_interval")
    targets, layerwise = own.pop("target"), own.pop("layerwise")
    words = [word.strip() for word in targets.value.split(",")]
    match = {"role": "hidden"} if words == ["all"] else {"regex": _containing(words)}
    # Unlike Trainer's, these groups decay every norm but a LayerNorm.
    exempt = groups.no_decay(f"^(?!.*{match.get('regex', _WEIGHT)}).*bias", optional=True)
    _put(keys, name, both, own, (targets.path, match), exempt if args.weight_decay else [])
    return _layerwise(args, layerwise.path, builder) if layerwise.value else args


def read(args: Arguments, builder: RecipeBuilder) -> Arguments | None:
    """If the arguments ask for one, put the optimizer and its rules into the recipe.

    Returns the arguments that the rest of the run then has.
    """
    used = []
    for name in _FACTORY_OPTIMS if isinstance(args, LlamaFactory) else ():
        if getattr(args, f"use_{name}"):
            used.append(name)
        else:
            for key in filter(args.changed, _factory_keys(name)):
                builder.warn((key,), f"is not used without use_{name}")
    if len(used) > 1:
        builder.problems.add((f"use_{used[1]}",), f"cannot go with use_{used[0]}; choose one")
    if used:
        return _as_factory(args, used[0], builder)
    try:
        meant, implied = find_type(args.optim.removesuffix("_layerwise"), ())
    except ConfigError:
        return None
    kin = (key for key, it in BUILT_IN.items() if it.selected_by and other_names(it).trainer)
    name = next((it for it in kin if built_in_type(it) == meant), "")
    return _as_trainer(args, name, implied, builder) if name else None
