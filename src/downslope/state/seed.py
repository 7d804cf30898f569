"""A parameter's rounding seed, which depends on the weights that its first step finds.

With a fixed seed, every new optimizer would replay the same noise: in a loop that restarts often,
the same few weights would round away each time, and the rest would never move.
"""

import zlib
from collections.abc import Sequence
from functools import lru_cache

import torch
from torch import Tensor

from downslope.state.codecs.base import Shape

_PIECE = 2**19
"""Weights hashed at a time, which bounds the temporaries."""
_MOST_CACHED = 2**12


def rounding_seed(position: int, shape: Shape, checksum: int | None = None) -> int:
    """The seed for the parameter at this position of its group. Replicas get the same one."""
    parts = (position, shape) if checksum is None else (position, shape, checksum % 2**32)
    return zlib.crc32(repr(parts).encode())


def checksum(weights: Tensor, starts: Sequence[int] | None = None) -> int:
    """A hash of 16-bit weights and their indices. On a device, this waits for it.

    A shard gives the index at which it `starts` in each dimension. The checksums of all shards
    then add up to that of the whole, modulo 2**32.
    """
    bits = weights.detach().resolve_neg().view(torch.int16)
    return int(_checksum(bits, starts or [0] * bits.dim()))


def checksum_bytes(count: int) -> int:
    """About what the temporaries of `checksum` take, for so many weights."""
    while count > _PIECE:
        count = -(-count // 2)
    return 4 * count


def _checksum(bits: Tensor, starts: Sequence[int]) -> Tensor:
    if bits.numel() > _PIECE:
        dim = next(dim for dim, size in enumerate(bits.shape) if size > 1)
        head, tail = bits.chunk(2, dim)
        later = [start + head.shape[dim] * (at == dim) for at, start in enumerate(starts)]
        return _checksum(head, starts) + _checksum(tail, later)
    for dim, start in reversed(list(enumerate(starts))):
        make = _cached_factors if bits.shape[dim] <= _MOST_CACHED else _odd_factors
        factors = make(dim, start, bits.shape[dim], bits.device)
        bits = bits.int().mul_(factors).sum(-1, dtype=torch.int32)
    return bits


def _odd_factors(dim: int, start: int, count: int, device: torch.device) -> Tensor:
    x = torch.arange(count, dtype=torch.int32, device=device)
    x = x.add_((start + (dim + 1) * 0x3C6EF372) % 2**32 - 2**31).mul_(0x7FEB352D)
    return x.bitwise_xor_(x >> 15).mul_(0x2C1B3C6D).bitwise_or_(1)


_cached_factors = lru_cache(64)(_odd_factors)
