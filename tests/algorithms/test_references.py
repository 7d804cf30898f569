"""Weights and state against independent references."""

import pytest
import torch

import downslope as ds
from downslope.algorithms.registry import ALGORITHMS
from downslope.testing.storage import weights
from downslope.testing.variants import variants

from support.helpers import (
    KERNEL_TYPES,
    ONE_OF_EACH_KIND,
    clones,
    full_unless,
    give_gradients,
    make_params,
    train,
)
from support.references import REFERENCES, reference

NAMES = [name for name in KERNEL_TYPES if name in REFERENCES]
DEFAULTS = [pytest.param({"type": name}, id=name) for name in NAMES]
VARIANTS = [variant for name in NAMES for variant in variants(name)]
COMBINATIONS = [
    pytest.param({"type": "prodigy", "betas": (0.0, 0.99)}, id="prodigy-no-momentum"),
    pytest.param({"type": "lars", "max_unorm": 0.1, "nesterov": True}, id="lars-capped-nesterov"),
    pytest.param(
        {"type": "lamb", "max_unorm": 0.1, "adam_w_mode": False, "weight_decay": 0.1},
        id="lamb-capped-l2",
    ),
    pytest.param({"type": "rmsprop", "centered": True, "momentum": 0.5}, id="rmsprop-both"),
    pytest.param({"type": "muon", "stacked": True, "split": 2}, id="muon-stacked-split"),
    pytest.param(
        {"type": "normuon", "stacked": True, "split": 2, "neurons": "long_side"},
        id="normuon-stacked-split",
    ),
]


@pytest.fixture
def _float64():
    """torch's optimizers keep their scalars in the default dtype."""
    torch.set_default_dtype(torch.float64)
    yield
    torch.set_default_dtype(torch.float32)


def assert_same_state(ours, theirs, tolerance):
    """Every tensor that the reference keeps, relative to its largest value."""
    groups = zip(ours.param_groups, theirs.param_groups, strict=True)
    for a, b in (pair for x, y in groups for pair in zip(x["params"], y["params"], strict=True)):
        expected = {"weights": b, **theirs.state[b]}
        for key in ("RMS", "eps_sq", "kahan_comp"):  # These carry nothing over.
            expected.pop(key, None)
        found = {"weights": a, **ours.state[a]}
        assert found.keys() - {"step"} == expected.keys() - {"step"}
        for key, value in expected.items():
            value = torch.as_tensor(value).detach().double().flatten()
            error = (found[key].detach().double().flatten() - value).abs().max()
            assert error <= tolerance * value.abs().max(), key


def shapes_for(name):
    return ALGORITHMS[name].contract_hints.shapes


@pytest.mark.parametrize("name", KERNEL_TYPES)
def test_an_algorithm_has_a_reference(name):
    assert name in REFERENCES, f"add an independent {name} to tests/support/references.py"


def trained(recipe, backend, steps):
    params = make_params(shapes_for(recipe["type"]), torch.float64)
    optimizer = ds.build(params, recipe | {"backend": backend})
    train(optimizer, params, steps)
    return optimizer


def assert_follows_the_reference(recipe, backend, steps):
    optimizer = trained(recipe, backend, steps)
    theirs = make_params(shapes_for(recipe["type"]), torch.float64)
    train(other := reference(theirs, recipe), theirs, steps)
    assert_same_state(optimizer, other, 1e-8)
    for key in {"d", "d_max", "d_numerator", "k", "weight_sum", "lr_max"} & set(
        other.param_groups[0]
    ):
        assert optimizer.param_groups[0][key] == pytest.approx(other.param_groups[0][key], 1e-8)
    return optimizer


@pytest.mark.usefixtures("_float64")
@pytest.mark.parametrize("recipe", DEFAULTS)
def test_float64(recipe, backend):
    assert_follows_the_reference(recipe, backend, 100)


@pytest.fixture(scope="module")
def base_weights():
    """By recipe, since most variants have the same base."""
    return {}


@pytest.mark.usefixtures("_float64")
@pytest.mark.parametrize("variant", VARIANTS, ids=str)
def test_each_option_acts_as_in_the_reference(variant, base_weights):
    """The option moves the weights by more than the tolerance, so ignoring it would show."""
    changed = weights(assert_follows_the_reference(variant.changed, "cpu", 25))
    if (key := repr(variant.base)) not in base_weights:
        base_weights[key] = weights(trained(variant.base, "cpu", 25))
    assert (changed - base_weights[key]).abs().max() > 1e-8 * changed.abs().max()


@pytest.mark.usefixtures("_float64")
@pytest.mark.parametrize("recipe", COMBINATIONS)
def test_options_that_act_together(recipe, backend):
    assert_follows_the_reference(recipe, backend, 25)


def selects_a_program(variant):
    """Numbers are only arguments of a program."""
    return isinstance(variant.changed[variant.option], bool | str) and variant.option != "maximize"


