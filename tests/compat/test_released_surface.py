"""Whatever a program could name in the release is still there, and is called in the same way."""

import pytest

import downslope as ds

from support.helpers import ROOT
from support.surface import broken, loads, surface

RELEASE = loads((ROOT / "tests/data/release_surface.txt").read_text())


def test_nothing_was_removed_or_changed():
    assert broken(RELEASE, surface()) == []


def test_removals_and_changes_are_noticed(monkeypatch):
    monkeypatch.delattr(ds, "shard_state")
    monkeypatch.delattr(ds.Recipe, "dumps")
    monkeypatch.setattr(ds.SGD, "observe", lambda self, value: None, raising=False)
    monkeypatch.setattr(ds.Optimizer, "added", lambda self: None, raising=False)
    now = surface()
    now["$ downslope plot"].remove("--log")
    now["preset:finetune"] = now["preset:pretrain"]
    lost = [fact.partition("(")[0].partition("{")[0] for fact in broken(RELEASE, now)]
    assert sorted(lost) == [
        "$ downslope plot: --log",
        "Recipe: dumps",
        "SGD: observe",
        "preset:finetune: ",
        "shard_state: ",
        "shard_state: exists",
    ]


@pytest.mark.parametrize(
    ("signature", "passes"),
    [
        ("f(a, b=1, new=0, *, c=2, **more)", True),
        ("f(a, b=1, c=2, *, new=0, **more)", True),
        ("f(a=0, b=1, *, c=2, **more)", True),
        ("f(a, b, *, c=2, **more)", False),
        ("f(a, new=0, b=1, *, c=2, **more)", False),
        ("f(a, b=1, *, c=2, new, **more)", False),
        ("f(a, b=3, *, c=2, **more)", False),
        ("f(a, *, b=1, c=2, **more)", False),
        ("f(a, /, b=1, *, c=2, **more)", False),
        ("f(x, b=1, *, c=2, **more)", False),
        ("f(a, b=1, **more)", False),
        ("f(a, b=1, *, c=2)", False),
        ("g(a, b=1, *, c=2, **more)", False),
    ],
)
def test_a_signature_may_only_grow(signature, passes):
    assert (not broken({"owner": {"f(a, b=1, *, c=2, **more)"}}, {"owner": {signature}})) == passes
