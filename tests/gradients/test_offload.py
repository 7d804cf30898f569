"""`gradients: offload` gives the bits of `keep`, in usual and unusual loops."""

import copy

import pytest
import torch
from torch import nn

import downslope as ds
from downslope.gradients import buckets

from support.helpers import assert_equal, assert_same_optimizer, make_params, through_a_file

SHAPES = [(6, 8), (8,), (6, 8), (3, 5)]
NORM = {"clip": {"global_norm": 0.5}}


@pytest.fixture(autouse=True)
def _small_buckets(monkeypatch):
    monkeypatch.setattr(buckets, "bucket_elements", lambda total: 1)


def loss_of(optimizer):
    return sum(p.abs().float().sin().sum() for it in optimizer.param_groups for p in it["params"])


def steps(optimizer, count=2, *, before_step=lambda: None, set_to_none=True):
    for _ in range(count):
        for _ in range(2):
            loss_of(optimizer).backward()
        before_step()
        optimizer.step()
        optimizer.zero_grad(set_to_none)
    return optimizer


def assert_like_keep(loop, recipe=None, make=lambda: make_params(SHAPES)):
    """Returns both optimizers. `loop` takes one, and its parameters."""
    runs = []
    for mode in ("offload", "keep"):
        params = make()
        runs.append(
            ds.build(params, {"type": "adamw", **NORM, **(recipe or {}), "gradients": mode})
        )
        loop(runs[-1], params)
    assert_same_optimizer(*runs)
    return runs


def plainly(optimizer, params):
    steps(optimizer)


def edits_between_steps(optimizer, params):
    steps(optimizer)
    params[0].data.clamp_(-0.1, 0.1)
    params[2].data = torch.ones(8, 6).T
    steps(optimizer)


def edits_before_the_step(optimizer, params):
    steps(optimizer, before_step=lambda: params[0].data.mul_(0.5))


def zeroes(optimizer, params):
    steps(optimizer, set_to_none=False)
    params[0].square().sum().backward()
    optimizer.step()


def never_clears(optimizer, params):
    for _ in range(2):
        loss_of(optimizer).backward()
        optimizer.step()


def assigns_a_gradient(optimizer, params):
    steps(optimizer, before_step=lambda: setattr(params[0], "grad", torch.ones(8, 6).T))


def divides_as_a_pipeline_does(optimizer, params):
    steps(optimizer, before_step=lambda: (params[0].grad.div_(3), params[1].grad.mul_(0.7)))


def puts_a_gradient_back(optimizer, params):
    loss_of(optimizer).backward()
    held, params[0].grad = params[0].grad, None
    params[0].sum().backward()
    params[0].grad = held
    optimizer.step()


def adds_a_group(optimizer, params):
    steps(optimizer).add_param_group({"params": make_params([(4, 4)])})
    steps(optimizer)


def skips(optimizer, params):
    steps(optimizer, 1, before_step=lambda: (params[1].sum() * torch.inf).backward())
    assert optimizer.last_step.skipped
    steps(optimizer)


def scales(optimizer, params):
    scaler = torch.amp.GradScaler("cpu", init_scale=3.0)
    for factor in (1, torch.inf, 1):
        scaler.scale(factor * loss_of(optimizer)).backward()
        scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad()
    assert scaler.get_scale() == 1.5


def casts_the_model(optimizer, params):
    steps(optimizer, before_step=nn.ParameterList(params).double)


