"""Checks a state dict against an optimizer, and builds what will replace its groups and state.

All is checked before anything changes. Yet old and new state must not both be held, so where a
parameter has state already, its new state is only checked at first, and made once the old has gone.
"""

from collections.abc import Callable, Mapping, Sequence
from copy import deepcopy
from functools import partial
from typing import Any, NamedTuple

from torch import Tensor

from downslope.checkpoint.flat import FLAT, as_floats
from downslope.checkpoint.groups import (
    check_sizes,
    check_widths,
    has_averaged,
    restore_group,
    translate_group,
)
from downslope.checkpoint.matching import other_state, parts_of, saved_ids, saved_names
from downslope.checkpoint.options import (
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
from downslope.checkpoint.save import PENDING
from downslope.config.groups import Group, GroupConfig, Place, State, label
from downslope.distributed.sharding import local
from downslope.engine.base import Engine
from downslope.errors import CheckpointError, StepError
from downslope.schedules.scheduler import has_schedule
from downslope.state.conform import TRAIN_WEIGHTS, StateError, Taking
from downslope.state.layout import HISTORY
from downslope.state.paging import PagingError
from downslope.validation import brief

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
            f"{len(saved_groups)}. Build the optimizer with the same groups as when it was saved"
        )
    other = deepcopy(other_state(saved_groups, saved_state))
    result, steps = Restored([], {}, other, [], stated_for(groups, stated), []), 0
    for at, (group, saved) in enumerate(zip(groups, saved_groups, strict=True)):
        ids = saved_ids(group, saved, f"group {at}", strict=strict)
        entries = [saved_state.get(key, {}) for key in ids]
        saved, entries = translate_group(
            group, saved, entries, label(groups, at, 0) if ids else f"group {at}"
        )
        if not convert:
            check_widths(group, saved, at)
        new, config = restore_group(group, saved, at)
        config.on_host = engine.on_host
        if "param_names" not in group and (names := saved_names(saved, len(ids))):
            new["param_names"] = names
        result.groups.append(new)
        pending = saved.get(PENDING)
        pending = list(pending) if isinstance(pending, list | tuple) else []
        if not has_averaged(config, saved):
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
    """Apply `options`. The recipe's act on the loaded state as an edit of the groups would."""
    found, stuck = [], []
    for at, (group, new, saved) in enumerate(zip(groups, result.groups, saved_groups, strict=True)):
        stated, started = result.stated[at], started_with(new, saved)
        if options == "recipe":
            theirs = GroupConfig(new, ("param_groups", at))
            keep_built(group, new, stated, started)
            engine.scheduler.refresh(new)
            check_sizes(theirs, new, result.state, at)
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


def _check_training_weights(entry: Mapping[str, Any], saved: Mapping[str, Any], name: str) -> None:
    if saved.get("ema_step") and entry.get("step") and TRAIN_WEIGHTS not in entry:
        raise CheckpointError(
            f"the checkpoint is from evaluation mode, and the training weights of {name} did not "
            "come with it. torch.distributed.checkpoint loads only the keys that an optimizer "
            "has, so call optimizer.eval() before get_state_dict, and load again"
        )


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
