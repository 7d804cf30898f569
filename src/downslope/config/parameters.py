"""Reads the many forms in which users hand over parameters."""

import re
import sys
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

from torch import Tensor, nn

from downslope.algorithms.base import Algorithm
from downslope.algorithms.muon import Muon
from downslope.algorithms.options import transform_names
from downslope.algorithms.registry import ALGORITHMS, BUILT_IN
from downslope.compat.names import TORCH_FLAGS, find_type
from downslope.config.blocks import OptimizerBlock, parse_block, spellings
from downslope.config.parsing import SECTIONS
from downslope.config.settings import Settings
from downslope.config.transforms import users_keys
from downslope.errors import ConfigError, Path, choices, nearest, warn_at
from downslope.schedules.base import Schedule
from downslope.schedules.options import (
    OPTION_SCHEDULES,
    OptionSchedules,
    check_names,
    parse_option_schedules,
)
from downslope.schedules.registry import parse_schedule
from downslope.schedules.scheduler import is_progress
from downslope.validation import Problems, brief, plain

Params = nn.Module | Iterable[Tensor] | Iterable[tuple[str, Tensor]] | Iterable[dict[str, Any]]
_WRAPPERS_KEYS = ("rho", "alpha", "max_lr")
"""Options of some algorithm that SAM, Lookahead, schedulers and their kin put into any group."""
_ALSO_USERS_KEYS = ("layer_decay", "gradients", "monitor")
"""Keys of a recipe that a program may also keep in its groups, for its own use."""
_WHOLE = "applies to the whole optimizer; move it from the group to the recipe or the constructor"


class UserGroup(NamedTuple):
    """A torch-style group, taken apart."""

    params: list[Tensor]
    names: list[str] | None
    module: nn.Module | None
    block: OptimizerBlock
    typed: bool
    """Whether it names its own type, which keeps the recipe's rules away from it."""
    schedule: Schedule | None
    option_schedules: OptionSchedules
    extras: dict[str, Any]
    """The user's own keys, such as a name for logs. They stay in the group."""
    listed: bool = False
    """Whether the user wrote it as a group, and listed its parameters."""


class _Ungrouped(dict[str, Any]):
    """The one group of parameters that were given without any."""


def as_groups(params: Params) -> list[Any]:
    """Any form of `params` as a list of torch-style groups."""
    if isinstance(params, nn.Module):
        params = params.named_parameters()
    omegaconf = sys.modules.get("omegaconf")
    if omegaconf and omegaconf.OmegaConf.is_config(params):  # Hydra wraps the lists in a call.
        params = omegaconf.OmegaConf.to_container(params, resolve=True)
    if isinstance(params, Tensor | set | Mapping | str) or not isinstance(params, Iterable):
        raise TypeError(
            f"params is a {type(params).__name__}; pass a module, or a list of tensors, "
            "of (name, tensor) pairs or of groups"
        )
    items: list[Any] = list(params)
    if not items:
        raise ConfigError.at("params", "got an empty parameter list; pass at least one")
    if not isinstance(items[0], Mapping):
        return [_Ungrouped(params=items)]
    return [dict(items[0]), *items[1:]]  # torch tells groups from tensors by the first one's type.


