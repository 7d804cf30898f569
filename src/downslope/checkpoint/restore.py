"""Checks a state dict against an optimizer, and builds what will replace its groups and state.

All is checked before anything changes. Yet old and new state must not both be held, so where a
parameter has state already, its new state is only checked at first, and made once the old has gone.
"""

from collections.abc import Callable, Mapping, Sequence
from copy import deepcopy
from functools import partial
from typing import Any, NamedTuple

from torch import Tensor

from downslope.algorithms.declared import resizes_slots
from downslope.algorithms.options import PLACES, WIDTHS, transform_option
from downslope.algorithms.registry import ALGORITHMS, type_names
from downslope.checkpoint.flat import FLAT, as_floats
from downslope.checkpoint.matching import other_state, parts_of, saved_ids, saved_names
from downslope.checkpoint.options import (
    STARTED_WITH,
    OptionSource,
    Stated,
    check_source,
    differences,
    keep_built,
    started_with,
    stated_for,
    warning_about,
)
from downslope.checkpoint.reading import opened
from downslope.checkpoint.save import PENDING, SAVED_BITS
from downslope.compat.checkpoints import adopt
from downslope.compat.names import TORCH_FLAGS
from downslope.config.groups import Group, GroupConfig, Place, State, label
from downslope.config.transforms import transforms_in
from downslope.distributed.sharding import local
from downslope.engine.base import Engine
from downslope.errors import CheckpointError, ConfigError, StepError
from downslope.schedules.scheduler import has_schedule, is_progress
from downslope.state.conform import TRAIN_WEIGHTS, StateError, Taking
from downslope.state.layout import HISTORY
from downslope.state.paging import PagingError
from downslope.validation import brief, is_number, plain

FORMAT_VERSION = 1
_NOTES = (PENDING, SAVED_BITS, STARTED_WITH)
_OURS_TO_KEEP = ("params", "param_names", *_NOTES, *TORCH_FLAGS, *WIDTHS, *PLACES)

Entry = dict[str, Any]


class Restored(NamedTuple):
    """New groups, and the state that `replace_state` puts in."""

    groups: list[Group]
    state: dict[Tensor, tuple[Entry | Callable[[], Entry], str]]
    """Each parameter's entry, or what makes it; and its algorithm."""
    other: dict[Any, Any]
    """What outside code keeps in the state, under keys that are no parameters."""
    left_out: list[str]
    """The parameters that start afresh, because the checkpoint has nothing that fits them."""
    stated: list[Stated]
    warnings: list[str]


def restore(
    groups: Sequence[Group],
    live: State,
    checkpoint: Any,
    engine: Engine,
    stated: Sequence[Stated],
    *,
    convert: bool,
    strict: bool,
    options: OptionSource | None,
) -> Restored:
    """What loading `checkpoint` gives, or a CheckpointError. Nothing is changed."""
    check_source(options)
    saved_groups, saved_state = parts_of(checkpoint)
    if len(saved_groups) != len(groups):
        raise CheckpointError(
            f"the optimizer has {len(groups)} parameter groups, but the checkpoint has "
            f"{len(saved_groups)}. Build the optimizer as it was built then"
        )
    other = deepcopy(other_state(saved_groups, saved_state))
    result, steps = Restored([], {}, other, [], stated_for(groups, stated), []), 0
    for at, (group, saved) in enumerate(zip(groups, saved_groups, strict=True)):
        ids = saved_ids(group, saved, f"group {at}", strict=strict)
        entries = [saved_state.get(key, {}) for key in ids]
        saved, entries = _in_our_terms(
            group, saved, entries, label(groups, at, 0) if ids else f"group {at}"
        )
        if not convert:
            _check_widths(group, saved, at)
        new, config = _restore_group(group, saved, at)
        config.on_host = engine.on_host
        if "param_names" not in group and (names := saved_names(saved, len(ids))):
            new["param_names"] = names
        result.groups.append(new)
        pending = saved.get(PENDING)
        pending = list(pending) if isinstance(pending, list | tuple) else []
        if not _has_averaged(config, saved):
            pending += [
                *config.added_slots,
                *config.scalars.keys() - config.algorithm.scalars.keys(),
            ]
        for position, (param, stored) in enumerate(zip(group["params"], entries, strict=True)):
            name = label(groups, at, position)
            if ids[position] is None:
                result.left_out.append(name)
            read = partial(_read, config, stored, saved, ids[position])
            entry, is_own = read(), id(param) not in engine.others
            if all(value is None for value in entry.values()):
                continue
            taking: Taking = "copy" if is_own and not live.get(param) else "check"
            if isinstance(ids[position], str) and _is_live(entry, live.get(param) or {}):
                taking = "keep"  # torch.distributed.checkpoint has filled our own tensors.
            take = partial(_restore_entry, engine, config, groups, (at, position), pending)
            try:
                entry = take(entry, taking)
            except CheckpointError:
                if strict:
                    raise
                result.left_out.append(name)
                continue
            if "ema" in config.stateful and not new["train_mode"]:
                _check_training_weights(entry, saved, name)
            steps = max(steps, int(entry.get("step", 0)))
            if is_own:
                later = partial(_copy, take, read)
                result.state[param] = later if taking == "check" else entry, config.algorithm.name
    for new, saved in zip(result.groups, saved_groups, strict=True):
        engine.scheduler.resume(new, saved, steps)
    if result.left_out:
        result.warnings.append(f"these parameters start afresh: {', '.join(result.left_out)}")
    _choose_options(groups, saved_groups, result, engine, options)
    return result


