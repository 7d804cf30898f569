"""A file is taken for a dialect only on evidence that is particular to it."""

import pytest

import downslope as ds

SGD = {"type": "SGD", "lr": 0.5}


@pytest.mark.parametrize(
    ("data", "tool"),
    [
        ({"gradient_accumulation_steps": 4, "zero_optimization": {"stage": 2}}, "DeepSpeed"),
        ({"gradient_clipping": 1, "optimizer": {"type": "Adam", "params": {}}}, "DeepSpeed"),
        ({"learning_rate": 1e-4, "lr_scheduler": "cosine", "optimizer_type": "Lion"}, "kohya"),
        ({"training": {"epochs": 2}, "optimizer_arguments": {"optimizer_type": "Lion"}}, "kohya"),
        ({"datasets": [{"subsets": [{"image_dir": "cats"}]}]}, "kohya"),
        ({"num_train_epochs": 1, "train_type": "lora"}, "ms-swift"),
        ({"epochs": 1, "batch_size": 2, "optimizer": {"_component_": "AdamW"}}, "torchtune"),
        ({"trainer": {}, "optimizer": {"class_path": "torch.optim.SGD"}}, "Lightning CLI"),
    ],
)
def test_a_known_format_is_refused_by_name(data, tool):
    with pytest.raises(ds.ConfigError, match=f"a file for {tool}, whose format we do not read"):
        ds.Recipe.load(data)


@pytest.mark.parametrize(
    ("data", "key"),
    [
        ({"gradient_accumulation_steps": 4, "lr": 1e-5}, "lr"),
        ({"gradient_accumulation_steps": 4, "model": "large"}, "model"),
        ({"learning_rate": 1e-5, "weight_decay": 0.1}, "weight_decay"),
        ({"training": {"steps": 1000}}, "training.steps"),
        ({"training": {"lr": 1e-5, "epochs": 3}}, "training.lr"),
        ({"training": {"batch_size": 8}, "optimizer": {"name": "AdamW", "lr": 1}}, "optimizer.lr"),
        ({"trainer": {"epochs": 3}, "actor": {"optim": {"lr": 1e-6}}}, "actor.optim.lr"),
        ({"trainer": {"max_epochs": 3}}, "trainer.max_epochs"),
        ({"train": {"optimizer": "adamw8bit", "lr": 1e-4}}, "train.lr"),
        ({"train": {"optimizer": "adamw"}, "baseLR": 1e-4}, "baseLR"),
        ({"max_epochs": 3, "optimizer": SGD, "lr_config": {"policy": "step"}}, "lr_config"),
        ({"optimizer": "adamw", "lr_scheduler": "StepLR", "learning_rate": 1}, "learning_rate"),
        ({"optimizer": "adamw", "lr_scheduler": "cosine", "lr": 1e-5}, "lr"),
        ({"input_features": [], "trainer": {"lr": 1e-5}}, "trainer.lr"),
        ({"train": {"optimizer": "SGD", "train_iters_per_epoch": 5, "lr": 0.1}}, "train.lr"),
    ],
)
def test_a_shared_key_is_no_evidence_and_no_rate_is_dropped(data, key):
    with pytest.raises(ds.ConfigError) as caught:
        ds.Recipe.load(data)
    assert key in [".".join(problem.path) for problem in caught.value.problems]


@pytest.mark.parametrize(
    "data",
    [
        {"type": "trainer", "learning_rate": 0.5, "gradient_accumulation_steps": 2},
        {"type": "dpo", "learning_rate": 0.5, "beta": 0.1},
        {"base_model": "any", "model_type": "llm", "trainer": {"learning_rate": 0.5}},
        {"training": {"learning_rate": 0.5, "should_shuffle": False, "retired_key": 1}},
        {"trainer": {"learning_rate": 0.5}, "hyperopt": {"parameters": {"trainer.lr": {}}}},
        {"optimizer": SGD, "max_epochs": 2, "work_dir": "out", "dataloader": {"workers": 1}},
        {"train": "data.jsonl", "learning_rate": 0.5, "lr_scheduler_type": "linear"},
    ],
)
def test_a_tools_own_section_keeps_its_rate(data):
    assert ds.Recipe.load(data).optimizer.options.lr == 0.5


@pytest.mark.parametrize(
    "data",
    [
        {"optimizer": "adamw", "learning_rate": 0.5},
        {"learning_rate": 0.5, "gradient_accumulation_steps": 2},
        {"training": {"learning_rate": 0.5, "epochs": 3}},
    ],
)
def test_keys_that_could_be_any_tools_warn_of_ludwigs_defaults(data):
    with pytest.warns(UserWarning, match="read as Ludwig's.*clipping at 0.5"):
        recipe = ds.Recipe.load(data)
    assert (recipe.optimizer.options.lr, recipe.clip.global_norm) == (0.5, 0.5)


def test_a_bare_lr_scheduler_warns_that_it_goes_by_epoch():
    with pytest.warns(UserWarning, match="ModelScope's.*once an epoch"):
        recipe = ds.Recipe.load({"optimizer": SGD, "lr_scheduler": "cosine"})
    assert recipe.schedule.interval == "epoch"


def test_a_second_rate_in_a_tools_own_file_warns():
    data = {"task": "ocr", "framework": "pytorch", "train": {"optimizer": SGD, "head_lr": 0.1}}
    with pytest.warns(UserWarning, match=r"train\.head_lr: is not used"):
        assert ds.Recipe.load(data).optimizer.options.lr == 0.5


def test_modelscopes_scheduler_by_name_is_refused_as_that():
    scheduler = {"name": "polynomial_decay", "warmup_proportion": 0.01}
    with pytest.raises(ds.ConfigError, match=r"train\.lr_scheduler: .*warmup_proportion.*ModelSc"):
        ds.Recipe.load({"train": {"optimizer": SGD, "lr_scheduler": scheduler}})
