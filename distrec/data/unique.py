"""Deduplication of IDs on the host."""

import numpy as np
from numba import njit

from distrec.data.bags import Indices

_FIBONACCI = np.uint64(0x9E3779B97F4A7C15)
_MOST_SLOTS_AN_ID = 4


@njit(cache=True, nogil=True)
def find_unique(ids: Indices) -> tuple[Indices, Indices]:
    """Return the unique IDs, in no particular order, and the index of each of `ids` among them."""
    span = 0
    for index in range(len(ids)):
        span = max(span, ids[index] + 1)
    return _by_marking(ids, span) if span <= _MOST_SLOTS_AN_ID * len(ids) else _by_hashing(ids)


@njit(cache=True, nogil=True)
def _by_marking(ids: Indices, span: int) -> tuple[Indices, Indices]:
    """For many ids from a small table. No loop has a branch."""
    slots, found, places = np.zeros(span, np.int32), np.empty(span + 1, np.int64), np.empty_like(ids)
    for index in range(len(ids)):
        slots[np.uint64(ids[index])] = 1
    count = 0
    for id in range(span):
        is_there, slots[id], found[count] = slots[id], count, id
        count += is_there
    for index in range(len(ids)):
        places[index] = slots[np.uint64(ids[index])]
    return found[:count], places


@njit(cache=True, nogil=True)
def _by_hashing(ids: Indices) -> tuple[Indices, Indices]:
    """The distinct ids, and each id's index among them; by hashing."""
    bits = 1
    while 1 << bits < _MOST_SLOTS_AN_ID * len(ids):
        bits += 1
    slots = np.full(1 << bits, -1, np.int32)  # open addressing; a slot holds an index into `found`
    found, places, count = np.empty_like(ids), np.empty_like(ids), 0
    for index, id in enumerate(ids):
        slot = np.int64((np.uint64(id) * _FIBONACCI) >> np.uint64(64 - bits))
        while slots[slot] >= 0 and found[slots[slot]] != id:
            slot = (slot + 1) & (len(slots) - 1)
        if slots[slot] < 0:
            slots[slot], found[count] = count, id
            count += 1
        places[index] = slots[slot]
    return found[:count], places
