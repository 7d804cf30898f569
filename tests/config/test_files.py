"""Reading recipe files, as people save and type them."""

import codecs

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
JAPANESE = "\u5b9f\u9a13"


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
                (" ", "\u00a0"),
                ("\n", "\u200b\t\n"),
                (": ", ":\t"),
                ("10", "1_0"),
                ("10", "0xa"),
                ("{weight_decay: 0}", "{<<: {weight_decay: 5}, weight_decay: 0}"),
            ]
        ),
        f"---\n{YAML}---\n",
        "%YAML 1.1\n---\n" + YAML.replace("10", "010"),
        YAML.replace("Caf\u00e9", JAPANESE).encode("shift_jis"),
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
        ("yaml", "type: sgd\n<<: {eps: 1}\nlr: 1\nlr: 2\n", "yaml:4: lr: is a duplicate key"),
        ("yaml", "type: sgd\n<<: {lr: 1}\n<<: {momentum: 1}\n", "yaml:3: .*duplicate.*<<"),
        ("yaml", "type: sgd\n\xa0lr: \x930.1".encode("latin-1"), "yaml:2: .*Windows-1252"),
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


def test_the_booleans_of_yaml_1_1(load):
    recipe = load("type: adamw\namsgrad: yes\nmaximize: Off\nfused: on\ncapturable: NO")
    stated = {"type": "adamw", "amsgrad": True, "maximize": False, "fused": True}
    assert recipe.optimizer.stated == stated
    ludwig = load("trainer: {decay: yes, reduce_learning_rate_on_plateau: no}")
    assert (ludwig.schedule.decay, ludwig.schedule.plateau) == ("exponential", None)
    scheduler = "{type: StepLR, step_size: 1, options: {lr_strategy: no}}"
    modelscope = load(f"train:\n  optimizer: SGD\n  lr_scheduler: {scheduler}")
    assert modelscope.schedule.lr_strategy == "no"


PAGED = {
    "yaml": 'type: paged_sgd\npage_dir: "{}"\n',
    "json": '{{"type": "paged_sgd",\n"page_dir": "{}"}}',
    "toml": 'type = "paged_sgd"\npage_dir = "{}"\n',
}


@pytest.mark.parametrize("suffix", PAGED)
@pytest.mark.parametrize("folder", [f"/{JAPANESE}\u30001", "\u00a0a:\u3000[b,\u200b]\u3000"])
def test_quoted_text_stays_as_typed(suffix, folder, load):
    assert load(PAGED[suffix].format(folder), suffix).optimizer.options.page_dir == folder


@pytest.mark.parametrize(
    "folder",
    ["/a\u3000b", "a=\u3000[b,\u00a0c]", "2024-01-01", "1:30", "09", "0612_1e-4", "._", "-_", "y"],
)
def test_unquoted_text_stays_as_typed(folder, load):
    assert load(f"type: paged_sgd\npage_dir: {folder}\n").optimizer.options.page_dir == folder


@pytest.mark.parametrize("suffix", PAGED)
@pytest.mark.parametrize(("folder", "encoding"), [(JAPANESE, "shift_jis"), ("caf\u00e9", "cp1252")])
def test_a_value_in_another_encoding_is_not_guessed_at(suffix, folder, encoding, load):
    with pytest.raises(ds.ConfigError, match=r":2: page_dir: .*Shift-JIS.*as UTF-8"):
        load(PAGED[suffix].format(folder).encode(encoding), suffix)


def test_another_encoding_does_no_harm_in_a_value_that_is_not_used(load):
    text = "input_features: [{name: Pr\u00e9nom, type: text}]\ntrainer: {learning_rate: 0.5}"
    assert load(text.encode("cp1252")).optimizer.options.lr == 0.5


def test_all_mistakes_come_at_once(load):
    content = YAML.replace("0.95", "1.5").replace("name:", "nmae:").replace("cosine", "cosin")
    with pytest.raises(ds.ConfigError) as caught:
        load(content + "clip: {value: 0}\nepochs: 1\nepochs: 2\n")
    assert [problem.line for problem in caught.value.problems] == [5, 8, 11, 13, 15]
