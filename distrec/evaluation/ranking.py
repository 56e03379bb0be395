"""The metrics of a ranking, added up a block of users at a time."""

from collections.abc import Sequence
from typing import Any, Protocol

import numpy as np
import pyarrow as pa
import torch
from numba import njit
from numpy.typing import NDArray

from distrec.data.bags import Bags, Indices, offsets_of
from distrec.data.features import FeatureStore, codes, has_unknown_id
from distrec.data.negatives import draw_candidates
from distrec.data.schema import UNKNOWN, Part
from distrec.distributed import Communicator
from distrec.evaluation.metrics import (
    GROUPS,
    RANKING_METRICS,
    Metrics,
    ranked_lists,
    ranking_values,
    screening_values,
)
from distrec.evaluation.scorer import Scores

_METRICS_APART = ("hr", "ndcg", "recall")


class Ranker(Protocol):
    """A `Recommender`, or a `Popularity`."""

    def queries_at_a_time(self, items_each: int) -> int: ...
    def ask(self, rows: pa.RecordBatch, known: Part) -> Any: ...
    def best(self, asked: Any, excluded: Bags, k: int) -> tuple[Indices, Scores]: ...
    def score_pairs(self, asked: Any, owners: Indices, items: Indices) -> Scores: ...


class RankingMeasure:
    """Held-out items compete with a block's column of `candidates`; else with a `sample` of so many, drawn
    under `key`; else with all. If `apart`, the rows with known and with unknown ids are also judged alone.
    """

    def __init__(
        self,
        ranker: Ranker,
        features: FeatureStore,
        cutoffs: Sequence[int],
        sample: int | None,
        key: int,
        apart: bool,
        communicator: Communicator,
    ) -> None:
        self._ranker, self._features, self._cutoffs = ranker, features, list(dict.fromkeys(cutoffs))
        self._sample, self._key, self._apart, self._communicator = sample, key, apart, communicator
        self._catalogue = features.schema.catalogue
        self._rows, self._users = np.zeros(2), np.zeros(len(GROUPS))
        self._sums = np.zeros((len(GROUPS), len(self._cutoffs), len(RANKING_METRICS)))
        self._shown = np.zeros((len(self._cutoffs), self._catalogue + 1), np.int32)
        self.users_at_a_time = ranker.queries_at_a_time(sample or max(cutoffs))

    def add(self, block: pa.RecordBatch, firsts: Indices, known: Part) -> Scores:
        """Each user's rows start at one of `firsts`. Returns their NDCG at the first cut-off."""
        # A user has one list, made in the context of their first held-out row.
        users, schema = block.drop_columns("item").take(firsts), self._features.schema
        held_out = Bags.of(codes(block, "item"), np.append(firsts, len(block)))
        lists, hits, rivals = self._rank(users, held_out, known)
        is_unknown = has_unknown_id(schema, block)
        self._rows += len(block), int(is_unknown.sum())
        self._users[0] += len(users)
        by_cutoff = []
        for index, k in enumerate(self._cutoffs):
            by_user = ranking_values(hits, held_out.sizes, k) | screening_values(
                lists, hits, held_out.sizes, rivals, k
            )
            self._sums[0, index] += [by_user[name].sum() for name in RANKING_METRICS]
            self._shown[index, np.where(lists[:, :k] <= self._catalogue, lists[:, :k], UNKNOWN)] = 1
            by_cutoff.append(by_user["ndcg"])
        if self._apart:
            unknown_hits = (lists >= schema.fields["item"].rows) | has_unknown_id(schema, users, ["user"])[
                :, None
            ]
            self._add_group(1, hits & ~unknown_hits, held_out.where(~is_unknown).sizes)
            self._add_group(2, hits & unknown_hits, held_out.where(is_unknown).sizes)
        return by_cutoff[0]

    def result(self) -> Metrics:
        """Collective."""
        rows, users, sums, shown = (
            self._communicator.all_reduce(torch.from_numpy(values)).numpy()
            for values in (self._rows, self._users, self._sums, self._shown)
        )
        metrics: Metrics = {"rows": int(rows[0]), "unknown_rows": int(rows[1]), "users": int(users[0])}
        for group in np.flatnonzero(users if rows[1] else users[:1]):
            for index, k in enumerate(self._cutoffs):
                means = dict(zip(RANKING_METRICS, (sums[group, index] / users[group]).tolist(), strict=True))
                means["coverage"] = int(np.count_nonzero(shown[index, 1:])) / self._catalogue
                metrics |= {
                    f"{GROUPS[group]}{name}@{k}": means[name] for name in (_METRICS_APART if group else means)
                }
        return metrics

    def _add_group(self, group: int, hits: NDArray[np.bool_], relevant: Indices) -> None:
        """The same lists, with only this group's held-out items to find."""
        hits, relevant = hits[relevant > 0], relevant[relevant > 0]
        self._users[group] += len(relevant)
        for index, k in enumerate(self._cutoffs):
            by_user = ranking_values(hits, relevant, k)
            for name in _METRICS_APART:
                self._sums[group, index, RANKING_METRICS.index(name)] += by_user[name].sum()

    def _rank(
        self, users: pa.RecordBatch, held_out: Bags, known: Part
    ) -> tuple[Indices, NDArray[np.bool_], Indices]:
        """For each user: their ranked items, which of those are hits, and how many rivals their own have."""
        asked, history = self._ranker.ask(users, known), self._features.histories(codes(users, "user"), known)
        # What could never be recommended is a miss: an unknown item, or one that the user already has.
        is_listed = (held_out.ids != UNKNOWN) & (held_out.ids <= self._catalogue)
        possible = held_out.where(is_listed & ~history.hold(held_out.owners, held_out.ids))
        rivals, count = self._rivals(asked, users, _concatenate_item_lists(history, possible))

        owners, items = (
            np.concatenate([possible.owners, rivals.owners]),
            np.concatenate([possible.ids, rivals.ids]),
        )
        scores = self._ranker.score_pairs(asked, owners, items)
        relevant = np.arange(len(items)) < len(possible.ids)
        length = min(max(self._cutoffs), int(np.bincount(owners, minlength=1).max()) + 1)
        return *ranked_lists(len(users), owners, items, scores, relevant, length), count

    def _rivals(self, asked: Any, users: pa.RecordBatch, own: Bags) -> tuple[Bags, Indices]:
        """Those that may get into each user's list, and how many there are in all."""
        if "candidates" in users.schema.names:
            return (given := Bags.of_lists(users["candidates"])), given.sizes
        if self._sample:
            size = min(self._sample, self._catalogue)
            items = draw_candidates(
                self._key, codes(users, "user"), own.offsets, own.ids, self._catalogue, size
            )
        else:
            items, _ = self._ranker.best(asked, own, max(self._cutoffs))
        rivals = Bags.of(items[items != UNKNOWN], offsets_of((items != UNKNOWN).sum(axis=1)))
        if self._sample:
            return rivals, rivals.sizes
        return rivals, self._catalogue - _count_catalog_items(own.offsets, own.ids, self._catalogue)


