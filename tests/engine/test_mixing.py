"""Several algorithms in one optimizer."""

import pytest
import torch
from torch import nn

import downslope as ds

from support.helpers import (
    KERNEL_TYPES,
    assert_equal,
    assert_same_optimizer,
    clones,
    give_gradients,
    make_params,
    params_of,
    through_a_file,
    train,
    unchanged,
)


def model():
    layers = [
        nn.Embedding(9, 6),
        nn.Linear(6, 6),
        nn.LayerNorm(6),
        nn.Conv1d(6, 6, 1),
        nn.Linear(6, 9),
    ]
    return nn.Sequential(*layers)


def routed(optimizer, algorithm):
    return {row.name for row in optimizer.explain().rows if row.algorithm == algorithm}


def rule(optimizer="lion", **match):
    return {"match": match, "optimizer": optimizer}


def everything():
    groups = [{"params": make_params([(8, 8), (6, 6)]), "type": name} for name in KERNEL_TYPES]
    return ds.build(groups, {"type": "sgd", "clip": {"global_norm": 20.0}})


def test_a_mixture_equals_its_parts_under_one_global_norm():
    mixed = everything()
    parts = [ds.build(clones(group["params"]), group["type"]) for group in mixed.param_groups]
    ours, theirs = params_of(mixed), [param for part in parts for param in params_of(part)]
    first = KERNEL_TYPES.index("apollo")  # Its seeds count the parameters of all groups.
    for at, param in enumerate(params_of(parts[first]), 2 * first + 1):
        parts[first].state[param] = {"step": 0, "seed": at}
    for step in range(15):
        give_gradients(ours, step)
        give_gradients(theirs, step)
        mixed.step()
        norm = torch.cat([param.grad.double().flatten() for param in theirs]).norm().item()
        assert mixed.last_step.grad_norm == pytest.approx(norm)
        assert norm > 20
        for param in theirs:
            param.grad *= 20 / (norm + 1e-6)
        for part in parts:
            part.step()
    assert_equal(ours, theirs)


def test_a_mixture_resumes_from_one_checkpoint():
    mixed, resumed = everything(), everything()
    train(mixed, params_of(mixed)[::2], 4)
    for param, source in zip(params_of(resumed), params_of(mixed), strict=True):
        param.data.copy_(source)
    resumed.load_state_dict(through_a_file(mixed.state_dict()))
    for each in (mixed, resumed):
        train(each, params_of(each), 4)
    assert_same_optimizer(mixed, resumed)


@pytest.mark.parametrize(
    ("match", "names"),
    [
        ({"role": "hidden"}, {"1.weight", "3.weight"}),
        ({"role": ["embedding", "head"]}, {"0.weight", "4.weight"}),
        ({"role": "norm"}, {"2.weight", "2.bias"}),
        ({"name": "*.bias"}, {"1.bias", "2.bias", "3.bias", "4.bias"}),
        ({"regex": r"^[01]\.w"}, {"0.weight", "1.weight"}),
        ({"module": "Conv1d"}, {"3.weight", "3.bias"}),
        ({"module": "torch.nn.LayerNorm", "role": "bias"}, {"2.bias"}),
        ({"module": nn.Linear, "ndim": 2}, {"1.weight", "4.weight"}),
        ({"ndim": [0, 3]}, {"3.weight"}),
    ],
)
def test_what_a_rule_matches(match, names):
    recipe = {"optimizer": "adamw", "groups": [rule(**match)]}
    assert routed(ds.build(model(), recipe), "lion") == names
    wrapped = {f"_orig_mod.{name}" for name in names}
    assert routed(ds.build(torch.compile(model()), recipe), "lion") == wrapped


def test_the_first_match_wins_and_only_its_own_type_is_inherited():
    rules = [rule({"weight_decay": 0}, role="bias"), rule({"type": "lion"}, ndim=1)]
    main = {"type": "adamw", "lr": 0.5, "weight_decay": 0.2, "percentile_clipping": 90}
    optimizer = ds.build(model(), {"optimizer": main, "groups": rules})
    keys = ("type", "lr", "weight_decay", "percentile_clipping")
    assert [[group[key] for key in keys] for group in optimizer.param_groups] == [
        ["adamw", 0.5, 0.2, 90],
        ["adamw", 0.5, 0, 90],
        ["lion", 1e-4, 0, 90],
    ]
    assert routed(optimizer, "lion") == {"2.weight"}
    assert "groups[1]: ndim 1" in optimizer.explain()


def test_rules_split_given_groups_but_leave_typed_ones():
    groups = [{"params": make_params(), "lr": 0.5}, {"params": make_params(), "type": "sgd"}]
    optimizer = ds.build(groups, {"optimizer": "adamw", "groups": [rule({"eps": 1}, ndim=1)]})
    found = [(g["type"], len(g["params"]), g["lr"], g.get("eps")) for g in optimizer.param_groups]
    assert found == [("adamw", 2, 0.5, 1e-8), ("adamw", 1, 0.5, 1), ("sgd", 3, 1e-3, None)]


