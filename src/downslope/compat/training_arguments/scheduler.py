"""The scheduler's type, its keyword arguments and the warmup."""

import json
from typing import Any

from downslope.algorithms.options import Beta, NonNegative
from downslope.algorithms.registry import ALGORITHMS
from downslope.algorithms.schedule_free import Averaged
from downslope.compat.builder import RecipeBuilder
from downslope.compat.training_arguments.keys import Arguments, Axolotl, LlamaFactory
from downslope.errors import choices
from downslope.schedules import training_arguments as schedules
from downslope.validation import Block, brief

PLATEAU = "reduce_lr_on_plateau"
_KWARGS = ("lr_scheduler_kwargs",)


class _Ends(Block):
    min_lr: NonNegative | None = None
    lr_end: NonNegative = 1e-7


class _Momentum(Block):
    cycle_momentum: bool = True
    base_momentum: Beta = 0.85
    max_momentum: Beta = 0.95


def _kwargs(args: Arguments, builder: RecipeBuilder) -> dict[str, Any]:
    given = args.lr_scheduler_kwargs
    try:
        given = json.loads(given or "{}") if isinstance(given, str) else given
    except (ValueError, RecursionError):
        builder.problems.add(_KWARGS, f"got {brief(given)}; expected a mapping, or one as JSON")
        return {}
    kwargs = {k: v for k, v in builder.mapping(given, _KWARGS).items() if v is not None}
    builder.origins |= {("schedule", key): (*_KWARGS, key) for key in kwargs}
    return kwargs


def _floor(args: Arguments, kwargs: dict[str, Any], builder: RecipeBuilder) -> None:
    """Turn each shape's key for the last rate into `min_lr_rate`, a share of `learning_rate`."""
    shape, ends = args.lr_scheduler_type, builder.read(_Ends, kwargs, _KWARGS)
    key = {"polynomial": "lr_end", "warmup_stable_decay": "min_lr_ratio"}.get(shape, "min_lr")
    if shape.endswith("with_min_lr") and ("min_lr" in kwargs) == ("min_lr_rate" in kwargs):
        builder.problems.add(_KWARGS, f"{shape} needs either min_lr or min_lr_rate; give one")
    elif key == "min_lr_ratio" and key in kwargs:
        kwargs["min_lr_rate"] = kwargs.pop(key)
        builder.origins["schedule", "min_lr_rate"] = (*_KWARGS, key)
    elif key == "lr_end" or (shape.endswith("with_min_lr") and key in kwargs):
        kwargs.pop(key, None)
        if (rate := getattr(ends, key) or 0) > args.learning_rate:
            message = f"is {rate:g}, above learning_rate; give a lower one"
            builder.problems.add((*_KWARGS, key), message)
        else:
            kwargs.setdefault("min_lr_rate", rate and rate / args.learning_rate)


def _warmup(args: Arguments, builder: RecipeBuilder) -> dict[str, float]:
    stated = [key for key in ("warmup_steps", "warmup_ratio") if key in args.model_fields_set]
    if not isinstance(args, Axolotl):
        stated = list(filter(args.changed, stated))
    if len(stated) == 2 and args.warmup_ratio:
        builder.warn(("warmup_ratio",), f"is not used: as in {args.tool}, warmup_steps wins")
    if stated == ["warmup_ratio"] and not isinstance(args, Axolotl):
        return {"warmup_steps": min(args.warmup_ratio, 1 - 1e-15)}  # 1 would be one step.
    return {key: getattr(args, key) for key in stated[:1]}


def _axolotl(args: Axolotl, kwargs: dict[str, Any], builder: RecipeBuilder) -> dict[str, Any]:
    """The keys with which axolotl picks a scheduler of its own."""
    shape, used = args.lr_scheduler_type, dict[str, Any]()
    if shape == "cosine" and args.lr_quadratic_warmup:
        used["lr_quadratic_warmup"] = True
    elif shape in ("cosine", "rex") and args.cosine_min_lr_ratio:
        used["cosine_min_lr_ratio"] = args.cosine_min_lr_ratio
        if shape == "cosine" and args.cosine_constant_lr_ratio:
            used["cosine_constant_lr_ratio"] = args.cosine_constant_lr_ratio
    for key in ("lr_quadratic_warmup", "cosine_min_lr_ratio", "cosine_constant_lr_ratio"):
        if key not in used and args.changed(key):
            builder.warn((key,), f"is not used: axolotl too leaves it out of this {shape} schedule")
    if kwargs and (used or shape == "rex"):
        builder.warn(_KWARGS, f"is not used: axolotl too leaves it out of this {shape} schedule")
        kwargs.clear()
    if shape == "one_cycle":
        cycle = builder.read(_Momentum, kwargs, _KWARGS)
        for key in _Momentum.model_fields:
            kwargs.pop(key, None)
        if kwargs.get("anneal_strategy") == "cos":
            del kwargs["anneal_strategy"]
        if cycle.cycle_momentum:
            used["momentum"] = cycle.base_momentum, cycle.max_momentum
    return {key.replace("cosine_min_lr_ratio", "min_lr_rate"): used[key] for key in used}


def read(args: Arguments, algorithm: str, builder: RecipeBuilder) -> None:
    """Put the schedule into the recipe."""
    shape, path = args.lr_scheduler_type, args.at("lr_scheduler_type")
    kind = schedules.Axolotl if isinstance(args, Axolotl) else schedules.Transformers
    if shape not in (*kind.uses, PLATEAU):
        message = f"in {args.tool} arguments, {brief(shape)} is not offered. "
        builder.problems.add(path, message + choices(shape, [*kind.uses, PLATEAU]))
        return
    kwargs, block = _kwargs(args, builder), dict[str, Any](_warmup(args, builder))
    chosen = ALGORITHMS.get(algorithm)
    own_warmup = isinstance(chosen, Averaged) and "warmup_steps" in chosen.options.model_fields
    if shape in ("constant", PLATEAU) and not (
        own_warmup and (isinstance(args, Axolotl) or args.warmup_steps >= 1)
    ):
        for key in filter(args.changed, ("warmup_steps", "warmup_ratio")):
            hint = "; for one, use constant_with_warmup" if shape == "constant" else ""
            builder.warn((key,), f"is not used: as in {args.tool}, {shape} has no warmup{hint}")
    if isinstance(args, Axolotl):
        block |= _axolotl(args, kwargs, builder)
        block |= {"schedule_free_warmup": True} if own_warmup else {}
    if shape == PLATEAU:
        shape, block["plateau"], kwargs = "constant", {"eps": 1e-8} | kwargs, {}
        builder.origins["schedule", "plateau"] = _KWARGS
    elif kwargs and shape.startswith("constant"):
        builder.warn(_KWARGS, f"is not used: as in {args.tool}, {shape} takes none")
        kwargs = {}
    _floor(args, kwargs, builder)
    for key in [key for key in kwargs if key not in kind.uses[shape]]:
        del kwargs[key]
        message = f"is not offered with {shape} in {args.tool} arguments; leave it out"
        builder.problems.add((*_KWARGS, key), message)
    if shape == "warmup_stable_decay":
        builder.origins["schedule", "num_decay_steps"] = (*_KWARGS, "num_decay_steps")
        block |= {"stable_third": True} if isinstance(args, LlamaFactory) else {}
    builder.put("schedule", {"type": kind.name, "shape": shape} | block | kwargs, path)
