"""The gradient modes in Trainer, Lightning and Accelerate."""

from unittest import mock

import pytest
import torch
import transformers
from accelerate import Accelerator
from lightning.pytorch.callbacks import GradientAccumulationScheduler
from lightning.pytorch.strategies import DeepSpeedStrategy

import downslope as ds
from downslope.integrations.accelerate import prepare
from downslope.integrations.lightning import configure
from downslope.integrations.transformers import Trainer, equip

from support.helpers import assert_equal, clones
from support.hosts import (
    ADAMW,
    BATCHES,
    CLIPPED,
    EPOCHS,
    Module,
    OnlyScaling,
    Run,
    Wide,
    arguments,
    fit,
    in_accelerate,
    in_lightning,
    in_trainer,
    loader,
    loop,
    plain,
    rows,
)

pytestmark = [
    pytest.mark.filterwarnings("ignore:::lightning", "ignore:::torch"),
    pytest.mark.usefixtures("trainers_leave_no_trace"),
]
ALLOW_HOLDING = pytest.mark.filterwarnings("ignore:.*release saves no memory")
hosts = pytest.mark.parametrize("host", [in_trainer, in_lightning, in_accelerate])
modes = pytest.mark.parametrize("mode", ["release", "compress"])
recipes = pytest.mark.parametrize("recipe", [ADAMW, CLIPPED], ids=["plain", "clipped"])
RELEASE, STEPS = {"gradients": "release"}, EPOCHS * BATCHES


def expected_of(recipe, mode, host=None, **options):
    """`nonfinite` makes the step measure the norm."""
    recipe = recipe | {"gradients": "keep" if mode == "release" else mode}
    recipe |= {} if options.get("scaler") else {"nonfinite": "raise"}
    return plain(recipe, mean_of_window=host is in_trainer, **options)


@hosts
@modes
@recipes
def test_the_weights_of_a_plain_loop_with_one_gradient_alive(host, mode, recipe, tmp_path):
    found, expected = host(recipe | {"gradients": mode}, tmp_path), expected_of(recipe, mode)
    assert_equal(found.weights, expected.weights)
    assert found.model.most_alive == 1
    if host is in_trainer or recipe is CLIPPED:
        assert found.norms == pytest.approx(expected.norms)


@hosts
def test_keep_has_all_gradients_alive_and_other_weights_than_compress(host, tmp_path):
    found = host(ADAMW, tmp_path)
    assert found.model.most_alive == 3
    assert not torch.equal(found.weights[0], expected_of(ADAMW, "compress").weights[0])


@hosts
def test_compress_accumulates_in_8_bits(host, tmp_path):
    found = host(CLIPPED | {"gradients": "compress"}, tmp_path, accumulation=2)
    assert_equal(found.weights, expected_of(CLIPPED, "compress", host, accumulation=2).weights)
    assert found.model.most_alive == 1


@hosts
def test_offload_accumulates_and_resumes_as_keep_does(host, tmp_path):
    recipe = CLIPPED | {"gradients": "offload"}
    whole = host(recipe, tmp_path, accumulation=2, resume=False)
    expected = expected_of(CLIPPED, "keep", host, accumulation=2)
    assert_equal(whole.weights, expected.weights)
    assert whole.norms == pytest.approx(expected.norms)
    # Trainer's own method would read the state into a GPU's memory.
    with mock.patch.object(transformers.Trainer, "_load_optimizer_and_scheduler"):
        assert_equal(host(recipe, tmp_path, accumulation=2, resume=True).weights, whole.weights)


@pytest.mark.parametrize("host", [in_trainer, in_accelerate])
@pytest.mark.parametrize(
    "option", [{"paged": True}, {"ema": {"decay": 0.5, "paged": True}}], ids=["all", "average"]
)
def test_paged_state_is_read_on_the_host(host, option, tmp_path):
    """With several GPUs, the hosts would read it into each one's memory."""
    recipe, load_state = ADAMW | option | {"page_dir": tmp_path / "pages"}, Accelerator.load_state
    whole = host(recipe, tmp_path, resume=False)

    def on_the_host(self, *args, map_location):
        assert map_location == "cpu"
        return load_state(self, *args)

    with (
        mock.patch.object(transformers.Trainer, "_load_optimizer_and_scheduler"),
        mock.patch.object(Accelerator, "load_state", on_the_host),
    ):
        assert_equal(host(recipe, tmp_path, resume=True).weights, whole.weights)


