"""Items by how many users have them: the list for a stranger, and the baseline for a ranking."""

from functools import cached_property
from typing import Self

import numpy as np
import pyarrow as pa
import torch
from numba import njit

from distrec.data.bags import Bags, Indices, ranges
from distrec.data.dataset import PartitionedDataset
from distrec.data.schema import UNKNOWN, Part
from distrec.distributed import Communicator
from distrec.evaluation.scorer import Scores
from distrec.evaluation.top_k import queries_at_a_time


class Popularity:
    """`counts` are by item code, from UNKNOWN to the catalogue's last. `among` is as in a search."""

    def __init__(self, counts: Indices, among: Indices | None = None) -> None:
        self.counts, self._among = counts, among

    @classmethod
    def of(cls, lanes: PartitionedDataset, communicator: Communicator) -> Self:
        """Collective. From the training rows; of click data, the clicks."""
        counts = np.zeros(1 + lanes.schema.catalogue, np.int64)
        for users in map(lanes.features.lane_users, lanes.owned):
            history = users["history"]
            items = history.values.to_numpy()[
                ranges(history.offsets.to_numpy()[:-1], users["through_train"].to_numpy())
            ]
            np.add.at(counts, items[items < len(counts)], 1)
        return cls(communicator.all_reduce(torch.from_numpy(counts)).numpy())

    @cached_property
    def order(self) -> Indices:
        """The most popular first."""
        items = np.arange(1, len(self.counts)) if self._among is None else self._among
        return items[np.argsort(-self._count(items), kind="stable")]

    def within(self, among: Indices) -> Popularity:
        return Popularity(self.counts, among)

    def queries_at_a_time(self, items_each: int) -> int:
        return queries_at_a_time(items_each, torch.device("cpu"), query_width=1)

    def ask(self, rows: pa.RecordBatch, known: Part) -> None:
        """It is the same for everyone."""

    def best(self, asked: None, excluded: Bags, k: int) -> tuple[Indices, Scores]:
        """As `CatalogueSearch.best`."""
        items = np.full((len(excluded), max(1, min(k, len(self.order)))), UNKNOWN, np.int64)
        front = self.order[: k + excluded.sizes.max(initial=0)]
        _take_first(front, excluded.offsets, excluded.ids, items)
        return items, np.where(items == UNKNOWN, -np.inf, self._count(items))

    def score_pairs(self, asked: None, owners: Indices, items: Indices) -> Scores:
        return self._count(items).astype(np.float64)

    def _count(self, items: Indices) -> Indices:
        return self.counts[np.where(items < len(self.counts), items, UNKNOWN)]


@njit(cache=True, nogil=True)
def _take_first(order: Indices, offsets: Indices, excluded: Indices, lists: Indices) -> None:
    for query in range(len(lists)):
        unwanted, taken = set(excluded[offsets[query] : offsets[query + 1]]), 0
        for item in order:
            if taken == lists.shape[1]:
                break
            if item not in unwanted:
                lists[query, taken] = item
                taken += 1
