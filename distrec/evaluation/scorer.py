"""A model and its tables together: from users, items and context to scores."""

from collections.abc import Mapping, Sequence
from typing import Protocol

import numpy as np
import pyarrow as pa
import torch
from numpy.typing import NDArray
from torch import Tensor

from distrec.data.bags import Bags, Indices
from distrec.data.features import FeatureStore, codes
from distrec.data.jagged import ScoringInputs, encode_column, get_numeric_features, upload_field_input
from distrec.data.schema import Field, Part, Schema
from distrec.data.unique import find_unique
from distrec.evaluation.block_sizes import get_block_sizes
from distrec.kernels.tensors import to_device

type Encoded = dict[str, Tensor]
"""What a model makes of queries, or of items: named tensors with a row for each."""

type Scores = NDArray[np.float64]


def compute_query_block_size(device: torch.device, query_width: int) -> int:
    """Return how many queries of `query_width` elements to encode together on `device`."""
    sizes = get_block_sizes(device)
    return max(1, min(sizes.max_rows, sizes.max_query_elements // query_width))


def count_row_elements(encoded: Encoded) -> int:
    return sum(values.shape[1:].numel() for values in encoded.values())


def best_first(scores: Scores) -> Scores:
    """A key that sorts high scores first, and NaN before them all."""
    return np.where(np.isnan(scores), -np.inf, -scores)


def as_predictions(schema: Schema, scores: Scores) -> Scores:
    """Ratings within the labels' range, or the chance of a click. Ranking scores stay as they are."""
    if schema.task == "click":
        return torch.from_numpy(scores + schema.base_logit).sigmoid().numpy()
    if schema.task == "ranking":
        return scores
    return (schema.label.mean + schema.label.std * scores).clip(schema.label.low, schema.label.high)


class Scoring(Protocol):
    """What evaluation needs of a model. `distrec.models.model.Model` explains it."""

    @property
    def fields(self) -> Sequence[Field]: ...
    @property
    def plain(self) -> Sequence[Field]: ...
    @property
    def query_width(self) -> int: ...
    @property
    def pair_width(self) -> int: ...
    def query(self, rows: Mapping[str, Tensor]) -> Encoded: ...
    def item(self, rows: Mapping[str, Tensor]) -> Encoded: ...
    def score(self, queries: Encoded, items: Encoded) -> Tensor: ...


class RowSource(Protocol):
    def read(self, inputs: ScoringInputs) -> dict[str, Tensor]:
        """By table name, a vector for each bag, from the tables of the given fields."""


def plain_rows(fields: Sequence[Field], inputs: ScoringInputs, device: torch.device) -> dict[str, Tensor]:
    """As `Model.plain` describes them."""
    rows = {}
    for field in fields:
        if (bags := inputs.get(field.name)) is None:
            continue
        if field.scale:
            rows[field.name] = get_numeric_features(upload_field_input(field, bags, device))
        else:
            assert isinstance(bags, Bags)
            rows[field.name] = to_device(bags.ids, device)
            rows[f"{field.name}.offsets"] = to_device(bags.offsets, device)
    return rows


class Scorer:
    """Each method reads the tables once. Where they are sharded, all workers must call it together."""

    def __init__(
        self, model: Scoring, tables: RowSource, features: FeatureStore, device: torch.device
    ) -> None:
        self.model, self._tables, self.features, self.device = model, tables, features, device
        self.most_queries = compute_query_block_size(device, model.query_width)
        """That should be encoded together."""

    def with_features(self, features: FeatureStore) -> Scorer:
        return Scorer(self.model, self._tables, features, self.device)

    def with_model(self, model: Scoring) -> Scorer:
        """One that takes the same tables."""
        return Scorer(model, self._tables, self.features, self.device)

    def query_rows(self, rows: pa.RecordBatch, known: Part) -> dict[str, Tensor]:
        """Context columns, which make up most of a click log, are encoded on the device."""
        names = set(rows.schema.names)
        columns = {
            field.name: encode_column(field, to_device(rows[field.name].to_numpy(), self.device))
            for field in self.model.fields
            if field.side == "context" and field.kind != "multi" and field.name in names
        }
        other_fields = [field for field in self.model.fields if field.name not in columns]
        return self._rows({**self.features.query_inputs(other_fields, rows, known), **columns})

    def item_rows(self, items: Indices) -> dict[str, Tensor]:
        return self._rows(self.features.item_inputs(self.model.fields, items))

    @torch.inference_mode()
    def encode_queries(self, rows: pa.RecordBatch, known: Part) -> Encoded:
        return self.model.query(self.query_rows(rows, known))

    @torch.inference_mode()
    def encode_items(self, items: Indices) -> Encoded:
        return self.model.item(self.item_rows(items))

    @torch.inference_mode()
    def score_pairs(self, queries: Encoded, owners: Indices, items: Indices) -> Scores:
        """The score of each of `items` for the query at the same place in `owners`."""
        unique_items, inverse_indices = find_unique(items)
        encoded_items = self.encode_items(unique_items)
        # One upload and one download for all pairs: each copy synchronizes with a GPU.
        query_indices = torch.from_numpy(owners).to(self.device)
        item_indices = torch.from_numpy(inverse_indices).to(self.device)
        scores = torch.empty(len(items), dtype=torch.float64, device=self.device)
        chunk_size = self._compute_pair_chunk_size(queries, encoded_items)
        for start in range(0, len(items), chunk_size):
            chunk = slice(start, start + chunk_size)
            chunk_items = _select_rows(encoded_items, item_indices[chunk])
            paired_items = {name: values[:, None] for name, values in chunk_items.items()}
            scores[chunk] = self.model.score(_select_rows(queries, query_indices[chunk]), paired_items)[:, 0]
        return scores.cpu().numpy()

    def _compute_pair_chunk_size(self, queries: Encoded, items: Encoded) -> int:
        pair_elements = 4 * count_row_elements(queries) + 1
        if self.device.type == "cpu":
            return compute_query_block_size(self.device, pair_elements)
        pair_elements += count_row_elements(items) + self.model.pair_width
        return max(1, get_block_sizes(self.device).max_query_elements // pair_elements)

    def score_rows(self, rows: pa.RecordBatch, known: Part) -> Scores:
        """For rows of user, item and context."""
        return self.score_pairs(self.encode_queries(rows, known), np.arange(len(rows)), codes(rows, "item"))

    def predict(self, rows: pa.RecordBatch, known: Part) -> Scores:
        return as_predictions(self.features.schema, self.score_rows(rows, known))

    def _rows(self, inputs: ScoringInputs) -> dict[str, Tensor]:
        return self._tables.read(inputs) | plain_rows(self.model.plain, inputs, self.device)

    def take(self, encoded: Encoded, rows: Indices) -> Encoded:
        return _select_rows(encoded, torch.from_numpy(rows).to(self.device))


def _select_rows(encoded: Encoded, indices: Tensor) -> Encoded:
    return {name: values.index_select(0, indices) for name, values in encoded.items()}
