"""Copying the ends of stored lists, such as histories, into bags."""

from collections.abc import Iterable

import numpy as np
import pyarrow as pa
from numba import njit
from numpy.typing import NDArray

from distrec.data.bags import Bags, Indices

type Source = tuple[pa.LargeListArray, pa.LargeListArray | None, Indices]
"""Lists of ids, any lists of their weights, and the bags that are taken from them."""


def gathered(sources: Iterable[Source], stops: Indices, offsets: Indices, without: Indices | None) -> Bags:
    """Bag b has what comes just before `stops[b]` in its source's values, less the id `without[b]`."""
    ids, weights = np.empty(offsets[-1], np.int64), np.ones(offsets[-1], np.float32)
    for stored_ids, stored_weights, members in sources:
        copy_spans(stored_ids.values.to_numpy(), members, stops, offsets, ids)
        if stored_weights is not None:
            copy_spans(stored_weights.values.to_numpy(), members, stops, offsets, weights)
    count = len(ids) if without is None else _drop_in_place(ids, weights, offsets, without)
    return Bags(ids[:count], offsets, weights[:count])


@njit(cache=True, nogil=True)
def copy_spans(
    source: NDArray[np.number], members: Indices, stops: Indices, offsets: Indices, target: NDArray[np.number]
) -> None:
    for member in members:
        span = target[offsets[member] : offsets[member + 1]]
        origin = source[stops[member] - len(span) :]
        for place in range(len(span)):
            span[place] = origin[place]


@njit(cache=True, nogil=True)
def _drop_in_place(ids: Indices, weights: NDArray[np.float32], offsets: Indices, unwanted: Indices) -> int:
    """Remove `unwanted[b]` from bag b, moving the rest forward. Returns how many are left."""
    kept, start = np.uint64(0), np.uint64(0)
    for bag in range(len(unwanted)):
        stop, own = np.uint64(offsets[bag + 1]), unwanted[bag]
        for place in range(start, stop):
            id = ids[place]
            ids[kept], weights[kept] = id, weights[place]
            kept += np.uint64(id != own)
        start, offsets[bag + 1] = stop, kept
    return int(kept)
