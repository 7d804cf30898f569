"""Plans and runs a comparison."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import replace
from importlib.util import find_spec
from pathlib import Path
from typing import Annotated, Any

from pydantic import Field

from downslope.algorithms.options import Positive, PositiveCount
from downslope.config.recipe import Recipe, RecipeSource, as_json_data, plateaus
from downslope.errors import ConfigError
from downslope.tools.compare import records, runs
from downslope.tools.compare import task as tasks
from downslope.tools.compare.comparison import Comparison
from downslope.tools.compare.runs import Run, TrainingLoop
from downslope.tools.compare.sweep import scaled
from downslope.tools.compare.task import Task
from downslope.validation import Block, brief, plain, validate

SWEEP = (1 / 3, 1.0, 3.0)


class _Settings(Block):
    steps: PositiveCount
    sweep: Annotated[list[Positive], Field(min_length=1)]
    seeds: PositiveCount
    evaluations: PositiveCount
    eval_batches: PositiveCount | None


def _named(recipes: Any) -> dict[str, Recipe]:
    if isinstance(recipes, Mapping) and not {"type", "optimizer"} & recipes.keys():
        return {str(name): Recipe.load(source) for name, source in recipes.items()}
    if not isinstance(recipes := plain(recipes), tuple):
        message = "expected a list of recipes, or a mapping from names to recipes"
        raise ConfigError.at("recipes", f"got {brief(recipes)}; {message}")
    named: dict[str, Recipe] = {}
    for source in recipes:
        recipe = Recipe.load(source)
        stem = os.fspath(source) if isinstance(source, str | os.PathLike) else recipe.optimizer.type
        names = (stem, *(f"{stem} ({count})" for count in range(2, len(recipes) + 2)))
        named[next(name for name in names if name not in named)] = recipe
    return named


def _dry_run(task: Task, recipe: Recipe, steps: int) -> list[Any]:
    """Two untimed steps, to raise any errors and compile the kernels before the real runs.

    Returns each group's rate after them.
    """
    with tasks.seeded(0, task.data):
        loop, batches = TrainingLoop(task, recipe, steps), tasks.batches(task, 0)
        for _ in range(min(2, steps)):
            loop.step(loop.next_batches(batches))
        with loop.optimizer.eval_weights():
            return [group["lr"] for group in loop.optimizer.param_groups]


def _factors(task: Task, name: str, recipe: Recipe, settings: _Settings) -> list[float]:
    """The factors to multiply a recipe's rates by. One without a rate runs once."""
    if any(plateau.mode == "max" for plateau in plateaus(recipe)):
        message = "has a plateau of mode max, but it would watch the held-out loss; use min"
        raise ConfigError.at(("recipes", name), message)
    factors = sorted(set(settings.sweep))
    rates = _dry_run(task, scaled(recipe, factors[0]), settings.steps)
    if len(factors) > 1 and scaled(recipe, factors[0]) == scaled(recipe, factors[-1]):
        return [1.0]
    varies = len(factors) == 1 or rates != _dry_run(
        task, scaled(recipe, factors[-1]), settings.steps
    )
    if not varies and any(rates):
        message = "has a schedule that ignores lr, so it cannot be swept; change it, or sweep=[1]"
        raise ConfigError.at(("recipes", name), message)
    return factors


def _config(task: Task, settings: _Settings) -> dict[str, Any]:
    """What must be the same for runs to be compared."""
    with tasks.seeded(0, task.data):
        model = tasks.fresh_model(task)
        first = {"first_batch": tasks.checksum(next(tasks.batches(task, 0)))}
    loss = tasks.held_out_loss(task, model)
    if not abs(loss) < float("inf"):
        raise ConfigError.at("loss", f"is {loss} before any step; fix the model or the data")
    return {
        "length": settings.steps,
        "number_of_evaluations": settings.evaluations,
        "starting_loss": loss,
    } | first


