"""Trainer beside its arguments: running from them alone, and saying what a recipe ran."""

import re
from dataclasses import dataclass

import pytest
import torch
import transformers
from accelerate import Accelerator
from torch import nn

import downslope as ds
from downslope.integrations.accelerate import prepare
from downslope.integrations.arguments import as_arguments
from downslope.integrations.transformers import Trainer, equip

from support.helpers import assert_equal
from support.trainers import RECIPE, ROWS, Net, flat, loader

pytestmark = [
    pytest.mark.filterwarnings("ignore:::torch"),
    pytest.mark.usefixtures("trainers_leave_no_trace"),
]
STOCK = {"learning_rate": 0.02, "weight_decay": 0.3, "warmup_steps": 2, "adam_beta2": 0.9}
NAMED = RECIPE | {"groups": [{"name": "biases", "match": {"role": "bias"}, "lr_scale": 2}]}


class Normed(Net):
    config = transformers.PretrainedConfig()  # The model card reads it.

    def __init__(self):
        super().__init__()
        self.layers.insert(1, nn.LayerNorm(8))
        self.table = nn.Embedding(2, 40)

    def forward(self, x, labels):
        return super().forward(x + self.table.weight[0], labels)


def make(kind, folder, options=(), arguments=transformers.TrainingArguments, /, **kwargs):
    usual = {"max_steps": 6, "logging_steps": 1, "save_steps": 3, "disable_tqdm": True}
    args = arguments(folder, use_cpu=True, **usual | dict(options))
    return kind(Normed(), args, train_dataset=ROWS, eval_dataset=ROWS, **kwargs)


def trained(trainer, *args, **kwargs):
    trainer.train(*map(str, args), **kwargs)
    return trainer


def logged(trainer, key="learning_rate"):
    return [entry[key] for entry in trainer.state.log_history if key in entry]


def assert_alike(ours, stock):
    assert isinstance(ours.optimizer.optimizer, ds.Optimizer)
    weights = [flat(it.model.state_dict()) for it in (ours, stock)]
    torch.testing.assert_close(*weights, rtol=1e-4, atol=1e-5)
    assert logged(ours) == pytest.approx(logged(stock))
    assert logged(ours, "grad_norm") == pytest.approx(logged(stock, "grad_norm"), rel=1e-4)


class OwnGroups(transformers.Trainer):
    def create_optimizer(self):
        kind, options = self.get_optimizer_cls_and_kwargs(self.args)
        groups = [
            {"params": self.model.layers.parameters(), "weight_decay": 0.5},
            {"params": self.model.table.parameters(), "weight_decay": 0, "lr": 0.1},
        ]
        self.optimizer = kind(groups, **options)
        return super().create_optimizer()

    def create_scheduler(self, num_training_steps, optimizer=None):
        self.lr_scheduler = torch.optim.lr_scheduler.StepLR(self.optimizer, 2, 0.5)
        return self.lr_scheduler


