"""Lists for any user: the model's where it has something to go on, and else the popular items."""

from dataclasses import dataclass
from enum import IntEnum

import numpy as np
import pyarrow as pa

from distrec.data.bags import Bags, Indices
from distrec.data.features import FeatureStore, codes, table_rows
from distrec.data.schema import UNKNOWN, Part
from distrec.evaluation.popularity import Popularity
from distrec.evaluation.scorer import Encoded, Scores
from distrec.evaluation.top_k import CatalogueSearch, queries_at_a_time


class Source(IntEnum):
    """What a user's list rests on: the first of these that they have, and that the model can use."""

    MODEL = 0
    """It was trained on them."""
    HISTORY = 1
    ATTRIBUTES = 2
    POPULAR = 3


@dataclass(frozen=True)
class Asked:
    queries: Encoded
    sources: Indices


class Recommender:
    """Where the tables are sharded, everything here is collective."""

    def __init__(self, search: CatalogueSearch, popularity: Popularity) -> None:
        self.search, self.popularity, self.scorer = search, popularity, search.scorer

    def within(self, among: Indices, features: FeatureStore | None = None) -> Recommender:
        return Recommender(self.search.within(among, features), self.popularity.within(among))

    def queries_at_a_time(self, items_each: int) -> int:
        return queries_at_a_time(items_each, self.scorer.device, self.scorer.model.query_width)

    def ask(self, rows: pa.RecordBatch, known: Part) -> Asked:
        return Asked(self.scorer.encode_queries(rows, known), self._sources(rows, known))

    def best(self, asked: Asked, excluded: Bags, k: int) -> tuple[Indices, Scores]:
        items, scores = self.search.best(asked.queries, excluded, k)
        if len(strangers := np.flatnonzero(asked.sources == Source.POPULAR)):
            items[strangers], scores[strangers] = self.popularity.best(None, excluded.take(strangers), k)
        return items, scores

    def score_pairs(self, asked: Asked, owners: Indices, items: Indices) -> Scores:
        scores = self.scorer.score_pairs(asked.queries, owners, items)
        return np.where(
            asked.sources[owners] == Source.POPULAR, self.popularity.score_pairs(None, owners, items), scores
        )

    def _sources(self, rows: pa.RecordBatch, known: Part) -> Indices:
        features = self.scorer.features
        is_new = table_rows(features.schema.fields["user"], codes(rows, "user")) == UNKNOWN
        sources, newcomers = np.where(is_new, Source.POPULAR, Source.MODEL), np.flatnonzero(is_new)
        if len(newcomers):
            fields = [field for field in self.scorer.model.fields if field.side == "user"]
            for name, bags in features.query_inputs(fields, rows.take(newcomers), known).items():
                informed = newcomers[bags.owners[bags.ids != UNKNOWN]]
                source = Source.HISTORY if name == "history" else Source.ATTRIBUTES
                sources[informed] = np.minimum(sources[informed], source)
        return sources
