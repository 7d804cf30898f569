"""The optimizer that users hold: torch's interface, over the engine."""

from collections.abc import Callable
from typing import Any, TypeVar, overload

import torch
from torch import Tensor
from torch._compile import _disable_dynamo

from downslope.checkpoint.restore import FORMAT_VERSION, restore
from downslope.config.parameters import Params, as_groups, read_group
from downslope.config.recipe import Recipe, RecipeSource
from downslope.engine.engine import Engine, StepInfo
from downslope.engine.interrupts import Uninterrupted
from downslope.errors import ConfigError
from downslope.kernels.backends import check_backend

Loss = TypeVar("Loss")


class Optimizer(torch.optim.Optimizer):
    """A `torch.optim.Optimizer` that follows a recipe. See `build`, and the named classes."""

    def __init__(self, params: Params, recipe: RecipeSource) -> None:
        self.recipe = Recipe.load(recipe)
        self._engine = Engine(self.recipe)
        super().__init__(as_groups(params), self.recipe.optimizer.values())

    @property
    def last_step(self) -> StepInfo:
        """The last step's `grad_norm`, and whether it was `clipped` or `skipped`."""
        return self._engine.last_step

    @overload
    def step(self, closure: None = None) -> None: ...

    @overload
    def step(self, closure: Callable[[], Loss]) -> Loss: ...

    def step(self, closure: Callable[[], Loss] | None = None) -> Loss | None:
        """Clip and update. A `closure` is called first, and its result is returned."""
        loss = None
        if closure is not None:
            with torch.enable_grad():
                loss = closure()
        self._step()
        return loss

    @_disable_dynamo
    def _step(self) -> None:
        with torch.no_grad():
            self._engine.step(self.param_groups, self.state)

    @_disable_dynamo
    def add_param_group(self, param_group: dict[str, Any]) -> None:
        """Add parameters, with any options of their own."""
        path = ("param_groups", len(self.param_groups))
        given = read_group(param_group, self.recipe.optimizer, path)
        taken = {id(param) for group in self.param_groups for param in group["params"]}
        for at, param in enumerate(given.params):
            check_backend(self.recipe.settings.backend, param.device)
            if id(param) in taken:
                message = "some parameters appear in more than one parameter group; list each once"
                raise ConfigError.at((*path, "params", at), message)
        block = given.block
        group = {"params": given.params, **block.values(), **given.extras}
        group |= block.algorithm.running(block.options)
        group |= {"type": block.type, "format_version": FORMAT_VERSION}
        if given.names is not None:
            group["param_names"] = given.names
        self.param_groups.append(group)

    def state_dict(self) -> dict[str, Any]:
        """The state and the groups, in torch's form. The tensors are the live ones."""
        self._engine.require_whole()
        # An option that was switched on since a parameter's last step may call for more state.
        self._engine.complete(self.param_groups, self.state)
        return super().state_dict()

    @_disable_dynamo
    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Take a copy of a checkpoint of ours, or of torch's for the same algorithm.

        One that does not fit raises CheckpointError, and changes nothing.
        """
        state_dict = dict(state_dict) if isinstance(state_dict, dict) else state_dict
        for before in self._optimizer_load_state_dict_pre_hooks.values():
            changed = before(self, state_dict)
            state_dict = state_dict if changed is None else changed
        with torch.no_grad():
            restored = restore(self.param_groups, state_dict)
            with Uninterrupted():
                for group, new in zip(self.param_groups, restored.groups, strict=True):
                    if isinstance(rate := group.get("lr"), Tensor):
                        new["lr"] = rate.fill_(float(new["lr"]))
                    group.update(new)
                self.state.clear()
                self.state.update(restored.state)
                self._engine.restart(restored.owners)
        for after in self._optimizer_load_state_dict_post_hooks.values():
            after(self)

    def reset_state(self) -> None:
        """Forget all that was learned, and keep the weights and the options."""
        for group, setup in zip(
            self.param_groups, self._engine.setups(self.param_groups), strict=True
        ):
            group.update(setup.running)
        self.state.clear()
        self._engine.restart({})

    def __getstate__(self) -> dict[str, Any]:
        self._engine.require_whole()
        return super().__getstate__() | {"recipe": self.recipe, "_engine": self._engine}


def build(params: Params, recipe: RecipeSource) -> Optimizer:
    """The optimizer that a recipe describes.

    `params` is a module, parameters, named parameters or torch-style groups. `recipe` is a type
    name, a mapping, the path of a file, or a `Recipe`.
    """
    return Optimizer(params, recipe)
