"""Trainers that load an optimizer by its class's path: kohya's scripts, verl and Hydra.

Each function here makes the calls that its trainer makes. A run under one of our names must be the
run under the name that it replaces.
"""

import ast
import functools
import pydoc
import sys
import tomllib
import types

import pytest
import torch
import transformers
from accelerate import Accelerator
from omegaconf import OmegaConf

import downslope as ds

from support.helpers import assert_equal, code_blocks, params_of

uses_accelerate = pytest.mark.usefixtures("trainers_leave_no_trace")


def network():
    torch.manual_seed(0)
    return torch.nn.Sequential(torch.nn.Linear(6, 8), torch.nn.Tanh(), torch.nn.Linear(8, 3))


def loss_of(model):
    return (model(torch.linspace(-2, 2, 24).view(4, 6)) - 3).square().sum()


def cookbook(language, word):
    (text,) = (it for it in code_blocks("docs/cookbook.md", language) if word in it)
    return text


def kohya(optimizer_type, learning_rate, optimizer_args=(), ratio=0.5):
    """The weights that it would save, and its optimizer. `ratio` is the text encoder's rate."""
    model, accelerator = network(), Accelerator(cpu=True)
    options = {key: ast.literal_eval(it) for key, it in (arg.split("=") for arg in optimizer_args)}
    groups = [
        {"params": dict(layer.named_parameters()).values(), "lr": learning_rate * share}
        for layer, share in ((model[0], ratio), (model[2], 1))
    ]
    inner = pydoc.locate(optimizer_type)(groups, lr=learning_rate, **options)
    getattr(inner, "train", list)()
    is_free = optimizer_type.lower().endswith("schedulefree")
    schedulers = [] if is_free else [transformers.get_scheduler("cosine", inner, 2, 6)]
    model, optimizer, *schedulers = accelerator.prepare(model, inner, *schedulers)
    for _ in range(6):
        accelerator.backward(loss_of(model))
        accelerator.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        for scheduler in schedulers:
            scheduler.step()
            assert len(scheduler.get_last_lr()) == len(groups)  # Its logs have a label for each.
        optimizer.zero_grad(set_to_none=True)
    if is_free:
        inner.eval()
    return list(model.parameters()), inner


PRODIGY = "decouple=True weight_decay=0.01 d0=1e-3 d_coef=20 use_bias_correction=True"


@pytest.mark.parametrize(
    ("path", "rate", "arguments"),
    [
        ("torch.optim.AdamW", 0.01, "weight_decay=0.1 betas=0.9,0.99"),
        ("bitsandbytes.optim.AdamW8bit", 0.01, "weight_decay=0.1 betas=[0.9,0.99]"),
        ("bitsandbytes.optim.Lion8bit", 0.01, "min_8bit_size=16384"),
        ("schedulefree.AdamWScheduleFree", 0.01, "warmup_steps=2"),
        ("transformers.Adafactor", 0.01, "relative_step=False scale_parameter=False"),
    ],
)
@uses_accelerate
def test_kohya_gets_the_same_weights(path, rate, arguments):
    paths = "downslope." + path.rpartition(".")[2], path
    torch.testing.assert_close(*(kohya(it, rate, arguments.split())[0] for it in paths))


@uses_accelerate
def test_kohya_finds_prodigys_estimate_in_the_groups():
    arguments = [*PRODIGY.split(), "safeguard_warmup=True", "fsdp_in_use=False"]
    runs = [kohya(f"{it}.Prodigy", 1.0, arguments, ratio=1) for it in ("downslope", "prodigyopt")]
    ours, theirs = ([group["d"] for group in optimizer.param_groups] for _, optimizer in runs)
    assert ours == pytest.approx(theirs, rel=1e-4)
    assert min(ours) > 1e-3
    torch.testing.assert_close(runs[0][0], runs[1][0])


@uses_accelerate
def test_kohya_trains_logs_and_saves_prodigy_with_schedule_free():
    arguments = "betas=0.95,0.99 weight_decay=0.01 d0=1e-2 eps=None use_speed=False factored=True"
    paths = (f"{it}.ProdigyPlusScheduleFree" for it in ("downslope", "prodigyplus"))
    runs = [kohya(path, 1.0, arguments.split()) for path in paths]
    ours, theirs = ([g["d"] * g["effective_lr"] for g in it.param_groups] for _, it in runs)
    assert ours == pytest.approx(theirs, rel=1e-4)
    torch.testing.assert_close(runs[0][0], runs[1][0])


@uses_accelerate
def test_kohya_is_warned_of_a_name_that_it_does_not_know_for_schedule_free(monkeypatch):
    monkeypatch.setitem(sys.modules, "library.train_util", types.ModuleType("train_util"))
    averaged, _ = kohya("downslope.AdamWScheduleFree", 0.01)
    kohya("downslope.AdamW", 0.01)
    with pytest.warns(UserWarning, match="Give optimizer_type as downslope.AdamWScheduleFree"):
        _, optimizer = kohya("downslope.ScheduleFreeAdamW", 0.01)
    assert all(group["train_mode"] for group in optimizer.param_groups)
    assert not torch.equal(params_of(optimizer)[0], averaged[0])


