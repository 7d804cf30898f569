"""Recipe files, as programs write them and as people save them."""

import codecs
import math

import pytest

import downslope as ds

YAML = """\
# Caf\u00e9 run
optimizer:
  type: adamw
  lr: 0.00002
  betas: [0.9, 0.95]
  state_bits: 8
groups:
  - match: {name: "*.bias"}
    optimizer: {weight_decay: 0}
schedule:
  type: cosine
  warmup: {type: linear, steps: 10}
"""
RICH = {
    "optimizer": {
        "type": "paged_muon_8bit",
        "fallback": {"type": "prodigy", "growth_rate": math.inf},
        "adjust_lr_fn": "sqrt_max",
    },
    "groups": [
        {
            "match": {"name": ["1e3", "yes", "\u00e9 # x"], "ndim": 2},
            "optimizer": {"adjust_lr_fn": None, "fallback": None},
        },
        {
            "match": {"regex": r"\.\d+"},
            "optimizer": "Lion",
            "schedule": {"type": "MultiStepLR", "milestones": [1, 2]},
        },
    ],
    "schedule": {
        "type": "sequence",
        "phases": [{"type": "linear", "steps": "10%"}, "wsd"],
        "plateau": {"patience": 2},
    },
    "clip": {"global_norm": 1 / 3, "norm_type": math.inf, "percentile": 90},
    "nonfinite": "raise",
    "epochs": 2,
}


@pytest.fixture
def load(tmp_path):
    def load(content, suffix="yaml"):
        path = tmp_path / f"recipe.{suffix}"
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return ds.Recipe.load(path)

    return load


@pytest.mark.parametrize("suffix", ["yaml", "json", "toml"])
def test_a_recipe_is_written_back_without_loss(suffix, tmp_path):
    recipe, path = ds.Recipe.load(RICH), tmp_path / f"recipe.{suffix}"
    recipe.save(path)
    again = ds.Recipe.load(path)
    assert again == recipe
    assert again.to_dict() == recipe.to_dict()
    assert "Infinity" not in path.read_text()


def test_a_function_cannot_be_saved_and_the_old_file_stays(tmp_path):
    (tmp_path / "recipe.yaml").write_text(YAML)
    recipe = ds.Recipe.load({"type": "sgd", "schedule": {"type": "LambdaLR", "lr_lambda": abs}})
    with pytest.raises(ds.ConfigError, match=r"schedule\.lr_lambda"):
        recipe.save(tmp_path / "recipe.yaml")
    assert [path.read_text() for path in tmp_path.iterdir()] == [YAML]


@pytest.mark.parametrize(
    "content",
    [
        *(YAML.encode(name) for name in ("utf-8-sig", "utf-16", "utf-16-le", "utf-32", "cp1252")),
        codecs.BOM_UTF16_BE + YAML.encode("utf-16-be"),
        *(
            YAML.replace(*change)
            for change in [
                ("\n", "\r\n"),
                ("\n", "\r"),
                ("0.00002", "2e-5"),
                ("0.00002", '"2E-5"'),
                ("0.00002", "' .00002 '"),
                ("adamw", "AdamW"),
                ("cosine", "Cosine"),
                ("linear", "Linear"),
                ("lr:", "learning_rate:"),
                ("bits: 8", 'bits: "8"'),
                ("10", "010"),
                ("10", "1e1"),
                ("10", '"10"'),
                ("  ", "\u00a0\u00a0"),
                ("{weight_decay: 0}", "{<<: {weight_decay: 5}, weight_decay: 0}"),
            ]
        ),
        f"---\n{YAML}---\n",
        f"$schema: recipe.schema.json\n{YAML}",
    ],
    ids=lambda _: "",
)
def test_as_people_save_it(content, load):
    assert load(content) == load(YAML)