def read_group(group: Any, main: OptimizerBlock, path: Path) -> UserGroup:
    """Check a group, whose options override those of `main`."""
    if not isinstance(group, Mapping):
        raise TypeError(f"a parameter group must be a dict, not {type(group).__name__}")
    if "params" not in group:
        raise ConfigError.at((*path, "params"), "is missing; list the group's parameters there")
    params, names = _tensors(group["params"], (*path, "params"))
    if names is None and len(group.get("param_names", ())) == len(params) > 0:
        names = list(group["param_names"])

    module = group["params"] if isinstance(group["params"], nn.Module) else None
    algorithm = ALGORITHMS[find_type(group.get("type", main.type), (*path, "type"))[0]]
    known = {"type", *TORCH_FLAGS, *_option_keys(algorithm)}
    of_any = {key for it in ALGORITHMS.values() for key in _option_keys(it)} - {*_WRAPPERS_KEYS}
    if algorithm.fallback:  # Any algorithm may be the fallback, whose options these then are.
        known |= {"fallback", *of_any}
    model = algorithm.options
    own, transforms = model.offered(), list(transform_names(model))
    users = users_keys(group, model, path, main.given)
    problems, stated, extras = Problems(), {}, {}
    schedule, options = None, {}
    for key, value in group.items():
        if key == "schedule":
            with problems.gather():
                schedule = None if value is None else parse_schedule(value, (*path, key))
        elif key == OPTION_SCHEDULES:
            with problems.gather():
                options = parse_option_schedules(value, (*path, key))
        elif key in _ALSO_USERS_KEYS and key not in own:
            extras[key] = value
            if plain(value) != Settings.model_fields[key].default:
                warn_at((*path, key), f"has no effect: it {_WHOLE}")
        elif key in users:
            extras[key] = value
        elif key in SECTIONS and key not in own:
            problems.add((*path, key), _WHOLE)
        elif key in known:
            stated[key] = value
        elif key == "fallback" or _is_misspelled(key, [it for it in own if it not in transforms]):
            hint = choices(key, own)
            problems.add((*path, key), f"unknown option (given {brief(value)}). {hint}")
        elif key not in ("params", "param_names") and not is_progress(key):
            extras[key] = value
            if _is_misspelled(key, transforms):  # A program may keep such a key for its own use.
                message = f"is not an option, so it has no effect. {choices(key, transforms)}"
                warn_at((*path, key), message)
    with problems.gather():
        block = parse_block(stated, path, main)
    problems.check()
    if options:
        check_names(
            options, (*path, OPTION_SCHEDULES), [it.options for it in (block, block.fallback) if it]
        )
    if unused := [key for key in extras if key in of_any and key not in users]:
        message = f"{block.type} has no option {' or '.join(unused)}, so that has no effect on it"
        remedy = "Leave it out, or give the group a type that has it"
        warn_at(path, f"{message}. {remedy}")
    # An outside algorithm of matrices may well be a Muon, but our others are not.
    is_muon = isinstance(algorithm, Muon) or algorithm not in BUILT_IN.values()
    follows = algorithm.fallback and is_muon if extras.get("use_muon") else not algorithm.fallback
    if "use_muon" in extras and not follows:
        wanted = "muon" if extras["use_muon"] else "adamw"
        message = f"has no effect, so the group uses {block.type}; give it type: {wanted} instead"
        warn_at((*path, "use_muon"), message)
    typed, listed = "type" in group, module is None and not isinstance(group, _Ungrouped)
    return UserGroup(params, names, module, block, typed, schedule, options, extras, listed)


def _option_keys(algorithm: Algorithm[Any]) -> set[str]:
    return {*algorithm.options.model_fields, *spellings(algorithm)}


def _is_misspelled(key: object, options: list[str]) -> bool:
    """An option with a word added, such as `weight_decay_scale`, is a key in its own right."""
    guess = nearest(key, options, cutoff=0.8)
    # Keras calls the decay itself `weight_decay_rate`.
    longer = rf"[a-z]\w*_{guess}|{guess}_(?!rate$)[a-z]\w*"
    return guess is not None and not re.fullmatch(longer, str(key))


def _is_named(item: Any) -> bool:
    """OmegaConf turns a (name, tensor) pair into a list."""
    is_pair = isinstance(item, list) and len(item) == 2 and isinstance(item[0], str)
    return is_pair or isinstance(item, tuple)


def _tensors(given: Any, path: Path) -> tuple[list[Tensor], list[str] | None]:
    if isinstance(given, set):
        raise TypeError("parameters must be in a list, not a set, whose order differs between runs")
    if isinstance(given, nn.Module):
        given = given.named_parameters()
    items: list[Any] = [given] if isinstance(given, Tensor) else list(given)
    names = [item[0] for item in items if _is_named(item)]
    params = [item[1] if _is_named(item) else item for item in items]
    if 0 < len(names) < len(params):
        raise ConfigError.at(path, "only some parameters have names; name all of them, or none")
    for at, param in enumerate(params):
        if not isinstance(param, Tensor):
            raise TypeError(f"only tensors can be optimized, not {type(param).__name__}")
        if not (param.is_leaf or param.retains_grad):
            raise ConfigError.at((*path, at), "can't optimize a non-leaf Tensor; detach it first")
    return params, names or None