@hosts
def test_release_accumulates_and_says_that_it_saves_nothing(host, tmp_path):
    with pytest.warns(UserWarning, match="saves no memory.*use gradients: compress"):
        found = host(CLIPPED | RELEASE, tmp_path, accumulation=2)
    expected = expected_of(CLIPPED, "release", host, accumulation=2)
    assert_equal(found.weights, expected.weights)
    assert found.norms == pytest.approx(expected.norms)


class Overflowing(torch.amp.GradScaler):
    """The second step's gradients are not finite."""

    def __init__(self):
        super().__init__("cpu", init_scale=256.0)
        self.steps = 0

    def scale(self, loss):
        return super().scale(loss * torch.inf if self.steps == 1 else loss)

    def update(self):
        super().update()
        self.steps += 1


@ALLOW_HOLDING
@hosts
@modes
@pytest.mark.parametrize(
    ("recipe", "accumulation"),
    [(ADAMW, 1), (CLIPPED, 2), pytest.param(CLIPPED, 1, marks=pytest.mark.full)],
)
def test_loss_scaling_and_a_skipped_step(host, mode, recipe, accumulation, tmp_path):
    options, scaler = {"accumulation": accumulation}, Overflowing()
    found = host(recipe | {"gradients": mode}, tmp_path, scaler=scaler, **options)
    expected = expected_of(recipe, mode, host, scaler=Overflowing(), **options)
    assert scaler.get_scale() == 128
    assert_equal(found.weights, expected.weights)
    assert found.model.most_alive == (3 if (mode, accumulation) == ("release", 2) else 1)
    if recipe is CLIPPED:
        assert found.norms == pytest.approx(expected.norms)


@hosts
@modes
@pytest.mark.parametrize("reentrant", [True, pytest.param(False, marks=pytest.mark.full)])
def test_activation_checkpointing(host, mode, reentrant, tmp_path):
    found = host(CLIPPED | {"gradients": mode}, tmp_path, reentrant=reentrant)
    assert_equal(found.weights, expected_of(CLIPPED, mode, reentrant=reentrant).weights)
    assert found.model.most_alive < 3


@hosts
@modes
def test_a_schedule_free_run_evaluates_and_resumes(host, mode, tmp_path):
    recipe = {
        "type": "schedule_free_adamw",
        "lr": 0.0025,
        "clip": CLIPPED["clip"],
        "gradients": mode,
    }
    whole = host(recipe, tmp_path, resume=False)
    assert_equal(host(recipe, tmp_path, resume=True).weights, whole.weights)
    if mode == "release":
        assert_equal(whole.weights, host(recipe | {"gradients": "keep"}, tmp_path).weights)


@pytest.mark.parametrize("host", [in_trainer, in_lightning])
def test_a_backward_pass_after_training_updates_nothing(host, tmp_path, monkeypatch):
    alive, build = [], ds.Optimizer._register
    monkeypatch.setattr(ds.Optimizer, "_register", lambda it: (alive.append(it), build(it)))
    run = host(ADAMW | RELEASE | {"schedule": "constant"}, tmp_path)
    before = clones(run.weights)
    run.model(**next(iter(loader())))["loss"].backward()
    assert_equal(run.weights, before)


class TestTrainer:
    def stock(self, folder, **options):
        class Theirs(transformers.Seq2SeqTrainer):
            def log(self, logs, start_time=None):
                super().log(logs | {"theirs": 1}, start_time)

            def evaluate(self, *args, **kwargs):
                self.model(**next(iter(loader())))["loss"].backward()
                self.model.zero_grad()
                return super().evaluate(*args, **kwargs)

        args = arguments(folder, transformers.Seq2SeqTrainingArguments, **options)
        return Theirs(Wide(), args, train_dataset=rows(), eval_dataset=rows())

    @pytest.mark.parametrize("mode", ["keep", "release", "compress"])
    def test_an_existing_trainer_is_equipped(self, mode, tmp_path):
        trainer = self.stock(tmp_path, eval_strategy="epoch")
        args = trainer.args
        assert equip(trainer, CLIPPED | {"gradients": mode}) is trainer
        trainer.train()
        assert_equal(Run(trainer.model, []).weights, expected_of(CLIPPED, mode).weights)
        assert {"theirs", "grad_norm"} <= trainer.state.log_history[0].keys()
        assert (type(trainer).__name__, args.max_grad_norm) == ("Theirs", 1)

    def test_what_cannot_be_equipped_stays_as_it_was(self, tmp_path):
        trainer = self.stock(tmp_path, max_grad_norm=2)
        with pytest.raises(ds.ConfigError, match=r"clip\.global_norm"):
            equip(trainer, ADAMW | RELEASE)
        assert not isinstance(trainer, Trainer)
        with pytest.raises(ds.ConfigError, match="instance"):
            equip(transformers.Trainer, ADAMW)
        with pytest.raises(ds.ConfigError, match="equip it only once"):
            equip(equip(self.stock(tmp_path), ADAMW), ADAMW)

    def test_release_does_not_retry_after_running_out_of_memory(self, tmp_path):
        with pytest.raises(ds.ConfigError, match=r"auto_find_batch_size.*compress"):
            equip(self.stock(tmp_path, auto_find_batch_size=True), ADAMW | RELEASE)

    def test_a_second_run(self, tmp_path):
        runs = []
        for mode in ("release", "keep"):
            trainer = equip(self.stock(tmp_path), CLIPPED | {"gradients": mode})
            trainer.train()
            trainer.train()
            runs.append(Run(trainer.model, []).weights)
        assert_equal(*runs)


