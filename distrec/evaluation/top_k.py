"""The best items of the whole catalogue for a block of queries, in bounded memory.

Blocks of items pass by each worker's own queries, so no worker holds a whole item table. Where bf16 is
in use, it only draws up a shortlist: the order and the scores are the full-precision model's.
"""

import numpy as np
import torch

from distrec.data.bags import Bags, Indices
from distrec.data.features import FeatureStore
from distrec.data.schema import UNKNOWN
from distrec.distributed import Communicator
from distrec.evaluation.best_so_far import Heaps, SortedLists
from distrec.evaluation.block_sizes import get_block_sizes
from distrec.evaluation.scorer import (
    Encoded,
    Scorer,
    Scores,
    Scoring,
    best_first,
    compute_query_block_size,
    count_row_elements,
)
from distrec.kernels.cpu.threads import side_by_side

_ITEMS_AT_A_TIME = 1 << 16
_MOST_KEPT_NUMBERS = 1 << 25  # of the encoded items


def _shortlist_length(k: int) -> int:
    return 2 * k + 20


def queries_at_a_time(items_each: int, device: torch.device, query_width: int) -> int:
    """Return how many queries to search together on `device`, when each has `items_each` items rescored."""
    sizes = get_block_sizes(device)
    max_queries = min(sizes.max_search_queries, compute_query_block_size(device, query_width))
    return max(1, min(max_queries, sizes.max_search_pairs // _shortlist_length(items_each)))


class CatalogueSearch:
    """`rough` is a bf16 copy of the scorer's model, if bf16 is in use. `among` are the sorted codes of the
    items to search, if not the catalogue.
    """

    def __init__(
        self, scorer: Scorer, rough: Scoring | None, communicator: Communicator, among: Indices | None = None
    ) -> None:
        self.scorer, self._rough, self._communicator, self._among = scorer, rough, communicator, among
        self._count = scorer.features.schema.catalogue if among is None else len(among)
        self._kept: dict[tuple[int, bool], Encoded] = {}

    def within(self, among: Indices, features: FeatureStore | None = None) -> CatalogueSearch:
        scorer = self.scorer.with_features(features) if features else self.scorer
        return CatalogueSearch(scorer, self._rough, self._communicator, among)

    def best(self, queries: Encoded, excluded: Bags, k: int) -> tuple[Indices, Scores]:
        """Items and scores [B, k], best first and NaN before all. UNKNOWN fills a list that runs out."""
        k = max(1, min(k, self._count))
        scan_elements = self._count * self.scorer.model.pair_width
        if self._rough is None or scan_elements < get_block_sizes(self.scorer.device).min_shortlist_elements:
            items, _ = self._scan(queries, excluded, k)
            return _first(items, self._exact(queries, items), k)

        items, rough = self._scan(queries, excluded, _shortlist_length(k), self._rough)
        scores = self._exact(queries, items)
        with np.errstate(invalid="ignore"):
            error = np.abs(scores - rough).max(axis=1, where=items != UNKNOWN, initial=0)
            items, scores = _first(items, scores, k)
            # An item that missed the shortlist had at most its lowest rough score, give or take rounding.
            unsure = np.flatnonzero(~(scores[:, -1] >= rough.min(axis=1) + 2 * error))
        if self._communicator.all_reduce(torch.tensor([len(unsure)])).item():
            queries = self.scorer.take(queries, unsure)
            again, _ = self._scan(queries, excluded.take(unsure), k)
            items[unsure], scores[unsure] = _first(again, self._exact(queries, again), k)
        return items, scores

    def _exact(self, queries: Encoded, items: Indices) -> Scores:
        owners = np.repeat(np.arange(len(items)), items.shape[1])
        scores = self.scorer.score_pairs(queries, owners, items.ravel()).reshape(items.shape)
        return np.where(items == UNKNOWN, -np.inf, scores)

    @torch.inference_mode()
    def _scan(
        self, queries: Encoded, excluded: Bags, k: int, rough: Scoring | None = None
    ) -> tuple[Indices, Scores]:
        """The k best by the scorer's model, or by `rough`; in no order."""
        model, queries = (rough, _in_bf16(queries)) if rough else (self.scorer.model, queries)
        excluded, device = self._as_places(excluded), self.scorer.device
        best = Heaps(excluded, k) if device.type == "cpu" else SortedLists(excluded, k, device)
        for start in range(0, self._count, _ITEMS_AT_A_TIME):
            items = self._encoded(start, in_bf16=bool(rough))
            # An item's place counts from 1, so that in the whole catalogue it is its code.
            self._score_in_tiles(model, queries, len(excluded), items, 1 + start, best)
        places, scores = best.result()
        return places if self._among is None else np.append(UNKNOWN, self._among)[places], scores

    def _as_places(self, items: Bags) -> Bags:
        if self._among is None:
            return items
        first, last = (self._among.searchsorted(items.ids, side) for side in ("left", "right"))
        return items.with_ids(last * (last > first))

    def _score_in_tiles(
        self,
        model: Scoring,
        queries: Encoded,
        rows: int,
        items: Encoded,
        first_item: int,
        best: Heaps | SortedLists,
    ) -> None:
        """A tile's scores and hidden layers are small."""
        device, count = self.scorer.device.type, len(next(iter(items.values())))
        sizes = get_block_sizes(self.scorer.device)
        pairs = max(1, min(sizes.max_tile_elements // model.pair_width, sizes.max_tile_scores))
        widest = min(pairs, max(sizes.preferred_tile_width, pairs // max(rows, 1)))
        width = -(-count // -(-count // widest))
        height = max(1, pairs // width)

        @torch.inference_mode()
        def score_from(top: int) -> None:
            some_queries = {name: values[top : top + height] for name, values in queries.items()}
            for left in range(0, count, width):
                some_items = {name: values[None, left : left + width] for name, values in items.items()}
                tile = model.score(some_queries, some_items)
                # The exclusions are written into it, so it must be no view of the items.
                tile = tile if some_queries else tile.repeat(min(height, rows - top), 1)
                best.add(tile, top, first_item + left)

        if device == "cpu":
            side_by_side(score_from, range(0, rows, height))
        else:
            for top in range(0, rows, height):
                score_from(top)

    def _encoded(self, start: int, in_bf16: bool) -> Encoded:
        """A block of items. Most catalogues are small enough to be encoded just once."""
        if items := self._kept.get((start, in_bf16)):
            return items
        places = np.arange(start, min(start + _ITEMS_AT_A_TIME, self._count))
        items = self.scorer.encode_items(places + 1 if self._among is None else self._among[places])
        items = _in_bf16(items) if in_bf16 else items
        width = count_row_elements(items)
        if not start or (start + len(places)) * width <= _MOST_KEPT_NUMBERS:
            self._kept[start, in_bf16] = items
        return items


def _in_bf16(encoded: Encoded) -> Encoded:
    return {name: values.bfloat16() for name, values in encoded.items()}


def _first(items: Indices, scores: Scores, k: int) -> tuple[Indices, Scores]:
    """Return each row's k best, by descending score and then by ascending item."""
    keys = best_first(scores)
    # A GPU's scan returns sorted rows, and rescoring rarely reorders one.
    is_tie_ordered = (keys[:, :-1] == keys[:, 1:]) & (items[:, :-1] <= items[:, 1:])
    unsorted_rows = np.flatnonzero(~((keys[:, :-1] < keys[:, 1:]) | is_tie_ordered).all(axis=1))
    order = np.tile(np.arange(min(k, items.shape[1])), (len(items), 1))
    order[unsorted_rows] = np.lexsort((items[unsorted_rows], keys[unsorted_rows]))[:, :k]
    return np.take_along_axis(items, order, axis=1), np.take_along_axis(scores, order, axis=1)