class TestWithoutRecipe:
    @pytest.mark.parametrize(
        "options",
        [
            {},
            STOCK | {"lr_scheduler_type": "cosine", "gradient_accumulation_steps": 2},
            STOCK | {"max_grad_norm": 0, "warmup_steps": 0.4, "adam_epsilon": 0.01},
            {"optim": "sgd", "learning_rate": 0.1, "weight_decay": 0.1, "max_grad_norm": 0.5},
            {"optim": "adafactor", "learning_rate": 0.01, "weight_decay": 0.1},
            {
                "lr_scheduler_type": "reduce_lr_on_plateau",
                "lr_scheduler_kwargs": {"patience": 0, "threshold": 0.9},
                "learning_rate": 0.02,
                "eval_strategy": "steps",
            },
            {
                "lr_scheduler_type": "greedy",
                "learning_rate": 0.02,
                "eval_strategy": "steps",
                "metric_for_best_model": "loss",
            },
        ],
    )
    def test_it_trains_as_stock_trainer_does(self, tmp_path, options):
        kinds = Trainer, transformers.Trainer
        assert_alike(*(trained(make(kind, tmp_path, options)) for kind in kinds))

    def test_schedule_free_too_but_it_ends_at_the_evaluation_weights(self, tmp_path):
        options = STOCK | {"optim": "schedule_free_adamw", "lr_scheduler_type": "constant"}
        ours, stock = (
            trained(make(it, tmp_path, options)) for it in (Trainer, transformers.Trainer)
        )
        stock.optimizer.eval()
        assert_alike(ours, stock)

    def test_either_resumes_from_the_checkpoint_of_the_other(self, tmp_path):
        stock = trained(make(transformers.Trainer, tmp_path / "stock", STOCK))
        ours = trained(make(Trainer, tmp_path / "ours", STOCK))
        for source in ("stock", "ours"):
            again = trained(make(Trainer, tmp_path, STOCK), tmp_path / source / "checkpoint-3")
            assert_alike(again, stock)
        assert_equal(again.model.state_dict(), ours.model.state_dict())
        back = trained(make(transformers.Trainer, tmp_path, STOCK), tmp_path / "ours/checkpoint-3")
        assert_alike(ours, back)

    def test_a_second_run_goes_on_with_the_same_state(self, tmp_path):
        kinds = Trainer, transformers.Trainer
        ours, stock = (trained(trained(make(kind, tmp_path, STOCK))) for kind in kinds)
        assert_alike(ours, stock)
        ours.args.max_grad_norm = 2
        with pytest.raises(ds.ConfigError, match="max_grad_norm: has changed"):
            ours.train()

    def test_a_subclass_keeps_its_groups_and_scheduler(self, tmp_path):
        ours = trained(equip(make(OwnGroups, tmp_path, STOCK)))
        text = (tmp_path / "checkpoint-6/downslope_recipe.yaml").read_text()
        assert "group 1: adamw, lr 0.1, weight_decay 0" in text
        assert not re.search("^(groups|schedule):", text, re.M)
        assert_alike(ours, trained(make(OwnGroups, tmp_path, STOCK)))

    def test_an_algorithm_of_its_own_is_refused(self, tmp_path):
        class Theirs(transformers.Trainer):
            def create_optimizer(self):
                self.optimizer = torch.optim.SGD(self.model.parameters())

        class Mine(Trainer):
            create_optimizer = Theirs.create_optimizer

        with pytest.raises(ds.ConfigError, match="makes its own SGD"):
            equip(make(Theirs, tmp_path)).train()
        with pytest.raises(ds.ConfigError, match="Mine overrides it"):
            make(Mine, tmp_path).train()

    def test_embeddings_keep_wide_state_as_under_bitsandbytes(self, tmp_path):
        trainer = make(Trainer, tmp_path, STOCK | {"optim": "adamw_bnb_8bit"})
        *rest, last = trainer.create_optimizer().param_groups
        assert [(it["state_bits"], it["weight_decay"]) for it in rest] == [(8, 0.3), (8, 0)]
        assert (last["param_names"], last["state_bits"]) == (["table.weight"], 32)
        assert last["weight_decay"] == 0.3

    def test_an_optimizer_that_we_lack_is_refused_at_once(self, tmp_path):
        with pytest.raises(ds.ConfigError, match=r"optim: .*galore_adafactor"):
            make(Trainer, tmp_path, {"optim": "galore_adafactor"})


@dataclass
class OtherDefaults(transformers.TrainingArguments):
    learning_rate: float = 2e-5
    lr_scheduler_type: str = "constant"


