"""One run in a plain loop and in each host, with a model large enough for the gradient modes."""

import math
import weakref
from dataclasses import dataclass

import lightning
import torch
import transformers
from accelerate import Accelerator
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.loggers import Logger
from lightning.pytorch.plugins import MixedPrecision
from torch import nn
from torch.utils.checkpoint import checkpoint

import downslope as ds
from downslope.integrations.accelerate import prepare
from downslope.integrations.lightning import configure
from downslope.integrations.transformers import Trainer

EPOCHS, BATCHES, BATCH = 2, 3, 2
"""Accumulating two leaves a last window of one."""
ADAMW = {"type": "adamw", "lr": 0.01, "schedule": "cosine"}
CLIPPED = ADAMW | {"clip": {"global_norm": 0.1}}
QUIET = {"enable_progress_bar": False, "enable_model_summary": False, "accelerator": "cpu"}


def rows(ranks=1):
    data = torch.randn(ranks * BATCHES * BATCH, 256, generator=torch.Generator().manual_seed(0))
    return [{"x": x, "labels": x.flip(0)} for x in data]


def loader(ranks=1):
    return torch.utils.data.DataLoader(rows(ranks), BATCH)


class Wide(nn.Module):
    """Each matrix fills a gradient bucket. One is used twice."""

    def __init__(self, reentrant=None):
        super().__init__()
        torch.manual_seed(0)
        self.layers = nn.ModuleList(nn.Linear(256, 256) for _ in range(3))
        self.reentrant, self.most_alive, self._gradients = reentrant, 0, []
        for layer in self.layers:
            layer.weight.register_post_accumulate_grad_hook(self._count)

    def _count(self, param):
        if type(param.grad) is torch.Tensor:
            self._gradients.append(weakref.ref(param.grad.untyped_storage()))
        self.most_alive = max(self.most_alive, len({it() for it in self._gradients} - {None}))

    def forward(self, x, labels):
        x = self.layers[0](x)
        for layer in (*self.layers[1:], self.layers[1]):
            if self.reentrant is None or not self.training:
                x = layer(x.tanh())
            else:
                x = checkpoint(layer, x.tanh(), use_reentrant=self.reentrant)
        return {"loss": (x.float() - labels).square().mean()}


class Module(Wide, lightning.LightningModule):
    make = None

    def training_step(self, batch):
        return self(**batch)["loss"]

    def validation_step(self, batch):
        self(**batch)

    def configure_optimizers(self):
        return self.make(self)


class Recorder(Logger):
    name = version = "recorder"

    def __init__(self):
        self.entries = []

    def log_metrics(self, metrics, step=None):
        self.entries.append(metrics)

    def log_hyperparams(self, params):
        pass


@dataclass
class Run:
    model: Wide
    norms: list

    @property
    def weights(self):
        return [param.detach() for param in self.model.parameters()]


def logged_norms(entries):
    return [entry["grad_norm"] for entry in entries if "grad_norm" in entry]


def plain(recipe, *, accumulation=1, scaler=None, reentrant=None, mean_of_window=False):
    """Trainer divides by a short window's own length, and the other hosts by the usual one."""
    model, norms, batches = Wide(reentrant), [], list(loader())
    windows = [batches[at : at + accumulation] for at in range(0, BATCHES, accumulation)]
    optimizer = ds.build(model, recipe, total_steps=EPOCHS * len(windows))
    scaler = scaler or torch.amp.GradScaler("cpu", enabled=False)
    for window in windows * EPOCHS:
        for batch in window:
            loss = model(**batch)["loss"] / (len(window) if mean_of_window else accumulation)
            scaler.scale(loss).backward()
        scale = scaler.get_scale()
        scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad()
        if scaler.get_scale() == scale:
            norms.append(optimizer.last_step.grad_norm)
    return Run(model, norms)


def arguments(folder, kind=transformers.TrainingArguments, **options):
    defaults = {
        "num_train_epochs": EPOCHS,
        "per_device_train_batch_size": BATCH,
        "train_sampling_strategy": "sequential",
        "save_strategy": "no",
        "logging_steps": 1,
        "disable_tqdm": True,
        "use_cpu": True,
    }
    return kind(folder, **defaults | options)


def in_trainer(recipe, folder, *, accumulation=1, scaler=None, reentrant=None, resume=None):
    """With `resume` False it saves after each epoch, and with True it starts from the first."""
    args = arguments(
        folder,
        gradient_accumulation_steps=accumulation,
        eval_strategy="steps",
        eval_steps=2,
        save_strategy="epoch" if resume is False else "no",
    )
    data = {"train_dataset": rows(args.world_size), "eval_dataset": rows()}
    trainer = Trainer(Wide(reentrant), args, **data, recipe=recipe)
    trainer.accelerator.scaler = scaler  # Accelerate makes none for a CPU.
    trainer.train(f"{folder}/checkpoint-{math.ceil(BATCHES / accumulation)}" if resume else None)
    return Run(trainer.model, logged_norms(trainer.state.log_history))


class OnlyScaling(MixedPrecision):
    def autocast_context_manager(self):
        return torch.autocast("cpu", enabled=False)


def fit(module, make, *, resume=None, ranks=1, **options):
    module.make = make
    defaults = {"max_epochs": EPOCHS, "enable_checkpointing": False, "val_check_interval": 1}
    trainer = lightning.Trainer(
        logger=Recorder(), log_every_n_steps=1, **defaults | QUIET | options
    )
    trainer.fit(module, loader(ranks), loader(), ckpt_path=resume)
    return Run(module, logged_norms(trainer.logger.entries))


def in_lightning(recipe, folder, *, accumulation=1, scaler=None, reentrant=None, resume=None):
    saving = ModelCheckpoint(folder, "{epoch}", save_top_k=-1, save_on_train_epoch_end=True)
    return fit(
        Module(reentrant),
        lambda module: configure(module, recipe),
        resume=folder / "epoch=0.ckpt" if resume else None,
        accumulate_grad_batches=accumulation,
        plugins=[OnlyScaling("16-mixed", "cpu", scaler)] if scaler else None,
        **{"callbacks": [saving], "enable_checkpointing": True} if resume is False else {},
    )


def loop(accelerator, model, optimizer, batches, after_backward=lambda: None):
    """One epoch. Returns the norms."""
    norms = []
    for batch in batches:
        with accelerator.accumulate(model):
            accelerator.backward(model.train()(**batch)["loss"])
            if accelerator.sync_gradients:
                after_backward()
            optimizer.step()
            optimizer.zero_grad()
        if accelerator.sync_gradients and not optimizer.step_was_skipped:
            norms.append(optimizer.optimizer.last_step.grad_norm)
        with torch.no_grad():
            model.eval()(**batch)
    return norms


def in_accelerate(recipe, folder, *, accumulation=1, scaler=None, reentrant=None, resume=None):
    accelerator = Accelerator(cpu=True, gradient_accumulation_steps=accumulation)
    accelerator.scaler, run = scaler, Run(Wide(reentrant), [])
    batches = loader(accelerator.num_processes)
    prepared = prepare(accelerator, run.model, recipe, batches, epochs=EPOCHS)
    if resume:
        accelerator.load_state(folder)
    for epoch in range(bool(resume), EPOCHS):
        run.norms += loop(accelerator, *prepared)
        if resume is False and not epoch:
            accelerator.save_state(folder)
    return run
