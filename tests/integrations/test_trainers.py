"""Recipes in the real Trainer, Lightning and Accelerate."""

import copy
import pickle
import sys

import lightning
import pytest
import safetensors.torch
import torch
import transformers
from accelerate import Accelerator
from lightning.pytorch.callbacks import (
    BaseFinetuning,
    GradientAccumulationScheduler,
    ModelCheckpoint,
)
from lightning.pytorch.plugins import MixedPrecision

import downslope as ds
from downslope.integrations.accelerate import prepare
from downslope.integrations.lightning import configure
from downslope.integrations.transformers import Trainer

from support.helpers import assert_equal
from support.hosts import Recorder
from support.trainers import (
    ACCUMULATION,
    BATCH,
    EPOCHS,
    FREE,
    PER_EPOCH,
    RECIPE,
    ROWS,
    Net,
    Promises,
    Result,
    flat,
    loader,
    loss_of,
)

pytestmark = [
    pytest.mark.filterwarnings("ignore:::lightning", "ignore:::torch"),
    pytest.mark.usefixtures("trainers_leave_no_trace"),
]


def hugging_face(recipe, folder, kind=Trainer, **options):
    defaults = {
        "num_train_epochs": EPOCHS,
        "per_device_train_batch_size": BATCH,
        "gradient_accumulation_steps": ACCUMULATION,
        "train_sampling_strategy": "sequential",
        "eval_strategy": "epoch",
        "save_strategy": "epoch",
        "logging_steps": 1,
        "disable_tqdm": True,
        "use_cpu": True,
    }
    arguments = getattr(transformers, f"{'Seq2Seq' * (kind is not Trainer)}TrainingArguments")
    args = arguments(folder, **defaults | options)
    return kind(Net(), args, train_dataset=ROWS, eval_dataset=ROWS, recipe=recipe)


def saved_in(folder):
    return flat(safetensors.torch.load_file(folder / "model.safetensors"))


class TestTrainer(Promises):
    def run(self, recipe, folder, *, bf16=False, resume=False):
        trainer, first = hugging_face(recipe, folder, bf16=bf16), folder / f"checkpoint-{PER_EPOCH}"
        trainer.train(str(first) if resume else None)
        logs = (
            [entry[key] for entry in trainer.state.log_history if key in entry]
            for key in ("learning_rate", "grad_norm", "eval_loss")
        )
        return Result(flat(trainer.model.state_dict()), saved_in(first), *logs)

    def test_arguments_that_the_recipe_decides_are_refused(self, tmp_path):
        with pytest.raises(ds.ConfigError) as caught:
            hugging_face(RECIPE, tmp_path, learning_rate=0.1, max_grad_norm=2, warmup_steps=5)
        paths = {problem.path[1] for problem in caught.value.problems}
        assert paths == {"learning_rate", "max_grad_norm", "warmup_steps"}

    def test_so_are_those_that_are_set_late(self, tmp_path):
        trainer = hugging_face(RECIPE, tmp_path)
        trainer.args.learning_rate = 0
        with pytest.raises(ds.ConfigError, match="learning_rate"):
            trainer.train()

    def test_a_plateau_must_face_the_way_of_the_metric_that_it_inherits(self, tmp_path):
        with pytest.raises(ds.ConfigError, match="must be 'max' for accuracy"):
            hugging_face(
                RECIPE | {"schedule": "ReduceLROnPlateau"},
                tmp_path,
                metric_for_best_model="accuracy",
            )

    def test_a_resume_without_optimizer_state_warns(self, tmp_path):
        hugging_face(RECIPE, tmp_path, save_only_model=True).train()
        with pytest.warns(UserWarning, match="the schedule starts again"):
            hugging_face(RECIPE, tmp_path).train(str(tmp_path / f"checkpoint-{PER_EPOCH}"))

    def test_saving_without_evaluating_and_in_another_trainer(self, tmp_path):
        class Mine(Trainer, transformers.Seq2SeqTrainer):
            pass

        expected = self.run(FREE, tmp_path / "first")
        options = {"eval_strategy": "no", "save_strategy": "steps", "save_steps": PER_EPOCH}
        hugging_face(FREE, tmp_path, Mine, **options).train()
        assert_equal(saved_in(tmp_path / f"checkpoint-{PER_EPOCH}"), expected.saved)

    def test_the_best_model_is_loaded_as_it_was_saved(self, tmp_path):
        options = {"metric_for_best_model": "loss", "greater_is_better": True}
        trainer = hugging_face(FREE, tmp_path, load_best_model_at_end=True, **options)
        trainer.train()
        trainer.evaluate()
        trainer.save_model(tmp_path)
        assert_equal(saved_in(tmp_path), saved_in(tmp_path / f"checkpoint-{PER_EPOCH}"))

    def test_a_second_run_starts_its_schedule_again(self, tmp_path):
        trainer = hugging_face(RECIPE, tmp_path, save_strategy="no")
        for _ in range(2):
            trainer.train()
            assert trainer.state.log_history[0]["learning_rate"] == 0.0125

    def test_the_lora_example_learns(self, tmp_path, monkeypatch, capsys):
        from examples import lora

        config = transformers.GPT2Config(n_layer=1, n_embd=64, n_head=2, vocab_size=384)
        transformers.GPT2LMHeadModel(config).save_pretrained(tmp_path)
        transformers.ByT5Tokenizer().save_pretrained(tmp_path)
        arguments = ["--model", tmp_path, "--steps", 30, "--output", tmp_path / "run"]
        monkeypatch.setattr(sys, "argv", ["lora", *map(str, arguments)])
        lora.main()
        words = capsys.readouterr().out.split("held-out loss: ")[1].split()
        assert float(words[0].strip(",")) < float(words[2])
        assert (tmp_path / "run" / "adapter_model.safetensors").exists()


