"""Multiplies every rate of a recipe by one factor."""

from collections.abc import Mapping
from typing import Any

from downslope.config.blocks import OptimizerBlock
from downslope.config.parsing import rule_blocks
from downslope.config.recipe import Recipe


def _scaled_block(
    stated: Mapping[str, Any], block: OptimizerBlock, factor: float, *, inherits: bool
) -> dict[str, Any]:
    """What a block inherits is scaled where it comes from."""
    changed = dict(stated)
    if (rate := getattr(block.options, "lr", None)) and ("lr" in stated or not inherits):
        changed["lr"] = float(f"{rate * factor:.6g}")
    if block.fallback and ("fallback" in stated or not inherits):
        own = stated.get("fallback") or block.fallback.stated
        follows = "lr" in block.fallback.given or (inherits and "type" not in own)
        changed["fallback"] = _scaled_block(own, block.fallback, factor, inherits=follows)
    return changed


def scaled(recipe: Recipe, factor: float) -> Recipe:
    """The recipe at another rate. It states each rate that is not inherited, defaults included."""
    data, main = recipe.to_dict(), recipe.optimizer
    data["optimizer"] = _scaled_block(data["optimizer"], main, factor, inherits=False)
    for rule, block in zip(data.get("groups", ()), rule_blocks(recipe), strict=True):
        if "optimizer" in rule:
            inherits = rule["optimizer"].get("type", main.type) == main.type
            rule["optimizer"] = _scaled_block(rule["optimizer"], block, factor, inherits=inherits)
    return Recipe.load(data)
