"""Drawing items that a user does not have."""

import numpy as np
from numba import njit

from distrec.data.bags import Indices
from distrec.data.schema import UNKNOWN
from distrec.randomness import draw, permute


@njit(cache=True, nogil=True)
def draw_shared(key: int, items: int, count: int) -> Indices:
    """UNKNOWN, and then `count` distinct codes from 1..`items`, sorted; or all of them, if they are fewer."""
    shared = np.arange(min(count, items) + 1)
    if count < items:
        for position in range(count):
            shared[1 + position] = 1 + permute(key, position, items)
        shared.sort()
    return shared


@njit(cache=True, nogil=True)
def draw_candidates(
    key: int, users: Indices, offsets: Indices, excluded: Indices, items: int, count: int
) -> Indices:
    """For each user, `count` distinct codes from 1..`items` less their bag of `excluded`.

    Where fewer are left, UNKNOWN fills the row.
    """
    candidates = np.full((len(users), count), UNKNOWN, np.int64)
    excluded_for = np.full(items + 1, -1, np.int64)
    for index in range(len(users)):
        for item in excluded[offsets[index] : offsets[index + 1]]:
            if item <= items:
                excluded_for[item] = index
        user_key, found = draw(key, users[index]), 0
        for position in range(items):
            item = 1 + permute(user_key, position, items)
            if excluded_for[item] != index:
                candidates[index, found] = item
                found += 1
                if found == count:
                    break
    return candidates
