"""Ludwig's `learning_rate_scheduler` block, and its older flat spellings."""

import math
from collections.abc import Mapping
from typing import Annotated, Any, Literal

from pydantic import Field

from downslope.algorithms.options import Count
from downslope.compat.builder import RecipeBuilder
from downslope.compat.ludwig.trainer import Trainer
from downslope.errors import Path, choices
from downslope.schedules.ludwig import DECAY_KEYS, WARMUP_KEYS, Ludwig
from downslope.validation import B, Block, brief

FLAT = {
    "decay": "decay",
    "decay_rate": "decay_rate",
    "decay_steps": "decay_steps",
    "staircase": "staircase",
    "learning_rate_warmup_epochs": "warmup_evaluations",
    "reduce_learning_rate_on_plateau": "reduce_on_plateau",
    "reduce_learning_rate_on_plateau_patience": "reduce_on_plateau_patience",
    "reduce_learning_rate_on_plateau_rate": "reduce_on_plateau_rate",
    "reduce_learning_rate_eval_metric": "reduce_eval_metric",
    "reduce_learning_rate_eval_split": "reduce_eval_split",
}
"""Keys that stood in the trainer before Ludwig 0.7, with their names in the scheduler block."""
_CURVE_KEYS = ("decay", *WARMUP_KEYS, *(key for keys in DECAY_KEYS.values() for key in keys))
_LOWER_IS_BETTER = ("loss", "_error", "cross_entropy", "perplexity", "huber", "corn")
"""The endings of Ludwig's metrics of which less is better."""
_HIGHER_IS_BETTER = """
    accuracy accuracy_micro anomaly_auroc bleu f1_max hits_at_k jaccard precision r2 recall roc_auc
    rouge sequence_accuracy specificity token_accuracy
"""
_WITHOUT_MOMENTUM = ("adadelta", "adafactor", "adagrad", "lbfgs")


class _Plateau(Block):
    reduce_on_plateau: Count = 0
    reduce_on_plateau_patience: Count = 10
    reduce_on_plateau_rate: Annotated[float, Field(ge=0, le=1)] = 0.1
    reduce_eval_metric: str = "loss"
    reduce_eval_split: Literal["training", "validation", "test"] = "training"


class _Keys:
    """The scheduler's keys, wherever in the trainer each of them stands."""

    def __init__(self, section: Mapping[str, Any], trainer: Path, builder: RecipeBuilder) -> None:
        self.path, self.builder = (*trainer, "learning_rate_scheduler"), builder
        block = builder.mapping(section.get("learning_rate_scheduler"), self.path)
        self._moved: dict[str, Path] = {}
        if "type" in block and "decay" not in block and block["type"] in tuple(DECAY_KEYS):
            block["decay"], self._moved["decay"] = block.pop("type"), (*self.path, "type")
            self.note("decay", "is read as decay. Ludwig ignores it, and does not decay")
        self.given = builder.pick(block, (*_CURVE_KEYS, *_Plateau.model_fields), self.path)
        for old in filter(section.__contains__, FLAT):
            key, value = FLAT[old], section[old]
            if key in self.given:
                builder.note((*trainer, old), f"is not used: learning_rate_scheduler.{key} wins")
                continue
            if isinstance(value, bool) and key == "decay":
                value = "exponential" if value else None
            elif isinstance(value, bool) and key == "reduce_on_plateau":
                value = int(value)
            self.given[key], self._moved[key] = value, (*trainer, old)

    def origin(self, key: str) -> Path:
        return self._moved.get(key, (*self.path, key))

    def note(self, key: str, message: str) -> None:
        self.builder.note(self.origin(key), message)

    def read(self, model: type[B]) -> B:
        return self.builder.read_scattered(model, self.given, self.origin)


