"""What the shared tests leave out: float32, several groups, evaluation, and the authors' files."""

import inspect

import prodigyplus
import pytest
import torch

import downslope as ds

from support.helpers import (
    assert_equal,
    assert_same_optimizer,
    clones,
    give_gradients,
    make_params,
    params_of,
    through_a_file,
    train,
)
from support.prodigy_plus import Reference

SHAPES = (9, 40), (40, 7), (37,), (4, 32, 3, 3), (33, 4, 1, 1)
SHOWN = "d", "d_prev", "d_numerator", "d_denom", "k", "effective_lr", "weight_sum"


def pair(shapes=SHAPES, dtype=torch.float64, groups=lambda params: params, **options):
    kinds = ds.ProdigyPlusScheduleFree, Reference
    return [kind(groups(make_params(shapes, dtype)), **options) for kind in kinds]


def run(optimizers, steps, start=0):
    for optimizer in optimizers:
        train(optimizer, params_of(optimizer), steps, start)


def assert_alike(ours, theirs, tolerance=1e-9, state_tolerance=None):
    for mine, other in zip(ours.param_groups, theirs.param_groups, strict=True):
        for key in SHOWN:
            assert mine[key] == pytest.approx(other[key], tolerance, 0), key
    for a, b in zip(params_of(ours), params_of(theirs), strict=True):
        assert (a - b).abs().max() <= tolerance * b.abs().max()
        for key, value in theirs.state.get(b, {}).items():
            found = ours.state[a][key]
            error = (found.to(value.dtype).flatten() - value.flatten()).abs().max()
            assert error <= (state_tolerance or tolerance) * value.abs().max(), key


def in_three(params):
    return [{"params": params[at::3], "lr": lr} for at, lr in enumerate((1.0, 0.5, 2.0))]


@pytest.mark.parametrize("options", [{}, {"eps": None}, {"use_schedulefree": False}], ids=str)
def test_float32_rounds_the_estimate_as_the_authors_do(options):
    """Without that, `d` is off by a factor. A last bit can flip one of `s`'s 8 bits."""
    optimizers = pair(dtype=torch.float32, weight_decay=0.01, **options)
    run(optimizers, 40)
    assert optimizers[0].param_groups[0]["d"] > 1e-4
    assert_alike(*optimizers, 1e-4, 2**-7)


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"split_groups": False, "use_bias_correction": True},
        {"split_groups_mean": True},
        {"split_groups": False, "split_groups_mean": True, "prodigy_steps": 12},
        {"use_schedulefree": False, "weight_decay": 0.01, "weight_decay_by_lr": False},
        {"use_bias_correction": True, "weight_decay": 0.01, "weight_decay_by_lr": False},
    ],
    ids=str,
)
def test_groups_under_a_schedule_whose_gradients_come_and_go(options):
    optimizers = pair(SHAPES[:4], groups=in_three, d_limiter=False, **options)
    for step in range(18):
        for optimizer in optimizers:
            give_gradients(params_of(optimizer), step)
            optimizer.param_groups[0]["lr"] = step % 6 / 5
            for param in optimizer.param_groups[1]["params"] if step % 8 < 2 else ():
                param.grad = None
            optimizer.step()
    assert_alike(*optimizers)
    estimates = {group["d"] for group in optimizers[0].param_groups}
    assert len(estimates) == (3 if options.get("split_groups", True) else 1)


def test_every_way_to_factor_a_tensor(backend):
    shapes = [
        (32, 32),
        (31, 31),
        (1, 32),
        (32, 1),
        (3, 40, 5),
        (40, 2, 5),
        (5, 2, 40),
        (40, 2, 1, 5),
    ]
    ours, theirs = (make_params([*shapes, (4, 32, 3), (4, 32, 3)], torch.float64) for _ in "ab")
    optimizers = ds.ProdigyPlusScheduleFree(ours, backend=backend), Reference(theirs)
    run(optimizers, 8)
    assert_alike(*optimizers)


@pytest.mark.parametrize("eps", [1e-8, None])
def test_a_lora_pair_whose_first_gradient_is_zero(eps):
    optimizers = pair([(4, 40), (40, 4), (4, 40, 3, 3), (40, 4, 1, 1)], eps=eps)
    for optimizer in optimizers:
        params = params_of(optimizer)
        give_gradients(params, 0)
        for down, up in zip(params[::2], params[1::2], strict=True):
            down.grad.zero_()
            up.data.zero_()
        optimizer.step()
    run(optimizers, 6, 1)
    assert_alike(*optimizers)


def test_evaluation_weights_beside_a_group_that_has_none():
    def groups(params):
        return [{"params": params[1:4]}, {"params": params[::4], "use_schedulefree": False}]

    optimizers = ours, _ = pair(groups=groups, d0=1e-2)
    run(optimizers, 8)
    before = clones(params_of(ours))
    for optimizer in optimizers:
        optimizer.eval()
    torch.testing.assert_close(*map(params_of, optimizers), rtol=1e-9, atol=1e-12)
    assert list(map(torch.equal, params_of(ours), before)) == [False] * 3 + [True] * 2
    with pytest.raises(ds.StepError, match="train"):
        ours.step()
    ours.train()
    assert_equal(params_of(ours), before)


