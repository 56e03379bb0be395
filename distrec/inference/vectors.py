"""The users and the items as vectors, for a vector index."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import torch
from torch import Tensor

from distrec.data.bags import Indices
from distrec.data.schema import UNKNOWN, Part
from distrec.errors import InputError
from distrec.evaluation.scorer import Scorer
from distrec.inference.frames import write_tables
from distrec.models.model import Model, QueryOrItem, Rows
from distrec.progress import Observer, Working
from distrec.storage import Place


@dataclass(frozen=True)
class Export:
    users: Place
    items: Place
    metric: str
    """With "dot", a user's vector times an item's ranks as the model does. With "cosine", they only tell
    which users, or which items, are alike.
    """


class Vectors:
    def __init__(self, scorer: Scorer, model: Model) -> None:
        self._scorer, self._model, self._schema = scorer, model, scorer.features.schema
        sample = self._rows("item", np.array([UNKNOWN]))
        self._is_exact = model.factors("item", sample) is not None
        if not self._is_exact and model.embedding("item", sample) is None:
            raise InputError("This model has no vectors. Use one that has, such as mf, fm, als or ials.")

    def export(self, folder: Place, observe: Observer) -> Export:
        result = Export(
            folder / "users.parquet", folder / "items.parquet", "dot" if self._is_exact else "cosine"
        )
        users = len(self._scorer.features.vocabulary("user"))
        write_tables(result.users, self._tables("query", "user", users, result.metric, observe))
        write_tables(
            result.items, self._tables("item", "item", self._schema.catalogue, result.metric, observe)
        )
        return result

    def _tables(
        self, side: QueryOrItem, name: str, count: int, metric: str, observe: Observer
    ) -> Iterator[pa.Table]:
        for start in range(0, count, self._scorer.most_queries):
            observe(Working(f"Exporting {name}s", start, count))
            codes = 1 + np.arange(start, min(start + self._scorer.most_queries, count))
            vectors = self._vectors(side, self._rows(side, codes)).float().cpu().numpy()
            lists = pa.FixedSizeListArray.from_arrays(vectors.ravel(), vectors.shape[1])
            ids = self._scorer.features.vocabulary(name).decode(codes)
            yield pa.table({name: ids, "vector": lists}, metadata={"metric": metric})

    def _rows(self, side: QueryOrItem, codes: Indices) -> Rows:
        if side == "item":
            return self._scorer.item_rows(codes)
        return self._scorer.query_rows(pa.record_batch({"user": codes}), Part.TEST)

    def _vectors(self, side: QueryOrItem, rows: Rows) -> Tensor:
        vectors = (self._model.factors if self._is_exact else self._model.embedding)(side, rows)
        assert vectors is not None
        if not self._is_exact or self._schema.task == "ranking":
            return vectors
        # One more column makes the product a rating, or the logit of a click.
        label, ones = self._schema.label, torch.ones_like(vectors[:, :1])
        scale, shift = (
            (label.std, label.mean) if self._schema.task == "rating" else (1, self._schema.base_logit)
        )
        return torch.cat([scale * vectors, shift * ones] if side == "query" else [vectors, ones], dim=1)