@pytest.mark.parametrize(
    ("suffix", "content", "words"),
    [
        (
            "yaml",
            YAML + "schedule: linear\n",
            r"yaml:13: schedule: is a duplicate key, first given on line 10",
        ),
        ("yaml", YAML.replace("0.00002", "0,001"), r"yaml:4: optimizer.lr: got '0,001'.*comma"),
        ("yaml", YAML.replace("decay: 0", "decay: 0,01"), r"yaml:9: .*comma has cut '01'"),
        (
            "yaml",
            YAML.replace("0.9, 0.95", "0,9, 0,95"),
            r"yaml:5: optimizer.betas.*decimal commas",
        ),
        (
            "yaml",
            YAML.replace("lr: 0.00002", "learning_rate: -1"),
            "yaml:4: optimizer.learning_rate",
        ),
        ("yaml", YAML.replace("10", "1:30"), r"yaml:12: schedule.warmup.steps: got '1:30'"),
        ("yaml", YAML.replace("  lr", "\tlr"), "yaml:4: .*a tab"),
        ("yaml", YAML + "---\n" + YAML, "second document"),
        ("yaml", "type: sgd\n\nmomentun: 1\n", "yaml:3: optimizer.momentun"),
        ("json", "", "is empty"),
        ("yaml", f"```yaml\n{YAML}```", "Markdown fence"),
        ("yaml", "optimizer: !!python/object/apply:os.getcwd []", "yaml:1: .*plain data only"),
        ("yaml", "optimizer: torch.optim.SGD", "unknown optimizer"),
        ("json", '{\n\t"type": "sgd",\n\t"lr": 1,\n\t"lr": 2\n}', "json:4: lr: is a duplicate key"),
        ("json", '{"type": "sgd",\n"lr": 0,001}', "json:2: .*point"),
        ("json", '{"optimizer": {\n"type": "sgd",\n"lr": -1}}', "json:3: optimizer.lr"),
        ("toml", 'type = "sgd"\nlr = 1\nlr = 2\n', "toml:3: .*duplicate key"),
        ("toml", 'type = "sgd"\nlr = 0,001\n', "toml:2: .*point"),
        (
            "toml",
            'optimizer = "sgd"\n[[groups]]\nmatch.ndim = 1\nschedule = "linear"\n'
            "[[groups]]\nmatch.ndim = 2\n[groups.optimizer]\nlr = -1\n",
            r"toml:8: groups\[1\].optimizer.lr",
        ),
    ],
    ids=lambda _: "",
)
def test_the_cause_and_the_line_are_named(suffix, content, words, load):
    with pytest.raises(ds.ConfigError, match=words):
        load(content, suffix)


def test_all_mistakes_come_at_once(load):
    content = YAML.replace("0.95", "1.5").replace("name:", "nmae:").replace("cosine", "cosin")
    with pytest.raises(ds.ConfigError) as caught:
        load(content + "clip: {value: 0}\nepochs: 1\nepochs: 2\n")
    assert [problem.line for problem in caught.value.problems] == [5, 8, 11, 13, 15]


LAUGHS = "a0: &a0 [x, x]\n" + "".join(f"a{i}: &a{i} [{f'*a{i - 1}, ' * 9}]\n" for i in range(1, 12))
CHAIN = "a0: &a0 [x]\n" + "".join(f"a{i}: &a{i} [*a{i - 1}]\n" for i in range(1, 40))


@pytest.mark.parametrize(
    ("suffix", "content", "words"),
    [
        ("yaml", "#" * (2**20 + 1), "over 1 MB"),
        ("yaml", LAUGHS, "aliases expand"),
        ("yaml", CHAIN, "32 deep"),
        ("yaml", "a: &a [*a]", "contains itself"),
        *(
            (suffix, depth * "[" + depth * "]", "32 deep")
            for suffix in ("yaml", "json")
            for depth in (33, 100_000)
        ),
        ("toml", "a = " + 100_000 * "[", "32 deep"),
        ("toml", 100_000 * "a." + "a = 1", "32 deep"),
    ],
    ids=lambda _: "",
)
def test_a_file_that_is_no_recipes_size(suffix, content, words, load):
    with pytest.raises(ds.ConfigError, match=words):
        load(content, suffix)


def test_a_mapping_that_contains_itself():
    block = {"type": "muon"}
    block["fallback"] = block
    with pytest.raises(ds.ConfigError, match="32 deep"):
        ds.Recipe.load(block)
