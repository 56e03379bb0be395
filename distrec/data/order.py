"""The order of an epoch: which rows of a lane go to which step.

Each step takes an even share of every lane, and the shares follow one another through a shuffle of the
lane. A large lane is shuffled in two stages: its blocks of adjacent rows, and then the rows within each
window of blocks. So only one window of each lane is being read at a time, and the rest may stay on disk.
"""

import numpy as np
from numba import njit

from distrec.data.bags import Indices
from distrec.randomness import draw, permute

BLOCK_ROWS = 4096
_WINDOW_BYTES = 1 << 29  # over all lanes. It must not follow the machine, or the order would
_FEWEST_BLOCKS = 4


def window_rows(lanes: int, columns: int) -> int:
    """Of one lane, in whole blocks."""
    return BLOCK_ROWS * max(_FEWEST_BLOCKS, _WINDOW_BYTES // (lanes * 8 * columns * BLOCK_ROWS))


@njit(cache=True, nogil=True)
def share_bounds(start: int, size: int, steps: int, first: int, stop: int) -> Indices:
    """Where, in a lane's shuffle, the share of each step from `first` to `stop` begins.

    The rows of all lanes are counted off to the steps in turn, so that the steps' sizes differ by at most
    one. The lane's `size` rows come after `start` others.
    """
    bounds = np.empty(stop - first + 1, np.int64)
    (rounds_before, left_before), (rounds, left) = divmod(start, steps), divmod(start + size, steps)
    for step in range(first, stop + 1):
        bounds[step - first] = (rounds - rounds_before) * step + min(left, step) - min(left_before, step)
    return bounds


@njit(cache=True, nogil=True)
def shuffled_rows(key: int, size: int, window: int, first: int, stop: int) -> Indices:
    """The rows at the positions `first:stop` of a lane's shuffle."""
    rows, whole_blocks = np.empty(stop - first, np.int64), size // BLOCK_ROWS
    for position in range(first, stop):
        offset = position % window
        start = position - offset
        row = start + permute(draw(key, start), offset, min(window, size - start))
        if size > window and row // BLOCK_ROWS < whole_blocks:
            row = permute(key, row // BLOCK_ROWS, whole_blocks) * BLOCK_ROWS + row % BLOCK_ROWS
        rows[position - first] = row
    return rows