def _read(config: GroupConfig, stored: Any, saved: Mapping[str, Any], key: Any) -> Any:
    entry = opened(stored)
    return as_floats(config, entry, saved[FLAT], key) if FLAT in saved else entry


def _copy(take: Callable[[Any, Taking], Entry], read: Callable[[], Any]) -> Entry:
    return take(read(), "copy")


def _is_large(key: str, value: Any) -> bool:
    return isinstance(value, Tensor) and value.dim() > 0 and key != HISTORY


def _is_live(entry: Mapping[str, Any], live: Mapping[str, Any]) -> bool:
    """Whether a saved entry is made of the parameter's own tensors, but for small ones."""
    large = [key for key, value in entry.items() if _is_large(key, value)]
    return bool(large) and all(local(entry[key]) is local(live.get(key)) for key in large)


def replace_state(state: State, restored: Restored, engine: Engine) -> None:
    """Drop the old state and put in the new. If that fails midway, steps are refused."""
    engine.restart([])
    engine.partially_updated = True
    state.clear()
    for param, (new, algorithm) in restored.state.items():
        entry = state[param] = new() if callable(new) else new
        if isinstance(count := entry.get("step"), Tensor):
            engine.made_by[count] = algorithm
    state.update(restored.other)
    engine.partially_updated = False


def _choose_options(
    groups: Sequence[Group],
    saved_groups: Sequence[Mapping[str, Any]],
    result: Restored,
    engine: Engine,
    options: OptionSource | None,
) -> None:
    """The state was read by the checkpoint's options. Others act on it as an edit would."""
    found, stuck = [], []
    for at, (group, new, saved) in enumerate(zip(groups, result.groups, saved_groups, strict=True)):
        stated, started = result.stated[at], started_with(new, saved)
        if options == "recipe":
            theirs = GroupConfig(new, ("param_groups", at))
            keep_built(group, new, stated, started)
            engine.scheduler.refresh(new)
            _check_sizes(theirs, new, result.state, at)
        else:
            found.append(differences(group, new, stated, started, engine.scheduler))
            stuck += [new["lr"]] if has_schedule(saved) and not has_schedule(new) else []
        result.stated[at] = stated._replace(
            started=stated.built if options == "recipe" else started
        )
    if stuck:
        result.warnings.append(
            "the checkpoint was on a schedule and this optimizer has none, so the rate stays at "
            f'{brief(stuck[0])}. Give it the schedule, or load with options="recipe"'
        )
    if options is None and (message := warning_about(groups, found)):
        result.warnings.append(message)


def _check_sizes(theirs: GroupConfig, new: Group, state: Mapping[Tensor, Any], at: int) -> None:
    """Refuse an option of the recipe under which the saved slots would have another size."""
    if theirs.algorithm.wraps:
        return
    shapes = {tuple(param.shape) for param in new["params"] if param in state}
    ours = GroupConfig(new, ("param_groups", at)).options
    for name, value in (it for it in ours if it[1] != getattr(theirs.options, it[0])):
        changed = theirs.options.model_copy(update={name: value})
        if resizes_slots(theirs.algorithm, theirs.options, changed, shapes):
            raise CheckpointError(
                f"group {at} has {name}={value!r}, but the checkpoint's state has the size for "
                f"{getattr(theirs.options, name)!r}. Put that in the recipe, or start afresh"
            )


