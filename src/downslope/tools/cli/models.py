"""Builds the model that a command is given, without memory for its weights."""

import re
from pathlib import Path
from typing import Any

import click
import torch
from torch import nn

from downslope.tools.cli.user_files import find_in_file

_HINT = "MODEL"
_IN_FILE = re.compile(r"\.py(:[^:]*)?$")

trust_option = click.option(
    "--trust-remote-code",
    is_flag=True,
    help="Run the Python code that comes with a Hugging Face model.",
)


def load_model(given: str, *, trust_remote_code: bool = False) -> nn.Module:
    """The model of a Hugging Face name, folder or config file, or of FILE.py:NAME."""
    if _IN_FILE.search(given):
        return _from_file(given)
    if not Path(given).exists() and (given.endswith(".json") or given.startswith((".", "/"))):
        raise click.BadParameter(f"{given} does not exist", param_hint=_HINT)
    try:
        import transformers
    except ImportError:
        message = "Hugging Face models need transformers: pip install transformers"
        raise click.ClickException(message) from None
    try:
        return _from_config(transformers, given, trust_remote_code)
    except Exception as error:  # A config can fail in any part of its model's code.
        message = f"transformers cannot build {given}: {error}"
        if "trust_remote_code" in str(error):
            message = f"{given} needs its own code; if you trust that, add --trust-remote-code"
        raise click.BadParameter(message, param_hint=_HINT) from None


def _from_file(given: str) -> nn.Module:
    found = find_in_file(given, _HINT)
    file, _, name = given.rpartition(":")
    if callable(found) and not isinstance(found, nn.Module):
        try:
            with torch.device("meta"):
                found = found()
        except Exception as error:
            message = (
                f"{name}() failed on the meta device ({type(error).__name__}: {error}). If it "
                f"needs real weights, put `model = {name}()` in the file, and give {file}:model"
            )
            raise click.BadParameter(message, param_hint=_HINT) from None
    if not isinstance(found, nn.Module):
        message = f"{file} has no module called {name!r}, nor such a function that returns one"
        raise click.BadParameter(message, param_hint=_HINT)
    return found


def _from_config(transformers: Any, given: str, trust_remote_code: bool) -> nn.Module:
    trust = {"trust_remote_code": trust_remote_code}
    config = transformers.AutoConfig.from_pretrained(given, **trust)
    # A config can name kernels on the hub here, which transformers would fetch and run.
    plain = {"attn_implementation": "eager", "experts_implementation": "eager"}
    with torch.device("meta"):
        auto_class = _auto_class(transformers, config)
        model: nn.Module = auto_class.from_config(config, **trust, **plain)
    return model


def _auto_class(transformers: Any, config: Any) -> Any:
    """The one that gives the config's architecture, with its head; else a language model."""
    wanted = (config.architectures or [None])[0]
    for name, reference in getattr(config, "auto_map", {}).items():
        if name.startswith("AutoModel") and reference.rpartition(".")[2] == wanted:
            return getattr(transformers, name)
    names = (name for name in dir(transformers) if name.startswith("AutoModel"))
    for auto_class in (getattr(transformers, name) for name in names):
        kinds = auto_class._model_mapping.get(type(config), ())
        if any(it.__name__ == wanted for it in (kinds if isinstance(kinds, tuple) else [kinds])):
            return auto_class
    if wanted is not None:
        raise ValueError(f"no auto class gives {wanted}; build it in a file, and give FILE.py:NAME")
    is_language_model = type(config) in transformers.MODEL_FOR_CAUSAL_LM_MAPPING
    return transformers.AutoModelForCausalLM if is_language_model else transformers.AutoModel
