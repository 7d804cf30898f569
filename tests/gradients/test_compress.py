"""`gradients: compress` steps on an unbiased 8-bit sum."""

import copy
import weakref

import pytest
import torch
from torch import nn

import downslope as ds

from support.helpers import assert_equal, assert_same_optimizer, clones
from support.loops import batch, build, one_step, trained

NORM = {"clip": {"global_norm": 0.1}}


def summed(parts, **options):
    """The sum that a step sees, as the distance that SGD at a rate of 1 goes."""
    param = nn.Parameter(torch.zeros_like(parts[0]))
    optimizer = ds.SGD([param], lr=1.0, gradients="compress", **options)
    for part in parts:
        param.backward(part)
    optimizer.step()
    return -param.detach()


def random(count, shape=(33, 300), dtype=torch.float32):
    generator = torch.Generator().manual_seed(0)
    return [torch.randn(shape, generator=generator, dtype=dtype) for _ in range(count)]


@pytest.mark.parametrize(
    "dtype", [torch.float32, torch.float64, torch.bfloat16, torch.float16, torch.complex64], ids=str
)
def test_the_sum_is_near_the_exact_one(dtype):
    parts = random(4, dtype=dtype)
    exact = sum(part.to(torch.complex128) for part in parts)
    assert 1e-3 < (summed(parts) - exact).norm() / exact.norm() < 0.03


def test_a_number_scales_the_sum_so_far_and_rounds_nothing():
    first, second = random(2)
    param = nn.Parameter(torch.zeros_like(first))
    optimizer = ds.SGD([param], lr=1.0, gradients="compress")
    param.backward(first)
    param.grad.div_(4)
    param.backward(second)
    param.grad.mul_(2).div_(16)
    optimizer.step()
    assert_equal(-param.detach(), summed([first / 4, second]) / 8)


def test_small_parts_are_not_lost_beside_a_large_one():
    (large,) = random(1)
    total = summed([large, *[torch.full_like(large, 1e-3)] * 200])
    assert (total - large).mean() == pytest.approx(0.2, rel=0.02)


def test_any_layout_and_back_end_gives_the_same_sum():
    parts = random(3, (16, 32, 3, 3))
    expected = summed(parts)
    assert_equal(summed([it.to(memory_format=torch.channels_last) for it in parts]), expected)
    assert_equal(summed(parts, backend="torch"), expected)


@pytest.mark.skipif(torch.cuda.is_available(), reason="Triton's interpreter is off")
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_triton_gives_the_same_sum(dtype):
    pytest.importorskip("triton")
    parts = random(2, (3, 1500), dtype)
    assert_equal(summed(parts, backend="triton"), summed(parts))


def test_small_tensors_are_summed_exactly():
    parts = random(3, (40, 100))
    assert_equal(summed(parts), sum(parts))


@pytest.mark.parametrize("bad", [torch.nan, torch.inf, -torch.inf])
def test_a_value_that_is_not_finite_is_remembered(bad):
    parts = random(3)
    parts[0][5, 7] = bad
    assert summed(parts).isnan().nonzero().tolist() == [[5, 7]]
    assert not summed(parts, nonfinite="skip").any()


@pytest.mark.parametrize("to_none", [True, False])
@pytest.mark.parametrize("clear", ["model", "optimizer"])
def test_zero_grad_clears_the_sum(clear, to_none):
    model, optimizer = build("compress", NORM)
    (model(batch(9)) * torch.inf).backward()
    (model if clear == "model" else optimizer).zero_grad(set_to_none=to_none)
    one_step(model, optimizer, 0, plain=True)
    assert_same_optimizer(optimizer, trained("compress", NORM, steps=1))


def test_the_gradient_is_freed_and_its_sum_takes_a_byte_per_weight():
    param, storages = nn.Parameter(torch.ones(100, 576)), []
    param.register_post_accumulate_grad_hook(
        lambda it: storages.append(weakref.ref(it.grad.untyped_storage()))
    )
    _optimizer = ds.AdamW([param], gradients="compress")
    param.square().sum().backward()
    assert storages[0]() is None
    assert sum(it.nbytes for it in param.grad.contents._buffers.values()) == 57600 * 33 // 32


@pytest.mark.parametrize("reentrant", [None, True])
def test_micro_batches_with_clipping_follow_keep(reentrant):
    start = clones(build("keep")[0].parameters())
    recipe, moves = NORM | {"type": "sgd", "lr": 0.1}, []
    runs = [
        trained(mode, recipe, micro_batches=3, plain=True, reentrant=reentrant)
        for mode in ("compress", "keep")
    ]
    for run in runs:
        pairs = zip(run.param_groups[0]["params"], start, strict=True)
        moves.append(torch.cat([(now - then).detach().flatten() for now, then in pairs]))
    assert (moves[0] - moves[1]).norm() / moves[1].norm() < 0.06
    assert runs[0].last_step.grad_norm == pytest.approx(runs[1].last_step.grad_norm, rel=3e-3)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
def test_a_grad_scaler_unscales_and_skips(dtype):
    runs = []
    for mode in ("compress", "keep"):
        model, optimizer = build(mode, NORM | {"fused": True}, dtype=dtype)
        scaler = torch.amp.GradScaler("cpu", init_scale=256.0)
        for number, factor in enumerate([torch.inf, 1]):
            with model.first.weight.register_hook(lambda grad, factor=factor: grad * factor):
                scaler.scale(model(batch(number))).backward()
            scaler.scale(model(batch(5))).backward()
            scaler.step(optimizer)
            scaler.update()
            optimizer.zero_grad()
        assert (scaler.get_scale(), optimizer.state[model.first.weight]["step"]) == (128, 1)
        runs.append(optimizer.last_step.grad_norm)
    assert runs[0] == pytest.approx(runs[1], rel=3e-3)


def test_a_resume_is_exact():
    model, optimizer = build("compress", NORM)
    one_step(model, optimizer, 0, 2)
    resumed_model, resumed = build("compress", NORM)
    resumed_model.load_state_dict(model.state_dict())
    resumed.load_state_dict(copy.deepcopy(optimizer.state_dict()))
    for number in (1, 2):
        one_step(resumed_model, resumed, number, 2)
    assert_same_optimizer(resumed, trained("compress", NORM, micro_batches=2))
