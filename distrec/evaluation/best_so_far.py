"""Each query's k best items, while tiles of scores pass by.

Of equal scores, the earlier item stays. NaN counts as infinity. UNKNOWN fills a list that runs out.
"""

import math

import numpy as np
import torch
from numba import njit
from torch import Tensor

from distrec.data.bags import Bags, Indices
from distrec.data.schema import UNKNOWN
from distrec.evaluation.scorer import Scores
from distrec.kernels.cpu.elements import Array, as_array, narrow, widen

_RUN = 64  # scores that are compared with a heap's worst at once


class Heaps:
    """For a CPU."""

    def __init__(self, excluded: Bags, k: int) -> None:
        self._excluded, shape = excluded, (len(excluded), k)
        self._items, self._scores = np.full(shape, UNKNOWN, np.int64), np.full(shape, -np.inf)

    def add(self, tile: Tensor, first_query: int, first_item: int) -> None:
        """The tile is overwritten."""
        bounds, items, scores = (
            rows[first_query:] for rows in (self._excluded.offsets, self._items, self._scores)
        )
        _keep_best(as_array(tile.contiguous()), first_item, bounds, self._excluded.ids, items, scores)

    def result(self) -> tuple[Indices, Scores]:
        """Both [B, k], in no order."""
        return self._items, self._scores


class SortedLists:
    """The same for a GPU. Only the constructor and `result` synchronize with it."""

    def __init__(self, excluded: Bags, k: int, device: torch.device) -> None:
        shape = (len(excluded), k)
        self._items = torch.full(shape, UNKNOWN, device=device)
        self._scores = torch.full(shape, -np.inf, dtype=torch.float64, device=device)
        self._excluded_offsets = excluded.offsets
        self._excluded_items = torch.from_numpy(excluded.ids).to(device)
        lengths = torch.from_numpy(excluded.sizes).to(device)
        self._excluded_queries = torch.repeat_interleave(lengths, output_size=len(excluded.ids))

    def add(self, tile: Tensor, first_query: int, first_item: int) -> None:
        """Merge `tile`, which is overwritten. A query's tiles must arrive in ascending item order."""
        queries = slice(first_query, first_query + len(tile))
        k = self._items.shape[1]
        tile = tile.contiguous()
        self._mask_excluded_items(tile, first_query, first_item)
        columns = _select_candidate_columns(tile, k)
        candidate_scores, indices = _sort_top_k(tile.gather(1, columns), k)
        items = torch.cat([self._items[queries], first_item + columns.gather(1, indices)], dim=1)
        scores = torch.cat([self._scores[queries], candidate_scores.double()], dim=1)
        self._scores[queries], indices = _sort_top_k(scores, k)
        self._items[queries] = items.gather(1, indices)

    def result(self) -> tuple[Indices, Scores]:
        return self._items.cpu().numpy(), self._scores.cpu().numpy()

    def _mask_excluded_items(self, tile: Tensor, first_query: int, first_item: int) -> None:
        height, width = tile.shape
        start, stop = self._excluded_offsets[[first_query, first_query + height]].tolist()
        if start == stop:
            return
        columns = self._excluded_items[start:stop] - first_item
        cells = (self._excluded_queries[start:stop] - first_query) * width + columns
        is_in_tile = (columns >= 0) & (columns < width)
        # Filtering out the other tiles' items would synchronize. They overwrite cell 0, which is restored.
        flat_tile = tile.view(-1)
        first_score = flat_tile[:1].masked_fill((is_in_tile & (cells == 0)).any(), -np.inf)
        flat_tile.index_fill_(0, cells * is_in_tile, -np.inf)
        flat_tile[:1] = first_score


def _select_candidate_columns(tile: Tensor, k: int) -> Tensor:
    """Return ascending columns [B, about sqrt(k * width)] that include each row's k best, ties included.

    The columns are split into groups. A score outside the k groups with the highest maxima ranks behind
    those k maxima, so one pass over the tile replaces sorting it.
    """
    height, width = tile.shape
    group_size = 1 << (math.isqrt(width // k).bit_length() - 1) if width >= k else 1
    all_columns = torch.arange(width, device=tile.device)
    if group_size == 1:
        return all_columns.expand(height, -1)
    grouped_width = width - width % group_size
    maxima = tile[:, :grouped_width].unflatten(1, (-1, group_size)).amax(dim=2)
    _, groups = _sort_top_k(maxima, k)
    group_starts = groups.sort(dim=1).values * group_size
    columns = (group_starts[:, :, None] + all_columns[:group_size]).flatten(1)
    return torch.cat([columns, all_columns[grouped_width:].expand(height, -1)], dim=1)


def _sort_top_k(scores: Tensor, k: int) -> tuple[Tensor, Tensor]:
    """Return each row's k highest scores and their indices. Unlike `topk`, it breaks ties by index."""
    values, indices = scores.nan_to_num(np.inf, np.inf, -np.inf).sort(dim=1, descending=True, stable=True)
    return values[:, :k], indices[:, :k]


@njit(cache=True, nogil=True)
def _keep_best(
    scores: Array,
    first_item: int,
    offsets: Indices,
    excluded: Indices,
    best_items: Indices,
    best_scores: Scores,
) -> None:
    """Merge a tile of scores into each query's heap."""
    lowest = np.full(1, widen(scores[0, 0]))  # in the scores' own precision, so that more fit a register
    for query in range(len(scores)):
        row, heap = scores[query], best_scores[query]
        for item in excluded[offsets[query] : offsets[query + 1]]:
            if 0 <= item - first_item < len(row):
                row[item - first_item] = narrow(-np.inf, row)
        for start in range(0, len(row), _RUN):
            lowest[0] = heap[0]
            if start + _RUN <= len(row) and _all_at_most(row, np.uint64(start), lowest[0]):
                continue
            for column in range(start, min(start + _RUN, len(row))):
                score: float = np.float64(widen(row[column]))
                if not score <= heap[0] and heap[0] < np.inf:
                    score = np.inf if np.isnan(score) else score
                    replace_worst(best_items[query], heap, first_item + column, score)


@njit(cache=True, nogil=True)
def _all_at_most(row: Array, start: int, limit: float) -> bool:
    """Of a run. It is a few vector instructions; and after the first items, nearly always true."""
    count = np.int32(0)
    for step in range(_RUN):
        count = np.int32(count + (widen(row[start + np.uint64(step)]) <= limit))
    return count == _RUN


@njit(cache=True, nogil=True)
def replace_worst(items: Indices, scores: Scores, item: int, score: float) -> None:
    """In a heap with the worst at the root: the lowest score, and among those the latest item."""
    place, child = 0, 1
    while child < len(items):
        if child + 1 < len(items):
            left, right = scores[child], scores[child + 1]
            child += right < left or (right == left and items[child + 1] > items[child])
        if scores[child] >= score:
            break
        items[place], scores[place] = items[child], scores[child]
        place, child = child, 2 * child + 1
    items[place], scores[place] = item, score
