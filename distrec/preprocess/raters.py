"""For each item, a sample of the users who rated it: the histories, turned around."""

from collections.abc import Iterator
from itertools import chain

import numpy as np
import pyarrow as pa
from numba import njit
from numpy.typing import NDArray

from distrec.data import layout
from distrec.data.bags import Indices, offsets_of
from distrec.data.features import FeatureStore, table_rows
from distrec.data.schema import MOST_RATERS, UNKNOWN, Part
from distrec.randomness import uniforms
from distrec.storage import write_arrow

_AT_A_TIME = 1 << 12

_Rows = tuple[Indices, Indices, NDArray[np.float32]]
"""Users and items, as table rows, and labels."""


def write_raters(features: FeatureStore, earlier: FeatureStore | None) -> None:
    """The users take their turns in one random order, so popular items share much of their samples.

    In a warm start, an item keeps the sample that the weights are used to.
    """
    counts = np.zeros(features.schema.fields["item"].rows, np.int64)
    for _, items, _ in _earlier_samples(features, earlier):
        np.add.at(counts, items, 1)
    is_open = (counts == 0) & (np.arange(len(counts)) != UNKNOWN)
    for _, items, _ in _training_rows(features, is_open):
        np.add.at(counts, items, 1)

    offsets = offsets_of(np.minimum(counts, MOST_RATERS))
    free, users, labels = (
        offsets[1:].copy(),
        np.empty(offsets[-1], np.int32),
        np.empty(offsets[-1], np.float32),
    )
    for rows in chain(_earlier_samples(features, earlier), _training_rows(features, is_open)):
        _prepend(rows, offsets, free, users, labels)
    lists = [pa.LargeListArray.from_arrays(offsets, values) for values in (users, labels)]
    write_arrow(features.folder / layout.RATERS, pa.table(lists, ["users", "labels"]))


def _training_rows(features: FeatureStore, is_open: NDArray[np.bool_]) -> Iterator[_Rows]:
    users = np.arange(1, features.schema.fields["user"].rows)
    users = users[np.argsort(uniforms(0, users))]
    for start in range(0, len(users), _AT_A_TIME):
        some = users[start : start + _AT_A_TIME]
        histories = features.histories(some, Part.TRAIN, with_labels=True)
        items = table_rows(features.schema.fields["item"], histories.ids)
        kept = histories.with_ids(items).where(is_open[items])
        yield some[kept.owners], kept.ids, kept.weights


def _earlier_samples(features: FeatureStore, earlier: FeatureStore | None) -> Iterator[_Rows]:
    """By the new codes, and in the order in which they were added."""
    if not earlier:
        return
    new_users, new_items = (
        np.append(UNKNOWN, features.vocabulary(side).encode(earlier.vocabulary(side).values))
        for side in ("user", "item")
    )
    old_items = np.arange(1, earlier.schema.fields["item"].rows)
    for start in range(0, len(old_items), _AT_A_TIME):
        raters = earlier.raters(some := old_items[start : start + _AT_A_TIME], with_labels=True)
        yield new_users[raters.ids[::-1]], new_items[some][raters.owners[::-1]], raters.weights[::-1]


@njit(cache=True, nogil=True)
def _prepend(
    rows: _Rows, offsets: Indices, free: Indices, users: NDArray[np.int32], labels: NDArray[np.float32]
) -> None:
    """Lists fill from their ends, where a shorter sample is taken. `free` is where each has got to."""
    for user, item, label in zip(*rows):  # noqa: B905
        if free[item] > offsets[item]:
            free[item] -= 1
            users[free[item]], labels[free[item]] = user, label