def _concatenate_item_lists(first: Bags, second: Bags) -> Bags:
    """Return each user's items of `first` followed by those of `second`, with weights of 1."""
    items = _interleave_segments(first.offsets, first.ids, second.offsets, second.ids)
    return Bags(items, first.offsets + second.offsets, np.ones(len(items), np.float32))


@njit(cache=True, nogil=True)
def _interleave_segments(
    first_offsets: Indices, first_items: Indices, second_offsets: Indices, second_items: Indices
) -> Indices:
    items = np.empty(len(first_items) + len(second_items), np.int64)
    count = 0
    for user in range(len(first_offsets) - 1):
        for item in first_items[first_offsets[user] : first_offsets[user + 1]]:
            items[count] = item
            count += 1
        for item in second_items[second_offsets[user] : second_offsets[user + 1]]:
            items[count] = item
            count += 1
    return items


@njit(cache=True, nogil=True)
def _count_catalog_items(offsets: Indices, items: Indices, catalog_size: int) -> Indices:
    """Return, for each user, how many of their `items` are in the catalog."""
    counts = np.zeros(len(offsets) - 1, np.int64)
    for user in range(len(counts)):
        count = 0
        for item in items[offsets[user] : offsets[user + 1]]:
            count += item <= catalog_size
        counts[user] = count
    return counts
