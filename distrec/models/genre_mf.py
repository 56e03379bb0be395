"""Factorisation by genre (Li et al.). The network's inputs are a reconstruction."""

from itertools import pairwise
from typing import Any, Literal

import numpy as np
import torch
from pydantic import Field, PositiveInt
from torch import Tensor, nn

from distrec.config import Task
from distrec.data.bags import Indices
from distrec.data.dataset import PartitionedDataset
from distrec.data.schema import Schema
from distrec.evaluation.scorer import Encoded
from distrec.models.matrices import categories, category_field, row_sizes, standardised_ratings, with_values
from distrec.models.model import Model, Rows, SteppedConfig, id_tables


class GenreMFConfig(SteppedConfig):
    TASKS = ("rating",)

    name: Literal["genre_mf"]
    categories: str | None = Field(None, description="The items' column. Their first `multi` when unset.")
    layers: list[PositiveInt] = Field([64, 32], description="The hidden widths of the network.")

    def train_defaults(self, task: Task) -> dict[str, Any]:
        return {"l2": 0.03, "table_lr": 0.1}

    def search_space(self, task: Task) -> dict[str, Any]:
        return super().search_space(task) | {"model.layers": [[32, 16], [64, 32], [128, 64]]}


class GenreMF(Model):
    """rating(u, i) = low + (high - low) sigmoid(MLP([alpha_i * beta_u; alpha_i; beta_u]))

    Both have a number for each genre. alpha starts as the item's genres, and beta as the user's mean
    standardised rating in each, or 0.
    """

    Config = GenreMFConfig

    def __init__(self, config: GenreMFConfig, schema: Schema) -> None:
        super().__init__(config, schema)
        self._field, scale = category_field(schema, config.categories), schema.label
        self.tables = id_tables(schema, "genres", self._field.rows, init_std=0.0)
        widths = [3 * self._field.rows, *config.layers]
        hidden = (part for pair in pairwise(widths) for part in (nn.Linear(*pair), nn.ReLU()))
        self.network, self.pair_width = nn.Sequential(*hidden, nn.Linear(widths[-1], 1)), sum(widths)
        self._low, self._span = (scale.low - scale.mean) / scale.std, (scale.high - scale.low) / scale.std

    def first_rows(self, lanes: PartitionedDataset) -> dict[str, tuple[Indices, Tensor]]:
        genres, rated = categories(lanes.features, self._field), standardised_ratings(lanes)
        users = np.flatnonzero(row_sizes(rated))
        sums, counts = ((matrix[users] @ genres).toarray() for matrix in (rated, with_values(rated, 1)))
        items = np.flatnonzero(np.isin(np.arange(genres.shape[0]) % lanes.schema.lanes, lanes.owned))
        return {
            "user.genres": (users, torch.from_numpy(sums / np.maximum(counts, 1))),
            "item.genres": (items, torch.from_numpy(genres[items].toarray())),
        }

    def query(self, rows: Rows) -> Encoded:
        return {"genres": rows["user.genres"]}

    def item(self, rows: Rows) -> Encoded:
        return {"genres": rows["item.genres"]}

    def score(self, queries: Encoded, items: Encoded) -> Tensor:
        beta, alpha = torch.broadcast_tensors(queries["genres"][:, None], items["genres"])
        logits = self.network(torch.cat([alpha * beta, alpha, beta], dim=-1))[..., 0]
        return self._low + self._span * logits.to(torch.promote_types(logits.dtype, torch.float32)).sigmoid()