def _plateau(options: _Plateau, keys: _Keys) -> dict[str, Any]:
    if not options.reduce_on_plateau:
        for key, field in _Plateau.model_fields.items():
            if getattr(options, key) != field.default:
                keys.note(key, "is not used, as reduce_on_plateau is 0")
        return {}
    metric = options.reduce_eval_metric
    falls = metric.endswith(_LOWER_IS_BETTER)
    if not falls and metric not in _HIGHER_IS_BETTER.split():
        hint = choices(metric, ["loss", *_HIGHER_IS_BETTER.split()])
        message = f"unknown metric {brief(metric)}. {hint}; or one of Ludwig's errors and losses"
        keys.builder.problems.add(keys.origin("reduce_eval_metric"), message)
    split = options.reduce_eval_split
    message = f"call optimizer.observe with the {split} {metric} at each evaluation"
    if options.reduce_on_plateau > 1:
        message += ". Each reduction counts once; Ludwig applies the earlier ones twice for a batch"
    keys.note("reduce_on_plateau", message)
    keys.builder.origins["schedule", "plateau", "factor"] = keys.origin("reduce_on_plateau_rate")
    return {
        "mode": "min" if falls else "max",
        "factor": options.reduce_on_plateau_rate,
        "patience": options.reduce_on_plateau_patience,
        "max_reductions": options.reduce_on_plateau,
        "metric": metric,
    }


def _curve(options: Ludwig, keys: _Keys) -> dict[str, Any]:
    """The keys that act under this decay. Saved files have all the others, at their defaults."""
    warmup_keys = () if options.own_warmup else WARMUP_KEYS
    used = ("decay", *DECAY_KEYS.get(options.decay or "", ()), *warmup_keys)
    fields = Ludwig.model_fields
    changed = [key for key in _CURVE_KEYS if getattr(options, key) != fields[key].default]
    for key in changed:
        if key not in used:
            keys.note(key, f"is not used with decay: {options.decay or 'null'}")
    if options.decay == "polynomial" and (options.warmup_fraction or options.warmup_evaluations):
        keys.note("decay", "falls from the end of the warmup. Ludwig subtracts the warmup twice")
    if options.decay == "one_cycle" and options.max_lr is None:
        keys.note(
            "decay",
            "peaks at the learning rate. Without max_lr, Ludwig peaks at the learning rate over "
            "div_factor and final_div_factor",
        )
    shares = options.wsd_warmup_fraction + options.wsd_stable_fraction + options.wsd_decay_fraction
    if options.decay == "wsd" and not math.isclose(shares, 1):
        keys.note("wsd_decay_fraction", "is not used: as in Ludwig, the decay takes what is left")
    return {key: getattr(options, key) for key in changed if key in used}


def _lengths(options: Ludwig, run: Trainer, k: int) -> dict[str, int]:
    """The trainer's keys that the curve depends on."""
    names = ["steps_per_checkpoint", "checkpoints_per_epoch"] if options.needs_interval else []
    names += ["train_steps"] if (run.train_steps or 0) % k else []
    return {name: getattr(run, name) for name in names if getattr(run, name)}


def read(
    section: Mapping[str, Any],
    run: Trainer,
    optimizer: Mapping[str, Any],
    path: Path,
    builder: RecipeBuilder,
) -> None:
    """Put the schedule into the recipe, if the rate ever changes."""
    keys = _Keys(section, path, builder)
    options, reductions = keys.read(Ludwig), keys.read(_Plateau)
    has_warmup = options.warmup_fraction or options.warmup_evaluations
    acts = options.decay or has_warmup or reductions.reduce_on_plateau
    if acts and optimizer.get("type") == "adafactor" and "lr" not in optimizer:
        builder.note(keys.path, "is not used: under relative_step, adafactor sets its own rate")
        return
    schedule: dict[str, Any] = {}
    if curve := _curve(options, keys):
        lengths = _lengths(options, run, builder.recipe.get("accumulation_steps", 1))
        schedule = {"type": Ludwig.name, "interval": "micro_batch", **curve, **lengths}
        builder.origins |= {("schedule", key): keys.origin(key) for key in curve}
        builder.origins |= {("schedule", key): (*path, key) for key in lengths}
    if options.decay == "one_cycle" and optimizer.get("type") in _WITHOUT_MOMENTUM:
        schedule["cycle_momentum"] = False
        keys.note("decay", "cycles the rate alone. Ludwig refuses an optimizer without momentum")
    if plateau := _plateau(reductions, keys):
        schedule = {"type": "constant", **schedule, "plateau": plateau}
    if schedule:
        builder.put("schedule", schedule, keys.path)