class Module(Net, lightning.LightningModule):
    def __init__(self, recipe):
        super().__init__()
        self.recipe = recipe

    def training_step(self, batch):
        return self(**batch)["loss"]

    def validation_step(self, batch):
        self.log("val_loss", self(**batch)["loss"])

    def configure_optimizers(self):
        return configure(self, self.recipe)


class Freezing(BaseFinetuning):
    def freeze_before_training(self, module):
        self.freeze(module.layers[0])


def fit(recipe, folder, *, validate=True, resume=None, **options):
    saving = ModelCheckpoint(folder, "{epoch}", save_top_k=-1, enable_version_counter=False)
    defaults = {
        "max_epochs": EPOCHS,
        "accumulate_grad_batches": ACCUMULATION,
        "callbacks": [saving],
    }
    quiet = {"enable_progress_bar": False, "enable_model_summary": False, "accelerator": "cpu"}
    trainer = lightning.Trainer(
        logger=Recorder(),
        log_every_n_steps=1,
        default_root_dir=folder,
        **defaults | quiet | options,
    )
    trainer.fit(Module(recipe), loader(), loader() if validate else None, ckpt_path=resume)
    return trainer


class TestLightning(Promises):
    def run(self, recipe, folder, *, bf16=False, resume=False):
        first, precision = folder / "epoch=0.ckpt", "bf16-mixed" if bf16 else None
        trainer = fit(recipe, folder, resume=first if resume else None, precision=precision)
        logs = (
            [entry[key] for entry in trainer.logger.entries if key in entry]
            for key in ("learning_rate", "grad_norm", "val_loss")
        )
        saved = torch.load(first, weights_only=True)["state_dict"]
        return Result(flat(trainer.model.state_dict()), flat(saved), *logs)

    def test_its_own_clipping_is_refused(self, tmp_path):
        with pytest.raises(ds.ConfigError, match="gradient_clip_val"):
            fit(RECIPE, tmp_path, gradient_clip_val=1.0)

    def test_lengths_that_lightning_cannot_know_come_from_the_recipe(self, tmp_path):
        options = {
            "callbacks": [GradientAccumulationScheduler({0: 4})],
            "accumulate_grad_batches": 1,
        }
        with pytest.raises(ds.ConfigError, match="give steps_per_epoch"):
            fit(RECIPE, tmp_path, **options)
        trainer = fit(RECIPE | {"total_steps": 6, "steps_per_epoch": 2}, tmp_path, **options)
        assert trainer.optimizers[0].param_groups[0]["lr"] == pytest.approx(0)

    def test_a_fine_tuning_callback_needs_the_parameters_named(self, tmp_path):
        with pytest.raises(ds.ConfigError, match="params: is needed"):
            fit(RECIPE, tmp_path, callbacks=[Freezing()])

    def test_a_second_fit_has_a_schedule_of_its_own_length(self, tmp_path):
        trainer = fit(RECIPE, tmp_path)
        trainer.fit_loop.max_epochs += 2
        trainer.fit(trainer.model, loader())
        assert trainer.optimizers[0].recipe.settings.total_steps == 2 * PER_EPOCH

    def test_a_plateau_without_its_metric_says_so(self, tmp_path):
        recipe = RECIPE | {"schedule": {"type": "constant", "plateau": {"metric": "accuracy"}}}
        with pytest.raises(ds.ConfigError, match=r"'accuracy' is not logged.*val_loss"):
            fit(recipe, tmp_path)

    def test_saving_weights_only_without_validating(self, tmp_path):
        expected = self.run(FREE, tmp_path / "first")
        saving = ModelCheckpoint(
            tmp_path, "{step}", save_top_k=-1, save_weights_only=True, every_n_train_steps=PER_EPOCH
        )
        trainer = fit(FREE, tmp_path, validate=False, callbacks=[saving])
        saved = torch.load(tmp_path / f"step={PER_EPOCH}.ckpt", weights_only=True)["state_dict"]
        assert_equal(flat(saved), expected.saved)
        assert_equal(flat(dict(trainer.model.named_parameters())), expected.weights)

    def test_a_resume_moves_no_state_to_the_device(self, tmp_path, monkeypatch):
        recipe = {"type": "paged_adamw", "page_dir": tmp_path}
        fit(recipe, tmp_path, max_epochs=1)
        strategies, moves = lightning.pytorch.strategies.strategy, []
        monkeypatch.setattr(strategies, "_optimizer_to_device", lambda *args: moves.append(args))
        (optimizer,) = fit(recipe, tmp_path, resume=tmp_path / "epoch=0.ckpt").optimizers
        assert not moves
        assert optimizer.state_dict()["state"][0]["step"] == EPOCHS * PER_EPOCH

    def test_steps_that_the_scaler_skips_do_not_move_the_schedule(self, tmp_path):
        scaler = torch.amp.GradScaler("cpu", init_scale=2.0**17)
        trainer = fit(RECIPE, tmp_path, plugins=[MixedPrecision("16-mixed", "cpu", scaler)])
        skipped = 17 - int(scaler.get_scale()).bit_length() + 1
        assert 0 < skipped < PER_EPOCH * 2
        assert trainer.optimizers[0].scheduler.last_epoch == EPOCHS * PER_EPOCH - skipped


