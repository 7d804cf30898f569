"""`gradients: release` gives the result of `keep`, and frees each gradient on the way."""

import copy
import gc
import weakref

import pytest
import torch
import torch._functorch.config
from torch import nn

import downslope as ds
from downslope.algorithms import prodigy
from downslope.gradients.stand_in import has_whole_gradient

from support.helpers import assert_equal, assert_same_optimizer, params_of
from support.loops import Model, batch, build, one_step, trained

NORM = {"clip": {"global_norm": 0.1}}
ONE_PASS = {
    "plain": {},
    "value": {"clip": {"value": 1e-3}},
    "tensor norms": {"clip": {"tensor_norm": 0.05, "percentile": 50}, "nonfinite": "propagate"},
    "prodigy": {"type": "prodigy", "d0": 1e-3},
    "prodigy without momentum": {"type": "prodigy", "betas": (0, 0.99), "slice_p": 3},
    "schedule": {"schedule": {"type": "cosine", "warmup": {"steps": 1}}, "total_steps": 4},
}
TWO_PASSES = {
    "norm": NORM,
    "all norms": {"clip": {"global_norm": 0.1, "tensor_norm": 0.05, "percentile": 50}},
    "skip": {"nonfinite": "skip"},
}


def assert_same_run(ours, theirs):
    assert_same_optimizer(ours, theirs)
    assert (ours.last_step, ours.last_rates) == (theirs.last_step, theirs.last_rates)


@pytest.mark.filterwarnings("ignore:.*saves no memory for")
@pytest.mark.parametrize("name", ONE_PASS)
def test_a_plain_backward_gives_the_result_of_keep(name):
    assert_same_run(*(trained(mode, ONE_PASS[name], plain=True) for mode in ("release", "keep")))


@pytest.mark.parametrize("reentrant", [None, False, True])
@pytest.mark.parametrize("name", ["plain", *TWO_PASSES])
def test_backward_gives_the_result_of_keep(name, reentrant):
    recipe = (ONE_PASS | TWO_PASSES)[name]
    assert_same_run(*(trained(mode, recipe, reentrant=reentrant) for mode in ("release", "keep")))


@pytest.mark.parametrize("plain", [False, True])
@pytest.mark.parametrize("recipe", [{}, NORM])
def test_accumulating(recipe, plain):
    runs = (trained(it, recipe, micro_batches=3, plain=plain) for it in ("release", "keep"))
    assert_same_run(*runs)


@pytest.mark.parametrize(
    "recipe", [{}, NORM, {"type": "prodigy"}, {"type": "prodigy", "slice_p": 3}]
)
def test_no_two_large_gradients_are_alive_at_once(recipe):
    model = nn.Sequential(*(nn.Linear(256, 256, bias=False) for _ in range(4)))
    storages, most = [], []

    def watch(param):
        most.append(sum(storage() is not None for storage in storages))
        storages.append(weakref.ref(param.grad.untyped_storage()))

    for param in model.parameters():
        param.register_post_accumulate_grad_hook(watch)
    optimizer = ds.build(model, {"type": "adamw", **recipe, "gradients": "release"})
    gc.disable()
    try:
        for _ in range(2):
            optimizer.backward(model(torch.ones(256)).sum())
            assert not any(storage() for storage in storages)
            optimizer.step()
    finally:
        gc.enable()
    assert most == [0] * (16 if "clip" in recipe else 8)
    assert not any(map(has_whole_gradient, model.parameters()))


@pytest.mark.parametrize("mode", ["keep", "release", "compress"])
def test_prodigy_visits_its_moments_once_where_gradients_are_kept(mode, monkeypatch):
    stages, last_rules = prodigy.Prodigy.stages, set()

    def watch(self, options, step):
        found = stages(self, options, step)
        last_rules.add(found[-1].rule)
        return found

    monkeypatch.setattr(prodigy.Prodigy, "stages", watch)
    trained(mode, ONE_PASS["prodigy"])
    assert last_rules == {prodigy.moments_and_update if mode == "keep" else prodigy.update}


