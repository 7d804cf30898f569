"""A step is whole or does not happen, and touches only memory that is there."""

import collections
import copy
import itertools
import linecache
import os
import signal
import sys

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import downslope as ds
from downslope.backends import fingerprints, native_fingerprints
from downslope.engine import engine
from downslope.engine.job import Job

from support.helpers import (
    assert_equal,
    assert_same_optimizer,
    clones,
    give_gradients,
    make_params,
    output_of,
    params_of,
    start_python,
    train,
)

DAMAGE = {
    "shrunk state": lambda p, s: s["exp_avg"].resize_(3),
    "smaller state": lambda p, s: s.update(exp_avg=torch.zeros(3)),
    "integer state": lambda p, s: s.update(exp_avg=torch.zeros(37, dtype=torch.int32)),
    "state that is no tensor": lambda p, s: s.update(exp_avg=[0.0]),
    "freed state": lambda p, s: s["exp_avg"].untyped_storage().resize_(0),
    "state on no device": lambda p, s: s.update(exp_avg=torch.zeros(37, device="meta")),
    "one tensor in two slots": lambda p, s: s.update(exp_avg=s["exp_avg_sq"]),
    "state that is the weight": lambda p, s: s.update(exp_avg=p.detach()),
    "negative count": lambda p, s: s["step"].fill_(-1),
    "no count": lambda p, s: s.pop("step"),
    "resized weight": lambda p, s: setattr(p, "data", torch.zeros(900)),
    "expanded weight": lambda p, s: setattr(p, "data", torch.zeros(1).expand(37)),
    "freed weight": lambda p, s: p.untyped_storage().resize_(0),
    "smaller gradient": lambda p, s: setattr(p.grad, "data", torch.zeros(3)),
    "integer gradient": lambda p, s: setattr(p.grad, "data", torch.zeros(37, dtype=torch.int8)),
    "shrunk gradient storage": lambda p, s: p.grad.untyped_storage().resize_(8),
}


@pytest.fixture(params=["native", "python"])
def _either_inspector(request, monkeypatch):
    if request.param == "python":
        monkeypatch.setattr(engine, "fastest_inspector", fingerprints.Inspector)


@pytest.mark.usefixtures("_either_inspector")
@pytest.mark.parametrize("damage", DAMAGE)
def test_a_damaged_tensor_is_refused_before_any_write(damage):
    params = make_params()
    optimizer = ds.AdamW(zip("abc", params, strict=True))
    train(optimizer, params, 3)
    before = clones(params[:2]), copy.deepcopy(optimizer.state[params[0]])
    DAMAGE[damage](params[2], optimizer.state[params[2]])
    with pytest.raises(ds.StepError, match=r"\bc\b"):
        optimizer.step()
    assert_equal((params[:2], optimizer.state[params[0]]), before)


def test_a_lazily_negated_gradient():
    params = make_params([(5,)])
    optimizer = ds.SGD(params, lr=1.0)
    train(optimizer, params, 3)
    expected = params[0].detach() + 1
    params[0].grad = torch._neg_view(torch.ones(5))
    optimizer.step()
    assert_equal(params[0].detach(), expected)


def test_the_native_inspector_is_in_use():
    assert native_fingerprints.fastest_inspector().slow_because is None


@given(st.lists(st.tuples(st.integers(0, 4), st.integers(0, 9)), max_size=7), st.data())
def test_native_addresses_equal_pythons(dims, data):
    sizes, strides = [size for size, _ in dims], [stride for _, stride in dims]
    dtype = data.draw(st.sampled_from([torch.uint8, torch.float32, torch.complex128]))
    view = torch.zeros(300, dtype=dtype).as_strided(sizes, strides, data.draw(st.integers(0, 9)))
    view.untyped_storage().resize_(data.draw(st.integers(0, 300)))
    rows = native_fingerprints.fastest_inspector().read([40 * [view]])[0].tolist()
    address, size, digest, _ = fingerprints.describe(view)
    assert {(*row[:2], bool(row[2])) for row in rows} == {(address, size, bool(digest))}


def two_groups():
    params = make_params()
    optimizer = ds.AdamW([{"params": params[:1]}, {"params": params[1:], "amsgrad": True}])
    train(optimizer, params, 2)
    return optimizer