class Manual(Module):
    """Two optimizers take turns, and each loss reaches the weights of both."""

    def __init__(self, toggles):
        super().__init__()
        self.automatic_optimization, self.toggles = False, toggles

    def training_step(self, batch):
        for optimizer in self.optimizers():
            if self.toggles:
                self.toggle_optimizer(optimizer)
            optimizer.zero_grad()
            self.manual_backward(self(**batch)["loss"])
            optimizer.step()
            if self.toggles:
                self.untoggle_optimizer(optimizer)


class Accumulating(Module):
    """Manual optimization, with a step for each epoch."""

    def __init__(self, says_so):
        super().__init__()
        self.automatic_optimization, self.says_so = False, says_so

    def training_step(self, batch, at):
        optimizer, loss = self.optimizers(), self(**batch)["loss"] / BATCHES
        if self.says_so and at < BATCHES - 1:
            with optimizer.accumulating():
                self.manual_backward(loss)
        else:
            self.manual_backward(loss)
        if at == BATCHES - 1:
            optimizer.step()
            optimizer.zero_grad()


class TestLightning:
    def in_turns(self, mode, toggles):
        recipe = CLIPPED | {"gradients": mode, "total_steps": STEPS}
        module = Manual(toggles)
        parts = module.layers[:2], module.layers[2]
        return fit(module, lambda it: [configure(it, recipe, part) for part in parts])

    def test_optimizers_that_are_toggled_release(self):
        found = self.in_turns("release", True)
        assert_equal(found.weights, self.in_turns("keep", True).weights)
        assert found.model.most_alive == 1

    def test_optimizers_that_are_not_keep_their_gradients(self):
        with pytest.warns(UserWarning, match="toggle_optimizer"):
            found = self.in_turns("release", False)
        assert_equal(found.weights, self.in_turns("keep", False).weights)

    def test_compress_with_several_optimizers(self):
        found, model = self.in_turns("compress", False), Wide()
        recipe = CLIPPED | {"gradients": "compress", "total_steps": STEPS}
        optimizers = [ds.build(part, recipe) for part in (model.layers[:2], model.layers[2])]
        for batch in list(loader()) * EPOCHS:
            for optimizer in optimizers:
                optimizer.zero_grad()
                model(**batch)["loss"].backward()
                optimizer.step()
        assert_equal(found.weights, Run(model, []).weights)

    @pytest.mark.parametrize(("mode", "says_so"), [("release", True), ("compress", False)])
    def test_accumulating_by_hand(self, mode, says_so):
        recipe = CLIPPED | {"gradients": mode, "total_steps": EPOCHS}
        found = fit(Accumulating(says_so), lambda it: configure(it, recipe), val_check_interval=1.0)
        assert_equal(found.weights, expected_of(CLIPPED, mode, accumulation=BATCHES).weights)

    def test_release_must_be_told_of_that(self):
        with pytest.raises(ds.StepError, match=r"accumulating\(\)"):
            fit(Accumulating(False), lambda it: configure(it, RELEASE | {"type": "adamw"}))

    @ALLOW_HOLDING
    def test_accumulation_that_changes(self):
        runs = [
            fit(
                Module(),
                lambda it, mode=mode: configure(it, CLIPPED | mode | {"total_steps": 5}),
                callbacks=[GradientAccumulationScheduler({0: 2, 1: 1})],
            ).weights
            for mode in (RELEASE, {})
        ]
        assert_equal(*runs)

    def test_deepspeed_is_refused(self):
        module = mock.Mock(trainer=mock.Mock(gradient_clip_val=None, callbacks=[]))
        module.trainer.strategy = mock.Mock(DeepSpeedStrategy)
        with pytest.raises(ds.ConfigError, match="release does not work with DeepSpeed"):
            configure(module, ADAMW | RELEASE)

    def test_a_backward_pass_in_validation_updates_nothing(self):
        class Probing(Module):
            @torch.enable_grad()
            def validation_step(self, batch):
                self(**batch)["loss"].backward()

        found = fit(Probing(), lambda it: configure(it, ADAMW | RELEASE))
        assert_equal(found.weights, expected_of(ADAMW, "release").weights)


