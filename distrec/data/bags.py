"""Ragged arrays: a list of ids for each example."""

from dataclasses import dataclass
from typing import Self

import numpy as np
import pyarrow as pa
from numba import njit
from numpy.typing import NDArray

from distrec.data.schema import UNKNOWN

type Indices = NDArray[np.int64]


@dataclass(frozen=True, slots=True)
class Bags:
    """Example b stands for the sum of `weights[j] * table[ids[j]]` over j in `offsets[b]:offsets[b + 1]`."""

    ids: Indices
    offsets: Indices
    weights: NDArray[np.float32]

    @classmethod
    def of(
        cls,
        ids: NDArray[np.integer],
        offsets: NDArray[np.integer] | None = None,
        weights: NDArray[np.floating] | None = None,
    ) -> Self:
        """By default a bag holds one id, with weight 1."""
        return cls(
            ids.astype(np.int64),
            np.arange(len(ids) + 1) if offsets is None else offsets.astype(np.int64),
            np.ones(len(ids), np.float32) if weights is None else weights.astype(np.float32),
        )

    @classmethod
    def empty(cls, count: int) -> Self:
        return cls.of(np.empty(0, np.int64), np.zeros(count + 1, np.int64))

    @classmethod
    def of_lists(cls, lists: pa.LargeListArray) -> Self:
        offsets = lists.offsets.to_numpy()
        return cls.of(lists.flatten().to_numpy(), offsets - offsets[0])

    def __len__(self) -> int:
        return len(self.offsets) - 1

    @property
    def sizes(self) -> Indices:
        return np.diff(self.offsets)

    @property
    def owners(self) -> Indices:
        """For each id, the example that it belongs to."""
        return np.repeat(np.arange(len(self)), self.sizes)

    def slice(self, start: int, stop: int) -> Bags:
        first, last = self.offsets[start], self.offsets[stop]
        return Bags(self.ids[first:last], self.offsets[start : stop + 1] - first, self.weights[first:last])

    def take(self, examples: Indices) -> Bags:
        return Bags(*_take(self.ids, self.offsets, self.weights, examples))

    def followed_by(self, other: Bags) -> Bags:
        offsets = np.concatenate([self.offsets, self.offsets[-1] + other.offsets[1:]])
        return Bags(
            np.concatenate([self.ids, other.ids]), offsets, np.concatenate([self.weights, other.weights])
        )

    def extended(self, other: Bags) -> Bags:
        """Each bag, with the ids of the same bag of `other` after its own."""
        order = np.argsort(np.concatenate([self.owners, other.owners]), kind="stable")
        both = self.followed_by(other)
        return Bags(both.ids[order], self.offsets + other.offsets, both.weights[order])

    def where(self, is_kept: NDArray[np.bool_]) -> Bags:
        return Bags(self.ids[is_kept], offsets_of(is_kept)[self.offsets], self.weights[is_kept])

    def latest(self, count: int) -> Bags:
        return self.where(np.repeat(self.offsets[1:], self.sizes) - np.arange(len(self.ids)) <= count)

    def hold(self, owners: Indices, ids: Indices) -> NDArray[np.bool_]:
        """Whether each id is in the bag of its owner."""
        return spans_hold(self.ids, self.offsets[owners], self.offsets[owners + 1], ids)

    def or_unknown(self) -> Bags:
        """With the unknown row in each bag that is empty."""
        places = self.offsets[:-1][self.sizes == 0]
        ids, weights = np.insert(self.ids, places, UNKNOWN), np.insert(self.weights, places, 1)
        return Bags(ids, offsets_of(np.maximum(self.sizes, 1)), weights)

    def with_ids(self, ids: Indices) -> Bags:
        return Bags(ids, self.offsets, self.weights)

    def normalised(self, power: float) -> Bags:
        """Scale each bag by its size to the -`power`: 1 gives the mean."""
        sizes = self.sizes
        weights = np.repeat((np.maximum(sizes, 1) ** -power).astype(np.float32), sizes)
        weights *= self.weights
        return Bags(self.ids, self.offsets, weights)


type Inputs = dict[str, Bags]
"""By field name."""


def ranges(starts: Indices, sizes: Indices) -> Indices:
    """All of `range(start, start + size)`, one after another."""
    offsets = offsets_of(sizes)
    return np.arange(offsets[-1]) + np.repeat(starts - offsets[:-1], sizes)


def offsets_of(sizes: NDArray[np.integer | np.bool_]) -> Indices:
    return np.concatenate([[0], np.cumsum(sizes, dtype=np.int64)])


def first_of_each(owners: NDArray[np.integer]) -> Indices:
    """Where each run of one owner starts."""
    return np.flatnonzero(np.diff(owners, prepend=-1))


def as_lists(values: NDArray[np.integer], sizes: NDArray[np.integer]) -> pa.LargeListArray:
    return pa.LargeListArray.from_arrays(offsets_of(sizes), values)


def pack_pairs(firsts: NDArray[np.integer], seconds: NDArray[np.integer]) -> Indices:
    """One number for each pair of codes, which sorts by the first and then by the second."""
    return firsts.astype(np.int64) << 32 | seconds


def unpack_pairs(pairs: Indices) -> tuple[Indices, NDArray[np.int32]]:
    return pairs >> 32, (pairs & 0xFFFFFFFF).astype(np.int32)


@njit(cache=True, nogil=True)
def _take(
    ids: Indices, offsets: Indices, weights: NDArray[np.float32], examples: Indices
) -> tuple[Indices, Indices, NDArray[np.float32]]:
    bounds = np.zeros(len(examples) + 1, np.int64)
    for index, example in enumerate(examples):
        bounds[index + 1] = bounds[index] + offsets[example + 1] - offsets[example]
    taken_ids, taken_weights = np.empty(bounds[-1], np.int64), np.empty(bounds[-1], np.float32)
    for index, example in enumerate(examples):
        origin, target = np.uint64(offsets[example]), np.uint64(bounds[index])
        for place in range(np.uint64(bounds[index + 1] - bounds[index])):
            taken_ids[target + place] = ids[origin + place]
            taken_weights[target + place] = weights[origin + place]
    return taken_ids, bounds, taken_weights


@njit(cache=True, nogil=True)
def spans_hold(
    source: NDArray[np.integer], starts: Indices, stops: Indices, wanted: Indices
) -> NDArray[np.bool_]:
    found = np.zeros(len(wanted), np.bool_)
    for index in range(len(wanted)):
        for place in range(starts[index], stops[index]):
            found[index] |= source[place] == wanted[index]
    return found
