"""Says what a trainer ran, beside its saved weights and in its model card."""

from pathlib import Path
from textwrap import indent

from downslope.config.files import write_file
from downslope.config.groups import Group, group_names
from downslope.config.recipe import Recipe
from downslope.errors import ConfigError
from downslope.optimizer import Optimizer
from downslope.schedules.bound import initial_value

RECIPE_FILE = "downslope_recipe.yaml"
_HEADING = "\n### Optimizer recipe\n"


def base_rates(optimizer: Optimizer) -> list[float | None]:
    """Each group's rate before any schedule."""
    return [initial_value(group, "lr") for group in optimizer.param_groups]


def _unscheduled(group: Group, key: str) -> float | None:
    """An option before any schedule, without the rounding errors of its multipliers."""
    value = initial_value(group, key, 0)
    return None if value is None else float(f"{value:.12g}")


def record(optimizer: Optimizer, recipe: Recipe, notes: list[str]) -> str:
    """The recipe as YAML, under comments on the groups, which a resume may have changed."""
    groups = optimizer.param_groups
    lines = [
        f"{name}: {group['type']}, lr {_unscheduled(group, 'lr')}, "
        f"weight_decay {_unscheduled(group, 'weight_decay')}, "
        f"{sum(it.requires_grad for it in group['params'])} trainable tensors"
        for name, group in zip(group_names(groups), groups, strict=True)
    ]
    comments = "\n".join(["The groups that ran:", *lines, *notes, ""])
    try:
        return indent(comments, "# ") + recipe.dumps()
    except ConfigError as error:  # It holds a Python function.
        return indent(
            f"{comments}No file can hold this recipe: {error}\n{recipe.to_dict()}\n", "# "
        )


def save_record(folder: str, text: str) -> None:
    """Into a folder of weights, which may not exist yet."""
    Path(folder).mkdir(parents=True, exist_ok=True)
    write_file(Path(folder, RECIPE_FILE), text)


def add_to_card(folder: str, text: str) -> None:
    """As the model card's last section. An indented block cannot be closed by what it holds."""
    if (card := Path(folder, "README.md")).exists():
        before = card.read_text("utf-8").partition(_HEADING)[0]
        section = f"{_HEADING}\nThe optimizer is downslope's.\n\n{indent(text, '    ')}"
        write_file(card, before + section)
