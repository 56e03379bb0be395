"""Models that are fitted in one go, on one worker, and not by gradient steps."""

from abc import abstractmethod
from collections.abc import Mapping
from typing import Any, ClassVar

import numpy as np
import torch
from torch import Tensor

from distrec.data.dataset import PartitionedDataset
from distrec.data.schema import UNKNOWN, Part, Schema
from distrec.evaluation.scorer import Encoded
from distrec.models.model import DotProduct, Model, Rows, id_tables

_BYTES_FOR_A_ROW = 48  # of the training rows, while they are made into sparse matrices


class Solver(Model):
    remedy: ClassVar[str] = "Raise data.min_count, or use a model that is trained in steps, such as mf."
    """For when it does not fit in memory."""

    def __init__(self, config: Any, schema: Schema) -> None:
        super().__init__(config, schema)
        self.tables, self.random = [], np.random.default_rng(torch.initial_seed())

    @abstractmethod
    def fit(self, lanes: PartitionedDataset) -> dict[str, Tensor]:
        """The weights of each table, by name, from the training rows. It may `keep` other arrays."""

    def bytes_needed(self, lanes: PartitionedDataset) -> int:
        """At most about this much, while it is fitted."""
        tables = sum(8 * table.field.rows * table.dim for table in self.tables)
        return tables + _BYTES_FOR_A_ROW * lanes.manifest.rows(Part.TRAIN)

    def keep(self, **arrays: Tensor | np.ndarray) -> None:
        """In place of any earlier ones. They become attributes, which are saved and later mapped."""
        self._buffers.clear()
        for name, array in arrays.items():
            self.register_buffer(name, torch.as_tensor(array).contiguous())

    def restore(self, weights: Mapping[str, Tensor]) -> None:
        self.keep(**weights)


class Factors(Solver, DotProduct):
    """A solver whose score is the dot product of a user's vector and an item's, at most `width` wide."""

    def __init__(self, config: Any, schema: Schema, width: int) -> None:
        super().__init__(config, schema)
        self.tables = id_tables(schema, "vector", width)

    @abstractmethod
    def factorise(self, lanes: PartitionedDataset) -> tuple[np.ndarray, np.ndarray]:
        """The vectors of the users and of the items, by table row."""

    def fit(self, lanes: PartitionedDataset) -> dict[str, Tensor]:
        tables = {}
        for table, vectors in zip(self.tables, self.factorise(lanes), strict=True):
            vectors[UNKNOWN] = vectors[1:].sum(axis=0) / max(1, len(vectors) - 1)
            tables[table.name] = torch.from_numpy(np.ascontiguousarray(vectors, np.float32))
        return tables

    def query(self, rows: Rows) -> Encoded:
        return {"vector": rows["user.vector"]}

    def item(self, rows: Rows) -> Encoded:
        return {"vector": rows["item.vector"]}


def picked(scores: Tensor, items: Tensor) -> Tensor:
    """From every item's score [B, items], those of the table rows `items` [B or 1, K]."""
    return scores.gather(1, items.expand(len(scores), -1))


def unless_empty(scores: Tensor, fallback: Tensor) -> Tensor:
    """scores [B, items], with `fallback` in each row that is all zeros."""
    scores[~scores.any(dim=1)] = fallback
    return scores
