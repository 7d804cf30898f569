"""Tells a spike from a run's usual noise, and finds the parameter at which it began.

A fault in backward spreads to every layer before it, and a fault in a weight to every layer. So the
culprit is a weight that has changed, or else the last parameter whose gradient is affected.
"""

import numpy as np
from numpy.typing import NDArray

WINDOW, FEWEST = 32, 8
"""The most and the fewest earlier norms of a tensor that say what is usual for it."""
_QUANTILE = 0.75
_NEGLIGIBLE = 1e-4
"""Of the whole gradient's usual norm. What is smaller may be rounding noise, like a key bias's."""
_ALIKE = 3
"""A rise within this factor of the largest may be the same fault, spread."""
_WEIGHT_JUMP = 3


def find_spike(now: NDArray[np.float64], earlier: NDArray[np.float64], factor: float) -> int | None:
    """The culprit's index, if a gradient is not finite or is `factor` times its usual norm.

    `now` has a row of gradient norms and one of weight norms, in the order of the model. `earlier`
    has the same for each earlier step, with NaN for a tensor that had no gradient.
    """
    if (bad := np.flatnonzero(~np.isfinite(now[0]))).size:
        return int(bad[-1])
    if len(earlier) < FEWEST:
        return None
    grads = np.where(np.isfinite(earlier[:, 0]) & (earlier[:, 0] > 0), earlier[:, 0], np.nan)
    counts = np.isfinite(grads).sum(0)
    places = (_QUANTILE * counts).astype(int)
    usual = np.sort(grads, 0)[places, np.arange(len(counts))]  # NaN goes last.
    floor = _NEGLIGIBLE * np.nansum(usual**2) ** 0.5
    rises = np.where(counts >= FEWEST, now[0] / np.maximum(usual, floor), 0)
    if not (rises > factor).any():
        return None
    with np.errstate(all="ignore"):
        jumps = np.where(counts >= FEWEST, np.nan_to_num(now[1] / earlier[-1, 1]), 0)
    if jumps.max() > _WEIGHT_JUMP:
        return int(jumps.argmax())
    return int(np.flatnonzero(rises >= rises.max() / _ALIKE)[-1])