@pytest.mark.parametrize(
    ("argument", "words"),
    [
        ("gradients='release'", "gradients"),
        ("schedule={'type':'exponential','gamma':0.5}", "sched"),
    ],
)
@uses_accelerate
def test_what_kohyas_own_clipping_and_scheduler_would_undo_is_refused(argument, words):
    with pytest.raises((ds.StepError, ds.ConfigError), match=words):
        kohya("downslope.AdamW", 0.01, [argument])


@uses_accelerate
def test_the_cookbooks_file_for_kohya():
    _, optimizer = kohya(**tomllib.loads(cookbook("toml", "optimizer_type")))
    meant = {"state_bits": 8, "weight_decay": 0.1, "betas": (0.9, 0.99), "initial_lr": 1e-4}
    assert meant.items() <= optimizer.param_groups[1].items()


def verl(module, name, overrides):
    """It gives betas by the class's name, and moves the state off the device between steps."""
    model = network()
    config = OmegaConf.create({"betas": [0.8, 0.95], "overrides": overrides})
    options = {"lr": 0.01, "weight_decay": 0.1}
    if "adam" in name.lower():
        options["betas"] = config.betas
    options.update(config.overrides)
    optimizer = pydoc.locate(f"{module}.{name}")(model.parameters(), **options)
    scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: min(1, step / 2))
    for _ in range(5):
        optimizer.zero_grad()
        loss_of(model).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        scheduler.step()
        for entry in (optimizer.state[param] for param in params_of(optimizer)):
            entry |= {key: it.clone() for key, it in entry.items() if torch.is_tensor(it)}
    return list(model.parameters())


@pytest.mark.parametrize(
    ("module", "name", "overrides"),
    [
        ("torch.optim", "AdamW", {"eps": 1e-3, "foreach": False}),
        ("bitsandbytes.optim", "AdamW8bit", {}),
        ("lion_pytorch", "Lion", {"betas": [0.5, 0.9]}),
    ],
)
def test_verl_gets_the_same_weights(module, name, overrides):
    torch.testing.assert_close(*(verl(it, name, overrides) for it in ("downslope", module)))


def test_verl_passes_nested_options_and_may_move_quantized_state():
    rule = {"match": {"ndim": 1}, "optimizer": {"lr": 0}}
    weights = verl("downslope", "AdamW4bit", {"min_quantized_size": 0, "groups": [rule]})
    start, exact = list(network().parameters()), verl("downslope", "AdamW", {"groups": [rule]})
    assert_equal(weights[1::2], start[1::2])
    for ours, wide, first in zip(weights[::2], exact[::2], start[::2], strict=True):
        assert 0 < (ours - wide).norm() < 0.2 * (wide - first).norm()


def like_hydra(config, **given):
    """Hydra merges the call's arguments into the config, so lists and dicts arrive as its own."""
    merged = OmegaConf.create({}, flags={"allow_objects": True})
    for key, value in (dict(config) | given).items():
        merged[key] = value
    options = dict(merged)
    target = pydoc.locate(options.pop("_target_"))
    if options.pop("_partial_", False):
        return functools.partial(target, **options)
    return target(**options)


@pytest.fixture(params=["its calls", "itself"])
def instantiate(request):
    """Hydra needs an older OmegaConf than the other tests have, so it may not be installed."""
    if request.param == "itself":
        return pytest.importorskip("hydra.utils").instantiate
    return like_hydra


@pytest.mark.parametrize(
    "params",
    [
        lambda model: model,
        lambda model: model.parameters(),
        lambda model: list(model.parameters()),
        lambda model: model.named_parameters(),
        lambda model: list(model.named_parameters()),
        lambda model: [{"params": list(model.parameters()), "betas": [0.8, 0.9]}],
        lambda model: [{"params": list(model.parameters()), "schedule": {"type": "constant"}}],
    ],
)
def test_hydra_may_pass_parameters_in_any_form(instantiate, params):
    options = {"lr": 0.01, "betas": [0.8, 0.9], "clip": {"global_norm": 1.0}}
    config = OmegaConf.create({"_target_": "downslope.AdamW8bit", **options})
    models = network(), network()
    optimizers = instantiate(config, params=params(models[0])), ds.AdamW8bit(models[1], **options)
    for model, optimizer in zip(models, optimizers, strict=True):
        loss_of(model).backward()
        optimizer.step()
    assert_equal(*(list(model.parameters()) for model in models))
    assert optimizers[0].last_step.clipped
    assert optimizers[0].param_groups[0]["betas"] == (0.8, 0.9)


def test_the_cookbooks_file_for_hydra(instantiate):
    config = OmegaConf.create(cookbook("yaml", "_target_"))
    optimizer = instantiate(config.optimizer)(network())
    found = [(it["lr"], it["weight_decay"], it["state_bits"]) for it in optimizer.param_groups]
    assert found == [(3e-4, 0.1, 8), (3e-4, 0, 8)]
    assert optimizer.recipe.clip.global_norm == 1


def test_hydra_may_name_a_whole_recipe(instantiate):
    recipe = {"optimizer": "adamw_bnb_8bit", "schedule": {"type": "cosine"}}
    config = OmegaConf.create({"_target_": "downslope.build", "recipe": recipe})
    optimizer = instantiate(config, params=network(), total_steps=9)
    assert optimizer.recipe == ds.build(network(), recipe, total_steps=9).recipe