@pytest.mark.parametrize(
    ("rules", "words"),
    [
        ([rule(name="*.bais")], r"groups\[0\].match.*no parameter.*Near names: \d.bias"),
        ([rule(module="LayerNrom")], "Near modules: LayerNorm"),
        ([rule(role="hiden")], "Did you mean 'hidden'"),
        ([rule(ndim=1), rule(role="norm")], r"groups\[1\].*earlier rules"),
        ([rule(regex="(")], r"groups\[0\].match.regex.*regular expression"),
        ([rule()], "is empty"),
        ([rule({"betas": 3}, ndim=1)], r"groups\[0\].optimizer.betas"),
        ([rule("lbfgs", ndim=1)], "single group"),
        ([{"match": {"ndim": 1}}], "one of optimizer, schedule"),
    ],
)
def test_a_bad_rule(rules, words):
    with pytest.raises(ds.ConfigError, match=words):
        ds.build(model(), {"optimizer": "adamw", "groups": rules})


@pytest.mark.parametrize("match", [{"role": "bias"}, {"name": "*"}])
def test_a_rule_that_bare_parameters_cannot_answer(match):
    with pytest.raises(ds.ConfigError, match="needs the model"):
        ds.build(model().parameters(), {"optimizer": "adamw", "groups": [rule(**match)]})


def test_state_belongs_to_its_algorithm():
    params = make_params()
    optimizer = ds.AdamW([{"params": params[:2]}, {"params": params[2:], "type": "lion"}])
    train(optimizer, params, 3)
    first, second = optimizer.param_groups
    with unchanged(optimizer):
        first["type"] = "lion"
        for call in (optimizer.step, optimizer.state_dict):
            with pytest.raises(ds.ConfigError, match=r"'lion'.*'adamw'.*reset_state"):
                call()
        first["type"] = "adamw"
        second["params"].append(first["params"].pop())
        with pytest.raises(ds.ConfigError, match="belongs to 'adamw'"):
            optimizer.step()
        first["params"].append(second["params"].pop())
    first["type"] = "lion"
    optimizer.reset_state()
    train(optimizer, params, 1)
    assert set(optimizer.state[params[0]]) == {"step", "exp_avg"}


@pytest.mark.parametrize("types", [("adamw", "sgd"), ("sgd", "adamw")])
def test_one_cycle_cycles_the_momentum_of_every_group(types):
    def optimizers(mix):
        groups = [{"params": make_params(), "type": name} for name in types]
        if mix:
            return [ds.build(groups, types[0])]
        return [ds.build(group["params"], group["type"]) for group in groups]

    runs = []
    for mix in (True, False):
        runs.append([])
        for optimizer in optimizers(mix):
            schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.1, total_steps=9)
            for _ in range(8):
                for group in optimizer.param_groups:
                    give_gradients(group["params"], 0)
                optimizer.step()
                schedule.step()
            runs[-1] += params_of(optimizer)
    assert_equal(*runs)


def test_a_tied_weight_gets_one_update_from_the_fallback():
    tied = model()
    tied[4].weight = tied[0].weight
    twin = clones([tied[0].weight])
    optimizer = ds.Muon(tied, maximize=True, fallback={"lr": 0.1})
    train(optimizer, [tied[0].weight], 3)
    assert_equal([tied[0].weight], train(ds.AdamW(twin, lr=0.1, maximize=True), twin, 3))
    assert routed(optimizer, "muon") == {"1.weight", "3.weight"}
    assert "muon's fallback, as it is tied" in optimizer.explain()


def test_a_rule_that_names_a_role_can_give_it_to_muon():
    recipe = {"optimizer": "sgd", "groups": [rule("muon", role="head")]}
    assert routed(ds.build(model(), recipe), "muon") == {"4.weight"}


def test_options_for_parameters_that_all_fall_back_go_with_them():
    by_rule = ds.build(
        model(), {"optimizer": "muon", "groups": [rule({"weight_decay": 0}, role="bias")]}
    )
    params = make_params()
    by_group = ds.Muon(
        [{"params": params[:2], "lr": 0.5}, {"params": params[2:], "weight_decay": 0}]
    )
    for optimizer in (by_rule, by_group):
        last = optimizer.param_groups[-1]
        assert (last["type"], last["weight_decay"], last["lr"]) == ("adamw", 0, 1e-3)
    assert by_rule.param_groups[1]["weight_decay"] == 0.01


def test_a_module_inside_a_group_is_surveyed():
    assert routed(ds.Muon([{"params": model()}]), "muon") == {"1.weight", "3.weight"}


def test_a_load_drops_the_momentum_that_a_scheduler_left():
    optimizer = ds.Muon(model())
    checkpoint = through_a_file(optimizer.state_dict())
    torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.1, total_steps=9)
    optimizer.load_state_dict(checkpoint)
    assert ["momentum" in group for group in optimizer.param_groups] == [True, False]
