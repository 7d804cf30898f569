"""Comparisons of recipes, their reports and their command."""

import copy
import itertools
import json
import re
from dataclasses import replace
from html.parser import HTMLParser

import pytest
import torch
import yaml
from click.testing import CliRunner
from torch import nn

import downslope as ds
from downslope.tools.cli.main import main
from downslope.tools.compare import runs
from downslope.tools.compare.sweep import scaled

from support.comparing import SGD, compare, make_task

pytestmark = pytest.mark.filterwarnings("ignore:Glyph")


def test_a_run_is_what_a_plain_loop_gives():
    batches = list(make_task().data)
    task = make_task(data=iter(batches * 9), model=nn.Linear(6, 2))
    recipe = SGD | {"accumulation_steps": 2, "schedule": "linear"}
    (_, run) = compare([recipe], task, sweep=[2, 1]).runs
    model, stream = copy.deepcopy(task.model), itertools.cycle(batches)
    losses = []
    for step in range(12):
        model.zero_grad()
        losses.append(sum(task.loss(model, next(stream)) for _ in range(2)) / 2)
        losses[-1].backward()
        torch.optim.SGD(model.parameters(), 0.1 * (1 - step / 12)).step()
    expected = sum(task.loss(model, batch).item() for batch in task.held_out) / 2
    assert (run.steps, run.losses[-1]) == ([0, 4, 8, 12], pytest.approx(expected))
    assert run.training_losses == pytest.approx(torch.stack(losses).view(3, 4).mean(1).tolist())
    assert (run.rate, run.peak_rates) == ("x2", [pytest.approx(0.1)])


def test_the_table_has_real_rates_and_peak_memory():
    mixed = {"type": "muon", "lr": 0.02, "fallback": {"lr": 1e-3}}
    found = compare({"mixed": mixed, "own": {"type": "prodigy", "d0": 0.01}}, sweep=[3])
    header, *rows = found.rows()
    cells = {row[0]: dict(zip(header, row, strict=True)) for row in rows}
    assert cells["mixed"]["peak rates"] == "0.06, 0.003"
    assert 0.03 <= float(cells["own"]["peak rates"]) < 3
    run, weights = found.runs[1], sum(it.nbytes for it in make_task().model.parameters())
    assert run.peak_bytes >= run.state_bytes + 2 * weights
    assert cells["own"]["training loss"] == f"{run.training_losses[-1]:.4f}"


MUON = {"type": "muon", "lr": 0.02}
LIKE_ADAMW = {"type": "muon", "lr": 1e-4, "adjust_lr_fn": "match_rms_adamw"}
BIASES, SECOND = {"match": {"role": "bias"}}, {"match": {"name": "2.*"}}


@pytest.mark.filterwarnings("ignore:muon has")
@pytest.mark.parametrize("main", ["adamw", MUON, LIKE_ADAMW, MUON | {"fallback": "lion"}], ids=str)
@pytest.mark.parametrize(
    "rules",
    [
        [BIASES | {"lr_scale": 4}, SECOND | {"combine": True, "optimizer": {"lr": 5e-5}}],
        [
            SECOND | {"optimizer": "sgd"},
            SECOND | {"combine": True, "optimizer": {"dampening": 0.5}},
        ],
        [SECOND | {"optimizer": {"lr": 3e-5}}],
        [BIASES | {"optimizer": {"lr": 3e-5}}],
    ],
    ids=["scaled", "another type", "a layer", "biases"],
)
def test_a_factor_reaches_every_group_once(main, rules):
    model = nn.Sequential(*(nn.Linear(4, 4) for _ in range(4)))
    recipe = ds.Recipe.load({"optimizer": main, "groups": rules})
    before, after = (ds.build(model, it).explain().groups for it in (recipe, scaled(recipe, 3)))
    assert [it.rate for it in after] == pytest.approx([3 * it.rate for it in before])


