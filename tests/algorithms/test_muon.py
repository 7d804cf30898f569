"""Muon against torch's, whose products are always in bfloat16."""

import pytest
import torch

import downslope as ds
from benchmarks import orthogonality
from downslope.algorithms import muon
from downslope.engine import plan

from support.helpers import assert_equal, clones, give_gradients, make_params, train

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
        ({"fallback": "muon"}, r"fallback\.type"),
        ({"fallback": {"lr": -1}}, r"fallback\.lr"),
    ],
)
def test_what_it_cannot_take(options, words):
    with pytest.raises(ds.ConfigError, match=words):
        ds.Muon(make_params(), **options)
