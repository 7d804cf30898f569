"""Who is named for a skip or a spike, and how the heat map shows it."""

import math
import warnings

import pytest
import torch
from torch import nn

import downslope as ds
from downslope.integrations.monitoring import monitor_logs
from downslope.tools.compare.text_task import text_task

from support.helpers import make_params, train

RECIPE = {"type": "adamw", "clip": 1.0, "groups": [{"match": {"ndim": 1}, "name": "vectors"}]}


class Run:
    """Three layers. The rule parts weights from biases, so the groups are not in their order."""

    def __init__(self, steps=0, **options):
        torch.manual_seed(0)
        layers = [nn.Linear(8, 8, bias=at < 2) for at in range(3)]
        self.model = nn.Sequential(*layers)
        self.optimizer = ds.build(self.model, RECIPE | options)
        for _ in range(steps):
            assert self.step() is None

    def step(self, factor=1.0):
        """`factor` multiplies the gradient on its way from the last layer to the one before."""
        hidden = self.model[:2](torch.randn(64, 8))
        hidden.register_hook(lambda grad: grad * factor)
        self.optimizer.backward(self.model[2](hidden).square().mean())
        self.optimizer.step()
        self.optimizer.zero_grad()
        return self.optimizer.last_step.culprit


@pytest.mark.parametrize("mode", ["keep", "release", "compress"])
def test_a_nan_that_spreads_backward_is_named_where_it_began(mode):
    run = Run(1, gradients=mode, backend="torch")
    with pytest.warns(ds.SkippedStepWarning, match=r"gradient of 1\.bias .*of 4 such"):
        assert run.step(math.nan) == "1.bias"
    assert run.step() is None
    assert run.step(math.inf) == "1.bias"


@pytest.mark.parametrize("value", [math.nan, math.inf])
def test_a_weight_that_spoils_the_forward_pass_is_named(value):
    run = Run(1, nonfinite="raise")
    run.model[1].weight.data[0, 0] = value
    with pytest.raises(ds.NonFiniteError, match=r"weights of 1\.weight"):
        run.step()
    assert run.optimizer.last_step.culprit == "1.weight"


def test_a_weight_that_is_infinite_on_purpose_is_not():
    named = list(zip("abc", params := make_params([(3,)] * 3), strict=True))
    params[0].data[0] = -math.inf
    optimizer = ds.AdamW(named, nonfinite="raise", monitor=True, weight_decay=0)
    for param in params:
        param.grad = torch.ones(3)
    optimizer.step()
    assert all(map(math.isfinite, optimizer.stats()["a"]))
    params[1].grad[0] = math.nan
    with pytest.raises(ds.NonFiniteError, match="gradient of b "):
        optimizer.step()


def test_a_modules_parameters_stay_together_in_a_users_own_groups():
    model = Run().model
    named = list(model.named_parameters())
    groups = [{"params": [it for it in named if it[1].dim() == dim]} for dim in (2, 1)]
    optimizer = ds.AdamW(groups, monitor=True)
    train(optimizer, list(model.parameters()), 1)
    assert list(optimizer.stats()) == [name for name, _ in named]


@pytest.mark.parametrize("options", [{}, {"gradients": "compress", "min_quantized_size": 0}])
def test_a_scalers_overflow_is_named_without_a_warning(options):
    model, scaler = nn.Linear(4, 4, bias=False), torch.amp.GradScaler("cpu", init_scale=2.0**100)
    optimizer = ds.AdamW(model.half(), fused=True, clip=1.0, backend="torch", **options)
    with warnings.catch_warnings(action="error", category=ds.SkippedStepWarning):
        optimizer.backward(scaler.scale(model(torch.ones(4).half()).float().sum()))
        scaler.step(optimizer)
    assert (optimizer.last_step.skipped, optimizer.last_step.culprit) == (True, "weight")


def test_a_spike_is_named_where_it_began_and_does_not_hide_the_next():
    run = Run(12, monitor=True)
    assert [run.step(factor) for factor in (50, 1, 3, 50)] == ["1.bias", None, None, "1.bias"]
    assert run.optimizer.stats_history().spikes == [(13, "1.bias"), (16, "1.bias")]
    assert monitor_logs(run.optimizer)["monitor/spikes"] == 2
    run.step()
    assert monitor_logs(run.optimizer)["monitor/spikes"] == 0
    run.step(50)
    assert "spike at 1.bias" in str(run.optimizer.stats())
    assert Run(12, monitor={"spike": 100}).step(50) is None


def test_a_spike_in_one_tensor_and_one_from_a_weight():
    run = Run(12, monitor=True)
    with run.model[0].bias.register_hook(lambda grad: grad * 30):
        assert run.step() == "0.bias"
    run.model[0].weight.data *= 30
    assert run.step() == "0.weight"


def test_a_nan_that_propagates_is_named():
    assert Run(1, monitor=True, nonfinite="propagate").step(math.nan) == "1.bias"


def test_a_gradient_that_wakes_or_is_rounding_noise_is_no_spike():
    params = make_params([(8,)] * 3)
    optimizer = ds.AdamW(params, monitor=True)
    for sizes in [(1, 0, 1e-10)] * 12 + [(1, 1, 1e-8)]:
        for param, size in zip(params, sizes, strict=True):
            param.grad = torch.full((8,), float(size))
        optimizer.step()
    assert not optimizer.stats_history().spikes


@pytest.mark.full
def test_a_healthy_transformer_has_no_spike():
    task = text_task(4)
    torch.manual_seed(0)
    optimizer = ds.AdamW(model := task.model(), monitor=True)
    for _, batch in zip(range(200), task.data(0), strict=False):
        model(batch).backward()
        optimizer.step()
        optimizer.zero_grad()
    assert optimizer.stats_history().spikes == []


def test_the_heat_map_shows_the_fault():
    run = Run(12, monitor=True)
    run.step(50)
    with pytest.warns(ds.SkippedStepWarning):
        run.step(math.nan)
    run.step()
    figure = run.optimizer.plot_stats()
    axes = figure.axes[0]
    assert [it.get_text() for it in axes.get_yticklabels()] == list(run.optimizer.stats())
    assert (axes.images[0].get_array() > 10).nonzero()[1].tolist() == [12] * 4
    lines = [it.get_text() for it in figure.legends[0].get_texts()]
    assert lines == ["1  spike at step 13: 1.bias", "2  skip at step 14: 1.bias"]
    with pytest.raises(ds.ConfigError, match="update_ratio"):
        run.optimizer.plot_stats(norm="ratio")


def test_names_stay_text_in_the_heat_map(tmp_path):
    params, name = make_params([(3,)]), r"$\nonsense{$"
    optimizer = ds.AdamW([(name, params[0])], monitor=True)
    with pytest.raises(ds.ConfigError, match="no gradient yet"):
        optimizer.plot_stats()
    train(optimizer, params, 1, scale=math.nan)
    optimizer.plot_stats(tmp_path / "map.svg", "update_ratio", relative=False)
    assert name in (tmp_path / "map.svg").read_text()
