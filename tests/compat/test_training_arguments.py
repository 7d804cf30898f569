"""Training arguments give the optimizer, groups and rates that transformers' Trainer makes."""

import copy
import importlib

import pytest
import torch
import transformers
from torch import nn
from transformers.trainer_utils import SchedulerType
from transformers.training_args import OptimizerNames

import downslope as ds


class Net(nn.Module):
    """Has a parameter for each way in which Trainer decides on decay, and near misses."""

    def __init__(self):
        super().__init__()
        self.embed = nn.Embedding(70, 64)
        self.dense = nn.Linear(64, 70)
        self.ln_1 = nn.LayerNorm(4)
        for name in ("norm", "q_norm", "input_layernorm", "RMSNorm", "normal", "norm1", "prenorm"):
            self.add_module(name, nn.RMSNorm(4))
        self.position_bias_table = nn.Parameter(torch.ones(2, 2))

    def forward(self, labels):
        raise NotImplementedError


def stock(tmp_path, model, steps, **arguments):
    args = transformers.TrainingArguments(tmp_path, use_cpu=True, report_to=[], **arguments)
    trainer = transformers.Trainer(model, args)
    trainer.create_optimizer_and_scheduler(steps)
    return trainer


def option_of(model, optimizer, key):
    values = {p: group[key] for group in optimizer.param_groups for p in group["params"]}
    return {name: values[p] for name, p in model.named_parameters()}


SAME_WEIGHTS = {
    "adamw_torch": "",
    "adamw_torch_fused": "",
    "adafactor": "",
    "sgd": "momentum=0.8, nesterov=True",
    "adagrad": "lr_decay=0.1,eps=1e-3",
    "rmsprop": "alpha=0.9,momentum=0.5,centered=true",
    "schedule_free_adamw": "r=1,weight_lr_power=1",
    "schedule_free_radam": "r=1",
    "schedule_free_sgd": "weight_lr_power=1",
    "paged_adamw_32bit": "",
    "ademamix": "beta2=0.95,beta3=0.99,alpha=8,t_alpha=3,t_beta3=4",
    "paged_ademamix_32bit": "eps=0.01,beta1=0.5",
    "stable_adamw": "decouple_lr=True,max_lr=0.1",
    "lion_32bit": "",
    "paged_lion_32bit": "",
    "rmsprop_bnb": "",
    "rmsprop_bnb_32bit": "",
}
EIGHT_BITS = ["adamw_bnb_8bit", "adamw_8bit", "paged_adamw_8bit", "lion_8bit", "paged_lion_8bit"]
EIGHT_BITS += ["rmsprop_bnb_8bit", "ademamix_8bit", "paged_ademamix_8bit"]
OTHER_BACK_ENDS = {
    "adamw_apex_fused": 32,
    "adamw_torch_xla": 32,
    "adamw_torch_npu_fused": 32,
    "adamw_torch_8bit": 8,
    "adamw_torch_4bit": 4,
}


@pytest.mark.parametrize("optim", [*SAME_WEIGHTS, *EIGHT_BITS])
def test_an_optimizer_trains_as_trainers(optim, tmp_path, monkeypatch):
    if optim == "stable_adamw":  # optimi would choose Triton, even on a CPU.
        module = importlib.import_module("optimi.stableadamw")
        monkeypatch.setattr(module, "_default_to_triton", lambda _: False)
    arguments = {"optim": optim, "optim_args": SAME_WEIGHTS.get(optim), "learning_rate": 0.01}
    arguments |= {"weight_decay": 0.3, "warmup_steps": 2, "max_grad_norm": 0.5}
    if "adamw" in optim or "lion" in optim or "ademamix_8bit" in optim:
        arguments |= {"adam_beta1": 0.8, "adam_beta2": 0.9}
    arguments |= {"adam_epsilon": 1e-3} if "adamw" in optim else {}
    if optim == "schedule_free_sgd":  # Its steps would be too near the weights' rounding.
        arguments["learning_rate"] = 1.0
    torch.manual_seed(0)
    start = Net()
    theirs, ours = copy.deepcopy(start), copy.deepcopy(start)
    trainer = stock(tmp_path, theirs, 5, **arguments)
    optimizer = ds.build(ours, arguments, total_steps=5)
    decays = option_of(theirs, trainer.optimizer, "weight_decay")
    assert option_of(ours, optimizer, "weight_decay") == decays
    bits = option_of(ours, optimizer, "state_bits")
    assert (bits["embed.weight"], bits["dense.weight"]) == (32, 8 if optim in EIGHT_BITS else 32)
    getattr(trainer.optimizer, "train", lambda: None)()
    for _ in range(5):
        for a, b in zip(ours.parameters(), theirs.parameters(), strict=True):
            a.grad = torch.randn_like(a)
            b.grad = a.grad.clone()
        nn.utils.clip_grad_norm_(theirs.parameters(), 0.5)
        for stepper in (optimizer, trainer.optimizer, trainer.lr_scheduler):
            stepper.step()
    for (name, first), a, b in zip(
        start.named_parameters(), ours.parameters(), theirs.parameters(), strict=True
    ):
        # The two libraries round 8-bit state differently, which flips some of Lion's signs.
        tolerance = 0.1 if bits[name] == 8 else 2e-3
        assert (a - b).norm() <= tolerance * (b - first).norm(), name