@pytest.mark.usefixtures("_float64")
@pytest.mark.parametrize("variant", list(filter(selects_a_program, VARIANTS)), ids=str)
def test_other_programs_on_the_torch_back_end(variant):
    assert_follows_the_reference(variant.changed, "torch", 12)


@pytest.mark.full
@pytest.mark.usefixtures("_float64")
@pytest.mark.parametrize(
    "recipe", [*(pytest.param(it.changed, id=str(it)) for it in VARIANTS), *COMBINATIONS]
)
def test_float64_with_other_options(recipe, backend):
    assert_follows_the_reference(recipe, backend, 100)


@pytest.mark.parametrize(
    ("name", "backend"),
    [
        full_unless(backend == "cpu" or name in ONE_OF_EACH_KIND, name, backend)
        for name in NAMES
        for backend in ("cpu", "torch")
        # In float32 that one rounds to bfloat16 as its reference does; its own tests compare them.
        if name != "prodigy_schedule_free"
    ],
)
def test_float32_against_the_float64_reference(name, backend):
    # Prodigy's first steps, at the default d0, are a few float32 roundings long.
    recipe = {"type": name, "weight_decay": 0.01} | ({"d0": 1e-2} if name == "prodigy" else {})
    ours, theirs = make_params(shapes_for(name)), make_params(shapes_for(name))
    theirs = clones(param.double() for param in theirs)
    recipe |= {"precision": "full"} if "precision" in ALGORITHMS[name].options.model_fields else {}
    like_float32 = {"resolution": 2**-23} if name == "kl_shampoo" else {}
    optimizer = ds.build(ours, recipe | {"backend": backend})
    other = reference(theirs, recipe | like_float32)
    train(optimizer, ours, 100)
    train(other, theirs, 100)
    assert_same_state(optimizer, other, 1e-4)


@pytest.mark.parametrize("name", ["sgd", "adamw", "nadam", "radam", "adafactor"])
def test_gradients_that_come_and_go(name, backend):
    recipe = {"type": name} | ({"momentum": 0.9, "dampening": 0.5} if name == "sgd" else {})
    ours, theirs = make_params(), make_params()
    optimizer, other = ds.build(ours, recipe | {"backend": backend}), reference(theirs, recipe)
    for step in range(30):
        for params, each in ((ours, optimizer), (theirs, other)):
            give_gradients(params, step)
            for at, param in enumerate(params):
                if (step // 3) % (at + 2) == 0:
                    param.grad = None
            each.step()
    assert_same_state(optimizer, other, 1e-5)


@pytest.mark.parametrize("name", ["lamb", "lars"])
@pytest.mark.parametrize("max_unorm", [None, 1.0])
def test_a_trust_ratio_lets_an_all_zero_tensor_move(name, max_unorm):
    recipe = {"type": name, "max_unorm": max_unorm}
    ours, theirs = ([torch.zeros(9, requires_grad=True)] for _ in "ab")
    train(ds.build(ours, recipe), ours, 3)
    torch.testing.assert_close(ours, train(reference(theirs, recipe), theirs, 3))
    assert ours[0].all()


def test_soaps_first_moment_moves_into_each_new_basis():
    """Rotated back, it is the plain average of the gradients, whatever the bases have been."""
    (param,), mean, bases = make_params([(6, 6)], torch.float64), 0, []
    optimizer = ds.SOAP([param], precondition_frequency=2)
    for step in range(9):
        train(optimizer, [param], 1, step)
        mean = 0.95 * mean + 0.05 * param.grad * (step > 0)
        state = optimizer.state[param]
        torch.testing.assert_close(state["basis_0"] @ state["exp_avg"] @ state["basis_1"].T, mean)
        bases.append(state["basis_0"].abs())
    assert (bases[-1] - bases[0]).norm() > 0.1


@pytest.mark.parametrize(
    ("recipe", "rates"),
    [
        ({"type": "sgd", "lr": 1, "schedule": {"type": "exponential", "gamma": 0.5}}, [1, 0.5]),
        ({"type": "prodigy", "d0": 0.25, "lr": 2, "warmup_steps": 4}, [0.125, 0.25]),
        ({"type": "adafactor", "warmup_init": True}, [1e-6, 2e-6]),
    ],
)
def test_the_last_rates_are_those_that_were_applied(recipe, rates):
    params = make_params()
    optimizer = ds.build(params, recipe)
    assert optimizer.last_rates == ()
    for rate in rates:
        train(optimizer, params, 1)
        assert optimizer.last_rates == (rate,)


def test_adafactor_with_a_zero_row_beside_large_ones():
    runs = [make_params([(4, 4)]) for _ in "ab"]
    for (param,), make in zip(runs, (ds.build, reference), strict=True):
        param.grad = torch.full((4, 4), 3e4)
        param.grad[0] = 0
        make([param], {"type": "adafactor"}).step()
    torch.testing.assert_close(*runs)
