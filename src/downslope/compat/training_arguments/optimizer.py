"""The optimizer that `optim` names, with the arguments that Trainer gives it."""

from typing import Any

from downslope.algorithms.registry import ALGORITHMS
from downslope.compat.builder import RecipeBuilder
from downslope.compat.names import find_type
from downslope.compat.training_arguments.keys import Arguments, Axolotl
from downslope.errors import ConfigError
from downslope.validation import brief

_ADAM_KEYS = {"adam_beta1": "betas", "adam_beta2": "betas", "adam_epsilon": "eps"}
_TAKEN = {
    "sgd": ("momentum", "dampening", "nesterov"),
    "adagrad": ("lr_decay", "eps"),
    "rmsprop": ("momentum", "alpha", "eps", "centered"),
    "schedule_free_adamw": ("r", "weight_lr_power"),
    **dict.fromkeys(("adamw", "lion", "adafactor"), ()),
}
"""The algorithms that Trainer has too, with the keys of `optim_args` that it passes to each."""
_FIXED = {"adafactor": {"scale_parameter": False, "relative_step": False}}


def _optim_args(args: Arguments, builder: RecipeBuilder) -> dict[str, Any]:
    if not isinstance(args.optim_args, str):
        return dict(args.optim_args)
    pairs = [pair.split("=") for pair in args.optim_args.replace(" ", "").split(",") if pair]
    if all(len(pair) == 2 for pair in pairs):
        return dict(pairs)
    message = f"got {brief(args.optim_args)}; expected text like 'momentum=0.9,nesterov=true'"
    builder.problems.add(("optim_args",), message)
    return {}


def _passed_on(name: str, args: Arguments, key: str) -> bool:
    """Whether Trainer hands a key of `optim_args` to the optimizer. Our own types take any."""
    if key == "weight_decay":  # Trainer's groups override it.
        return False
    if name == "rmsprop" and "bnb" in args.optim:
        return True
    return key in _TAKEN.get(name, (key,))


def read(args: Arguments, builder: RecipeBuilder) -> tuple[str, dict[str, Any]]:
    """Put the main block into the recipe. Returns the algorithm, and what its name implies."""
    path = args.at("optim")
    try:
        name, implied = find_type(args.optim, path)
    except ConfigError as error:
        builder.problems.add(path, f"in {args.tool} arguments, {error.problems[0].message}")
        return "", {}
    if ALGORITHMS[name].fallback:
        message = f"{args.tool} arguments do not say how our {name} is to run"
        message += "; write a native recipe, with its rate and its fallback's"
        builder.problems.add(path, message)
    block = {"type": args.optim, "lr": args.learning_rate, "weight_decay": args.weight_decay}
    options = ALGORITHMS[name].options.model_fields
    adam = {"betas": (args.adam_beta1, args.adam_beta2), "eps": args.adam_epsilon}
    for key, option in _ADAM_KEYS.items():
        builder.origins["optimizer", option] = (key,)
        if option in options and "betas" in options:
            if name in _TAKEN or args.changed(key):  # Our own types keep their own defaults.
                block[option] = adam[option]
        elif args.changed(key):
            builder.warn((key,), f"is not used: as in {args.tool}, {args.optim} does not take it")
    block |= _FIXED.get(name, {})
    if name == "schedule_free_adamw" and not isinstance(args, Axolotl):
        block["warmup_steps"] = int(args.warmup_steps)
    for key, value in _optim_args(args, builder).items():
        if key in ("type", "lr", "learning_rate"):
            builder.problems.add(("optim_args", key), "has a key of its own; give it there")
        elif _passed_on(name, args, key):
            block[key], builder.origins["optimizer", key] = value, ("optim_args", key)
        else:
            message = f"is not used with {args.optim}; a native recipe takes every option"
            builder.warn(("optim_args", key), message)
    builder.put("optimizer", block, path)
    builder.origins["optimizer", "lr"] = ("learning_rate",)
    return name, implied