def _require_same_batches(run: Run, done: Sequence[Run]) -> None:
    def kind(it: Run) -> tuple[Any, ...]:
        return it.seed, it.recipe.get("accumulation_steps", 1), it.failure

    if not run.failure and any(kind(it) == kind(run) and it.batches != run.batches for it in done):
        raise ConfigError.at(
            "data",
            "gave other batches in another run, so the comparison would not be fair; "
            "pass a list of batches, or a function from a seed to batches",
        )


def compare(
    recipes: Sequence[RecipeSource] | Mapping[str, RecipeSource],
    task: Task | None = None,
    *,
    steps: int = 300,
    sweep: Sequence[float] = SWEEP,
    seeds: int = 1,
    evaluations: int = 6,
    eval_batches: int | None = None,
    output: str | os.PathLike[str] | None = "comparison.html",
    progress: bool = True,
) -> Comparison:
    """Train with each recipe at each rate, from the same start and on the same batches.

    `sweep` has the factors that all of a recipe's rates are multiplied by. Without a `task`, a
    small transformer learns text. A run has `evaluations` after its start, each on the first
    `eval_batches` held-out batches, or on all. The report goes to `output`, and the numbers to a
    JSON file beside it, after every run. Runs that this file already has are not made again.
    """
    needed = ["tqdm", *["matplotlib", "jinja2"] * (output is not None)]
    if missing := [name for name in needed if not find_spec(name)]:
        raise ImportError(f"compare needs the `compare` extra: pip install {' '.join(missing)}")
    from tqdm.auto import tqdm

    from downslope.tools.compare.text_task import text_task

    given = {"steps": steps, "sweep": sweep, "seeds": seeds, "evaluations": evaluations}
    settings, named = validate(_Settings, given | {"eval_batches": eval_batches}), _named(recipes)
    if not named:
        raise ConfigError.at("recipes", "is empty; give at least one")
    if not isinstance(task, Task | None):
        raise ConfigError.at("task", f"got {brief(task)}; expected a Task")
    page = None if output is None else Path(output)
    if page and (page.suffix != ".html" or not page.parent.is_dir()):
        raise ConfigError.at("output", f"got {page}; expected a .html file in a folder that exists")
    most = settings.steps * max(recipe.accumulation_steps for recipe in named.values())
    task = tasks.repeatable(task or text_task(), most, settings.eval_batches)
    config = _config(task, settings)
    earlier = records.read(page.with_suffix(".json"), config) if page else []
    factors = {name: _factors(task, name, recipe, settings) for name, recipe in named.items()}
    planned = [
        Run(name, factor, seed, as_json_data(scaled(recipe, factor)))
        for seed in range(settings.seeds)
        for name, recipe in named.items()
        for factor in factors[name]
    ]
    done: list[Run] = []
    with tqdm(total=len(planned) * settings.steps, unit="step", disable=not progress) as bar:
        for run in planned:
            bar.set_description(f"{run.name} {run.rate}, seed {run.seed}")
            cached = [it for it in earlier if (it.recipe, it.seed) == (run.recipe, run.seed)]
            earlier = [it for it in earlier if it not in cached]
            # A failed run is repeated, since its error may have been transient, such as OOM.
            if cached and not (cached[0].failure or "").startswith("failed"):
                run = replace(cached[0], name=run.name, factor=run.factor)
            else:
                runs.train(task, run, settings.steps, settings.evaluations, bar.update)
            _require_same_batches(run, done)
            done.append(run)
            bar.update(len(done) * settings.steps - bar.n if progress else 0)
            if page:
                _write(page, config, Comparison(settings.steps, len(planned), done), earlier)
    return Comparison(settings.steps, len(planned), done)


def _write(page: Path, config: dict[str, Any], comparison: Comparison, earlier: list[Run]) -> None:
    from downslope.tools.compare import report

    records.write(page.with_suffix(".json"), config, comparison, earlier)
    report.write(page, comparison)
