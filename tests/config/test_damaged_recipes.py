"""A damaged recipe gives a right result or a ConfigError."""

import copy
import functools

import pytest
import torch
import yaml
from torch import nn

import downslope as ds
from downslope.config import presets
from downslope.schedules.registry import find_schedule

from support.fuzzing import ODD, ROUNDS, damage, outcomes, spoil
from support.helpers import (
    KERNEL_TYPES,
    ROOT,
    code_blocks,
    params_of,
)

pytestmark = pytest.mark.filterwarnings("ignore")
SCRAPS = [
    *(b"", b"\n", b"&a ", b"*a", b"<<: ", b"!!set ", b"!!binary ", b"? ", b"[", b"{", b'"'),
    *(b"9" * 5000, b"2001-13-45", b"\\ud800", b"e999", b"\xff\xfe"),
]


def model():
    torch.manual_seed(0)
    return nn.Sequential(nn.Embedding(3, 32), nn.Linear(32, 2), nn.Linear(2, 2))


@functools.cache
def sound_recipes():
    texts = [
        text for page in ("recipes", "schedules") for text in code_blocks(f"docs/{page}.md", "yaml")
    ]
    texts += [
        (ROOT / "tests/data" / name).read_text()
        for name in ("ludwig_reviews.yaml", "modelscope_images.json")
    ]
    texts += [presets.path_of(name).read_text() for name in presets.summaries()]
    return [yaml.safe_load(text) for text in texts] * 3 + [
        *(ds.build(model(), name).defaults | {"type": name} for name in KERNEL_TYPES),
        *(
            {"type": "sgd", "momentum": 0.5, "schedule": schedule_block(name)}
            for name in ds.schedule_types()
        ),
    ]


def schedule_block(name):
    fields = find_schedule(name).model_fields
    needed = {
        key: [2] if key == "milestones" else 0.5 if "gamma" in key or "lr" in key else 2
        for key in fields
        if fields[key].is_required()
    }
    return {"type": name, "warmup": {"steps": 1}, "plateau": {"patience": 0}, **needed}


@functools.cache
def known_keys():
    schema = ds.json_schema()
    return [
        *sorted(
            {key for it in (schema, *schema["$defs"].values()) for key in it.get("properties", ())}
        ),
        3,
        None,
    ]


def use(source):
    """A recipe that is accepted is written back whole, and takes steps."""
    recipe = ds.Recipe.load(source)
    assert ds.Recipe.load(yaml.safe_load(recipe.dumps())) == recipe
    optimizer = ds.build(model(), recipe, total_steps=4, steps_per_epoch=2)
    optimizer._engine.backends.choice = "torch"  # Nothing here is worth compiling.
    assert str(optimizer.explain())
    if recipe.optimizer.type != "lbfgs" and not any(g["paged"] for g in optimizer.param_groups):
        for _ in range(5):
            for param in params_of(optimizer):
                param.grad = torch.ones_like(param)
            optimizer.step()
            optimizer.observe(1.0)


@ROUNDS
def test_damaged_recipes(rounds):
    def attempt(rng):
        data = copy.deepcopy(rng.choice(sound_recipes()))
        for _ in range(rng.choice([1, 1, 2, 3])):
            damage(data, rng, lambda _: ODD, known_keys())
        use(data)

    outcomes(attempt, rounds, ds.ConfigError)


@ROUNDS
def test_damaged_recipe_files(rounds, tmp_path):
    recipes = [ds.Recipe.load(data) for data in sound_recipes()[:10]]

    def attempt(rng):
        kind = rng.choice(["yaml", "json", "toml"])
        content = rng.choice(recipes).dumps(kind).encode(rng.choice(["utf-8"] * 4 + ["utf-16"]))
        (path := tmp_path / f"recipe.{kind}").write_bytes(spoil(content, rng, SCRAPS))
        use(path)

    outcomes(attempt, rounds, ds.ConfigError)
