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

from support.fuzzing import (
    ODD,
    OPTION_SCHEDULES,
    TRANSFORMS,
    damage,
    outcomes,
    spoil,
    with_features,
    with_rounds,
)
from support.helpers import (
    KERNEL_TYPES,
    ROOT,
    assert_equal,
    code_blocks,
    params_of,
    through_a_file,
)

pytestmark = pytest.mark.filterwarnings("ignore")
SCRAPS = [
    *(b"", b"\n", b"&a ", b"*a", b"<<: ", b"!!set ", b"!!binary ", b"? ", b"[", b"{", b'"'),
    *(b"9" * 5000, b"2001-13-45", b"\\ud800", b"e999", b"\xff\xfe"),
]
SETTINGS = {
    "gradients": ["release", "compress", "offload"],
    "layer_decay": [0.5],
    "monitor": [True, 2, {"every": 1, "history": 2, "spike": 3, "log": "tensors"}],
    "clip": [1.0, {"percentile": 50, "value": 0.5}],
    "schedule": ["cosine", {"type": "cosine", "min_lr": 1e-5, "warmup": 1, "plateau": {}}],
}
RULES = [
    {"match": {"role": "bias"}, "name": "biases", "optimizer": {"weight_decay": 0, "ema": False}},
    {"match": {"role": "embedding"}, "lr_scale": 2.0, "optimizer": {"type": "lion_4bit"}},
    {"match": {"ndim": 2}, "combine": True, "lr_scale": 0.5, "name": "matrices"},
    {"match": {"regex": "^2"}, "combine": True, "optimizer": {"cautious": True, "update_clip": 1}},
    {
        "match": {"role": "head"},
        "optional": True,
        "option_schedules": {"weight_decay": {"type": "cosine", "from": 0.2, "to": 0.1}},
    },
]


def model():
    torch.manual_seed(0)
    return nn.Sequential(nn.Embedding(3, 32), nn.Linear(32, 2), nn.Linear(2, 2))


@functools.cache
def sound_recipes():
    pages = "recipes", "schedules", "transforms"
    texts = [text for page in pages for text in code_blocks(f"docs/{page}.md", "yaml")]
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
        *OPTION_SCHEDULES,
        3,
        None,
    ]


def built(recipe):
    network = model()
    try:
        optimizer = ds.build(network, recipe, total_steps=4, steps_per_epoch=2)
    except ds.ConfigError:
        assert not any(param._post_accumulate_grad_hooks for param in network.parameters())
        raise
    optimizer._engine.backends.choice = "torch"  # Nothing here is worth compiling.
    return optimizer


def take_steps(optimizer, count):
    for _ in range(count):
        optimizer.backward(sum(param.sum() for param in params_of(optimizer)))
        optimizer.step()
        optimizer.zero_grad()
        optimizer.observe(1.0)


def use(source):
    """A recipe that is accepted is written back whole, takes steps, and resumes exactly."""
    recipe = ds.Recipe.load(source)
    written = ds.Recipe.load(yaml.safe_load(recipe.dumps()))
    assert written == recipe
    optimizer, resumed = built(recipe), built(written)
    assert str(optimizer.explain())
    if recipe.optimizer.type == "lbfgs" or any(map(is_paged, optimizer.param_groups)):
        return
    take_steps(optimizer, 3)
    with optimizer.eval_weights():
        for param, saved in zip(params_of(resumed), params_of(optimizer), strict=True):
            param.detach().copy_(saved.detach())
        resumed.load_state_dict(through_a_file(optimizer.state_dict()))
    resumed.train()
    take_steps(optimizer, 2)
    take_steps(resumed, 2)
    assert_equal(params_of(resumed), params_of(optimizer))
    assert not recipe.settings.monitoring or str(optimizer.stats_history())


def is_paged(group):
    """A damaged `page_dir` could name any folder."""
    return group["paged"] or group["page_dir"]


def featured(rng):
    """A sound recipe, but for features that do not go together."""
    transforms = {key: rng.choice(TRANSFORMS[key]) for key in some(rng, TRANSFORMS)}
    schedules = {key: OPTION_SCHEDULES[key] for key in some(rng, OPTION_SCHEDULES)}
    block = {"type": rng.choice(KERNEL_TYPES), "min_quantized_size": 0}
    block = with_features(block | {"state_bits": rng.choice([4, 8, 32])}, transforms, schedules)
    data = {"option_schedules": block.pop("option_schedules", {}), "optimizer": block}
    data |= {key: rng.choice(SETTINGS[key]) for key in some(rng, SETTINGS)}
    return data | {"groups": [RULES[at] for at in some(rng, range(len(RULES)))]}


def some(rng, keys):
    return [key for key in keys if rng.random() < 0.35]


def sound(rng):
    return copy.deepcopy(rng.choice(sound_recipes()) if rng.random() < 0.5 else featured(rng))


@with_rounds(100)
def test_damaged_recipes(rounds):
    def attempt(rng):
        data = sound(rng)
        for _ in range(rng.choice([0, 1, 1, 1, 2, 3])):
            damage(data, rng, lambda _: ODD, known_keys())
        before = repr(data)
        try:
            use(data)
        finally:
            assert repr(data) == before

    outcomes(attempt, rounds, ds.ConfigError)


@with_rounds(250)
def test_damaged_recipe_files(rounds, tmp_path):
    def attempt(rng):
        kind = rng.choice(["yaml", "json", "toml"])
        content = (
            ds.Recipe.load(sound(rng)).dumps(kind).encode(rng.choice(["utf-8"] * 4 + ["utf-16"]))
        )
        (path := tmp_path / f"recipe.{kind}").write_bytes(spoil(content, rng, SCRAPS))
        use(path)

    outcomes(attempt, rounds, ds.ConfigError)
