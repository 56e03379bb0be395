"""Negative sampling and ID dropout."""

import numpy as np
import torch
from numba import njit
from torch import Tensor

from distrec.kernels.cpu.elements import Array, as_array
from distrec.kernels.interface import Ranges
from distrec.randomness import uniform


def draw_negatives(
    key: int, row_numbers: Tensor, positives: Ranges, item_count: int, negative_count: int
) -> Tensor:
    arrays = map(as_array, (row_numbers, positives.ids, positives.starts, positives.lengths))
    return torch.from_numpy(_draw_negatives(key, *arrays, item_count, negative_count))


def apply_id_dropout(key: int, counters: Tensor, ids: Tensor, probability: float) -> Tensor:
    return torch.from_numpy(_apply_id_dropout(key, as_array(counters), as_array(ids), probability))


@njit(cache=True, nogil=True)
def _draw_negatives(
    key: int,
    row_numbers: Array,
    positives: Array,
    starts: Array,
    lengths: Array,
    item_count: int,
    negative_count: int,
) -> Array:
    """Draw a rank among the user's other items, and find its item by binary search. Nothing is rejected."""
    negatives = np.zeros((len(row_numbers), negative_count), np.int32)
    ranks, preceding_counts = np.empty(negative_count, np.int64), np.empty(negative_count, np.int64)
    for index, row_number in enumerate(row_numbers):
        start, length = np.int64(starts[index]), np.int64(lengths[index])
        if length == item_count:
            continue
        for column in range(negative_count):
            ranks[column] = 1 + int(
                uniform(key, row_number * negative_count + column) * (item_count - length)
            )
            preceding_counts[column] = 0
        # The searches advance together and without branches, so that their memory reads overlap.
        while length > 0:
            half = (length + 1) >> 1
            for column in range(negative_count):
                probe = preceding_counts[column] + half - 1
                preceding_counts[column] += half * (positives[start + probe] - probe <= ranks[column])
            length -= half
        for column in range(negative_count):
            negatives[index, column] = ranks[column] + preceding_counts[column]
    return negatives


@njit(cache=True, nogil=True)
def _apply_id_dropout(key: int, counters: Array, ids: Array, probability: float) -> Array:
    result = np.empty_like(ids)
    for index in range(len(ids)):
        result[index] = 0 if uniform(key, counters[index]) < probability else ids[index]
    return result