class TestArgumentsBesideARecipe:
    def test_a_rate_that_nobody_may_have_meant_is_named(self, tmp_path):
        trainer = make(Trainer, tmp_path, {"learning_rate": 5e-5}, recipe="adamw")
        with pytest.warns(UserWarning, match=r"learning_rate=5e-05 is not used.* rate is 0\.001"):
            trainer.create_optimizer()

    def test_so_are_the_other_defaults_that_the_recipe_does_not_replace(self, tmp_path, caplog):
        make(Trainer, tmp_path, recipe=RECIPE).train()
        assert "The recipe decides" not in caplog.text
        make(Trainer, tmp_path, recipe={"type": "adamw", "lr": 0.1}).create_optimizer()
        assert re.search("0.01, not 0.0 .*constant, not linear .*max_grad_norm is 0", caplog.text)

    def test_the_recipes_own_values_may_be_repeated(self, tmp_path):
        options = {"learning_rate": 0.05, "lr_scheduler_type": "cosine", "max_grad_norm": 3}
        repeated = trained(make(Trainer, tmp_path, options, recipe=RECIPE))
        plain = trained(make(Trainer, tmp_path, recipe=RECIPE))
        assert_equal(repeated.model.state_dict(), plain.model.state_dict())

    def test_arguments_with_other_defaults(self, tmp_path):
        make(Trainer, tmp_path, (), OtherDefaults, recipe=RECIPE).train()
        trainer = make(Trainer, tmp_path, {"learning_rate": 5e-5}, OtherDefaults, recipe=RECIPE)
        with pytest.warns(UserWarning, match=r"5e-05 is not used.* rate is 0\.05"):
            trainer.train()
        with pytest.raises(ds.ConfigError, match="learning_rate"):
            make(Trainer, tmp_path, {"learning_rate": 2e-5}, recipe=RECIPE)

    def test_a_recipe_says_that_it_replaces_the_methods_of_a_subclass(self, tmp_path):
        with pytest.warns(UserWarning, match="the recipe replaces OwnGroups") as caught:
            trainer = equip(make(OwnGroups, tmp_path), RECIPE)
        assert len(caught) == 2
        plain = trained(make(Trainer, tmp_path, recipe=RECIPE))
        assert_equal(trained(trainer).model.state_dict(), plain.model.state_dict())


class TestWhatRan:
    def test_loggers_card_and_checkpoint_tell_of_the_recipe(self, tmp_path):
        class Logger(transformers.TrainerCallback):
            def on_train_begin(self, args, *_, **__):
                seen.append(args.to_json_string())

        seen = []
        trainer = trained(make(Trainer, tmp_path, recipe=NAMED, callbacks=[Logger]))
        saved = torch.load(tmp_path / "checkpoint-3/training_args.bin", weights_only=False)
        assert seen == [saved.to_json_string()]
        assert (saved.optim, saved.lr_scheduler_type) == ("downslope adamw", "cosine")
        assert (saved.learning_rate, saved.weight_decay, saved.max_grad_norm) == (0.05, 0.1, 3)
        for _ in range(2):
            trainer.create_model_card()
        card = (tmp_path / "README.md").read_text()
        assert "- learning_rate: 0.05\n" in card
        assert "- lr_scheduler_type: cosine\n" in card
        assert card.count("# biases: adamw, lr 0.1,") == 1
        assert not re.search("5e-05|fused|linear", card.lower())
        found = ds.Recipe.load(tmp_path / "checkpoint-3/downslope_recipe.yaml")
        assert found == trainer.optimizer.recipe
        assert trainer.args.learning_rate == 5e-5, "the arguments can serve another run"

    def test_the_record_has_the_options_from_before_their_schedules(self, tmp_path):
        trained(
            make(Trainer, tmp_path, recipe=NAMED | {"option_schedules": {"weight_decay": "linear"}})
        )
        text = (tmp_path / "checkpoint-6/downslope_recipe.yaml").read_text()
        assert "# biases: adamw, lr 0.1, weight_decay 0.1," in text

    @pytest.mark.parametrize("key", ["total_steps", "steps_per_epoch", "epochs"])
    def test_a_length_that_is_not_the_trainers_warns(self, tmp_path, key):
        with pytest.warns(UserWarning, match=f"the recipe's {key} is 100, but the trainer's"):
            trainer = trained(make(Trainer, tmp_path, recipe=RECIPE | {key: 100}))
        assert trainer.optimizer.recipe.settings.total_steps == 6

    def test_a_recipe_that_no_file_can_hold_does_not_stop_the_saving(self, tmp_path):
        schedule = {"type": "LambdaLR", "lr_lambda": lambda step: 0.5}
        trained(make(Trainer, tmp_path, recipe=RECIPE | {"schedule": schedule}))
        assert "No file can hold" in (tmp_path / "checkpoint-3/downslope_recipe.yaml").read_text()

    def test_named_groups_are_logged_and_our_members_are_reachable(self, tmp_path):
        trainer = trained(make(Trainer, tmp_path, recipe=NAMED))
        assert logged(trainer, "learning_rate/biases") == [2 * it for it in logged(trainer)]
        assert logged(trainer)[0] == 0.0125
        optimizer = trainer.optimizer
        assert optimizer.last_step.grad_norm == logged(trainer, "grad_norm")[-1]
        assert "biases" in str(optimizer.explain())
        optimizer.load_state_dict(optimizer.state_dict(state_bits=32), options="recipe")
        assert not hasattr(optimizer, "last_stop")


