"""Ranked lists, and their metrics for each user."""

from typing import Any

import numpy as np
from numba import njit
from numpy.typing import NDArray

from distrec.data.bags import Indices
from distrec.data.schema import UNKNOWN
from distrec.evaluation.scorer import Scores, best_first

type Metrics = dict[str, float | int]

GROUPS = ("", "known_", "unknown_")
"""What a metric's name starts with: for all rows, for those whose ids were trained on, and for the rest."""
RANKING_METRICS = ("hr", "ndcg", "mrr", "map", "precision", "recall", "f1", "fpr", "accuracy")


def ranked_lists(
    users: int, owners: Indices, items: Indices, scores: Scores, relevant: NDArray[np.bool_], k: int
) -> tuple[Indices, NDArray[np.bool_]]:
    """From scored (user, item) pairs: each user's first k items, and which of them are relevant.

    Doubt goes against the model: a relevant item stands behind its equals and behind any NaN, and is
    not listed if its own score is NaN.
    """
    lists, hits = np.full((users, k), UNKNOWN), np.zeros((users, k), bool)
    is_eligible = ~(relevant & np.isnan(scores))
    _insert_pairs(owners, items, best_first(scores), relevant, is_eligible, lists, hits)
    return lists, hits


@njit(cache=True, nogil=True)
def _insert_pairs(
    owners: Indices,
    items: Indices,
    keys: Scores,
    relevant: NDArray[np.bool_],
    is_eligible: NDArray[np.bool_],
    lists: Indices,
    hits: NDArray[np.bool_],
) -> None:
    """Fill `lists` and `hits` by a stable insertion sort on (key, relevant) that keeps each user's first k.

    Most pairs take one comparison: they arrive in order, or rank behind a full list.
    """
    user_count, k = lists.shape
    list_keys = np.empty((user_count, k))
    lengths = np.zeros(user_count, np.int64)
    for pair in range(len(owners)):
        if not is_eligible[pair]:
            continue
        user = owners[pair]
        rank = lengths[user]
        while rank and (keys[pair], relevant[pair]) < (list_keys[user, rank - 1], hits[user, rank - 1]):
            if rank < k:
                list_keys[user, rank] = list_keys[user, rank - 1]
                lists[user, rank] = lists[user, rank - 1]
                hits[user, rank] = hits[user, rank - 1]
            rank -= 1
        if rank < k:
            list_keys[user, rank] = keys[pair]
            lists[user, rank] = items[pair]
            hits[user, rank] = relevant[pair]
            lengths[user] = min(lengths[user] + 1, k)


def ranking_values(hits: NDArray[np.bool_], relevant: Indices, k: int) -> dict[str, NDArray[Any]]:
    """At k, as in trec_eval, for users with `relevant` held-out items."""
    hits = hits[:, :k]
    ranks = np.arange(1, hits.shape[1] + 1)
    gains = 1 / np.log2(np.arange(2, min(k, max(hits.shape[1], relevant.max(initial=1))) + 2))
    found = hits.sum(axis=1)
    return {
        "hr": found > 0,
        "ndcg": (hits * gains[: len(ranks)]).sum(axis=1) / gains.cumsum()[np.minimum(relevant, k) - 1],
        "mrr": (hits / ranks).max(axis=1),
        "map": (hits * hits.cumsum(axis=1) / ranks).sum(axis=1) / relevant,
        "precision": found / k,
        "recall": found / relevant,
        "f1": 2 * found / (k + relevant),
    }


def screening_values(
    lists: Indices, hits: NDArray[np.bool_], relevant: Indices, rivals: Indices, k: int
) -> dict[str, NDArray[Any]]:
    """Of the first k, as a verdict on each of a user's `relevant` items and on each of their `rivals`."""
    found = hits[:, :k].sum(axis=1)
    wrong = (lists[:, :k] != UNKNOWN).sum(axis=1) - found
    return {"fpr": wrong / np.maximum(rivals, 1), "accuracy": (found + rivals - wrong) / (relevant + rivals)}
