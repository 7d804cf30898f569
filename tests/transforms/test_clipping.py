"""Clipping, and what becomes of gradients that are not finite."""

import math

import pytest
import torch

import downslope as ds

from support.helpers import clones, give_gradients, make_params, train, unchanged


def applied(grads, clip, backend="cpu", **options):
    """The gradients that a step used, and its record."""
    params = [torch.nn.Parameter(torch.zeros_like(grad)) for grad in grads]
    for param, grad in zip(params, grads, strict=True):
        param.grad = grad
    groups = [{"params": [param]} for param in params]
    optimizer = ds.SGD(groups, lr=1, clip=clip, backend=backend, **options)
    optimizer.step()
    return [-param.detach() for param in params], optimizer.last_step


@pytest.mark.parametrize("order", [1, 2, 3.5, math.inf])
@pytest.mark.parametrize("dtype", [torch.float32, torch.complex64])
def test_the_global_norm_spans_groups_as_torchs_does(order, dtype, backend):
    params = make_params([(300, 301), (0,), (), (19,)], dtype)
    give_gradients(params, 0)
    used, info = applied(
        [p.grad for p in params], {"global_norm": 0.5, "norm_type": order}, backend
    )
    norm = torch.nn.utils.clip_grad_norm_([p for p in params if p.numel()], 0.5, order)
    assert info.grad_norm == pytest.approx(norm.item(), rel=1e-4)
    assert (info.clipped, info.skipped) == (True, False)
    torch.testing.assert_close(used, [param.grad for param in params], rtol=1e-4, atol=0)


def test_the_tensor_norm_is_l2_beside_another_global_order():
    clip = {"global_norm": 2.0, "norm_type": "inf", "tensor_norm": 1.0}
    used, _ = applied([torch.tensor([3.0, 4.0]), torch.tensor([1.0])], clip)
    torch.testing.assert_close(used, [torch.tensor([0.6, 0.8]), torch.tensor([0.5])])


@pytest.mark.parametrize("stage", ["global_norm", "tensor_norm", "value"])
def test_clipped_says_whether_a_stage_acted(stage, backend):
    grads = [torch.tensor([3.0, -4.0])]
    assert applied(grads, {stage: 3.5}, backend)[1].clipped
    used, info = applied(grads, {stage: 5.5}, backend)
    assert not info.clipped
    assert torch.equal(used[0], grads[0])


@pytest.mark.parametrize(("dtype", "size"), [(torch.float32, 3e38), (torch.float64, 1e300)])
@pytest.mark.parametrize("stage", ["global_norm", "tensor_norm"])
def test_huge_finite_gradients_do_not_overflow(dtype, size, stage, backend):
    (used,), info = applied([torch.full((10_000,), size, dtype=dtype)], {stage: 1e-3}, backend)
    assert info.grad_norm == pytest.approx(100 * size)
    torch.testing.assert_close(used, torch.full_like(used, 1e-5), rtol=1e-6, atol=0)


@pytest.mark.parametrize("bad", [math.inf, math.nan])
@pytest.mark.parametrize("order", [2, math.inf])
def test_what_a_nonfinite_gradient_does(bad, order, backend):
    grads, clip = [torch.ones(40)], {"global_norm": 1.0, "norm_type": order}
    grads[0][3] = bad
    used, info = applied(grads, clip, backend)
    assert info.skipped
    assert not used[0].any()
    assert not applied(grads, clip, backend, nonfinite="propagate")[0][0].isfinite().all()
    used, info = applied(grads, None, backend)
    assert (info.skipped, info.grad_norm) == (False, None)
    assert used[0].isfinite().sum() == 39


def test_value_clipping_does_not_hide_nan(backend):
    used, _ = applied([torch.tensor([math.nan, math.inf, -9.0])], {"value": 1.0}, backend)
    torch.testing.assert_close(used[0], torch.tensor([math.nan, 1, -1]), equal_nan=True)


def test_raise_names_the_parameter_and_changes_nothing():
    model = torch.nn.Linear(3, 2)
    optimizer = ds.AdamW(model, nonfinite="raise")
    train(optimizer, list(model.parameters()), 2)
    model.bias.grad[0] = math.inf
    with unchanged(optimizer), pytest.raises(ds.NonFiniteError, match="bias"):
        optimizer.step()


def test_a_long_run_of_skips_warns():
    params = make_params()
    optimizer, start = ds.AdamW(params, nonfinite="skip"), clones(params)
    with pytest.warns(ds.SkippedStepWarning, match="a step was skipped") as caught:
        train(optimizer, params, 19, scale=math.nan)
    assert len(caught) == 1
    with pytest.warns(UserWarning, match="20 steps in a row"):
        train(optimizer, params, 1, scale=math.nan)
    torch.testing.assert_close(params, start)


@pytest.mark.parametrize("percentile", [0, 5, 90])
def test_percentile_clipping_follows_each_tensors_history(percentile, backend):
    params = make_params([(3,), (4,)], torch.float64)
    optimizer = ds.SGD(params, lr=1, clip={"percentile": percentile}, backend=backend)
    histories, expected = [[], []], clones(params)
    for step in range(250):
        for param, twin, history in zip(params, expected, histories, strict=True):
            param.grad = torch.randn_like(param) * (1 + step % 7)
            norm = param.grad.norm().item()
            history[:] = [*(history or 100 * [norm]), norm][-100:]
            twin.data -= param.grad * min(1, sorted(history)[percentile] / norm)
        optimizer.step()
        if step == 120:
            checkpoint = optimizer.state_dict()
            optimizer = ds.SGD(params, lr=1, percentile_clipping=percentile, backend=backend)
            optimizer.load_state_dict(checkpoint)
    torch.testing.assert_close(params, expected)


def test_a_skipped_step_stays_out_of_the_history():
    params = make_params()
    optimizer = ds.AdamW(params, percentile_clipping=50)
    train(optimizer, params, 3)
    with unchanged(optimizer):
        train(optimizer, params, 1, scale=math.inf)
    assert optimizer.last_step.skipped