class TestResumingAtALowerRate:
    def rates(self, folder, rate, has_recipe, resume=None, built=(), **given):
        if has_recipe:
            recipe = {"type": "adamw", "lr": rate, "schedule": "linear"}
            trainer = make(Trainer, folder, recipe=recipe, **dict(built))
        else:
            trainer = make(Trainer, folder, {"learning_rate": rate}, **dict(built))
        trained(trainer, *filter(None, [resume]), **given).create_model_card()
        (told,) = re.findall(r"- learning_rate: (.*)", (folder / "README.md").read_text())
        return pytest.approx([float(told), *logged(trainer)[3:]])

    @pytest.mark.parametrize("has_recipe", [True, False])
    def test_trainer(self, tmp_path, has_recipe):
        old, new = ([rate, rate / 2, rate / 3, rate / 6] for rate in (0.06, 0.006))
        assert self.rates(tmp_path / "first", 0.06, has_recipe) == old
        again = tmp_path, 0.006, has_recipe, tmp_path / "first/checkpoint-3"
        with pytest.warns(UserWarning, match='options="recipe"'):
            assert self.rates(*again) == old
        assert self.rates(*again, options="checkpoint") == old
        assert self.rates(*again, options="recipe") == new
        assert self.rates(*again, built={"options": "recipe"}) == new

    def test_accelerate(self, tmp_path):
        def run(rate, **options):
            accelerator, recipe = Accelerator(cpu=True), {"type": "adamw", "lr": rate}
            model, optimizer, batches = prepare(accelerator, Net(), recipe, loader(), **options)
            if rate < 0.1:
                accelerator.load_state(tmp_path)
            accelerator.backward(model(**next(iter(batches)))["loss"])
            optimizer.step()
            if rate == 0.1:
                accelerator.save_state(tmp_path)
            return optimizer.last_rates

        assert run(0.1) == (0.1,)
        with pytest.warns(UserWarning, match='options="recipe"'):
            assert run(0.01) == (0.1,)
        assert run(0.01, options="recipe") == (0.01,)
        with pytest.raises(ds.ConfigError, match="Did you mean 'recipe'"):
            run(0.01, options="recipes")


def test_trl_trains_through_one_call(tmp_path):
    trl = pytest.importorskip("trl")
    import datasets
    import pyarrow

    def sft(**options):
        torch.manual_seed(0)
        config = transformers.GPT2Config(n_layer=1, n_embd=16, n_head=2, vocab_size=384)
        rows = pyarrow.table({"input_ids": torch.randint(3, 384, (16, 8)).tolist()})
        usual = {"max_steps": 4, "logging_steps": 1, "bf16": False, "use_cpu": True}
        usual["dataset_kwargs"] = {"skip_prepare_dataset": True}
        return trl.SFTTrainer(
            transformers.GPT2LMHeadModel(config),
            trl.SFTConfig(tmp_path, **usual | options),
            train_dataset=datasets.Dataset(rows, fingerprint="rows"),
            processing_class=transformers.ByT5Tokenizer(),
        )

    options = {"learning_rate": 1e-3, "weight_decay": 0.1, "adam_epsilon": 1e-4}
    stock = trained(sft(**options))
    assert_alike(trained(equip(sft(**options))), stock)
    recipe = {"type": "adamw", "lr": 1e-3, "weight_decay": 0.1, "eps": 1e-4, "schedule": "linear"}
    recipe |= {"clip": 1.0, "groups": [{"match": {"ndim": 1}, "optimizer": {"weight_decay": 0}}]}
    assert_alike(trained(equip(sft(), recipe)), stock)
    assert "### Optimizer recipe" in (tmp_path / "README.md").read_text()
    assert logged(trained(equip(sft())))[0] == 2e-5


@pytest.mark.parametrize(("kind", "shape"), [("transformers", "linear"), ("axolotl", "cosine")])
def test_a_trainers_schedule_may_leave_its_shape_out(kind, shape):
    recipe = ds.Recipe.load({"optimizer": "adamw", "schedule": kind})
    assert as_arguments(recipe)["lr_scheduler_type"] == shape