class TestAccelerate:
    @modes
    def test_its_own_clipping_is_refused(self, mode):
        accelerator, model = Accelerator(cpu=True), Wide()
        prepared = prepare(accelerator, model, ADAMW | {"gradients": mode}, loader(), epochs=1)
        with pytest.raises(ds.StepError, match="give clip in the recipe"):
            loop(accelerator, *prepared, lambda: accelerator.clip_grad_norm_(model.parameters(), 1))

    def test_a_backward_pass_that_keeps_its_graph_is_not_the_last(self):
        def trained(recipe):
            accelerator = Accelerator(cpu=True)
            model, optimizer, batches = prepare(accelerator, Wide(), recipe, loader(), epochs=1)
            for batch in batches:
                loss = model(**batch)["loss"]
                accelerator.backward(loss, retain_graph=True)
                accelerator.backward(loss.square())
                optimizer.step()
                optimizer.zero_grad()
            return Run(model, []).weights

        with pytest.warns(UserWarning, match="retain_graph"):
            assert_equal(trained(CLIPPED | RELEASE), trained(CLIPPED))


def stock_trainer(recipe, folder, *, clip=0, accumulation=1, scaler=None):
    model = Wide()
    optimizer = ds.build(model, recipe, total_steps=STEPS)
    args = arguments(folder, max_grad_norm=clip, gradient_accumulation_steps=accumulation)
    optimizers = optimizer, optimizer.scheduler
    trainer = transformers.Trainer(model, args, train_dataset=rows(), optimizers=optimizers)
    trainer.accelerator.scaler = scaler
    trainer.train()
    return Run(model, [])


def stock_lightning(recipe, folder, *, clip=0, accumulation=1, scaler=None):
    return fit(
        Module(),
        lambda it: ds.build(it, recipe, total_steps=EPOCHS * -(-BATCHES // accumulation)),
        gradient_clip_val=clip,
        accumulate_grad_batches=accumulation,
        plugins=[OnlyScaling("16-mixed", "cpu", scaler)] if scaler else None,
    )


def stock_accelerate(recipe, folder, *, clip=0, accumulation=1, scaler=None):
    accelerator, model = Accelerator(cpu=True, gradient_accumulation_steps=accumulation), Wide()
    accelerator.scaler = scaler
    optimizer = ds.build(model, recipe, total_steps=EPOCHS * -(-BATCHES // accumulation))
    prepared = accelerator.prepare(model, optimizer, loader())
    for _ in range(EPOCHS):
        loop(
            accelerator,
            *prepared,
            lambda: clip and accelerator.clip_grad_norm_(model.parameters(), clip),
        )
    return Run(model, [])


@pytest.mark.parametrize("host", [stock_trainer, stock_lightning, stock_accelerate])
@modes
@pytest.mark.parametrize("use", [None, "clip", "recipe's clip", "accumulation", "scaler"])
def test_a_stock_host_is_right_or_names_the_remedy(host, mode, use, tmp_path):
    """Trainer always reads the gradients, to log their norm."""
    recipe = CLIPPED if use == "recipe's clip" else ADAMW

    def options():
        values = {"clip": 1, "accumulation": 2, "scaler": Overflowing()}
        return {key: value for key, value in values.items() if key == use}

    if host is stock_trainer or use == "clip" or (use and mode == "release"):
        with pytest.raises(ds.StepError, match=r"downslope\.integrations"):
            host(recipe | {"gradients": mode}, tmp_path, **options())
    else:
        found = host(recipe | {"gradients": mode}, tmp_path, **options())
        assert_equal(found.weights, expected_of(recipe, mode, **options()).weights)
