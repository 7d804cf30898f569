"""What an algorithm of hidden matrices, such as Muon, leaves to its fallback, and on what terms."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from torch import Tensor
from torch.nn.parameter import is_lazy

from downslope.config.blocks import OptimizerBlock, parse_block
from downslope.config.roles import ParamInfo
from downslope.errors import ConfigError, Path, Problem
from downslope.validation import plain

_SMALLEST_VOCABULARY = 5000


def why_fallback(info: ParamInfo, ndim: int, role_was_asked_for: bool) -> str | None:
    """Why a parameter is not a hidden matrix, or None if it is one."""
    if ndim < 2:
        return "it is not a matrix"
    if role_was_asked_for or not info.roles:
        return None
    if info.tied:
        return "it is tied"
    return None if "hidden" in info.roles else f"its role is {info.roles[0]}"


def overridden(
    block: OptimizerBlock, stated: Mapping[str, Any], path: Path, *, all_fall_back: bool
) -> OptimizerBlock:
    """The block with the options of a rule or a group on top.

    If all its parameters fall back, so do its options. Otherwise the fallback takes only a rate
    or a decay of zero, which means the same to every algorithm.
    """
    own = stated.get("fallback", {})
    if block.fallback is None or own is None or stated.get("type", block.type) != block.type:
        return parse_block(stated, path, block)
    options = {key: value for key, value in stated.items() if key != "fallback"}
    if all_fall_back and "type" not in stated:
        try:
            passed = parse_block(options, path, block.fallback).stated
        except ConfigError as error:
            note = f"All its parameters go to {block.type}'s fallback, {block.fallback.type}"
            problems = (Problem(it.path, f"{it.message}. {note}") for it in error.problems)
            raise ConfigError(problems) from None
        passed |= {key: value for key, value in options.items() if isinstance(value, Tensor)}
        return parse_block({"fallback": passed | own}, path, block)
    shared = block.fallback.options.offered()
    zeros = {k: 0 for k in ("lr", "weight_decay") if k in shared and plain(stated.get(k)) == 0}
    return parse_block(options | {"fallback": zeros | own}, path, block)


def rate_warning(block: OptimizerBlock, *, rate_is_later: bool) -> str | None:
    """Whether the fallback is faster by default, or by a rate from before the block's own."""
    assert block.fallback is not None
    ours, theirs = (plain(it.values()["lr"]) for it in (block, block.fallback))
    if theirs is None or theirs <= ours or ("lr" in block.fallback.stated and not rate_is_later):
        return None
    return (
        f"{block.type} has lr={ours:g}, but its fallback, {block.fallback.type}, updates all but "
        f"the hidden matrices at lr={theirs:g}. State that rate too, as fallback: {{lr: ...}}"
    )


def idle_warning(block: OptimizerBlock, fallback: Mapping[str, Any]) -> str:
    """For an algorithm that was asked for by name, and has nothing to update."""
    option = block.algorithm.selected_by
    matrices = f"matrices, in a group with a {option}" if option else "matrices"
    return (
        f"{block.type} has no hidden matrix to train here, so its fallback, {fallback['type']}, "
        f"updates these parameters, at lr={plain(fallback['lr'])}. Pass it {matrices}, "
        f"or ask for {fallback['type']} itself"
    )


def likely_vocabularies(params: Sequence[Tensor]) -> Iterator[Tensor]:
    """Tall matrices whose height is no other's width. Only a table and a head have it, at most."""
    matrices = [param for param in params if not is_lazy(param) and param.dim() == 2]
    heights, widths = [it.shape[0] for it in matrices], {it.shape[1] for it in matrices}
    for param, height in zip(matrices, heights, strict=True):
        is_tall = height >= max(_SMALLEST_VOCABULARY, 3 * param.shape[1])
        if is_tall and height not in widths and heights.count(height) <= 2:
            yield param
