"""An axolotl plugin. List `downslope.integrations.axolotl.Plugin` under `plugins`.

axolotl never calls a plugin's `create_optimizer`, so this one equips the finished trainer.
"""

from typing import Any

from axolotl.integrations.base import BasePlugin
from pydantic import BaseModel

from downslope.checkpoint.options import OptionSource
from downslope.compat.names import synonyms
from downslope.compat.training_arguments.keys import Axolotl
from downslope.config.blocks import OptimizerBlock
from downslope.config.recipe import Recipe
from downslope.errors import ConfigError, choices, nearest
from downslope.integrations.arguments import IN_THE_RECIPE, as_arguments, defaults
from downslope.integrations.shared import NO_DEEPSPEED
from downslope.integrations.transformers import convert
from downslope.validation import Problems, brief

__all__ = ["Plugin"]

_RECIPE = "downslope_recipe"
_IN_THE_RECIPE = {Axolotl.renamed.get(name, name): key for name, key in IN_THE_RECIPE.items()} | {
    "warmup_ratio": "schedule.warmup",
    **dict.fromkeys(("adam_beta3", "adam_epsilon2", "dion_lr", "dion_momentum"), "optimizer"),
    **dict.fromkeys(("embedding_lr", "embedding_lr_scale", "lr_groups"), "groups"),
    **dict.fromkeys(("loraplus_lr_ratio", "loraplus_lr_embedding"), "groups"),
    **dict.fromkeys(("cosine_min_lr_ratio", "cosine_constant_lr_ratio"), "schedule"),
    **dict.fromkeys(("lr_quadratic_warmup", "lr_div_factor", "jagged_restart_steps"), "schedule"),
}
_FILLED_IN = {
    "optimizer": "adamw_torch_fused",
    "lr_scheduler": "cosine",
    "weight_decay": 0.0,
    "loraplus_lr_embedding": 1e-6,
}
"""What axolotl's validation adds. A worker of Ray's registers the plugin after that."""


class Keys(BaseModel):
    """The keys that the plugin adds to axolotl's YAML."""

    downslope_recipe: str | dict[str, Any] | None = None
    downslope_options: OptionSource | None = None


def _recipe(cfg: Any) -> Recipe | None:
    source = cfg.get(_RECIPE)
    try:
        return None if source is None else Recipe.load(source)
    except ConfigError as error:
        found = (it if it.file else it._replace(path=(_RECIPE, *it.path)) for it in error.problems)
        raise ConfigError(found) from None


def _is_rate(value: Any, rate: float) -> bool:
    """axolotl's YAML reader leaves `2e-5` as text."""
    try:
        return float(value) == rate
    except (TypeError, ValueError):
        return False


def _axolotl_optimizer(cfg: Any) -> OptimizerBlock:
    """An optimizer that transformers lacks, whose keys do not reach the trainer's arguments."""
    if cfg.get("optimizer") not in synonyms():
        message = f"{brief(cfg.get('optimizer'))} is axolotl's own; use one of transformers'"
        raise ConfigError.at("optimizer", f"{message} names, or give a {_RECIPE}")
    keys = "optimizer", "optim_args", "learning_rate", "weight_decay", *Axolotl.for_some
    return Recipe.load({"base_model": "any"} | {key: cfg.get(key) for key in keys}).optimizer


class Plugin(BasePlugin):
    """Trains with our optimizer: by `downslope_recipe`, or else by axolotl's own keys."""

    def get_input_args(self) -> str:
        """Without this, axolotl's validation would drop our keys."""
        return f"{__name__}.Keys"

    def register(self, cfg: Any) -> None:
        """Checks the keys as they were typed, before axolotl adds defaults or loads a model."""
        problems = Problems()
        for key in map(str, cfg):
            is_ours = key.startswith("downslope") or key == "recipe"
            if key not in Keys.model_fields and (is_ours or nearest(key, Keys.model_fields, 0.85)):
                problems.add((key,), f"would be ignored. {choices(key, Keys.model_fields)}")
        for key in filter(cfg.get, ("relora", "relora_steps")):
            problems.add((key,), "edits the optimizer's state; leave out either it or the plugin")
        if cfg.get("deepspeed"):
            problems.add(("deepspeed",), NO_DEEPSPEED)
        problems.check()
        if (recipe := _recipe(cfg)) is None:
            return
        rate = as_arguments(recipe)["learning_rate"] or 0.0
        for name, key in _IN_THE_RECIPE.items():
            value = cfg.get(name)
            is_filled_in = cfg.get("use_ray") and value == _FILLED_IN.get(name)
            agrees = name == "learning_rate" and _is_rate(value, rate)
            if not (value is None or is_filled_in or agrees):
                remedy = f"remove it, and set {key} in the recipe"
                problems.add((name,), f"got {brief(value)}, but {_RECIPE} decides; {remedy}")
        problems.check()
        cfg["learning_rate"] = rate  # axolotl demands one.

    def post_trainer_create(self, cfg: Any, trainer: Any) -> None:
        """The last hook before training."""
        block = None
        if (recipe := _recipe(cfg)) is not None:  # Nobody typed axolotl's cosine and warmup.
            unset = defaults(trainer.args)
            trainer.args.lr_scheduler_type = type(trainer.args.lr_scheduler_type)(
                unset["lr_scheduler_type"]
            )
            trainer.args.warmup_steps = unset["warmup_steps"]
        elif trainer.optimizer_cls_and_kwargs:
            block, trainer.optimizer_cls_and_kwargs = _axolotl_optimizer(cfg), None
        convert(trainer, recipe, cfg.get("downslope_options"))
        trainer._block = block