class TestAccelerate(Promises):
    def run(self, recipe, folder, *, bf16=False, resume=False):
        accelerator = Accelerator(
            cpu=True,
            gradient_accumulation_steps=ACCUMULATION,
            mixed_precision="bf16" * bf16 or "no",
        )
        model, optimizer, batches = prepare(accelerator, Net(), recipe, loader(), epochs=EPOCHS)
        # A script that was written for another optimizer has one of these.
        scheduler, result = accelerator.prepare(optimizer.optimizer.scheduler), Result()
        if resume:
            accelerator.load_state(folder)
        for epoch in range(resume, EPOCHS):
            model.train()
            for batch in batches:
                with accelerator.accumulate(model):
                    accelerator.backward(model(**batch)["loss"])
                    optimizer.step()
                    scheduler.step()
                    optimizer.zero_grad()
                if accelerator.sync_gradients:
                    result.rates.append(optimizer.optimizer.last_rates[0])
                    result.norms.append(optimizer.optimizer.last_step.grad_norm)
            if not epoch:
                accelerator.save_state(folder)
            result.losses.append(loss_of(model.eval()))
            optimizer.optimizer.observe(result.losses[-1])
        result.weights, result.saved = flat(model.state_dict()), saved_in(folder)
        return result

    def trained(self, prepared=None):
        model, optimizer = prepared or prepare(Accelerator(cpu=True), Net(), FREE, loader())[:2]
        for batch in loader():
            model.train()(**batch)["loss"].backward()
            optimizer.step()
            optimizer.zero_grad()
        return model, optimizer

    def test_a_copy_of_the_model_leaves_the_optimizer_behind(self):
        model, optimizer = self.trained()
        for twin in (copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
            twin.eval().state_dict()
            assert (twin.training, model.training) == (False, True)
        assert optimizer.param_groups[0]["train_mode"]

    @pytest.mark.parametrize("use", [lambda it: it.eval(), lambda it: it.layers[0].state_dict()])
    def test_evaluation_mode_and_saving_a_part_bring_the_evaluation_weights(self, use):
        (model, _), (other, optimizer) = self.trained(), self.trained()
        use(model)
        optimizer.eval()
        assert_equal(list(model.parameters()), list(other.parameters()))

    @pytest.mark.parametrize("order", [1, -1])
    def test_model_and_optimizer_save_and_load_in_either_order(self, order):
        first, second = self.trained(), self.trained(self.trained())
        saved = [copy.deepcopy(part.state_dict()) for part in first[::order]]
        for part, state in zip(second[::order], saved, strict=True):
            part.load_state_dict(state)
        assert_equal(*(self.trained(it)[0].state_dict() for it in (first, second)))

    def test_weights_loaded_alone_are_kept_and_not_trained_on_with_other_state(self):
        (model, optimizer), best = self.trained(), Net().state_dict()
        model.load_state_dict(best)
        assert_equal(model.eval().state_dict(), best)
        with pytest.raises(ds.StepError, match="reset_state"):
            self.trained((model, optimizer))
        optimizer.optimizer.reset_state()
        assert_equal(
            *(it[0].state_dict() for it in (self.trained((model, optimizer)), self.trained()))
        )

    def test_steps_that_the_scaler_skips_do_not_move_the_schedule(self):
        accelerator = Accelerator(cpu=True)
        accelerator.scaler = torch.amp.GradScaler("cpu")
        model, optimizer, batches = prepare(accelerator, Net(), RECIPE, loader(), epochs=2)
        for at, batch in enumerate(batches):
            accelerator.backward(model(**batch)["loss"] / (at % 2))
            optimizer.step()
            optimizer.zero_grad()
            assert optimizer.step_was_skipped == (at % 2 == 0)
        assert optimizer.optimizer.scheduler.last_epoch == len(batches) // 2


def logs_of_trainer(recipe, folder):
    trainer = hugging_face(recipe, folder, logging_steps=2, eval_strategy="no", save_strategy="no")
    trainer.train()
    return trainer.state.log_history, trainer.optimizer


def logs_of_lightning(recipe, folder):
    trainer = fit(recipe, folder, validate=False)
    return trainer.logger.entries, trainer.optimizers[0]


def logs_of_accelerate(recipe, folder):
    accelerator, tracker = Accelerator(cpu=True), Recorder()
    tracker.log = tracker.log_metrics
    accelerator.trackers.append(tracker)
    model, optimizer, batches = prepare(accelerator, Net(), recipe, loader(), total_steps=12)
    for step, batch in enumerate([*batches, *batches][:12]):
        accelerator.backward(model(**batch)["loss"])
        optimizer.step()
        optimizer.zero_grad()
        accelerator.log({"mine": step}, step=step)
    assert [entry["mine"] for entry in tracker.entries] == list(range(12))
    return tracker.entries, optimizer


@pytest.mark.parametrize(
    ("run", "log"),
    [(logs_of_trainer, "groups"), (logs_of_lightning, "tensors"), (logs_of_accelerate, "groups")],
)
def test_each_monitored_step_is_logged_once(run, log, tmp_path):
    rules = [{"match": {"ndim": 1}, "name": "biases"}]
    entries, optimizer = run(
        RECIPE | {"groups": rules, "monitor": {"every": 3, "log": log}}, tmp_path
    )
    entries = [entry for entry in entries if "monitor/step" in entry]
    assert [entry["monitor/step"] for entry in entries] == [3, 6, 9, 12]
    for entry, stats in zip(entries, optimizer.stats_history(), strict=True):
        assert entry["grad_norm/biases"] == stats.groups["biases"].grad_norm
        assert entry["update_ratio/group_0"] == stats.groups["group 0"].update_ratio
        own = stats["layers.2.bias"].weight_norm if log == "tensors" else None
        assert entry.get("tensor_weight_norm/layers.2.bias") == own
