"""One training run of one recipe, and its record."""

import math
import statistics
import time
from collections.abc import Callable, Iterator
from contextlib import nullcontext
from dataclasses import dataclass, field
from itertools import islice, zip_longest
from typing import Any

import torch
from torch import Tensor, nn

from downslope.config.recipe import Recipe
from downslope.errors import NonFiniteError
from downslope.optimizer import Optimizer, build
from downslope.schedules.lengths import steps_in
from downslope.tools.compare import task as tasks
from downslope.tools.compare.task import Task


@dataclass
class Run:
    """One recipe at one rate, from one seed. The three lists have an entry for each evaluation."""

    name: str
    factor: float
    """What the recipe's rates were multiplied by."""
    seed: int
    recipe: dict[str, Any]
    """With those rates."""
    steps: list[int] = field(default_factory=list)
    seconds: list[float] = field(default_factory=list)
    """In forward passes, backward passes and steps, but not in loading data or evaluating."""
    losses: list[float] = field(default_factory=list)
    step_ms: float = 0.0
    """The median time of the optimizer's step alone, without what it does during backward."""
    state_bytes: int = 0
    batches: int = 0
    """A checksum of the first two batches and the last."""
    failure: str | None = None
    """Why it stopped early."""
    training_losses: list[float] = field(default_factory=list)
    """The mean since the evaluation before. The evaluation at step 0 has none."""
    peak_rates: list[float] = field(default_factory=list)
    """The highest rate that each group took, with an algorithm's own warmup or estimate."""
    peak_bytes: int = 0
    """Of weights, gradients, state and scratch, as `memory()` predicts it."""

    @property
    def rate(self) -> str:
        """The factor, as tables show it."""
        return f"x{float(f'{self.factor:.3g}'):g}"

    @property
    def real_rates(self) -> str:
        """The groups' different peak rates, as tables show them."""
        rates = list(dict.fromkeys(f"{rate:.3g}" for rate in sorted(self.peak_rates, reverse=True)))
        return f"{rates[0]} to {rates[-1]}" if len(rates) > 3 else ", ".join(rates) or "-"


class TrainingLoop:
    """A model and its optimizer, with each step timed."""

    def __init__(self, task: Task, recipe: Recipe, steps: int) -> None:
        self._task, self._accumulated = task, recipe.accumulation_steps
        self.model: nn.Module = tasks.fresh_model(task)
        per_epoch = (
            recipe.settings.steps_per_epoch or steps_in(task.data, self._accumulated) or None
        )
        self.optimizer: Optimizer = build(
            self.model, recipe, total_steps=steps, steps_per_epoch=per_epoch
        )
        self._devices = {param.device for param in self.model.parameters() if not param.is_cpu}
        self.seconds = 0.0
        self.step_seconds: list[float] = []

    def _now(self) -> float:
        for device in self._devices:
            torch.accelerator.synchronize(device)
        return time.perf_counter()

    def next_batches(self, batches: Iterator[Any]) -> list[Any]:
        """The batches of one step."""
        return list(islice(batches, self._accumulated))

    def step(self, batches: list[Any]) -> float:
        """Returns the training loss from before the step."""
        losses, passes = list[Tensor](), list[float]()

        def closure() -> Tensor:
            start, total = self._now(), torch.zeros(())
            self.optimizer.zero_grad()
            for at, batch in enumerate(batches, 1):
                loss = tasks.loss_of(self._task, self.model, batch) / len(batches)
                with self.optimizer.accumulating() if at < len(batches) else nullcontext():
                    self.optimizer.backward(loss)
                total = total + loss.detach()
            losses.append(total)
            passes.append(self._now() - start)
            return total

        start = self._now()
        self.optimizer.step(closure)
        seconds = self._now() - start
        self.seconds += seconds
        self.step_seconds.append(seconds - sum(passes))
        return losses[0].item()

    def held_out_loss(self) -> float:
        """At the evaluation weights."""
        with self.optimizer.eval_weights():
            return tasks.held_out_loss(self._task, self.model)


def train(task: Task, run: Run, steps: int, evaluations: int, tick: Callable[[], object]) -> None:
    """Fill in the record. An error while training ends this run only."""
    eval_steps = {round(steps * at / evaluations) for at in range(evaluations + 1)}
    with tasks.seeded(run.seed, task.data):
        loop = TrainingLoop(task, Recipe.load(run.recipe), steps)
        batches, training = tasks.batches(task, run.seed), list[float]()
        for step in range(steps + 1):
            taken = loop.next_batches(batches) if step else []
            if step in (1, 2, steps):
                run.batches = tasks.checksum(taken, run.batches)
            try:
                loss = loop.step(taken) if step else 0.0
                training += [loss] * bool(step)
                if step in eval_steps and math.isfinite(loss):
                    loss = loop.held_out_loss()
                if not math.isfinite(loss):
                    raise NonFiniteError(f"the loss is {loss}")
            except Exception as error:
                what = "diverged" if isinstance(error, NonFiniteError) else "failed"
                run.failure = f"{what} at step {step}: {error}"
                break
            rates = zip_longest(run.peak_rates, loop.optimizer.last_rates, fillvalue=0.0)
            run.peak_rates = [max(it, new if math.isfinite(new) else 0.0) for it, new in rates]
            if step in eval_steps:
                run.steps.append(step)
                run.seconds.append(loop.seconds)
                run.losses.append(loss)
                if step:
                    loop.optimizer.observe(loss)
                    run.training_losses.append(statistics.fmean(training))
                    training.clear()
            if step:
                tick()
    run.step_ms = 1e3 * statistics.median(loop.step_seconds or [0])
    memory = loop.optimizer.memory()
    run.state_bytes, run.peak_bytes = memory.total_bytes, memory.peak_bytes
