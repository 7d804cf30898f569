"""Lightning's own callbacks and tuner, which set rates and add groups, beside a schedule."""

import lightning
import pytest
import torch
from lightning.pytorch import callbacks
from lightning.pytorch.tuner import Tuner
from packaging.version import Version

import downslope as ds
from downslope.integrations.lightning import configure

from support.hosts import Recorder

pytestmark = [
    pytest.mark.filterwarnings("ignore:::lightning", "ignore:::torch", "error:the checkpoint")
]
recent = pytest.mark.skipif(
    Version(lightning.__version__) < Version("2.6"),
    reason="in 2.3, the rate finder's callback drops its result, and the size finder overshoots",
)
PER_EPOCH, EPOCHS = 2, 5
STEPS = PER_EPOCH * EPOCHS
LINEAR = {"type": "linear", "warmup": 2}
SHARES = [0, 0.5, *(1 - step / 8 for step in range(8))]


class Module(lightning.LightningModule):
    """It notes each step's rates, as the optimizer reports them afterwards."""

    def __init__(self, schedule=LINEAR, lr=0.1, options=None, **recipe):
        super().__init__()
        torch.manual_seed(0)
        self.backbone, self.head = torch.nn.Linear(4, 4), torch.nn.Linear(4, 1, bias=False)
        self.lr, self.options, self.rates = lr, options, []
        self.recipe = {"type": "sgd", "schedule": schedule, **recipe}

    def training_step(self, batch):
        return self.head(self.backbone(batch)).square().mean()

    def on_train_batch_end(self, *_):
        self.rates.append(self.trainer.optimizers[0].last_rates)

    def configure_optimizers(self):
        params = [param for param in self.parameters() if param.requires_grad]
        return configure(self, self.recipe | {"lr": self.lr}, params, options=self.options)

    def train_dataloader(self):
        return torch.utils.data.DataLoader(torch.ones(PER_EPOCH, 4))


def trainer_with(folder, *extra):
    saving = callbacks.ModelCheckpoint(folder, "{epoch}", save_top_k=-1)
    return lightning.Trainer(
        max_epochs=EPOCHS,
        callbacks=[*extra, saving],
        logger=Recorder(),
        log_every_n_steps=1,
        default_root_dir=folder,
        accelerator="cpu",
        enable_progress_bar=False,
        enable_model_summary=False,
    )


def fit(module, folder, *extra, resume=None):
    ckpt_path = None if resume is None else folder / f"epoch={resume}.ckpt"
    trainer_with(folder, *extra).fit(module, ckpt_path=ckpt_path)
    return module.rates


def column(rates, at):
    return pytest.approx([it[at] for it in rates if len(it) > at])


class Unfreezing(callbacks.BaseFinetuning):
    def __init__(self, epoch):
        super().__init__()
        self.epoch = epoch

    def freeze_before_training(self, module):
        self.freeze(module.backbone)

    def finetune_function(self, module, epoch, optimizer):
        if epoch == self.epoch:
            self.unfreeze_and_add_param_group(module.backbone, optimizer)


@pytest.mark.parametrize(
    ("epoch", "schedule"), [(0, LINEAR), (2, LINEAR), (2, {"type": "cosine", "min_lr": 0.02})]
)
def test_an_unfrozen_group_stays_at_a_tenth(epoch, schedule, tmp_path):
    rates = fit(Module(schedule), tmp_path, Unfreezing(epoch))
    assert [it[0] / 10 for it in rates[PER_EPOCH * epoch :]] == column(rates, 1)
    assert rates[-1][1] > 0


@pytest.mark.parametrize("schedule", [LINEAR, None])
def test_a_resume_after_unfreezing_is_exact_or_at_the_recipes_rate(schedule, tmp_path):
    whole = fit(Module(schedule), tmp_path, Unfreezing(1))
    assert fit(Module(schedule), tmp_path, Unfreezing(1), resume=2) == whole[6:]
    with pytest.raises(UserWarning, match='options="recipe"'):
        fit(Module(schedule, 0.05), tmp_path, Unfreezing(1), resume=2)
    lower = fit(Module(schedule, 0.05, "recipe"), tmp_path, Unfreezing(1), resume=2)
    for at in (0, 1):
        assert [it[at] / 2 for it in whole[6:]] == column(lower, at)


