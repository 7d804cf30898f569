"""The predicted peak, against the allocations that torch's profiler counts."""

import pickle

import pytest
import torch
from torch import nn

import downslope as ds
from downslope.algorithms import muon
from downslope.algorithms.registry import ALGORITHMS
from downslope.gradients.modes import MODES
from downslope.memory import Memory

from support.allocations import assert_peak_is_predicted, language_model, peak_of
from support.helpers import KERNEL_TYPES

SOAP = {"type": "soap", "precondition_frequency": 2, "max_precond_dim": 200}
FULL = pytest.mark.full
pytestmark = pytest.mark.filterwarnings("ignore:.*saves no memory for")


@pytest.mark.parametrize(
    "recipe",
    [
        "adamw",
        {"type": "adamw_8bit", "rounding": "master"},
        "adafactor",
        {"type": "muon", "precision": "full"},
        SOAP,
        pytest.param({"type": "normuon", "precision": "full"}, marks=FULL),
        pytest.param({"type": "kl_shampoo"}, marks=FULL),
        {"type": "galore_8bit", "rank": 32, "update_proj_gap": 2, "gradients": "release"},
        pytest.param({"type": "apollo", "rank": 1, "scale_type": "tensor"}, marks=FULL),
        {"type": "prodigy", "slice_p": 2},
        {"type": "prodigy_8bit", "gradients": "release"},
        {"type": "adamw", "backend": "torch"},
        pytest.param({"type": "muon", "precision": "bfloat16"}, marks=FULL),
        pytest.param({"type": "adagrad_8bit", "initial_accumulator_value": 0.1}, marks=FULL),
    ],
    ids=str,
)
def test_the_peak_of_each_algorithm_and_storage_form(recipe):
    assert_peak_is_predicted(language_model, recipe)


def tied():
    model = language_model()
    model[-1].weight = model[0].weight
    return model


def half_frozen():
    model = language_model()
    model[:6].requires_grad_(False)
    return model


def with_float32_gradients():
    model = language_model()
    for param in model.parameters():
        param.grad_dtype = torch.float32
    return model


@pytest.mark.parametrize("make", [tied, half_frozen, with_float32_gradients])
def test_the_peak_of_other_models(make):
    assert_peak_is_predicted(make, "adamw")


@pytest.mark.parametrize("micro_batches", [1, 2])
@pytest.mark.parametrize("make", [language_model, tied])
@pytest.mark.parametrize("mode", MODES)
def test_the_peak_of_each_gradient_mode(mode, make, micro_batches):
    recipe = {"type": "adamw_4bit", "gradients": mode, "clip": {"global_norm": 1.0}}
    assert_peak_is_predicted(make, recipe, micro_batches)


def test_a_recipe_that_accumulates_is_predicted_so():
    model, recipe = language_model(), {"type": "adamw", "gradients": "release"}
    stated = ds.build(model, recipe | {"accumulation_steps": 2}).memory().peak_bytes
    optimizer = ds.build(model, recipe)
    assert stated == optimizer.memory(accumulating=True).peak_bytes > optimizer.memory().peak_bytes


@FULL
@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("bits", [32, 16, 8, 4])
@pytest.mark.parametrize("name", KERNEL_TYPES)
def test_the_peak_of_every_combination(name, bits, mode):
    options = (
        SOAP if name == "soap" else {"type": name, **ALGORITHMS[name].contract_hints.all_stages}
    )
    assert_peak_is_predicted(language_model, options | {"state_bits": bits, "gradients": mode})


def test_convolutions_that_are_factored_along_their_channels():
    def train():
        model = nn.Sequential(*(nn.Conv2d(128, 128, 3) for _ in range(20)))
        optimizer = ds.ProdigyPlusScheduleFree(model)
        for param in model.parameters():
            param.grad = torch.ones_like(param)
        optimizer.step()
        return optimizer.memory()

    memory, peak = peak_of(train)
    assert memory.peak_bytes == pytest.approx(peak, rel=0.05)


