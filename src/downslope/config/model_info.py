"""What an optimizer knows of its model, without keeping the model alive."""

import weakref
from functools import reduce
from typing import Any, cast

from torch import Tensor, nn

from downslope.config.depth import layers_above
from downslope.config.roles import ParamInfo, inspect_model
from downslope.errors import ConfigError


class ModelInfo:
    """The names, roles and depths of the parameters. A copy of it knows nothing."""

    def __init__(self, model: nn.Module | None = None) -> None:
        self._model = None if model is None else weakref.ref(model)
        self._known: dict[int, tuple[weakref.ref[nn.Module], ParamInfo]] = {}
        """By `id`, so that a parameter which leaves the model and the optimizer is freed."""
        self.inspect(model)

    def __reduce__(self) -> tuple[Any, ...]:
        return ModelInfo, ()

    def inspect(self, module: nn.Module | None) -> None:
        """Learn of a module's parameters."""
        if module is None:
            return
        for param, info in inspect_model(module).items():
            path = info.names[0].split(".")[:-1]
            owner = reduce(lambda at, name: cast(nn.Module, at._modules[name]), path, module)
            self._known[id(param)] = weakref.ref(owner), info

    def refresh(self) -> None:
        """Give what is known of each parameter to any that has replaced it, as its shard does."""
        known, self._known = self._known, {}
        for reference, info in known.values():
            owner, name = reference(), info.names[0].rpartition(".")[2]
            if owner is not None and (param := owner._parameters.get(name)) is not None:
                self._known[id(param)] = reference, info

    def info(self, param: Tensor) -> ParamInfo | None:
        """What is known of a parameter, if its module still has it. Ids are used again."""
        reference, info = self._known.get(id(param), (lambda: None, None))
        owner, name = reference(), info.names[0].rpartition(".")[2] if info else ""
        return info if owner is not None and owner._parameters.get(name) is param else None

    def layers_above(self) -> dict[int, int]:
        """The layers between each parameter of the model, as it is now, and its output."""
        if (model := self._model() if self._model else None) is None:
            message = "needs the model; build the optimizer from the module, not its parameters"
            raise ConfigError.at("layer_decay", message)
        if not (found := layers_above(model)):
            raise ConfigError.at(
                "layer_decay",
                f"finds no order of layers in {type(model).__name__}. Keep them in a ModuleList "
                "or a Sequential, or give each a rule with an lr_scale",
            )
        return found