def test_ctrl_c_waits_for_the_whole_step(monkeypatch):
    optimizer, calm, run = two_groups(), two_groups(), Job.run
    train(calm, params_of(calm), 1)
    signal.signal(signal.SIGINT, handler := signal.default_int_handler)  # A shell may ignore it.
    monkeypatch.setattr(Job, "run", lambda job: os.kill(os.getpid(), signal.SIGINT) or run(job))
    with pytest.raises(KeyboardInterrupt):
        train(optimizer, params_of(optimizer), 1)
    assert_same_optimizer(optimizer, calm)
    assert signal.getsignal(signal.SIGINT) is handler


@pytest.mark.parametrize("name", ["prodigy_8bit", "muon"])
@pytest.mark.parametrize("stride", [101, pytest.param(29, marks=pytest.mark.full)])
def test_ctrl_c_at_any_line_of_a_step_leaves_it_whole_or_not_begun(name, stride):
    signal.signal(signal.SIGINT, signal.default_int_handler)
    recipe = {"type": name, "min_quantized_size": 0, "schedule": "cosine", "clip": {"value": 1}}
    before = ds.build(make_params([(3, 40), (5,)]), recipe, total_steps=9)
    train(before, params_of(before), 1)
    after = copy.deepcopy(before)
    train(after, params_of(after), 1)
    outcomes = set()
    for moment in itertools.count(0, stride):
        optimizer, lines = copy.deepcopy(before), itertools.count()

        def trace(frame, event, _, moment=moment, lines=lines):
            # Python handles no signal between a block's end and its __exit__, which is such a line.
            text = linecache.getline(frame.f_code.co_filename, frame.f_lineno).lstrip()
            if event == "line" and not text.startswith("with ") and next(lines) == moment:
                signal.raise_signal(signal.SIGINT)
            return trace

        give_gradients(params_of(optimizer), 0)
        sys.settrace(
            lambda frame, *_, trace=trace: (
                trace if "downslope" in frame.f_globals.get("__name__", "") else None
            )
        )
        try:
            optimizer.step()
            break
        except KeyboardInterrupt:
            pass
        finally:
            sys.settrace(None)
        outcomes.add(done := optimizer.scheduler.last_epoch == 2)
        assert_same_optimizer(optimizer, after if done else before)
        assert torch.is_grad_enabled()
        assert torch._C._is_torch_function_enabled()
    assert outcomes == {False, True}


@pytest.mark.parametrize("remedy", ["load", "reset"])
def test_a_step_that_failed_midway_blocks_steps_and_saves(monkeypatch, remedy):
    optimizer, run = two_groups(), Job.run
    checkpoint = copy.deepcopy(optimizer.state_dict())
    with monkeypatch.context() as patch:
        patch.setattr(Job, "run", lambda job: 1 / 0 if 1 in job.batch.bucket.groups else run(job))
        with pytest.raises(ZeroDivisionError):
            optimizer.step()
    for call in (optimizer.step, optimizer.state_dict, lambda: copy.deepcopy(optimizer)):
        with pytest.raises(ds.StepError, match="midway"):
            call()
    optimizer.load_state_dict(checkpoint) if remedy == "load" else optimizer.reset_state()
    optimizer.step()
    assert optimizer.state_dict()["state"][0]["step"] == (3 if remedy == "load" else 1)


def test_gradients_and_old_state_are_not_kept_alive():
    import weakref

    params = make_params()
    optimizer = ds.AdamW(params)
    train(optimizer, params, 3)
    give_gradients(params, 0)
    params[1].grad = params[1].grad.t().contiguous().t()
    optimizer.step()
    watched = [weakref.ref(param.grad) for param in params]
    watched.append(weakref.ref(optimizer.state[params[0]]["exp_avg"]))
    optimizer.zero_grad()
    optimizer.reset_state()
    assert not any(reference() is not None for reference in watched)


