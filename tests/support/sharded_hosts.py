"""A tiny Llama in a plain loop, and under FSDP2 in each host, set up as its users would."""

import os
import warnings
import weakref
from contextlib import contextmanager
from dataclasses import dataclass, field
from unittest import mock

import lightning
import torch
import torch.distributed as dist
from accelerate import Accelerator, DistributedType, FullyShardedDataParallelPlugin
from accelerate.state import AcceleratorState, GradientState, PartialState
from accelerate.tracking import GeneralTracker
from accelerate.utils import ProjectConfiguration
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.strategies import ModelParallelStrategy
from safetensors.torch import load_file
from torch.distributed.fsdp import fully_shard
from torch.utils.data import DataLoader, DistributedSampler
from transformers import LlamaConfig, LlamaForCausalLM

import downslope as ds
from downslope.integrations.accelerate import prepare
from downslope.integrations.lightning import configure
from downslope.integrations.transformers import Trainer

from support.hosts import BATCH, EPOCHS, QUIET, Recorder, arguments

RANKS, BATCHES, WORDS = 2, 2, 101


def llama():
    """Its table is tied to its head, and has uneven shards."""
    torch.manual_seed(0)
    sizes = {"hidden_size": 64, "intermediate_size": 96, "num_attention_heads": 2}
    config = LlamaConfig(vocab_size=WORDS, num_hidden_layers=1, tie_word_embeddings=True, **sizes)
    config.use_cache = False
    return LlamaForCausalLM(config)


def lora():
    """Only the adapters train."""
    import peft

    config = peft.LoraConfig(r=4, target_modules="all-linear", init_lora_weights=False)
    return peft.get_peft_model(llama(), config)


def rows(batches=BATCHES):
    generator = torch.Generator().manual_seed(batches)
    words = torch.randint(WORDS, (RANKS * batches * BATCH, 48), generator=generator)
    return [{"input_ids": row, "labels": row} for row in words]


def loader(batches=BATCHES, size=BATCH):
    return DataLoader(rows(batches), size)


def own_loader():
    """Lightning would shuffle."""
    return DataLoader(rows(), BATCH, sampler=DistributedSampler(rows(), shuffle=False))


@dataclass
class Run:
    model: torch.nn.Module
    optimizer: ds.Optimizer = None
    logs: list = field(default_factory=list)
    exported: dict = None
    """The weights in the file that the host writes at the end, if it is a whole one."""
    whole_weights_alive: int = None
    """At the first forward pass."""

    def __post_init__(self):
        storages = [weakref.ref(it.untyped_storage()) for it in self.model.parameters()]

        def count(*_):
            self.whole_weights_alive = sum(it() is not None for it in storages)
            handle.remove()

        handle = self.model.get_input_embeddings().register_forward_pre_hook(count)

    def logged(self, key):
        return [float(entry[key]) for entry in self.logs if key in entry]