@pytest.mark.parametrize("optim", [name.value for name in OptimizerNames])
def test_every_other_optimizer_is_adamw_or_refused_by_name(optim):
    if optim in OTHER_BACK_ENDS:
        block = ds.Recipe.load({"optim": optim}).optimizer
        assert (block.type, block.options.state_bits) == ("adamw", OTHER_BACK_ENDS[optim])
    elif optim.startswith(("galore_adamw", "apollo_adamw")):
        (*_, rule) = ds.Recipe.load({"optim": optim, "optim_target_modules": "all-linear"}).groups
        assert rule.optimizer["type"] == optim.split("_")[0]
    elif optim not in (*SAME_WEIGHTS, *EIGHT_BITS):
        with pytest.raises(ds.ConfigError, match=f"optim: in transformers.*'{optim}' is not supp"):
            ds.Recipe.load({"optim": optim})


SCHEDULERS = [
    *((name, {}) for name in ("linear", "cosine", "cosine_with_restarts", "polynomial")),
    *((name, {}) for name in ("constant_with_warmup", "inverse_sqrt")),
    ("cosine", {"num_cycles": 1.25}),
    ("cosine_with_restarts", {"num_cycles": 3}),
    ("polynomial", {"power": 2, "lr_end": 1e-3}),
    ("inverse_sqrt", {"timescale": 7}),
    ("cosine_with_min_lr", {"min_lr": 1e-3}),
    ("cosine_with_min_lr", {"min_lr_rate": 0.2, "num_cycles": 0.4}),
    ("cosine_warmup_with_min_lr", {"min_lr": 1e-3}),
    ("cosine_warmup_with_min_lr", {"min_lr_rate": 0.2, "warmup_lr_rate": 0.3}),
    ("warmup_stable_decay", {"num_decay_steps": 6}),
    ("warmup_stable_decay", {"num_decay_steps": 30, "warmup_type": "cosine"}),
    ("warmup_stable_decay", {"num_decay_steps": 6, "decay_type": "linear", "min_lr_ratio": 0.1}),
    (
        "warmup_stable_decay",
        {"num_decay_steps": 6, "num_stable_steps": 3}
        | dict.fromkeys(("warmup_type", "decay_type"), "1-sqrt"),
    ),
]


def rates(optimizer, steps, after_step=lambda step: None):
    found = []
    for step in range(steps):
        found.append(optimizer.param_groups[0]["lr"])
        optimizer.param_groups[0]["params"][0].grad = torch.ones(1, 1)
        optimizer.step()
        after_step(step)
    return found


@pytest.mark.filterwarnings("ignore:Both num_training_steps")
@pytest.mark.parametrize(("name", "kwargs"), SCHEDULERS)
def test_a_scheduler_gives_trainers_rates(name, kwargs, tmp_path):
    for warmup in (0, 1, 4, 0.1, 40):
        arguments = {"lr_scheduler_type": name, "lr_scheduler_kwargs": kwargs, "optim": "sgd"}
        arguments |= {"learning_rate": 0.01, "warmup_steps": warmup}
        args = transformers.TrainingArguments(tmp_path, use_cpu=True, **arguments)
        theirs = torch.optim.SGD(nn.Linear(1, 1).parameters(), lr=0.01)
        scheduler = transformers.get_scheduler(name, theirs, args.get_warmup_steps(23), 23, kwargs)
        expected = rates(theirs, 23, lambda _, scheduler=scheduler: scheduler.step())
        recipe = ds.Recipe.from_training_arguments(vars(args))
        assert ds.Recipe.load(recipe.to_dict()) == recipe == ds.Recipe.load(arguments)
        ours = ds.build(nn.Linear(1, 1), recipe, total_steps=23)
        assert rates(ours, 23) == pytest.approx(expected, rel=1e-12, abs=1e-16), warmup


def test_the_plateau_gives_trainers_rates(tmp_path):
    arguments = {"lr_scheduler_type": "reduce_lr_on_plateau", "learning_rate": 0.01}
    arguments["lr_scheduler_kwargs"] = {"patience": 1, "factor": 0.5, "min_lr": 0.002}
    theirs = torch.optim.SGD(nn.Linear(1, 1).parameters(), lr=0.01)
    scheduler = transformers.get_scheduler(
        "reduce_lr_on_plateau", theirs, scheduler_specific_kwargs=arguments["lr_scheduler_kwargs"]
    )
    ours, losses = ds.build(nn.Linear(1, 1), arguments), [3, 2, 2, 2, 1, 1, 1, 1, 1, 1]
    expected = rates(theirs, 10, lambda step: scheduler.step(losses[step]))
    assert rates(ours, 10, lambda step: ours.observe(losses[step])) == pytest.approx(expected)
    assert expected[-1] == 0.002


def test_every_other_scheduler_is_refused_by_name():
    tested = {name for name, _ in SCHEDULERS} | {"reduce_lr_on_plateau", "constant"}
    assert {kind.value for kind in SchedulerType} - tested == {"greedy"}
    with pytest.raises(ds.ConfigError, match="transformers arguments, 'greedy' is not offered"):
        ds.Recipe.load({"lr_scheduler_type": "greedy"})


def test_the_defaults_are_trainers(tmp_path):
    args = transformers.TrainingArguments(tmp_path)
    recipe = ds.Recipe.from_training_arguments(vars(args))
    assert recipe == ds.Recipe.from_training_arguments({}) == ds.Recipe.load(args.to_dict())


def test_a_share_of_the_run_and_its_length_round_up():
    arguments = {"warmup_ratio": 0.3, "learning_rate": 1, "num_train_epochs": 1.5}
    optimizer = ds.build(nn.Linear(1, 1), arguments, steps_per_epoch=3)
    assert rates(optimizer, 5) == pytest.approx([0, 1 / 2, 1, 2 / 3, 1 / 3])
