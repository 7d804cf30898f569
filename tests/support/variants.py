"""For each option of an algorithm, two recipes that differ in that option alone."""

from typing import Literal, NamedTuple, get_args, get_origin

from downslope.algorithms.options import Options
from downslope.algorithms.registry import ALGORITHMS

from support.helpers import SHAPES

# What an option needs before it can matter, or a value where none can be guessed.
NEEDS = {
    "dampening": {"momentum": 0.9},
    "nesterov": {"momentum": 0.9},
    "decoupled_weight_decay": {"weight_decay": 0.1},
    "decouple": {"weight_decay": 0.1},
    "amsgrad": {"betas": (0.9, 0.9)},
    "safeguard_warmup": {"lr": 0.5},
    "adam_w_mode": {"weight_decay": 0.1},
    "weight_lr_power": {"warmup_steps": 10},
    "split_along": {"split": 2},
    "merge_dims": {"max_precond_dim": 6},
    ("adafactor", "lr"): {"relative_step": False, "lr": 0.01},
    ("lamb", "max_unorm"): {"weight_decay": 0.1},
    ("lars", "max_unorm"): {"weight_decay": 0.1},
}
VALUES = {
    "growth_rate": [1.05],
    "d0": [1e-3],
    "warmup_steps": [20],
    "split": [2],
    "max_precond_dim": [5],
    "adjust_lr_fn": ["match_rms_adamw", "sqrt_max"],
    "decay_rate": [-0.5],
    "max_unorm": [0.1],
    ("adafactor", "eps"): [(0.1, 1e-3), (1e-30, 2.0)],
    ("muon", "eps"): [50.0],
}
# SOAP's result is only defined where every Gram matrix has distinct eigenvalues.
SHAPES_FOR = {
    "muon": [(8, 20), (20, 6), (8, 20), (4, 6, 4)],
    "soap": [(8, 8), (8, 8), (2, 3, 6), (2,)],
}
# These have tests of their own: they act between groups, or only as rounding does.
ELSEWHERE = {"shared_estimate", "precision"}


class Variant(NamedTuple):
    option: str
    base: dict
    changed: dict

    def __str__(self):
        return f"{self.changed['type']}-{self.option}={self.changed.get(self.option)}"


def _other_values(field):
    default = field.default
    if get_origin(field.annotation) is Literal:
        return [value for value in get_args(field.annotation) if value != default]
    if isinstance(default, bool):
        return [not default]
    if isinstance(default, int):
        return [default + 2]
    if isinstance(default, tuple):
        return [(*default[:i], default[i] / 2, *default[i + 1 :]) for i in range(len(default))]
    if not default or default < 1e-5:
        return [0.1]
    return [default / 2]


def variants(name):
    found = []
    for option, field in ALGORITHMS[name].options.model_fields.items():
        if option in ELSEWHERE or (option in Options.model_fields and option != "maximize"):
            continue
        base = {"type": name, **NEEDS.get((name, option), NEEDS.get(option, {}))}
        values = VALUES.get((name, option), VALUES.get(option)) or _other_values(field)
        found += [Variant(option, base, base | {option: value}) for value in values]
    if name == "adafactor":  # This option cannot change alone.
        found = [v for v in found if v.option != "relative_step"]
        found.append(
            Variant(
                "relative_step", {"type": name}, {"type": name, "relative_step": False, "lr": 0.1}
            )
        )
    return found


def shapes_for(name):
    return SHAPES_FOR.get(name, [*SHAPES, (3, 4, 5)])


def fullest(name):
    """The options under which the algorithm has the most state."""
    algorithm = ALGORITHMS[name]

    def slots(recipe):
        options = {key: value for key, value in recipe.items() if key != "type"}
        return len(algorithm.slots(algorithm.options(**options), (8, 8)))

    return max([{"type": name}, *(variant.changed for variant in variants(name))], key=slots)