def test_a_group_that_is_added_joins_a_shared_estimate():
    params = make_params(SHAPES[:3], torch.float64)
    optimizer = ds.ProdigyPlusScheduleFree(params[:2], split_groups=False, prodigy_steps=10)
    run([optimizer], 12)
    reached = optimizer.param_groups[0]["d"]
    optimizer.add_param_group({"params": params[2:]})
    run([optimizer], 3, 12)
    assert [group["d"] for group in optimizer.param_groups] == [reached] * 2
    assert optimizer.last_rates == (reached, reached)
    assert reached > 1e-6


@pytest.mark.parametrize(
    "options", [{}, {"prodigy_steps": 4, "eps": None}, {"use_schedulefree": False}], ids=str
)
def test_a_run_goes_on_from_the_authors_checkpoint(options):
    ours, theirs = pair(groups=in_three, **options)
    params_of(theirs)[0].data.zero_()
    run([theirs], 6)
    for mine, other in zip(params_of(ours), params_of(theirs), strict=True):
        mine.data.copy_(other)
    ours.load_state_dict(through_a_file(theirs.state_dict()))
    run([ours, theirs], 6, 6)
    torch.testing.assert_close(params_of(ours), params_of(theirs), rtol=1e-9, atol=1e-12)
    for mine, other in zip(ours.param_groups, theirs.param_groups, strict=True):
        assert mine["d"] == pytest.approx(other["d"], 1e-9, 0)


def test_a_checkpoint_of_an_experimental_run_is_refused():
    theirs = prodigyplus.ProdigyPlusScheduleFree(make_params(), use_speed=True)
    with pytest.raises(ds.CheckpointError, match="use_speed"):
        ds.ProdigyPlusScheduleFree(make_params()).load_state_dict(theirs.state_dict())


def test_the_class_takes_the_authors_arguments_in_their_order():
    theirs = list(inspect.signature(prodigyplus.ProdigyPlusScheduleFree).parameters.values())[1:]
    ours = list(inspect.signature(ds.ProdigyPlusScheduleFree).parameters.values())[1:]
    assert [(it.name, it.default) for it in ours[: len(theirs)]] == [
        (it.name, it.default) for it in theirs
    ]
    stated = ds.ProdigyPlusScheduleFree(make_params(), *(it.default for it in theirs))
    assert_same_optimizer(stated, ds.ProdigyPlusScheduleFree(make_params()))
    assert_same_optimizer(stated, ds.build(make_params(), "ProdigyPlusScheduleFree"))
    nearest = ds.ProdigyPlusScheduleFree(make_params(), stochastic_rounding=False)
    assert nearest.param_groups[0]["rounding"] == "nearest"
    with pytest.warns(UserWarning, match="factored_fp32=False is not used"):
        ds.ProdigyPlusScheduleFree(make_params(), factored_fp32=False)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        *(({f"use_{it}": True}, f"use_{it}.*experimental") for it in ("speed", "grams", "adopt")),
        *(({f"use_{it}": True}, f"use_{it}.*experimental") for it in ("orthograd", "focus")),
        ({"use_cautious": True}, "cautious=True"),
        ({"fused_back_pass": True}, "gradients='release'"),
        ({"betas": (0.0, 0.99)}, "first beta above 0"),
        ({"betas": (0.9, 0.5), "use_bias_correction": True}, "keeps the rate at 0"),
        ({"schedulefree_c": 10, "use_schedulefree": False}, "needs use_schedulefree"),
    ],
    ids=str,
)
def test_what_is_refused(options, message):
    with pytest.raises(ds.ConfigError, match=message):
        ds.ProdigyPlusScheduleFree(make_params(), **options)


def test_groups_that_share_an_estimate_must_agree_on_it():
    params = make_params()
    groups = [{"params": params[:1]}, {"params": params[1:], "d_coef": 2.0}]
    with pytest.raises(ds.ConfigError, match=r"d_coef.*split_groups=True"):
        run([ds.ProdigyPlusScheduleFree(groups, split_groups=False)], 1)


def test_convolutions_under_release():
    runs = []
    for gradients in ("release", "keep"):
        params = make_params([(4, 32, 3, 3), (32, 4, 1, 1), (9, 40)])
        params[0].data = params[0].data.contiguous(memory_format=torch.channels_last)
        runs.append(ds.ProdigyPlusScheduleFree(params, d0=1e-2, gradients=gradients))
        for _ in range(4):
            runs[-1].backward(sum(param.square().sum() for param in params))
            runs[-1].step()
            runs[-1].zero_grad()
    assert_same_optimizer(*runs)


@pytest.mark.parametrize("options", [{}, {"state_bits": 8, "use_schedulefree": False}], ids=str)
def test_convolutions_resume_exactly_and_their_memory_is_predicted(options, tmp_path):
    def start(params, **more):
        return ds.ProdigyPlusScheduleFree(params, d0=1e-2, min_quantized_size=0, **options, **more)

    whole = start(make_params(SHAPES[3:], torch.bfloat16))
    predicted = whole.memory()
    run([whole], 3)
    tensors = [tensor for entry in whole.state.values() for tensor in entry.values()]
    assert predicted.total_bytes == sum(tensor.nbytes for tensor in tensors)
    assert predicted.scratch_bytes >= 4 * params_of(whole)[0].numel()
    paged = start(clones(params_of(whole)), paged=True, page_dir=tmp_path)
    paged.load_state_dict(through_a_file(whole.state_dict()))
    run([whole, paged], 3, 3)
    assert_equal(params_of(paged), params_of(whole))