def in_one_process(recipe, *, make=llama, accumulation=1):
    run = Run(make())
    optimizer = ds.build(run.model, recipe, total_steps=EPOCHS * BATCHES // accumulation)
    for _ in range(EPOCHS):
        optimizer.train()
        for at, batch in enumerate(loader(size=RANKS * BATCH), 1):
            optimizer.backward(run.model(**batch).loss / accumulation)
            if at % accumulation:
                continue
            optimizer.step()
            optimizer.zero_grad()
            run.logs.append({"grad_norm": optimizer.last_step.grad_norm})
            for name, norms in optimizer.stats().groups.items():
                run.logs[-1][f"update_norm/{name.replace(' ', '_')}"] = norms.update_norm
        optimizer.eval()
        with torch.no_grad():
            run.logs.append({"eval_loss": run.model(**next(iter(loader(1, RANKS * BATCH)))).loss})
    run.optimizer = optimizer
    return run


@contextmanager
def launched():
    """What a launcher sets, and Accelerate's choice of FSDP, which it makes only beside a GPU."""
    AcceleratorState._reset_state(reset_partial_state=True)
    GradientState._reset_state()
    start, rank, size = AcceleratorState.__init__, str(dist.get_rank()), str(RANKS)

    def as_beside_a_gpu(self, *args, fsdp_plugin=None, **kwargs):
        start(self, *args, fsdp_plugin=fsdp_plugin, **kwargs)
        if fsdp_plugin:
            self.distributed_type = PartialState().distributed_type = DistributedType.FSDP
            self.fsdp_plugin = fsdp_plugin
            if self._mixed_precision != "no":
                fsdp_plugin.set_mixed_precision(self._mixed_precision)

    variables = {"RANK": rank, "LOCAL_RANK": rank, "WORLD_SIZE": size, "LOCAL_WORLD_SIZE": size}
    with (
        mock.patch.dict(os.environ, variables, MASTER_ADDR="127.0.0.1", OMP_NUM_THREADS="1"),
        mock.patch.object(AcceleratorState, "__init__", as_beside_a_gpu),
        warnings.catch_warnings(),
    ):
        warnings.simplefilter("ignore")
        warnings.filterwarnings("error", module="downslope")
        warnings.filterwarnings("error", "the checkpoint's options")
        yield


def state_dict_type(full):
    return "FULL_STATE_DICT" if full else "SHARDED_STATE_DICT"


def exported(folder):
    dist.barrier()
    return load_file(folder / "model.safetensors")


def trainer_for(model, recipe, folder, full=False, fsdp=None, kind=Trainer, **given):
    config = {"state_dict_type": state_dict_type(full)} | (fsdp or {})
    given = {"eval_strategy": "epoch", "save_strategy": "epoch"} | given
    args = arguments(folder, fsdp=True, fsdp_config=config, **given)
    data = {"train_dataset": rows(), "eval_dataset": rows(1)}
    return kind(model, args, **data, **{"recipe": recipe} if recipe else {})


@launched()
def in_trainer(recipe, folder, *, make=llama, full=False, resume=False, accumulation=1, **given):
    run, options = Run(make()), {"options": given.pop("options")} if "options" in given else {}
    given["gradient_accumulation_steps"] = accumulation
    trainer = trainer_for(run.model, recipe, folder, full, **given)
    trainer.train(f"{folder}/checkpoint-{BATCHES // accumulation}" if resume else None, **options)
    run.optimizer, run.logs = trainer.optimizer.optimizer, trainer.state.log_history
    if full and make is llama:
        trainer.save_model(folder)
        run.exported = exported(folder)
    return run


class Tracker(GeneralTracker):
    name, requires_logging_directory, tracker = "list", False, None

    def __init__(self, logs):
        self.logs = logs

    def log(self, values, step=None):
        self.logs.append(values)


def accelerator_for(full=False, fsdp=None, **options):
    plugin = FullyShardedDataParallelPlugin(
        fsdp_version=2,
        auto_wrap_policy="transformer_based_wrap",
        state_dict_type=state_dict_type(full),
        **fsdp or {},
    )
    return Accelerator(cpu=True, fsdp_plugin=plugin, **options)


@launched()
def in_accelerate(
    recipe, folder, *, make=llama, full=False, resume=False, accumulation=1, options=None, **given
):
    run = Run(make())
    given["project_config"] = ProjectConfiguration(folder, automatic_checkpoint_naming=True)
    accelerator = accelerator_for(full, gradient_accumulation_steps=accumulation, **given)
    accelerator.trackers.append(Tracker(run.logs))
    model, optimizer, batches = prepare(
        accelerator, run.model, recipe, loader(), epochs=EPOCHS, options=options
    )
    (held_out,) = accelerator.prepare(loader(1))
    if resume:
        accelerator.load_state()
    for epoch in range(resume, EPOCHS):
        for batch in batches:
            with accelerator.accumulate(model):
                accelerator.backward(model.train()(**batch).loss)
                optimizer.step()
                optimizer.zero_grad()
            if accelerator.sync_gradients and accelerator.is_main_process:
                accelerator.log({"grad_norm": optimizer.last_step.grad_norm})
        if not epoch:
            accelerator.save_state()
        with torch.no_grad():
            accelerator.log(
                {"eval_loss": accelerator.reduce(model.eval()(**held_out).loss, "mean")}
            )
    run.optimizer = optimizer.optimizer
    if full and make is llama:
        weights = accelerator.get_state_dict(model)
        if accelerator.is_main_process:
            model.save_pretrained(folder, state_dict=weights)
        run.exported = exported(folder)
    return run


class Module(lightning.LightningModule):
    def __init__(self, model, recipe, options=None):
        super().__init__()
        self.model, self.recipe, self.options = model, recipe, options

    def configure_model(self):
        if not isinstance(self.model, torch.distributed.fsdp.FSDPModule):
            blocks = [it for it in self.modules() if type(it).__name__ == "LlamaDecoderLayer"]
            for part in (*blocks, self.model):
                fully_shard(part, mesh=self.device_mesh["data_parallel"])

    def training_step(self, batch):
        return self.model(**batch).loss

    def validation_step(self, batch):
        self.log("eval_loss", self.model(**batch).loss, sync_dist=True)

    def configure_optimizers(self):
        return configure(self, self.recipe, options=self.options)


def lightning_trainer(folder, full=False, **options):
    return lightning.Trainer(
        devices=RANKS,
        strategy=ModelParallelStrategy(RANKS, 1, save_distributed_checkpoint=not full),
        max_epochs=EPOCHS,
        callbacks=[ModelCheckpoint(folder, "{epoch}", save_top_k=-1, enable_version_counter=False)],
        logger=Recorder(),
        log_every_n_steps=1,
        **QUIET | options,
    )


@launched()
def in_lightning(
    recipe, folder, *, make=llama, full=False, resume=False, accumulation=1, options=None
):
    run = Run(make())
    trainer = lightning_trainer(folder, full, accumulate_grad_batches=accumulation)
    start = folder / "epoch=0.ckpt" if resume else None
    trainer.fit(Module(run.model, recipe, options), own_loader(), loader(1), ckpt_path=start)
    run.optimizer, run.logs = trainer.optimizers[0], trainer.logger.entries
    if full and make is llama:
        trainer.save_checkpoint(folder / "weights.ckpt", weights_only=True)
        saved = torch.load(folder / "weights.ckpt")["state_dict"]
        run.exported = {name.removeprefix("model."): it for name, it in saved.items()}
    return run
