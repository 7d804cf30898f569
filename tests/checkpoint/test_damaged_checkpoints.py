"""A damaged checkpoint gives a right result or a CheckpointError."""

import copy
import functools
import math

import pytest
import torch
from torch import nn

import downslope as ds
from downslope.testing.variants import fullest

from support.fuzzing import ODD, ROUNDS, damage, outcomes, spoil
from support.helpers import (
    KERNEL_TYPES,
    assert_equal,
    assert_same_optimizer,
    params_of,
    train,
)

pytestmark = pytest.mark.filterwarnings("ignore")


@pytest.fixture(scope="module", autouse=True)
def _forget_the_runs():
    """A live optimizer would keep later tests from taking its algorithm's name."""
    yield
    trained.cache_clear()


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
            state = optimizer.state_dict()["state"]
            for at, entry in (item for item in state.items() if item[0] != key):  # A wrapper's.
                free = key, "step", "rounding_seed"  # Without momentum, nothing is rounded.
                free += ("z", "p0") * (key == "step")  # At step 0, these copy the weights.
                rest = [name for name in sound["state"][at] if not name.startswith(free)]
                assert_equal([entry[k] for k in rest], [sound["state"][at][k] for k in rest])
        optimizer.train()
        try:
            train(optimizer, params_of(optimizer), 1)
        except ds.ConfigError as error:
            if "lower its rate" not in str(error):  # A valid rate can overflow, as in a recipe.
                raise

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