def test_fewer_held_out_batches():
    task = make_task()
    (run,) = compare([SGD], task, sweep=[1], eval_batches=1).runs
    first = replace(task, held_out=list(task.held_out)[:1])
    assert run.losses == compare([SGD], first, sweep=[1]).runs[0].losses
    assert run.losses != compare([SGD], task, sweep=[1]).runs[0].losses


def test_every_recipe_gets_the_same_start_batches_and_dropout(untouched):
    found = compare({"a": SGD, "other": "adamw", "b": SGD}, untouched, sweep=[1], seeds=2)
    losses = {(run.name, run.seed): run.losses for run in found.runs}
    assert losses["a", 0] == losses["b", 0] != losses["a", 1] == losses["b", 1]
    sizes = {best.name: best.state_bytes for best in found.ranking()}
    assert sizes["other"] - sizes["a"] == 8 * sum(p.numel() for p in untouched.model.parameters())


def test_schedule_free_is_judged_at_its_evaluation_weights():
    task = make_task(data=list(make_task().data), model=nn.Linear(6, 2))
    (run,) = compare(["schedule_free_adamw"], task, sweep=[40], steps=6).runs
    optimizer = ds.ScheduleFreeAdamW(task.model, lr=0.1)
    for batch in task.data:
        optimizer.step(lambda: (optimizer.zero_grad(), task.loss(task.model, batch).backward()))  # noqa: B023
    optimizer.eval()
    assert run.losses[-1] == pytest.approx(
        sum(task.loss(task.model, b).item() for b in task.held_out) / 2
    )


def test_a_part_that_is_kept_in_evaluation_mode_stays_there():
    task, seen = make_task(), set()
    task.model[1].eval().register_forward_pre_hook(lambda module, _: seen.add(module.training))
    found = compare([SGD], replace(task, data=list(task.data)), sweep=[1], seeds=2)
    assert seen == {False}
    assert "the seed changes nothing" in str(found)


def test_a_sweep_scales_every_rate_once():
    groups = [
        {"match": {"name": "0.bias"}, "optimizer": "lion"},
        {"match": {"name": "3.bias"}, "optimizer": {"lr": 0.5}},
        {"match": {"name": "0.weight"}, "optimizer": {"momentum": 0.5}},
    ]
    recipe = ds.Recipe.load({"optimizer": "muon", "groups": groups})
    before, after = (
        ds.build(make_task().model, it).param_groups for it in (recipe, scaled(recipe, 3))
    )
    assert len(before) == 4
    assert [group["lr"] for group in after] == pytest.approx([3 * group["lr"] for group in before])


class Page(HTMLParser):
    def __init__(self, text):
        super().__init__()
        self.tags, self.links, self.text = [], [], {}
        self.feed(text)

    def handle_starttag(self, tag, attributes):
        self.tags.append(tag)
        self.links += [value for key, value in attributes if re.search("href|src", key)]

    def handle_data(self, data):
        self.text[self.tags[-1] if self.tags else ""] = (
            self.text.get(self.tags[-1] if self.tags else "", "") + data
        )


def test_the_report_survives_divergence_is_self_contained_and_keeps_names_as_text(tmp_path):
    name = "<script>$\\x$ & </td>"
    recipes = {"wild": {"type": "sgd", "lr": 1e9}, name: SGD}
    found = compare(recipes, sweep=[1], output=tmp_path / "out.html")
    page, data = (
        Page((tmp_path / "out.html").read_text()),
        json.loads((tmp_path / "out.json").read_text()),
    )
    assert "diverged at step" in found.runs[0].failure in str(found)
    assert (page.tags.count("svg"), page.tags.count("script")) == (7, 0)
    assert all(link.startswith(("#", "data:")) for link in page.links)
    assert name in page.text["strong"]
    assert name in page.text["text"]
    assert ds.Recipe.load(yaml.safe_load(page.text["pre"])) == found.winner == ds.Recipe.load(SGD)
    assert [(it["name"], it["loss"]) for it in data["ranking"]] == [
        (name, found.runs[1].losses[-1]),
        ("wild", None),
    ]