def test_weights_that_kernels_cannot_walk_are_counted_twice():
    def train():
        model = nn.Sequential(*(nn.Conv2d(64, 64, 3, dtype=torch.bfloat16) for _ in range(8)))
        optimizer = ds.AdamW(model.to(memory_format=torch.channels_last))
        for param in model.parameters():
            param.grad = torch.ones_like(param)
        optimizer.step()
        return optimizer.memory()

    memory, peak = peak_of(train)
    assert memory.scratch_bytes > memory.weight_bytes
    assert memory.peak_bytes == pytest.approx(peak, rel=0.05)


@pytest.mark.parametrize("line_search_fn", [None, "strong_wolfe"])
def test_the_peak_of_lbfgs_is_that_of_a_full_history(line_search_fn):
    def train():
        weights = nn.Parameter(torch.linspace(1, 2, 2**16))
        options = {"history_size": 2, "max_iter": 12, "max_eval": 60, "tolerance_change": 0}
        optimizer = ds.LBFGS([weights], lr=0.1, line_search_fn=line_search_fn, **options)

        def closure():
            weights.grad = None
            weights.grad = weights.detach().pow(3)
            return float(weights.grad @ weights.detach()) / 4

        for _ in range(2):
            optimizer.step(closure)
        return optimizer.memory()

    memory, peak = peak_of(train)
    assert memory.peak_bytes == pytest.approx(peak, rel=0.05)


def test_paged_state_is_left_out_of_the_peak(tmp_path):
    with torch.device("meta"):
        model = language_model(torch.float32)
    plain, paged = ds.AdamW(model).memory(), ds.AdamW(model, paged=True, page_dir=tmp_path)
    count = sum(param.numel() for param in model.parameters())
    assert paged.memory() == plain
    assert (plain.paged_bytes, paged.memory().paged_bytes) == (0, 8 * count)
    assert plain.peak_bytes - paged.memory().peak_bytes == 8 * count
    assert paged.memory(device="cuda").scratch_bytes > 0


def test_the_slots_keep_their_meaning_and_the_prediction_holds_after_a_step():
    model = nn.Linear(100, 10, bias=False)
    optimizer = ds.AdamW(model)
    before = optimizer.memory()
    model(torch.ones(100)).sum().backward()
    optimizer.step()
    for memory in (before, optimizer.memory(), pickle.loads(pickle.dumps(before))):
        assert memory == {"step": 4, "exp_avg": 4000, "exp_avg_sq": 4000}
        assert (memory.total_bytes, memory.peak_bytes) == (8004, 16004)
        assert (memory.weight_bytes, memory.gradient_bytes, memory.scratch_bytes) == (4000, 4000, 0)
        assert str(memory).splitlines()[-1].split()[-2] == "16,004"
    assert Memory({"exp_avg": 8}, predicted=True).total_bytes == 8


def test_a_lazy_parameter_that_steps_have_done_without_is_left_out():
    model = nn.ModuleList([nn.Linear(4, 4, bias=False), nn.LazyLinear(4)])
    optimizer = ds.AdamW(model)
    with pytest.raises(ds.StepError, match="no shape yet"):
        optimizer.memory()
    model[0](torch.ones(4)).sum().backward()
    optimizer.step()
    assert optimizer.memory().weight_bytes == 64


def test_torch_code_that_needs_real_values_gets_a_note(monkeypatch):
    monkeypatch.setattr(muon, "newton_schulz", lambda x, _: x if x.sum() > 0 else -x)
    memory = ds.Muon([nn.Parameter(torch.ones(8, 8))]).memory()
    assert "muon's temporaries are left out" in str(memory)
    assert memory.scratch_bytes == 8 * 8 * 4


def test_the_room_for_column_sums_is_what_the_cpu_kernels_take(monkeypatch):
    """It is a NumPy array, which the profiler does not see."""
    from downslope.backends.cpu import kernel

    monkeypatch.setattr(kernel, "_idle", [])
    params = [nn.Parameter(torch.ones(shape)) for shape in [(256, 4096), (4, 64, 2048)]]
    optimizer = ds.Adafactor(params)
    for param in params:
        param.grad = torch.ones_like(param)
    optimizer.step()
    sums = 4 * (256 + 4096 + 4 * (64 + 2048))
    taken = sum(it.words.nbytes for it in kernel._idle) + sums
    assert optimizer.memory().scratch_bytes == pytest.approx(taken, rel=0.05)
