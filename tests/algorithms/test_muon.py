"""Muon against torch's, whose products are always in bfloat16."""

import math

import pytest
import torch
import yaml

import downslope as ds
from benchmarks import orthogonality
from downslope.algorithms import muon
from downslope.algorithms.newton_schulz import polar_express
from downslope.engine import plan

from support import formulas
from support.helpers import assert_equal, clones, code_blocks, give_gradients, make_params, train

SHAPES = [(24, 40), (40, 24), (24, 40)]


@pytest.mark.parametrize("precision", ["full", "bfloat16"])
@pytest.mark.parametrize("options", [{}, {"nesterov": False, "adjust_lr_fn": "match_rms_adamw"}])
def test_it_matches_torchs_to_bfloat16_rounding(precision, options):
    ours, theirs, start = (make_params(SHAPES) for _ in range(3))
    optimizer = ds.Muon(ours, precision=precision, **options)
    reference = torch.optim.Muon(theirs, **options)
    for step in range(30):
        give_gradients(ours, step)
        for a, b in zip(ours, theirs, strict=True):
            b.grad = a.grad
        optimizer.step()
        reference.step()
    for a, b, first in zip(ours, theirs, start, strict=True):
        assert (a - b).norm() < 0.02 * (b - first).norm()
        torch.testing.assert_close(
            *(o.state[p]["momentum_buffer"] for o, p in ((optimizer, a), (reference, b)))
        )


@pytest.mark.parametrize("name", orthogonality.SPECTRA)
def test_steps_on_the_gram_matrix_are_as_exact_as_torchs_when_it_is_ill_conditioned(name):
    full, ours, theirs = orthogonality.errors(orthogonality.SPECTRA[name])
    assert full[0] < 1e-4
    assert ours[0] < 1.1 * theirs[0]
    assert ours[1] < 1.25


@pytest.mark.parametrize("coefficients", [orthogonality.CLASSIC, "polar_express"])
@pytest.mark.parametrize("rows", [2, 8])
def test_bfloat16_does_not_diverge_where_a_few_rows_hold_the_norm(coefficients, rows):
    """There, the Gram matrix's rounding errors do not average out."""
    for power in (1, 2, 3):
        spectrum = torch.arange(1.0, rows + 1).double() ** -power
        full, ours, _ = orthogonality.errors(spectrum, coefficients, columns=32, count=50)
        assert full[0] < 1e-3
        assert ours[1] < 1.25


def test_polar_express_has_the_published_coefficients_and_converges():
    for ours, theirs in zip(polar_express(5), formulas.POLAR_EXPRESS, strict=True):
        assert ours == pytest.approx(theirs, rel=1e-10)
    for steps in (8, 9, 20, 99):
        values = torch.logspace(-3, 0, 200, dtype=torch.float64)
        for a, b, c in polar_express(steps):
            values = a * values + b * values**3 + c * values**5
        assert (values - 1).abs().max() < 1e-9


@pytest.mark.parametrize("kind", ["Muon", "NorMuon"])
@pytest.mark.parametrize(
    ("shape", "options"),
    [
        ((20, 6), {"split": [12, 4, 4]}),
        ((2, 6, 20), {"split": [2, 16, 2], "split_along": "columns", "stacked": True}),
        ((20, 3, 2), {"split": [4, 4, 12], "adjust_lr_fn": "match_rms_adamw"}),
        ((6, 20), {"ns_coefficients": [[4, -6, 2.9], [3, -3.2, 1.2]], "ns_steps": 2}),
    ],
)
def test_unequal_parts_and_a_polynomial_for_each_step(kind, shape, options):
    options = options | ({"neurons": "long_side"} if kind == "NorMuon" else {})
    ours, theirs = (make_params([shape, shape], torch.float64) for _ in "ab")
    optimizer, other = (
        getattr(ds, kind)(ours, **options),
        getattr(formulas, kind)(theirs, **options),
    )
    train(optimizer, ours, 3)
    resumed = ds.build(ours, optimizer.recipe.to_dict())
    resumed.load_state_dict(optimizer.state_dict())
    train(resumed, ours, 3, 3)
    train(other, theirs, 6)
    torch.testing.assert_close(ours, theirs, rtol=0, atol=1e-11)
    for key in other.state[theirs[1]].keys() - {"step"}:
        torch.testing.assert_close(resumed.state[ours[1]][key], other.state[theirs[1]][key])


