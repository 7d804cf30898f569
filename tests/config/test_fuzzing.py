"""Damaged recipes and checkpoints give a right result, ConfigError or CheckpointError."""

import copy
import functools
import math
import random

import pytest
import torch
import yaml
from torch import nn

import downslope as ds
from downslope.config import presets
from downslope.schedules.registry import find_schedule

from support.helpers import (
    KERNEL_TYPES,
    ROOT,
    assert_equal,
    assert_same_optimizer,
    code_blocks,
    params_of,
    train,
)
from support.variants import fullest

pytestmark = pytest.mark.filterwarnings("ignore")
ROUNDS = pytest.mark.parametrize("rounds", [300, pytest.param(20_000, marks=pytest.mark.full)])
ODD = [
    *(None, True, False, 0, 1, -1, 2, 7, 0.5, -0.5, 1e-320, 1e308, 2**63, 10**400, math.inf),
    *(math.nan, "", "x", "2e-5", "10%", "3 epochs", "none", "cosine", "muon", "lbfgs", "epoch"),
    *("(", "\0", "\ud800", b"x", [], [0], [0.5, 0.5], [[1]], ["x", None]),
    *({}, {1: 2}, {"type": "linear"}, {"steps": 0}),
]
SCRAPS = [
    *(b"", b"\n", b"&a ", b"*a", b"<<: ", b"!!set ", b"!!binary ", b"? ", b"[", b"{", b'"'),
    *(b"9" * 5000, b"2001-13-45", b"\\ud800", b"e999", b"\xff\xfe"),
]


def places(data):
    """Every container in `data`, with each of its keys."""
    if isinstance(data, dict | list):
        for key in list(data) if isinstance(data, dict) else range(len(data)):
            yield data, key
            yield from places(data[key])


def damage(data, rng, values, keys):
    """Make one change in place, and return the key that it was at."""
    everywhere = list(places(data))
    if not everywhere:
        return None
    container, key = rng.choice(everywhere)
    donor, given = rng.choice(everywhere)
    value = copy.deepcopy(rng.choice([donor[given], *rng.choices(values(container[key]), k=4)]))
    kind = rng.choice(["replace"] * 3 + ["delete", "add"])
    if kind == "delete":
        del container[key]
    elif kind == "add" and isinstance(container, dict):
        container[key := rng.choice(keys)] = value
    else:
        container[key] = value
    return key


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


def outcomes(attempt, rounds, refusal):
    """Run `attempt` under each seed. A fair share must be accepted, and a fair share refused."""
    refused = 0
    for seed in range(rounds):
        try:
            attempt(random.Random(seed))
        except refusal:
            refused += 1
        except Exception as error:
            error.add_note(f"The seed is {seed}.")
            raise
    assert 0.02 < refused / rounds < 0.98


@ROUNDS
def test_damaged_recipes(rounds):
    def attempt(rng):
        data = copy.deepcopy(rng.choice(sound_recipes()))
        for _ in range(rng.choice([1, 1, 2, 3])):
            damage(data, rng, lambda _: ODD, known_keys())
        use(data)

    outcomes(attempt, rounds, ds.ConfigError)


def spoil(content, rng, scraps):
    start = rng.randrange(len(content))
    end = start + rng.choice([0, 1, 1, 5, len(content)])
    return (
        content[:start]
        + rng.choice([rng.randbytes(1), content[start:end][::-1], *scraps])
        + content[end:]
    )


@ROUNDS
def test_damaged_recipe_files(rounds, tmp_path):
    recipes = [ds.Recipe.load(data) for data in sound_recipes()[:10]]

    def attempt(rng):
        kind = rng.choice(["yaml", "json", "toml"])
        content = rng.choice(recipes).dumps(kind).encode(rng.choice(["utf-8"] * 4 + ["utf-16"]))
        (path := tmp_path / f"recipe.{kind}").write_bytes(spoil(content, rng, SCRAPS))
        use(path)

    outcomes(attempt, rounds, ds.ConfigError)


@functools.cache
def trained(name, bits):
    schedule = None if name == "adafactor" else {"type": "cosine", "steps": 9, "plateau": {}}
    storage = {"state_bits": bits, "min_quantized_size": 0, "percentile_clipping": 90}
    layer = nn.Linear(32, 2, dtype=torch.bfloat16 if bits == 16 else torch.float32)
    optimizer = ds.build(
        layer, fullest(name) | storage | {"schedule": schedule, "backend": "torch"}
    )
    train(optimizer, params_of(optimizer), 2)
    return optimizer


def odd_values(old):
    if not isinstance(old, torch.Tensor):
        return [*ODD, torch.ones(()), torch.ones(3), torch.ones((), device="meta")]
    forms = [
        old.flatten()[1:],
        old[None],
        old.to("meta"),
        old.to_sparse(),
        old.tolist(),
        torch.ones(()).expand(old.shape),
    ]
    dtypes = (
        torch.bool,
        torch.int32,
        torch.float16,
        torch.float64,
        torch.complex64,
        torch.float8_e5m2,
    )
    filled = [torch.full(old.shape, x) for x in (math.nan, math.inf, -1.0, 0.0, 0.5)]
    return [*forms, *(old.to(dtype) for dtype in dtypes), *filled, None, "x", {}, 3, -1]


@ROUNDS
def test_damaged_state_dicts(rounds):
    """A value may be damaged into another good one. Then that is taken, and the rest is whole."""

    def attempt(rng):
        source = trained(rng.choice(KERNEL_TYPES), rng.choice([32, 16, 8]))
        sound, optimizer = source.state_dict(), copy.deepcopy(source)
        optimizer.reset_state()
        checkpoint = copy.deepcopy(sound)
        keys = [
            *sound["state"][0],
            *sound["param_groups"][0],
            "flat_shard",
            "pending_state",
            "saved_bits",
            "state1",
            0,
            5,
        ]
        key = damage(checkpoint, rng, odd_values, keys)
        groups = optimizer.state_dict()["param_groups"]
        try:
            optimizer.load_state_dict(checkpoint)
        except ds.CheckpointError:
            assert optimizer.state_dict() == {"state": {}, "param_groups": groups}
            raise
        if isinstance(key, str) and key != "state":
            for at, entry in optimizer.state_dict()["state"].items():
                free = key, "step", "rounding_seed"  # Without momentum, nothing is rounded.
                free += ("z", "p0") * (key == "step")  # At step 0, these copy the weights.
                rest = [name for name in sound["state"][at] if not name.startswith(free)]
                assert_equal([entry[k] for k in rest], [sound["state"][at][k] for k in rest])
        optimizer.train()
        train(optimizer, params_of(optimizer), 1)

    outcomes(attempt, rounds, ds.CheckpointError)


@ROUNDS
def test_damaged_checkpoint_files(rounds, tmp_path):
    source, path = trained("prodigy", 8), tmp_path / "run.pt"
    ds.save(source, path, {"epoch": 3})
    content, optimizer = path.read_bytes(), copy.deepcopy(source)

    def attempt(rng):
        optimizer.reset_state()
        path.write_bytes(spoil(content, rng, [b"", b"\0", b"\xff" * 4]))
        try:
            assert ds.load(optimizer, path) == {"epoch": 3}
        except ds.CheckpointError:
            assert not optimizer.state
            raise
        assert_same_optimizer(optimizer, source)

    outcomes(attempt, rounds, ds.CheckpointError)