class Overwrites(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.clone()

    @staticmethod
    def backward(ctx, grad):
        return grad.mul_(3)


def overwrites_a_gradient(optimizer, params):
    for _ in range(2):
        (Overwrites.apply(params[2]) + params[0]).square().sum().backward()
    optimizer.step()


@pytest.mark.parametrize(
    "loop",
    [
        edits_between_steps,
        edits_before_the_step,
        zeroes,
        never_clears,
        assigns_a_gradient,
        divides_as_a_pipeline_does,
        puts_a_gradient_back,
        adds_a_group,
        skips,
        scales,
        casts_the_model,
        overwrites_a_gradient,
    ],
)
def test_loops(loop):
    assert_like_keep(loop, make=lambda: list(map(nn.Parameter, make_params(SHAPES))))


@pytest.mark.parametrize(
    "recipe",
    [
        {"clip": {"tensor_norm": 0.5, "value": 0.1}},
        {"percentile_clipping": 5, "clip": {}},
        {"type": "muon"},
        {"paged": True},
    ],
    ids=str,
)
def test_recipes(recipe):
    ours, kept = assert_like_keep(plainly, recipe)
    assert ours.last_step == kept.last_step


def test_the_monitor_and_the_average():
    ours, kept = assert_like_keep(plainly, {"monitor": True, "ema": 0.9})
    assert str(ours.stats()) == str(kept.stats())
    assert_equal(ours.ema_weights(), kept.ema_weights())


def odd_weights():
    memory = torch.linspace(-1, 1, 60)
    views = memory[:24].view(4, 6), memory[12:36].view(6, 4).T, memory[40::2], memory[41::2]
    others = torch.ones(3, 8)[:, ::2], torch.ones(3, dtype=torch.complex64).conj(), torch.ones(0, 2)
    return [nn.Parameter(it) for it in (*views, *others)]


def test_weights_that_share_memory_or_are_strided():
    assert_like_keep(plainly, make=odd_weights)


def test_sparse_gradients_alone_and_beside_dense_ones():
    def loop(optimizer, params):
        rows = torch.tensor([1, 4, 1])
        params[2].sum().backward()
        for param in (params[0], params[2]):
            nn.functional.embedding(rows, param, sparse=True).sin().sum().backward()
        optimizer.step()

    assert_like_keep(loop, {"type": "sgd", "lr": 0.1})


@pytest.mark.parametrize(("first", "second"), [("offload", "keep"), ("keep", "offload")])
def test_a_checkpoint_resumes_in_the_other_mode(first, second):
    recipe = {"type": "adamw_8bit", "min_quantized_size": 0}
    run = steps(ds.build(make_params(SHAPES, torch.bfloat16), recipe | {"gradients": first}))
    params = [it.detach().clone().requires_grad_() for it in run.param_groups[0]["params"]]
    resumed = ds.build(params, recipe | {"gradients": second})
    resumed.load_state_dict(through_a_file(run.state_dict()))
    assert_same_optimizer(steps(resumed), steps(run))


def test_a_copy_goes_its_own_way():
    optimizer = steps(ds.AdamW(make_params(SHAPES), gradients="offload"))
    twin = copy.deepcopy(optimizer)
    assert_same_optimizer(steps(twin), steps(optimizer))


def test_state_stays_on_the_host_when_the_parameters_are_elsewhere(monkeypatch):
    saved = steps(ds.AdamW(make_params(SHAPES))).state_dict()
    params = [torch.empty(shape, device="meta", requires_grad=True) for shape in SHAPES]
    optimizer = ds.AdamW(params, gradients="offload")
    optimizer.load_state_dict(saved)
    optimizer.to("meta")
    monkeypatch.setattr("downslope.entries.check_weight", lambda *_: None)
    assert_equal(optimizer.state_dict(state_bits=32)["state"], saved["state"])
    assert all(it.is_cpu for entry in optimizer.state.values() for it in entry.values())


def test_a_weight_that_cannot_be_stepped_changes_no_other():
    optimizer = steps(ds.AdamW(params := make_params(SHAPES), gradients="offload"))
    loss_of(optimizer).backward()
    before = params[0].clone()
    optimizer.state[params[-1]]["exp_avg"] = torch.zeros(2)
    with pytest.raises(ds.StepError, match=r"params\[3\] is unusable"):
        optimizer.step()
    params[-1].untyped_storage().resize_(0)
    with pytest.raises(ds.StepError, match=r"params\[3\] has had its storage freed"):
        optimizer.step()
    assert_equal(params[0], before)


def test_a_loop_that_clips_by_itself_is_refused():
    optimizer = ds.AdamW(params := make_params(SHAPES), gradients="offload")
    loss_of(optimizer).backward()
    with pytest.raises(ds.StepError, match=r"offload has freed.*give clip in the recipe"):
        nn.utils.clip_grad_norm_(params, 1.0)


def test_the_reports_tell_the_device_from_the_host():
    params = [torch.empty(2**12, 2**10, device="meta", requires_grad=True) for _ in range(64)]
    optimizer, one = ds.AdamW(params, gradients="offload"), params[0].nbytes
    memory = optimizer.memory(device="cuda")
    assert (memory.gradient_bytes, memory.peak_bytes) == (3 * one, 67 * one)
    assert memory.host_bytes == memory.total_bytes + 2 * 64 * one
    assert "on the host" in str(memory)
    assert optimizer.memory().peak_bytes == memory.peak_bytes + memory.host_bytes
    assert "the CPU steps there" in optimizer.explain()