def test_the_cookbooks_recipe_has_nanochats_rates_and_schedules():
    (text,) = (it for it in code_blocks("docs/cookbook.md", "yaml") if "normuon" in it)
    layers = torch.nn.Embedding(50, 4), torch.nn.Linear(4, 4), torch.nn.Linear(4, 50, bias=False)
    model, steps = torch.nn.Sequential(*layers), 1200
    optimizer = ds.build(model, yaml.safe_load(text), total_steps=steps)
    table, hidden, head = (
        next(it for it in optimizer.param_groups if any(p is layer.weight for p in it["params"]))
        for layer in layers
    )
    assert [it["type"] for it in (table, hidden, head)] == ["adamw", "normuon", "adamw"]
    assert [it.get("cautious_decay", False) for it in (table, hidden, head)] == [False, True, False]
    for step in range(steps):
        down = max(0, step - 0.35 * steps) / (0.65 * steps)
        rates = [it["lr"] for it in (table, hidden, head)]
        if step >= 40:
            assert rates == pytest.approx([(1 - 0.95 * down) * it for it in (0.3, 0.02, 0.008)])
        assert hidden["momentum"] == pytest.approx(0.85 + 0.12 * min(1, step / 400) - 0.07 * down)
        assert hidden["weight_decay"] == pytest.approx(
            0.14 + 0.14 * math.cos(math.pi * step / steps)
        )
        assert (table["weight_decay"], head["weight_decay"]) == (0.001, 0.01)
        layers[1].bias.grad = torch.ones(4)
        optimizer.step()


@pytest.mark.parametrize(("fast", "precision"), [(True, "bfloat16"), (False, "full")])
def test_auto_follows_the_hardware(monkeypatch, fast, precision):
    monkeypatch.setattr(muon, "has_fast_bfloat16", lambda device: fast)
    runs = {key: make_params(SHAPES) for key in ("auto", "full", "bfloat16")}
    for key, params in runs.items():
        train(ds.Muon(params, precision=key), params, 2)
    assert_equal(runs["auto"], runs[precision])
    assert not torch.equal(runs["full"][0], runs["bfloat16"][0])


def test_equal_shapes_share_a_batch_of_bounded_size(monkeypatch):
    sizes, iterate = [], muon.newton_schulz
    monkeypatch.setattr(muon, "newton_schulz", lambda x, o: sizes.append(len(x)) or iterate(x, o))
    monkeypatch.setattr(plan, "SCRATCH_ELEMENTS", 3 * 24 * 40)
    params = make_params([*5 * [(24, 40)], (40, 24)])
    train(ds.Muon(params), params, 1)
    assert sizes == [3, 2, 1]


def test_autocast_does_not_reach_the_products():
    plain = make_params(SHAPES)
    inside = clones(plain)
    train(ds.Muon(plain, precision="full"), plain, 2)
    with torch.autocast("cpu"):
        train(ds.Muon(inside, precision="full"), inside, 2)
    assert_equal(inside, plain)


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"fallback": None}, r"params\[2\].*matrices only"),
        ({"split": 2}, "9 rows do not split 2 ways"),
        ({"split": [4, 4]}, r"9 rows are not the 8 that \[4, 4\] adds up to"),
        ({"split": [9, 0]}, "split"),
        ({"ns_coefficients": 2 * [[3, -3, 1]]}, "ns_steps: is 5, but ns_coefficients lists 2"),
        ({"ns_coefficients": "polar_expres"}, "Did you mean 'polar_express'"),
        ({"fallback": "muon"}, r"fallback\.type"),
        ({"fallback": {"lr": -1}}, r"fallback\.lr"),
    ],
)
def test_what_it_cannot_take(options, words):
    with pytest.raises(ds.ConfigError, match=words):
        ds.Muon(make_params(), **options)