def test_explain_says_when_the_checks_are_slow(monkeypatch):
    assert "checks" not in ds.AdamW(make_params()).explain()
    assert (
        "checks before each step run in Python"
        in ds.AdamW(make_params(), backend="torch").explain()
    )
    monkeypatch.setattr(native_fingerprints, "_api", lambda: 1 / 0)
    monkeypatch.setattr(
        engine, "fastest_inspector", native_fingerprints.fastest_inspector.__wrapped__
    )
    assert "did not build (ZeroDivisionError" in ds.AdamW(make_params()).explain()


def test_the_torch_back_end_compiles_nothing(tmp_path):
    code = """
import sys, torch, downslope as ds
model = torch.nn.Linear(64, 64).bfloat16()
for name in ("prodigy_8bit", "schedule_free_adamw", "adafactor"):
    optimizer = ds.build(model, {"type": name, "backend": "torch", "clip": {"global_norm": 1}})
    model(torch.ones(64).bfloat16()).sum().backward()
    optimizer.step(), optimizer.step(), optimizer.eval(), optimizer.explain()
print("llvmlite" in sys.modules)
"""
    assert output_of(start_python(code, DOWNSLOPE_CACHE_DIR=tmp_path)) == "False"
    assert not list(tmp_path.iterdir())


def test_two_threads_inspect_as_one_does():
    torch.set_num_threads(2)
    kinds = [
        torch.ones(3, 4).t(),
        torch.tensor(2.0),
        None,
        torch.ones(2).to_sparse(),
        torch.ones(0),
    ]
    lists = [[*kinds, *map(torch.ones, range(300))][at:][:200] for at in (0, 3, 90)]
    inspector = native_fingerprints.fastest_inspector()
    for _ in range(50):
        assert (inspector.read(lists, team=True) == inspector.read(lists)).all()


@pytest.mark.parametrize("kind", [dict, collections.OrderedDict, collections.UserDict])
def test_the_inspector_finds_the_state_and_keeps_no_reference(kind):
    inspector, weights = native_fingerprints.fastest_inspector(), list(torch.zeros(70, 3))
    entries = [{"a": torch.zeros(at), "b": torch.tensor(1.0 * at)} for at in range(70)]
    entries[40] = kind(entries[40])
    expected = [weights, [it["b"] for it in entries], [it["a"] for it in entries], weights]
    references = sys.getrefcount(entries[50]["a"])
    lists, rows = inspector.read_with_state([weights, weights], entries, ["b", "a"], team=True)
    assert [list(map(id, it)) for it in lists] == [list(map(id, it)) for it in expected]
    assert (rows == inspector.read(expected)).all()
    del lists, entries[69]["a"]
    with pytest.raises(KeyError):
        inspector.read_with_state([weights], entries, ["b", "a"])
    after = sys.getrefcount(entries[50]["a"])
    assert after == references


@pytest.mark.parametrize("count", [torch.ones(2), torch.ones(0), "x", float("nan"), float("inf")])
@pytest.mark.parametrize(
    "recipe",
    [{"gradients": "compress"}, {"monitor": 2}, {"ema": 0.9}, {"type": "schedule_free_adamw"}],
    ids=str,
)
def test_an_unusable_step_count_is_named_by_whatever_meets_it(count, recipe):
    params = make_params()
    base = {"type": "adamw", "backend": "torch", "min_quantized_size": 0}
    optimizer = ds.build(params, base | recipe)
    train(optimizer, params, 1)
    optimizer.zero_grad()
    optimizer.load_state_dict(optimizer.state_dict())
    optimizer.state[params[0]]["step"] = count
    optimizer.backward(params[0].sum())
    calls = [optimizer.step] + [optimizer.eval] * ("train_mode" in optimizer.param_groups[0])
    for call in calls + [optimizer.ema_weights] * ("ema" in recipe):
        with pytest.raises(ds.StepError, match=r"params\[0\] is unusable: 'step'"):
            call()


def test_an_entry_that_is_a_defaultdict_starts_afresh_when_it_is_cleared(backend):
    optimizer = ds.AdamW(params := make_params(), backend=backend)
    train(optimizer, params, 2)
    entry = optimizer.state[params[0]] = collections.defaultdict(int, optimizer.state[params[0]])
    train(optimizer, params, 2)
    entry.clear()
    twin = ds.AdamW(twins := clones(params[:1]), backend=backend)
    assert_equal(train(optimizer, params, 1)[0], train(twin, twins, 1)[0])
