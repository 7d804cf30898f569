"""The JSON Schema agrees with the validator."""

import json
import sys
import types

import jsonschema
import pytest
import yaml
from hypothesis import given, settings
from hypothesis import strategies as st

import downslope as ds
from downslope.algorithms.registry import ALGORITHMS
from downslope.config.settings import Clip, Settings
from downslope.rules import Options
from downslope.schedules.plateau import Plateau
from downslope.schedules.registry import find_schedule

from support.helpers import code_blocks

SCHEMA = ds.json_schema()
CHECKER = jsonschema.Draft202012Validator(SCHEMA)
TYPES, SCHEDULES = ds.optimizer_types(), ds.schedule_types()

# The validator also takes lenient spellings, such as "0.1" or 1 for true, which are not drawn.
NUMBERS = st.sampled_from([-1.5, -0.5, 0.25, 0.999, 1.5, 8, 16, 99, 100, 101, 5000])
WORDS = st.sampled_from(["master", "rows", "max", "skip", "epoch", "cos", "10%", "x y"])
VALUES = st.one_of(NUMBERS, st.booleans(), st.none(), WORDS, st.lists(NUMBERS, max_size=3))
EDGES = [0, 1]


def one_option(model, values=VALUES):
    def draw(name):
        is_flag = (
            "bool" in str(model.model_fields[name].annotation) or name == "decoupled_weight_decay"
        )
        return (values if is_flag else values | st.sampled_from(EDGES)).map(
            lambda value: {name: value}
        )

    return st.sampled_from(model.offered()).flatmap(draw) | st.just({"no_such_option": 1})


def optimizers(name):
    return one_option(ALGORITHMS[name].options).map(
        lambda option: {"optimizer": {"type": name, **option}}
    )


def schedules(name):
    return one_option(find_schedule(name)).map(
        lambda option: {"optimizer": "sgd", "schedule": {"type": name, **option}}
    )


RECIPES = st.one_of(
    st.sampled_from(TYPES).flatmap(optimizers),
    st.sampled_from(SCHEDULES).flatmap(schedules),
    st.sampled_from(TYPES[:7])
    .flatmap(optimizers)
    .map(lambda rule: {"optimizer": "sgd", "groups": [{"match": {"ndim": 1}, **rule}]}),
    one_option(Clip).map(lambda option: {"optimizer": "sgd", "clip": option}),
    one_option(Plateau).map(
        lambda option: {"optimizer": "sgd", "schedule": {"type": "linear", "plateau": option}}
    ),
    one_option(Settings, VALUES.filter(lambda value: value is not None)).map(
        lambda option: {"optimizer": "sgd", **option}
    ),
)
BETWEEN_OPTIONS = ("needs ", "relative_step", "only to global_norm", "is redundant with")


@pytest.mark.filterwarnings("ignore:growth_rate")
@settings(max_examples=600)
@given(RECIPES)
def test_they_agree(recipe):
    written, refusal = None, ""
    try:
        written = json.loads(ds.Recipe.load(recipe).dumps("json"))
    except ds.ConfigError as error:
        refusal = str(error)
    if not any(words in refusal for words in BETWEEN_OPTIONS):
        assert CHECKER.is_valid(recipe) == (not refusal), refusal
    if written:
        CHECKER.validate(written)


def test_it_is_strict_json_and_describes_every_option():
    jsonschema.Draft202012Validator.check_schema(json.loads(json.dumps(SCHEMA, allow_nan=False)))
    for key in [
        *(f"optimizer.{name}" for name in TYPES),
        *(f"schedule.{name}" for name in SCHEDULES),
    ]:
        definition = SCHEMA["$defs"][key]
        for name, option in definition["properties"].items():
            assert name == "type" or option.get("description"), (key, name)
    assert SCHEMA["$defs"]["optimizer.lion"]["properties"]["lr"] | {"description": ""} == {
        "type": "number",
        "minimum": 0,
        "default": 1e-4,
        "description": "",
    }


OUTSIDE = """
class OutsideOptions(Options):
    lr: float = 0.1
    "Its own rate."
"""


@pytest.mark.parametrize("has_source", [True, False])
def test_an_outside_algorithms_docstrings(has_source, tmp_path, monkeypatch):
    module = types.ModuleType("outside")
    monkeypatch.setitem(sys.modules, "outside", module)
    if has_source:
        module.__file__ = str(tmp_path / "outside.py")
        (tmp_path / "outside.py").write_text(OUTSIDE)
    module.Options = Options
    exec(OUTSIDE, vars(module))
    outside = type("Outside", (type(ALGORITHMS["sgd"]),), {"options": module.OutsideOptions})
    monkeypatch.setitem(ALGORITHMS, "outside", outside())
    options = ds.json_schema()["$defs"]["optimizer.outside"]["properties"]
    assert options["lr"].get("description") == ("Its own rate." if has_source else None)
    assert options["maximize"]["description"].startswith("Maximize")


@pytest.mark.parametrize(
    ("recipe", "valid"),
    [
        ({"optimizer": {"type": "PagedAdamW8bit", "learning_rate": 0.1}}, True),
        ({"optimizer": "lbfgs_8bit"}, False),
        ({"optimizer": "adamww"}, False),
        ({"optimizer": "sgd", "schedule": "StepLR"}, False),
        (
            {
                "optimizer": "sgd",
                "schedule": {"type": "sequence", "phases": [{"type": "linear", "end": -1}]},
            },
            False,
        ),
        (
            {
                "optimizer": "sgd",
                "schedule": {"type": "ChainedScheduler", "schedulers": ["LinearLR"]},
            },
            True,
        ),
        (
            {"optimizer": "sgd", "groups": [{"match": {"role": "bias"}, "optimizer": {"lr": -1}}]},
            False,
        ),
        ({"optimizer": "sgd", "groups": [{"match": {}, "optimizer": "adam"}]}, False),
        ({"optimizer": {"type": "muon", "fallback": {"lr": 0.1}}}, True),
    ],
)
def test_structure(recipe, valid):
    assert CHECKER.is_valid(recipe) == valid
    if valid:
        ds.Recipe.load(recipe)
    else:
        with pytest.raises(ds.ConfigError):
            ds.Recipe.load(recipe)


@pytest.mark.parametrize(
    "page", ["README.md", "docs/recipes.md", "docs/schedules.md", "docs/memory.md"]
)
def test_the_recipes_in_the_docs(page):
    for text in code_blocks(page, "yaml"):
        CHECKER.validate(ds.Recipe.load(yaml.safe_load(text)).to_dict())
