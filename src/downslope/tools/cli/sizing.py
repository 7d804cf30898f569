"""The `memory` command."""

from collections.abc import Iterator, Sequence
from typing import Any

import click
import torch
from pydantic import ByteSize, TypeAdapter, ValidationError
from torch import nn

from downslope.config import presets
from downslope.config.recipe import Recipe
from downslope.gradients.modes import MODES
from downslope.memory import Memory
from downslope.optimizer import build
from downslope.tables import table
from downslope.tools.cli.models import load_model, trust_option
from downslope.tools.cli.output import json_option, print_json
from downslope.tools.cli.recipe_options import with_placeholder_lengths

_TYPES = "adamw", "adamw_8bit", "adamw_4bit", "adafactor"
_HOST = "host is what offload needs in the host's memory. The peak and the budget leave it out."
_ONE_BATCH = "If you accumulate gradients, add --accumulating: release then saves nothing."


def _budget(_: click.Context, __: click.Parameter, text: str | None) -> int | None:
    if text is None:
        return None
    problem = click.BadParameter(f"expected a size with its unit, as in 24GB or 80GiB; got {text}")
    if not text.strip().endswith(("B", "b")):
        raise problem
    try:
        return int(TypeAdapter(ByteSize).validate_python(text.strip()))
    except ValidationError:
        raise problem from None


def _recipes(names: Sequence[str], modes: Sequence[str]) -> Iterator[tuple[str, Recipe]]:
    for name in names or [*_TYPES, *presets.summaries()]:
        recipe = Recipe.load(name)
        its_modes = modes or (MODES if not names and name in _TYPES else ())
        for mode in its_modes:
            yield name, Recipe.load(recipe.to_dict() | {"gradients": mode})
        if not its_modes:
            yield name, recipe


def _predict(model: nn.Module, recipe: Recipe, device: torch.device, accumulating: bool) -> Memory:
    optimizer = build(model, with_placeholder_lengths(recipe))
    return optimizer.memory(device=device, accumulating=accumulating)


def _record(name: str, recipe: Recipe, memory: Memory, budget: int | None) -> dict[str, Any]:
    return {
        "recipe": name,
        "gradients": recipe.settings.gradients,
        "weight_bytes": memory.weight_bytes,
        "state_bytes": 0 if memory.host_bytes else memory.total_bytes - memory.paged_bytes,
        "paged_bytes": memory.paged_bytes,
        "gradient_bytes": memory.gradient_bytes,
        "scratch_bytes": memory.scratch_bytes,
        "peak_bytes": memory.peak_bytes,
        "host_bytes": memory.host_bytes,
        "fits": None if budget is None else memory.peak_bytes <= budget,
        "notes": memory.notes,
    }


def _text(report: dict[str, Any]) -> str:
    records, budget = report["recipes"], report["budget_bytes"]
    largest = max(record["peak_bytes"] for record in records)
    unit, scale = ("GB", 1e9) if largest >= 1e10 else ("MB", 1e6)
    columns = {"weights": "weight_bytes", "state": "state_bytes"}
    if any(record["paged_bytes"] for record in records):
        columns["paged"] = "paged_bytes"
    columns |= {"grads": "gradient_bytes", "scratch": "scratch_bytes", "peak": "peak_bytes"}
    if offloads := any(record["host_bytes"] for record in records):
        columns["host"] = "host_bytes"
    rows = [["recipe", "gradients", *(f"{it:>8}" for it in columns), "bytes/weight", "fits"]]
    for record in records:
        sizes = (f"{record[key] / scale:8.1f}" for key in columns.values())
        per_weight = f"{record['peak_bytes'] / max(1, report['weights']):12.2f}"
        fits = "yes" if record["fits"] else "no"
        rows.append([record["recipe"], record["gradients"], *sizes, per_weight, fits])
    lines = [
        f"{report['weights']:,} weights in {' and '.join(report['dtypes'])}, "
        f"{report['trainable']:,} of them trainable, on {report['device']}. Sizes are in {unit}.",
        "",
        table(row[:-1] if budget is None else row for row in rows),
        "",
        "Leave room for activations and for torch itself, which the peak does not include.",
        *[_HOST] * offloads,
        *[_ONE_BATCH] * (not report["accumulating"]),
        *dict.fromkeys(note for record in records for note in record["notes"]),
    ]
    return "\n".join(lines)


@click.command("memory")
@click.argument("model_name", metavar="MODEL")
@click.argument("recipes", nargs=-1)
@click.option("--budget", metavar="SIZE", callback=_budget, help="Mark what fits, as in 24GB.")
@click.option(
    "--gradients",
    "modes",
    type=click.Choice(list(MODES)),
    multiple=True,
    help="Use this mode in each recipe. It can be repeated.",
)
@click.option(
    "--dtype",
    type=click.Choice(["bfloat16", "float16", "float32"]),
    help="The weights' dtype. By default, the model's own.",
)
@click.option(
    "--device",
    type=click.Choice(["cpu", "cuda"]),
    help="Where you will train. By default cuda, if this machine has it.",
)
@click.option("--accumulating", is_flag=True, help="A step has several micro-batches.")
@trust_option
@json_option
def command(
    model_name: str,
    recipes: tuple[str, ...],
    budget: int | None,
    modes: tuple[str, ...],
    dtype: str | None,
    device: str | None,
    accumulating: bool,
    trust_remote_code: bool,
    as_json: bool,
) -> None:
    """Predict the peak memory of training MODEL with each recipe.

    MODEL is a Hugging Face name, folder or config.json; no weights are fetched. Or it is
    FILE.py:NAME, for a module or a function that returns one.

    RECIPES are type names, files or presets; by default, some common types and all presets.
    """
    chosen = list(_recipes(recipes, modes))
    model = load_model(model_name, trust_remote_code=trust_remote_code)
    if dtype:
        model.to(getattr(torch, dtype))
    place = torch.device(device or ("cuda" if torch.cuda.is_available() else "cpu"))
    records = [
        _record(name, it, _predict(model, it, place, accumulating), budget) for name, it in chosen
    ]
    params = list(model.parameters())
    report = {
        "weights": sum(param.numel() for param in params),
        "trainable": sum(param.numel() for param in params if param.requires_grad),
        "dtypes": sorted({str(param.dtype).removeprefix("torch.") for param in params}),
        "device": place.type,
        "accumulating": accumulating,
        "budget_bytes": budget,
        "recipes": sorted(records, key=lambda record: -record["peak_bytes"]),
    }
    print_json(report) if as_json else click.echo(_text(report))
