"""Reads transformers' training arguments, also as axolotl and LLaMA-Factory write them."""

import re
from collections.abc import Mapping, Sized
from enum import Enum
from typing import Any

from downslope.compat.builder import RecipeBuilder
from downslope.compat.evidence import bears_on_the_optimizer, rates
from downslope.compat.training_arguments import groups, low_rank, optimizer, scheduler
from downslope.compat.training_arguments.keys import Arguments, Axolotl, LlamaFactory
from downslope.errors import Path, nearest
from downslope.schedules.training_arguments import Axolotl as AxolotlSchedule
from downslope.validation import is_null

KEYS = (*Arguments.model_fields, *Arguments.unused)
"""The training arguments that bear on the optimizer."""
_LENGTH = "(num_|max_|n_)?(train_|training_)?(epochs|steps)"
_MARKERS: dict[type[Arguments], str] = {
    LlamaFactory: "finetuning_type cutoff_len lora_target infer_backend export_dir",
    Axolotl: """base_model sequence_len sample_packing cosine_min_lr_ratio lr_quadratic_warmup
        cosine_constant_lr_ratio embedding_lr embedding_lr_scale lr_groups""",
    Arguments: """lr_scheduler_type num_train_epochs per_device_train_batch_size optim
        optim_args lr_scheduler_kwargs warmup_ratio adam_beta1 adam_beta2 adam_epsilon""",
}


def marker(data: Mapping[str, Any]) -> tuple[type[Arguments], Path] | None:
    """The tool whose arguments these are, and a key which shows that."""
    if any(isinstance(data.get(key), Mapping) for key in ("optimizer", "optim", "lr_scheduler")):
        return None
    for tool, keys in _MARKERS.items():
        found = [key for key in keys.split() if key in data]
        if tool is Axolotl and data.get("lr_scheduler") in (
            *AxolotlSchedule.uses,
            scheduler.PLATEAU,
        ):
            found.append("lr_scheduler")
        if found and tool is Arguments and not {"optim", "lr_scheduler_type"} & set(data):
            own = [key for key in Axolotl.renamed.values() if key in data]
            if own and "learning_rate" in data:
                return Axolotl, (own[0],)
        if found:
            return tool, (found[0],)
    return None


def _other_keys(data: Mapping[str, Any], tool: type[Arguments], builder: RecipeBuilder) -> None:
    """Report each key that may bear on the optimizer, and that we do not read."""
    known = [str(tool.at(field)[0]) for field in tool.model_fields]
    synonyms = tool.renamed or {theirs: ours for ours, theirs in Axolotl.renamed.items()}
    for key, value in data.items():
        is_off = value is False or (isinstance(value, Sized) and not len(value))
        if key in known or is_off or key == "profiler_warmup_steps":
            continue
        guess = synonyms.get(key) or nearest(key, known, 0.87)
        if key in tool.refused:
            message = f"asks {tool.tool} for {tool.refused[key]}, which we do not offer"
            builder.problems.add((key,), f"{message}; leave it out, or write a native recipe")
        elif key == "downslope_recipe":
            builder.problems.add((key,), "overrides the other keys; load that recipe instead")
        elif key in tool.unused:
            builder.warn((key,), f"is not used: {tool.tool} has no use for it with this optimizer")
        elif key == "deepspeed":
            sets_one = isinstance(value, Mapping) and {"optimizer", "scheduler"} & set(value)
            report = builder.warn if sets_one else builder.note
            report((key,), "is not read. An optimizer or scheduler in it is not used")
        elif guess or bears_on_the_optimizer(key) or re.fullmatch(_LENGTH, str(key)):
            guess = guess or nearest(key, known, 0.7)
            remedy = f"Did you mean {guess!r}?" if guess else "Leave it out, or use a native recipe"
            message = f"is not among the keys of {tool.tool} that we read. {remedy}"
            builder.problems.add((str(key),), message)
        elif inner := next(rates(value), None):
            builder.problems.add((str(key), *inner), "is a rate that we do not read; leave it out")


def _lengths(args: Arguments, builder: RecipeBuilder) -> None:
    if args.max_steps > 0:
        builder.put("total_steps", args.max_steps, ("max_steps",))
    elif args.num_train_epochs:
        builder.put("epochs", args.num_train_epochs, args.at("num_train_epochs"))
    k, key = args.gradient_accumulation_steps, "gradient_accumulation_steps"
    if isinstance(args, Axolotl) and args.batch_size and key not in args.model_fields_set:
        k, key = args.batch_size // args.micro_batch_size, "batch_size"
    elif isinstance(args, Axolotl) and args.batch_size:
        builder.warn(("batch_size",), f"is not used: {key} wins")
    if k != 1:
        builder.put("accumulation_steps", k, (key,))


def read(data: Mapping[str, Any], tool: type[Arguments], builder: RecipeBuilder) -> None:
    """Convert a tool's arguments. Those for the model, the data and the loop are passed over."""
    data = {k: v.value if isinstance(v, Enum) else v for k, v in data.items() if not is_null(v)}
    _other_keys(data, tool, builder)
    keys = {field: str(tool.at(field)[0]) for field in tool.model_fields}
    given = {field: data[key] for field, key in keys.items() if key in data}
    if "learning_rate" not in given:
        if tool is Axolotl or (tool is LlamaFactory and not data.get("do_train")):
            message = f"is missing, so {tool.tool} would not train from this file; give the rate"
            builder.problems.add(("learning_rate",), message)
        builder.note(("learning_rate",), "is not given, so it is Trainer's 5e-5")
    args = builder.read_scattered(tool, given, tool.at)
    if given and not args.model_fields_set:  # The defaults would only mislead the other checks.
        return
    if rest := low_rank.read(args, builder):
        args, algorithm = rest, builder.recipe["optimizer"]["type"]
    else:
        algorithm, implied = optimizer.read(args, builder)
        groups.read(args, implied, builder)
    scheduler.read(args, algorithm, builder)
    if args.max_grad_norm > 0 and args.max_grad_norm != float("inf"):
        builder.put("clip", {"global_norm": args.max_grad_norm}, ("max_grad_norm",))
    _lengths(args, builder)
