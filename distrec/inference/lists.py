"""Recommendations, a piece of the audience at a time. A piece may be sent to another process."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import pyarrow as pa

from distrec.data.bags import Bags
from distrec.data.schema import UNKNOWN, Part
from distrec.evaluation.recommender import Recommender, Source
from distrec.evaluation.scorer import as_predictions
from distrec.inference.audience import Audience
from distrec.inference.shelf import Shelf

_SOURCE_NAMES = pa.array([source.name.lower() for source in Source])


@dataclass(frozen=True)
class Terms:
    k: int
    shelf: Shelf
    keep_seen: bool


@dataclass(frozen=True)
class Order:
    """All that one call asks for."""

    audience: Audience
    terms: Terms
    piece_size: int

    def pieces(self) -> Iterator[Audience]:
        """At least one, so that even no users get a table with columns."""
        starts = range(0, max(len(self.audience), 1), self.piece_size)
        return (self.audience.piece(start, self.piece_size) for start in starts)


class Lister:
    def __init__(self, recommender: Recommender, terms: Terms) -> None:
        stored, shelf, self._terms = recommender.scorer.features, terms.shelf, terms
        self._item_ids = shelf.ids(stored)
        self._recommender = (
            recommender if shelf.among is None else recommender.within(shelf.among, shelf.features(stored))
        )

    def __call__(self, audience: Audience) -> pa.Table:
        features = self._recommender.scorer.features
        asked = self._recommender.ask(audience.queries(features), Part.TEST)
        excluded = Bags.empty(len(audience)) if self._terms.keep_seen else audience.had(features)
        items, scores = self._recommender.best(asked, excluded, self._terms.k)
        owners, ranks = np.nonzero(items != UNKNOWN)
        scores, sources = scores[owners, ranks], asked.sources[owners]
        return pa.table(
            {
                "user": audience.ids.take(owners),
                "item": self._item_ids.take(items[owners, ranks] - 1),
                "rank": ranks + 1,
                "score": np.where(sources == Source.POPULAR, scores, as_predictions(features.schema, scores)),
                "source": _SOURCE_NAMES.take(sources),
            }
        )
