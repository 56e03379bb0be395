"""EASE (Steck 2019): each item as a ridge regression on all the others, in closed form."""

from typing import Any, Literal

import torch
from pydantic import Field, PositiveFloat
from torch import Tensor
from torch.nn import functional

from distrec.config import Task
from distrec.data.dataset import PartitionedDataset
from distrec.data.schema import Schema
from distrec.errors import InputError
from distrec.evaluation.scorer import Encoded
from distrec.models.matrices import ratings, with_values
from distrec.models.model import ModelConfig, Rows
from distrec.models.popular import for_strangers
from distrec.models.solver import Solver, picked, unless_empty

_NUMBERS_AT_A_TIME = 1 << 22


class EASEConfig(ModelConfig):
    TASKS = ("ranking",)

    name: Literal["ease"]
    l2: PositiveFloat = Field(500, description="The penalty on the squared weights.")

    def search_space(self, task: Task) -> dict[str, Any]:
        return {"model.l2": {"log": [1, 10_000]}}


class EASE(Solver):
    """score(u, i) = sum of B[j, i] over u's items j. With P = (X^T X + l2 I)^-1, B = I - P / diag(P)."""

    Config = EASEConfig
    remedy = "Its memory grows with the items squared. Raise data.min_count, or use item_knn or ials."
    weights: Tensor
    fallback: Tensor

    def __init__(self, config: EASEConfig, schema: Schema) -> None:
        super().__init__(config, schema)
        self.plain = [schema.history_field(length=None), schema.fields["item"]]
        self._l2, self.query_width = config.l2, schema.fields["item"].rows

    def bytes_needed(self, lanes: PartitionedDataset) -> int:
        return super().bytes_needed(lanes) + 4 * self.query_width**2

    def fit(self, lanes: PartitionedDataset) -> dict[str, Tensor]:
        by_user, items = with_values(ratings(lanes), 1), self.query_width
        by_item, gram = by_user.T.tocsr(), torch.empty(items, items)
        for start in range(0, items, height := max(1, _NUMBERS_AT_A_TIME // items)):
            (by_item[start : start + height] @ by_user).toarray(out=gram[start : start + height].numpy())
        gram.diagonal().add_(self._l2)
        columns = gram.T  # LAPACK works in place only on a matrix that is stored by column
        if torch.linalg.cholesky_ex(columns, out=(columns, torch.empty((), dtype=torch.int32))).info:
            raise InputError("model.l2: it is too small for this data to be solved in fp32. Raise it.")
        torch.cholesky_inverse(columns, out=columns)
        self.keep(weights=gram.div_(-gram.diagonal()).fill_diagonal_(0), fallback=for_strangers(lanes))
        return {}

    def query(self, rows: Rows) -> Encoded:
        starts = rows["history.offsets"][:-1]
        scores = functional.embedding_bag(rows["history"], self.weights, starts, mode="sum")
        return {"scores": unless_empty(scores, self.fallback)}

    def item(self, rows: Rows) -> Encoded:
        return {"row": rows["item"]}

    def score(self, queries: Encoded, items: Encoded) -> Tensor:
        return picked(queries["scores"], items["row"])

    def likeness(self, items: Tensor) -> Tensor:
        return self.weights[items]