@pytest.mark.parametrize(
    ("mode", "recipe", "words"),
    [("release", {}, "in one pass"), ("release", NORM, "twice"), ("compress", NORM, "8 bits")],
)
def test_explain_says_what_becomes_of_the_gradients(mode, recipe, words):
    note = ds.AdamW(Model(), gradients=mode, **recipe).explain().splitlines()[-1]
    assert note.startswith(f"gradients: {mode}.")
    assert words in note


@pytest.mark.parametrize("mode", ["release", "compress"])
@pytest.mark.parametrize("options", [{"state_bits": 8}, {"betas": (0, 0.99)}], ids=str)
def test_an_algorithm_that_holds_its_gradients_says_so(mode, options):
    recipe = {"type": "prodigy", "d0": 1e-3, **options}
    with pytest.warns(UserWarning, match="saves no memory for prodigy"):
        optimizer = trained(mode, recipe)
    assert "saves no memory for prodigy" in optimizer.explain()
    assert_same_run(optimizer, trained("keep", recipe))


def test_a_closure():
    model, optimizer = build("release", NORM)
    for number in range(3):
        optimizer.step(lambda number=number: optimizer.backward(model(batch(number))))
    assert_same_run(optimizer, trained("keep", NORM))


@pytest.mark.parametrize("clear", ["model", "optimizer"])
@pytest.mark.parametrize("recipe", [{}, NORM])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
def test_a_grad_scaler_unscales_and_skips(dtype, recipe, clear):
    runs = []
    for mode in ("release", "keep"):
        model, optimizer = build(mode, recipe | {"fused": True}, dtype=dtype)
        scaler = torch.amp.GradScaler("cpu", init_scale=256.0, growth_interval=2)
        for number, factor in enumerate([1, torch.inf, 1, 1, 1]):
            optimizer.backward(scaler.scale(model(batch(number)) * factor))
            scaler.step(optimizer)
            scaler.update()
            (model if clear == "model" else optimizer).zero_grad()
        assert scaler.get_scale() == 256
        runs.append(optimizer)
    assert_same_optimizer(*runs)
    assert runs[0].state[params_of(runs[0])[0]]["step"] == 4


def test_a_gradient_that_is_not_finite_skips_the_whole_step():
    model, optimizer = build("release", NORM)
    with model.first.bias.register_hook(lambda grad: grad * torch.nan):
        one_step(model, optimizer, 7)
    assert optimizer.last_step.skipped
    for number in range(3):
        one_step(model, optimizer, number)
    assert_same_run(optimizer, trained("keep", NORM))


@pytest.mark.parametrize("reentrant", [None, True])
@pytest.mark.parametrize("other_mode", ["torch", "compress", "release"])
def test_two_passes_count_once_for_the_tensors_of_others(other_mode, reentrant):
    runs = []
    for mode in ("release", "keep"):
        model, factor = Model(reentrant), torch.ones((), requires_grad=True)
        theirs = list(model.first.parameters())
        ours = [it for it in model.parameters() if not any(it is x for x in theirs)]
        optimizer = ds.AdamW(ours, gradients=mode, **NORM)
        other = torch.optim.SGD(theirs, lr=1.0)
        if other_mode != "torch":
            other = ds.SGD(theirs, lr=1.0, gradients=other_mode)
        optimizer.backward(model(batch(0)) * factor)
        optimizer.step()
        other.step()
        runs.append([factor.grad, *ours, *(theirs if other_mode != "compress" else theirs[1:])])
    assert_equal(*runs)


def test_backward_without_updating():
    model, optimizer = build("release", NORM)
    expected = torch.autograd.grad(model(batch(9)), model.first.weight)[0]
    with optimizer.accumulating():
        model(batch(9)).backward()
    assert_equal(model.first.weight.grad, expected)
    optimizer.zero_grad()
    for number in range(3):
        one_step(model, optimizer, number)
    assert_same_run(optimizer, trained("keep", NORM))