def test_an_interrupted_comparison_keeps_its_runs_and_goes_on(tmp_path, monkeypatch):
    task, output, made, train = make_task(), tmp_path / "out.html", [], runs.train
    expected = compare([SGD], task, sweep=[1, 2])

    def interrupted(task, run, *args):
        made.append(run.factor)
        if len(made) == 2:
            raise KeyboardInterrupt
        train(task, run, *args)

    monkeypatch.setattr(runs, "train", interrupted)
    with pytest.raises(KeyboardInterrupt):
        compare([SGD], task, sweep=[1, 2], output=output)
    assert "Only 1 of 2 runs" in output.read_text()
    found = compare([SGD], task, sweep=[1, 2], output=output)
    assert made == [1, 2, 2]
    assert [run.losses for run in found.runs] == [run.losses for run in expected.runs]
    before = output.with_suffix(".json").read_bytes()
    for other, options in ((make_task(), {}), (task, {"steps": 13})):
        with pytest.raises(ds.ConfigError, match="choose another name"):
            compare([SGD], other, output=output, **options)
    assert output.with_suffix(".json").read_bytes() == before


def unfair(_, counter=itertools.count()):  # noqa: B008
    return ((torch.full((2, 6), next(counter) / 99), torch.ones(2, 2)) for _ in range(99))


@pytest.mark.parametrize(
    ("recipes", "changes", "options", "message"),
    [
        ([], {}, {}, "recipes: is empty"),
        ("adamw", {}, {}, "expected a list of recipes"),
        ([SGD, "adamm"], {}, {}, "Did you mean 'adam'"),
        ([SGD], {}, {"sweep": [0]}, "sweep"),
        ([SGD], {}, {"output": "nowhere/out.html"}, "folder that exists"),
        ([SGD | {"schedule": {"type": "constant", "plateau": {"mode": "max"}}}], {}, {}, "use min"),
        ([SGD], {"held_out": []}, {}, "held_out: has no batches"),
        ([SGD], {"data": []}, {}, "data: has no batches"),
        ([SGD], {"loss": lambda model, batch: model(batch[0])}, {}, "one number"),
        ([SGD], {"data": unfair}, {}, "would not be fair"),
        ([SGD | {"schedule": {"type": "OneCycleLR", "max_lr": 1}}], {}, {}, "ignores lr"),
    ],
)
def test_bad_input(recipes, changes, options, message):
    with pytest.raises(ds.ConfigError, match=message):
        compare(recipes, make_task(**changes), **options)


def test_the_command(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    (tmp_path / "mine.py").write_text("from support.comparing import make_task")

    def run(*arguments):
        return CliRunner().invoke(main, ["compare", "--steps", "3", "--sweep", "1", *arguments])

    result = run("adamw", "preset:no_tuning", "--task", "mine.py:make_task", "--json")
    assert (result.exit_code, "6/6" in result.stderr) == (0, True)
    assert {it["name"] for it in json.loads(result.stdout)["ranking"]} == {
        "adamw",
        "preset:no_tuning",
    }
    assert (tmp_path / "comparison.html").exists()
    cheap = "--evaluations", "1", "--eval-batches", "1", "-o", "cheap.html", "--json"
    (found,) = json.loads(run("adamw", "--task", "mine.py:make_task", *cheap).stdout)["runs"]
    assert found["steps"] == [0, 3]
    assert found["losses"][0] != json.loads(result.stdout)["runs"][0]["losses"][0]
    for bad in (["--task", "mine.py:other"], ["--task", "mine.py"], ["--sweep", "a"]):
        assert run("adamw", *bad).exit_code == 2
    assert "Did you mean 'preset:pretrain'" in run("preset:pretraining").stderr
