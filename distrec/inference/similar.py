"""The items that are most like given ones, by the search that finds a user's best."""

from collections.abc import Iterator

import numpy as np
import pyarrow as pa
import torch
from torch import Tensor
from torch.nn import functional

from distrec.data.bags import Bags, Indices
from distrec.data.schema import UNKNOWN
from distrec.distributed import SingleProcess
from distrec.errors import InputError
from distrec.evaluation.scorer import Encoded, Scorer
from distrec.evaluation.top_k import CatalogueSearch, queries_at_a_time
from distrec.models.layers import dot
from distrec.models.model import Model, Rows
from distrec.models.solver import picked
from distrec.progress import Note, Observer, Working


class _ByCosine:
    """It scores items against items, so its queries come from item rows too."""

    pair_width = 1

    def __init__(self, model: Model) -> None:
        self._model, self.fields, self.plain, self.query_width = (
            model,
            model.fields,
            model.plain,
            model.query_width,
        )

    def query(self, rows: Rows) -> Encoded:
        return self.item(rows)

    def item(self, rows: Rows) -> Encoded:
        embedding = self._model.embedding("item", rows)
        assert embedding is not None
        return {"vector": functional.normalize(embedding)}

    def score(self, queries: Encoded, items: Encoded) -> Tensor:
        return dot(queries["vector"], items["vector"])


class _ByMatrix(_ByCosine):
    def query(self, rows: Rows) -> Encoded:
        scores = self._model.likeness(rows["item"])
        assert scores is not None
        return {"scores": scores}

    def item(self, rows: Rows) -> Encoded:
        return {"row": rows["item"]}

    def score(self, queries: Encoded, items: Encoded) -> Tensor:
        return picked(queries["scores"], items["row"])


def similar_items(
    scorer: Scorer, model: Model, ids: pa.Array | None, k: int, observe: Observer
) -> Iterator[pa.Table]:
    """For these items, or for all that the model knows anything about."""
    likeness, vocabulary, schema = (
        _likeness(scorer, model),
        scorer.features.vocabulary("item"),
        scorer.features.schema,
    )
    has_attributes = any(field.side == "item" and field.kind != "id" for field in model.fields)
    described = np.arange(1, schema.catalogue + 1 if has_attributes else schema.fields["item"].rows)
    wanted: Indices = described if ids is None else vocabulary.encode(ids).astype(np.int64)
    is_described = (wanted != UNKNOWN) & (wanted <= len(described))
    if not is_described.all():
        observe(
            Note(f"{np.count_nonzero(~is_described):,} of {len(wanted):,} items are unknown, and get no list")
        )
    wanted, search = (
        wanted[is_described],
        CatalogueSearch(scorer.with_model(likeness), None, SingleProcess(), described),
    )
    size = queries_at_a_time(k, scorer.device, likeness.query_width)
    for start in range(0, max(len(wanted), 1), size):
        observe(Working("Finding similar items", start, len(wanted)))
        some = wanted[start : start + size]
        items, scores = search.best(likeness.query(scorer.item_rows(some)), Bags.of(some), k)
        owners, ranks = np.nonzero(items != UNKNOWN)
        yield pa.table(
            {
                "item": vocabulary.decode(some[owners]),
                "similar": vocabulary.decode(items[owners, ranks]),
                "rank": ranks + 1,
                "score": scores[owners, ranks],
            }
        )


def _likeness(scorer: Scorer, model: Model) -> _ByCosine:
    if model.likeness(torch.tensor([UNKNOWN], device=scorer.device)) is not None:
        return _ByMatrix(model)
    if model.embedding("item", scorer.item_rows(np.array([UNKNOWN]))) is None:
        raise InputError("This model does not compare items. Use one with item vectors, ease or item_knn.")
    return _ByCosine(model)
