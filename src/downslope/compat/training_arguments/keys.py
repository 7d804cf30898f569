"""The keys that bear on the optimizer, with each tool's names and defaults for them."""

from typing import Annotated, Any, ClassVar

from pydantic import Field

from downslope.algorithms.options import Beta, NonNegative, Positive, PositiveCount
from downslope.errors import Path
from downslope.schedules.base import Share
from downslope.validation import Block


class Arguments(Block):
    """transformers' TrainingArguments."""

    tool: ClassVar[str] = "transformers"
    renamed: ClassVar[dict[str, str]] = {}
    """The tool's key for a field, where that is another."""
    refused: ClassVar[dict[str, str]] = {}
    """Keys that ask for what we do not offer, with what that is."""
    unused: ClassVar[tuple[str, ...]] = ()
    """Keys that the tool too leaves unused, with any optimizer that we offer."""
    for_some: ClassVar[tuple[str, ...]] = (
        "adam_beta1",
        "adam_beta2",
        "adam_epsilon",
        "optim_target_modules",
    )
    """Keys that only some optimizers take."""

    optim: str = "adamw_torch_fused"
    optim_args: str | dict[str, Any] = ""
    optim_target_modules: str | tuple[str, ...] | None = None
    learning_rate: NonNegative = 5e-5
    weight_decay: NonNegative = 0.0
    adam_beta1: Beta = 0.9
    adam_beta2: Beta = 0.999
    adam_epsilon: NonNegative = 1e-8
    max_grad_norm: Annotated[float, Field(allow_inf_nan=True)] = 1.0
    lr_scheduler_type: str = "linear"
    lr_scheduler_kwargs: str | dict[str, Any] = ""
    warmup_steps: NonNegative = 0
    warmup_ratio: Share = 0.0
    num_train_epochs: NonNegative = 3.0
    max_steps: int = -1
    gradient_accumulation_steps: PositiveCount = 1

    @classmethod
    def at(cls, field: str) -> Path:
        """Where a field stands in the tool's file."""
        return (cls.renamed.get(field, field),)

    def changed(self, field: str) -> bool:
        """Whether a field has another value than its default."""
        return bool(getattr(self, field) != type(self).model_fields[field].default)


class WithLoraPlus(Arguments):
    """What axolotl and LLaMA-Factory both add."""

    lora_embeddings: ClassVar[str]
    """Finds the parameters that take `loraplus_lr_embedding`."""

    loraplus_lr_ratio: NonNegative | None = None
    loraplus_lr_embedding: NonNegative = 1e-6


class LlamaFactory(WithLoraPlus):
    """LLaMA-Factory's, which extend transformers'."""

    tool = "LLaMA-Factory"
    lora_embeddings = "lora_embedding_B"
    refused: ClassVar[dict[str, str]] = {
        "use_badam": "BAdam",
        "use_adam_mini": "Adam-mini",
        "use_muon": "a Muon of its own, near to ours under match_rms_adamw",
        "use_mca": "Megatron's optimizer",
        "use_distributed_optimizer": "Megatron's optimizer",
        "use_megatron_bridge": "Megatron's optimizer",
    }

    use_galore: bool = False
    galore_target: str = "all"
    galore_rank: int = 16
    galore_update_interval: int = 200
    galore_scale: float = 2.0
    galore_proj_type: str = "std"
    galore_layerwise: bool = False
    use_apollo: bool = False
    apollo_target: str = "all"
    apollo_rank: int = 16
    apollo_update_interval: int = 200
    apollo_scale: float = 32.0
    apollo_proj: str = "random"
    apollo_proj_type: str = "std"
    apollo_scale_type: str = "channel"
    apollo_scale_front: bool = False
    apollo_layerwise: bool = False


class RateGroup(Block):
    """One of axolotl's `lr_groups`."""

    name: str
    modules: Annotated[tuple[str, ...], Field(min_length=1)]
    lr: NonNegative


class Axolotl(WithLoraPlus):
    """axolotl's."""

    tool = "axolotl"
    lora_embeddings = "lora_embedding_[AB]"
    renamed: ClassVar[dict[str, str]] = {
        "optim": "optimizer",
        "lr_scheduler_type": "lr_scheduler",
        "num_train_epochs": "num_epochs",
    }
    refused: ClassVar[dict[str, str]] = {
        "relora": "ReLoRA's resets",
        "relora_steps": "ReLoRA's resets",
        "jagged_restart_steps": "a schedule with jagged restarts",
    }
    unused = (
        *("dion_lr", "dion_momentum", "lr_div_factor"),
        *("jagged_restart_warmup_steps", "jagged_restart_anneal_steps"),
    )
    for_some = (*Arguments.for_some, "adam_beta3", "adam_epsilon2")

    adam_beta3: Beta | None = None
    adam_epsilon2: NonNegative | None = None
    lr_scheduler_type: str = "cosine"
    num_train_epochs: NonNegative = 1.0
    batch_size: PositiveCount | None = None
    micro_batch_size: PositiveCount = 1
    cosine_min_lr_ratio: Share = 0.0
    cosine_constant_lr_ratio: Share = 0.0
    lr_quadratic_warmup: bool = False
    embedding_lr: NonNegative | None = None
    embedding_lr_scale: Positive | None = None
    lr_groups: tuple[dict[str, Any], ...] = ()