@pytest.mark.parametrize("recipe", [{}, NORM])
def test_a_gradient_penalty(recipe):
    runs = []
    for mode in ("release", "keep"):
        model, optimizer = build(mode, recipe)
        loss = model(batch(0))
        (grad,) = torch.autograd.grad(loss, model.first.weight, create_graph=True)
        optimizer.backward(loss + grad.square().sum())
        optimizer.step()
        runs.append(optimizer)
    assert_same_run(*runs)


@pytest.mark.parametrize("recipe", [{"weight_decay": 0.5}, NORM])
def test_edits_between_steps(recipe):
    runs = []
    for mode in ("release", "keep"):
        model, optimizer = build(mode, recipe)
        one_step(model, optimizer, 0)
        model.frozen.requires_grad_()
        model.first.weight = nn.Parameter(model.first.weight.detach().clone())
        optimizer.add_param_group({"params": [("new", model.first.weight)], "lr": 0.1})
        optimizer.backward(model(batch(1)))
        optimizer.step()
        optimizer.zero_grad(set_to_none=False)
        optimizer.backward(model.embed(batch(2)).sum())
        optimizer.step()
        optimizer.zero_grad()
        model.unused.bias.grad = torch.ones(256)
        one_step(model, optimizer, 3)
        runs.append(list(model.parameters()))
    assert_equal(*runs)


def test_parameters_that_share_memory():
    runs = []
    for mode in ("release", "keep"):
        torch.manual_seed(0)
        first = nn.Parameter(torch.randn(256, 256) / 16)
        second = nn.Parameter(first.data)
        optimizer = ds.SGD([first, second], lr=0.1, gradients=mode)
        x = torch.ones(256, requires_grad=True)
        ((x @ first).tanh() @ second).sum().backward()
        optimizer.step()
        runs.append([first, x.grad])
    assert_equal(*runs)


def test_sparse_gradients():
    runs = []
    for mode in ("release", "compress", "keep"):
        torch.manual_seed(0)
        table = nn.Embedding(300, 256, sparse=True)
        optimizer = ds.SGD(table, lr=0.1, gradients=mode, **NORM)
        optimizer.backward(table(batch(0)).square().sum())
        optimizer.step()
        runs.append(table.weight)
    assert_equal(runs[:2], runs[2:] * 2)


@pytest.mark.parametrize("recipe", [{}, NORM])
@torch._functorch.config.patch(donated_buffer=True)
def test_a_compiled_model(recipe):
    runs = []
    for mode in ("keep", "release"):
        torch.compiler.reset()
        model, optimizer = build(mode, recipe)
        compiled = torch.compile(model, backend="aot_eager")
        for number, micro_batches in enumerate([2, 1, 1]):
            one_step(compiled, optimizer, number, micro_batches)
        runs.append(optimizer)
    assert_same_run(*runs)


@pytest.mark.parametrize("mode", ["release", "compress"])
def test_a_dropped_optimizer_takes_its_hooks_with_it(mode):
    model, optimizer = build(mode)
    one_step(model, optimizer, 0)
    del optimizer
    model(batch(1)).backward()
    assert type(model.first.weight.grad) is torch.Tensor
    assert not any(param._post_accumulate_grad_hooks for param in model.parameters())


@pytest.mark.parametrize("mode", ["keep", "release"])
def test_a_new_optimizer_takes_over_from_one_that_is_still_alive(mode):
    model, old = build("release")
    new = ds.AdamW(model, gradients=mode)
    for number in range(3):
        one_step(model, new, number, plain=True)
    assert_same_run(new, trained("keep"))
    assert not old.state


def test_a_copy_has_hooks_of_its_own():
    model, optimizer = build("release")
    one_step(model, optimizer, 0)
    for its_model, its_optimizer in (copy.deepcopy((model, optimizer)), (model, optimizer)):
        for number in (1, 2):
            its_model(batch(number)).backward()
            assert its_optimizer.state[its_model.first.weight]["step"] == number + 1
            its_optimizer.step()
        assert_same_run(its_optimizer, trained("keep"))