def _in_our_terms(
    group: Group, saved: Mapping[str, Any], entries: list[Any], name: str
) -> tuple[Mapping[str, Any], list[Any]]:
    """The saved group and its entries, if they are of the group's algorithm."""
    version = saved.get("format_version", FORMAT_VERSION)
    if not isinstance(version, int) or not 1 <= version <= FORMAT_VERSION:
        raise CheckpointError(
            f"the checkpoint has format {brief(version)}, and this downslope reads up to "
            f"{FORMAT_VERSION}. Upgrade downslope"
        )
    stated = str(saved.get("type"))
    theirs = [type_names().get(stated, stated)]
    if "format_version" not in saved:
        theirs, saved, entries = adopt(group["type"], saved, entries, group["params"])
    if group["type"] not in theirs:
        raise CheckpointError(
            f"{name} is updated by {group['type']}, but the checkpoint is from "
            f"{' or '.join(theirs)}. Build the optimizer with that algorithm, or start afresh"
        )
    return saved, entries


def _check_widths(group: Group, saved: Mapping[str, Any], at: int) -> None:
    for key in filter(group.__contains__, WIDTHS):
        also = plain(saved.get(SAVED_BITS)) if key == "state_bits" else plain(saved.get(key))
        if group[key] not in (plain(saved.get(key, group[key])), also):
            raise CheckpointError(
                f"group {at} has {key}={group[key]!r}, but the checkpoint has {brief(saved[key])}. "
                "Build the optimizer with that to resume exactly, or load with convert=True"
            )


def _check_training_weights(entry: Mapping[str, Any], saved: Mapping[str, Any], name: str) -> None:
    if saved.get("ema_step") and entry.get("step") and TRAIN_WEIGHTS not in entry:
        raise CheckpointError(
            f"the checkpoint is from evaluation mode, and the training weights of {name} did not "
            "come with it. torch.distributed.checkpoint loads only the keys that an optimizer "
            "has, so call optimizer.eval() before get_state_dict, and load again"
        )


def _has_averaged(config: GroupConfig, saved: Mapping[str, Any]) -> bool:
    """Whether the saved run had the group's average. If not, that starts with the resumed one."""
    keys = (key for name, it in config.stateful.items() if name in saved for key in it.group_state)
    return any(plain(saved.get(key)) for key in keys)


def _restore_group(group: Group, saved: Mapping[str, Any], at: int) -> tuple[Group, GroupConfig]:
    taken = {
        key: value
        for key, value in saved.items()
        if key not in _OURS_TO_KEEP and not is_progress(key)
    }
    new = group | deepcopy(taken) | {"type": group["type"], "format_version": FORMAT_VERSION}
    if FLAT not in saved:
        new.pop(FLAT, None)
    if "betas" in new and "momentum" not in saved:
        new.pop("momentum", None)  # A scheduler left it, and it would hide the saved beta.
    try:
        ours = transforms_in(group, ALGORITHMS[group["type"]].options)
        config = GroupConfig(new, ("param_groups", at), ours=ours)
    except ConfigError as error:
        raise CheckpointError(f"the checkpoint does not suit {group['type']}: {error}") from None
    for key, value in config.options:
        if key in config.stateful:
            new[key] = value.model_dump()
        elif isinstance(new.get(key), list | str) and key not in config.users_keys:
            new[key] = value
    if "ema" in config.stateful and "ema" in ours:  # Like `paged`, it is a matter of this machine.
        paged = transform_option(GroupConfig(group, ()).options, "ema").paged
        new |= {"ema": config.stateful["ema"].model_dump() | {"paged": paged}}
        config = GroupConfig(new, ("param_groups", at))
    if not _has_averaged(config, saved):
        saved = {**config.added_group_state, **saved}
    for key, start in config.initial_state.items():
        value = new[key] = plain(saved.get(key))
        kinds = (int, float) if type(start) is float else type(start)
        if not isinstance(value, kinds) or (
            isinstance(value, int | float) and not is_number(value)
        ):
            raise CheckpointError(
                f"the checkpoint's group {at} has {brief(value)} for {key!r}, which "
                f"{group['type']} needs as a {type(start).__name__}. Use another checkpoint"
            )
        if key == "k" and isinstance(value, int) and value < 0:  # The group's count of steps.
            message = f"the checkpoint's group {at} has taken {value} steps. Use another checkpoint"
            raise CheckpointError(message)
    return new, config


def _restore_entry(
    engine: Engine,
    config: GroupConfig,
    groups: Sequence[Group],
    place: Place,
    pending: list[Any],
    entry: Any,
    taking: Taking,
) -> Entry:
    pending = [key for key in pending if isinstance(key, str)]
    if taking == "keep":  # Only the large tensors are known to be our own.
        entry = {key: x if _is_large(key, x) else deepcopy(x) for key, x in entry.items()}
    try:
        return engine.entries.import_entry(config, groups, place, entry, pending, taking)
    except PagingError:
        raise
    except (StateError, StepError) as error:
        raise CheckpointError(
            f"the checkpoint's state does not fit {label(groups, *place)}: {error}. "
            "Check that it is from this model, or pass strict=False to leave it out"
        ) from None