def test_backbone_fine_tuning_sets_each_epochs_first_rate_for_the_whole_backbone(tmp_path):
    rule = {"match": {"ndim": 1}, "lr_scale": 2, "optional": True}
    rates = fit(Module(groups=[rule]), tmp_path, callbacks.BackboneFinetuning(1))
    assert [0.1 * it for it in SHARES] == column(rates, 0)
    # It doubles the rate each epoch until that meets the head's. In between, the schedule acts.
    expected = [0.01, 0.01 * 7 / 8, 0.02, 0.02 * 5 / 6, 0.04, 0.04 * 3 / 4, 0.025, 0.0125]
    assert expected == column(rates, 1)
    assert [2 * it for it in expected] == column(rates, 2)


def test_weight_averaging_takes_the_rates_over_as_from_a_scheduler(tmp_path):
    def averaging():
        return callbacks.StochasticWeightAveraging(0.01, swa_epoch_start=3, annealing_epochs=2)

    class Stock(Module):
        def on_train_batch_start(self, *_):
            self.rates.append((self.trainer.optimizers[0].param_groups[0]["lr"],))

        def on_train_batch_end(self, *_):
            pass

        def configure_optimizers(self):
            optimizer = torch.optim.SGD(self.parameters(), 0.1)
            scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: SHARES[step])
            return [optimizer], [{"scheduler": scheduler, "interval": "step"}]

    rates = fit(Module(), tmp_path, averaging())
    assert [it[0] for it in rates] == column(fit(Stock(), tmp_path / "stock", averaging()), 0)
    assert fit(Module(), tmp_path, averaging(), resume=3) == rates[8:]


@pytest.mark.parametrize("schedule", [LINEAR, None])
@pytest.mark.parametrize("way", ["tuner", pytest.param("callback", marks=recent)])
def test_the_rate_finder_sweeps_its_rates_and_the_fit_takes_its_suggestion(way, schedule, tmp_path):
    module, sweep = Module(schedule), {"min_lr": 1e-6, "max_lr": 1e-2, "early_stop_threshold": None}
    if way == "tuner":
        trainer = trainer_with(tmp_path)
        trainer.fit_loop.max_epochs = 8
        found = Tuner(trainer).lr_find(module, num_training=14, **sweep)
        trainer.fit(module)
    else:
        finder = callbacks.LearningRateFinder(num_training_steps=14, **sweep)
        trainer = trainer_with(tmp_path, finder)
        trainer.fit_loop.max_epochs = 8
        trainer.fit(module)
        found = finder.optimal_lr
    assert found.results["lr"] == column(module.rates[:14], 0)
    shares = [0, 0.5, *(1 - step / 14 for step in range(14))] if schedule else [1] * 16
    assert [found.suggestion() * it for it in shares] == column(module.rates[14:], 0)


def test_a_scheduler_of_the_modules_own_is_refused_at_the_start(tmp_path):
    class Both(Module):
        def configure_optimizers(self):
            optimizer = super().configure_optimizers()
            return [optimizer], [torch.optim.lr_scheduler.StepLR(optimizer, 1)]

    with pytest.raises(ds.ConfigError, match="returns a scheduler too"):
        fit(Both(), tmp_path)


def test_named_groups_are_logged(tmp_path):
    trainer = trainer_with(tmp_path)
    trainer.fit(Module(groups=[{"match": {"ndim": 1}, "name": "bias", "lr_scale": 2}]))
    logged = [it["learning_rate/bias"] for it in trainer.logger.entries if "learning_rate" in it]
    assert logged == pytest.approx([0.2 * it for it in SHARES])


def test_a_resume_without_the_schedule_keeps_the_unfrozen_groups_share(tmp_path):
    fit(Module(), tmp_path, Unfreezing(1))
    rates = fit(Module(None, options="recipe"), tmp_path, Unfreezing(1), resume=3)
    assert rates == [pytest.approx((0.1, 0.01))] * PER_EPOCH


@recent
def test_the_schedule_fits_the_batch_size_that_the_finder_chose(tmp_path):
    class Sized(Module):
        batch_size = 1

        def train_dataloader(self):
            return torch.utils.data.DataLoader(torch.ones(2 * PER_EPOCH, 4), self.batch_size)

    module = Sized()
    rates = fit(module, tmp_path, callbacks.BatchSizeFinder(max_trials=1, steps_per_trial=1))
    assert module.batch_size == 2
    assert [0.1 * it for it in SHARES] == column(rates[-STEPS:], 0)
