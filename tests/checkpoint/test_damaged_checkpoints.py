"""A damaged checkpoint gives a right result or a CheckpointError."""

import copy
import functools
import math
from collections import OrderedDict, UserDict, defaultdict

import pytest
import torch
from torch import nn

import downslope as ds
from downslope.algorithms.options import TRANSFORMS
from downslope.testing.variants import fullest

from support.fuzzing import (
    ODD,
    OPTION_SCHEDULES,
    damage,
    outcomes,
    spoil,
    with_features,
    with_rounds,
)
from support.helpers import (
    KERNEL_TYPES,
    assert_equal,
    assert_same_optimizer,
    params_of,
    train,
)

pytestmark = pytest.mark.filterwarnings("ignore")
AVERAGES = "z", "p0", "ema_", "schedule_free_z"
FEATURES = {
    "none": ({}, {}),
    "ema": (
        {"ema": {"decay": 0.5, "warmup": True}, "cautious": True, "update_clip": 1.0},
        {"monitor": True, "gradients": "offload"},
    ),
    "schedule_free": ({"schedule_free": True, "cautious_decay": True}, {"gradients": "release"}),
    "evaluating": ({"ema": {"bits": 16}}, {"gradients": "compress"}),
}
"""The transforms and the settings of each kind of run."""


@pytest.fixture(scope="module", autouse=True)
def _forget_the_runs():
    """A live optimizer would keep later tests from taking its algorithm's name."""
    yield
    trained.cache_clear()


@functools.cache
def trained(name, bits, features="none"):
    schedule = None if name == "adafactor" else {"type": "cosine", "steps": 9, "plateau": {}}
    storage = {"state_bits": bits, "min_quantized_size": 0, "percentile_clipping": 90}
    layer = nn.Linear(32, 2, dtype=torch.bfloat16 if bits == 16 else torch.float32)
    transforms, settings = FEATURES[features]
    recipe = with_features(fullest(name), transforms, OPTION_SCHEDULES if transforms else {})
    recipe |= storage | settings | {"schedule": schedule, "backend": "torch", "total_steps": 9}
    optimizer = ds.build(layer, recipe)
    train(optimizer, params_of(optimizer), 2)
    optimizer.zero_grad()
    if features == "evaluating":
        optimizer.eval()
    return optimizer


def odd_values(old):
    if isinstance(old, dict):
        return [*ODD, *[OrderedDict(old), UserDict(old), defaultdict(dict, old)] * 9]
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


@with_rounds(100)
def test_damaged_state_dicts(rounds):
    """A value may be damaged into another good one. Then that is taken, and the rest is whole."""

    def attempt(rng):
        source = trained(
            rng.choice(KERNEL_TYPES), rng.choice([32, 16, 8, 4]), rng.choice([*FEATURES])
        )
        sound, optimizer = source.state_dict(), copy.deepcopy(source)
        if rng.random() < 0.5:
            optimizer.train()
            optimizer.reset_state()
        checkpoint = copy.deepcopy(sound)
        keys = [
            *sound["state"][0],
            *sound["param_groups"][0],
            "flat_shard",
            "pending_state",
            "saved_bits",
            "started_with",
            "lr_scale",
            *TRANSFORMS,
            "state1",
            0,
            5,
        ]
        key = damage(checkpoint, rng, odd_values, keys)
        before, options = copy.deepcopy(optimizer), rng.choice([None, None, "recipe"])
        try:
            optimizer.load_state_dict(checkpoint, options=options)
        except ds.CheckpointError:
            assert_same_optimizer(optimizer, before)
            raise
        if isinstance(key, str) and key != "state":
            state = optimizer.state_dict()["state"]
            for at, entry in (item for item in state.items() if item[0] != key):  # A wrapper's.
                free = key, "step", "rounding_seed"  # Without momentum, nothing is rounded.
                free += AVERAGES * (key == "step")  # At step 0, these copy the weights.
                free += AVERAGES * key.startswith(("ema", "bits", "schedule_free"))
                free += ("exp_avg", "max_") * (key == "amsgrad")  # It decides their codes.
                rest = [name for name in sound["state"][at] if not name.startswith(free)]
                assert_equal([entry[k] for k in rest], [sound["state"][at][k] for k in rest])
        try:
            before.load_state_dict(optimizer.state_dict())
        except ds.CheckpointError as error:
            raise AssertionError("what was accepted cannot be saved and loaded") from error
        try:
            for it in optimizer, before:
                it.train()
                train(it, params_of(it), 1)
                it.eval()
            assert_equal(params_of(before), params_of(optimizer))
        except ds.ConfigError as error:
            if "lower its rate" not in str(error):  # A valid rate can overflow, as in a recipe.
                raise

    outcomes(attempt, rounds, ds.CheckpointError)


@with_rounds(100)
def test_damaged_checkpoint_files(rounds, tmp_path):
    source, path = trained("prodigy", 4, "ema"), tmp_path / "run.pt"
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
