"""Multiplies every rate of a recipe by one factor."""

from collections.abc import Mapping
from typing import Any

from downslope.config.blocks import OptimizerBlock, parse_block
from downslope.config.recipe import Recipe


def _scaled_block(
    stated: Mapping[str, Any], block: OptimizerBlock, factor: float, *, inherits: bool
) -> dict[str, Any]:
    """What a block inherits is scaled where it comes from."""
    changed = dict(stated)
    if (rate := getattr(block.options, "lr", None)) and ("lr" in stated or not inherits):
        changed["lr"] = float(f"{rate * factor:.6g}")
    if block.fallback and ("fallback" in stated or not inherits):
        changed["fallback"] = _scaled_block(
            block.fallback.stated, block.fallback, factor, inherits=False
        )
    return changed


def scaled(recipe: Recipe, factor: float) -> Recipe:
    """The recipe at another rate. It states each rate, defaults included."""
    data, main = recipe.to_dict(), recipe.optimizer
    data["optimizer"] = _scaled_block(data["optimizer"], main, factor, inherits=False)
    for rule in data.get("groups", ()):
        if "optimizer" in rule:
            block = parse_block(rule["optimizer"], (), main)
            inherits = block.type == main.type
            rule["optimizer"] = _scaled_block(rule["optimizer"], block, factor, inherits=inherits)
    return Recipe.load(data)
