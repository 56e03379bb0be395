"""The baseline that knows nothing about the user."""

from typing import Any, Literal

import numpy as np
import torch
from numpy.typing import NDArray
from pydantic import Field, PositiveFloat
from torch import Tensor

from distrec.config import Task
from distrec.data.dataset import PartitionedDataset
from distrec.data.features import codes, table_rows
from distrec.data.schema import UNKNOWN, Part, Schema
from distrec.embeddings.table import Table
from distrec.evaluation.scorer import Encoded
from distrec.models.model import ModelConfig, Rows
from distrec.models.solver import Solver

_DAMPING = 5.0


class PopularConfig(ModelConfig):
    name: Literal["popular"]
    damping: PositiveFloat = Field(
        _DAMPING, description="For ratings and clicks: how many average rows each item starts with."
    )

    def search_space(self, task: Task) -> dict[str, Any]:
        return {} if task == "ranking" else {"model.damping": {"log": [0.1, 1000]}}


def item_scores(lanes: PartitionedDataset, damping: float = _DAMPING) -> NDArray[np.float32]:
    """By table row. In ranking, an item's number of training rows. Otherwise its damped mean label."""
    schema, field = lanes.schema, lanes.schema.fields["item"]
    counts, sums = np.zeros(field.rows), np.zeros(field.rows)
    for rows in lanes.rows(Part.TRAIN):
        items = table_rows(field, codes(rows, "item"))
        counts += np.bincount(items, minlength=field.rows)
        if schema.task != "ranking":
            sums += np.bincount(items, rows["label"].to_numpy() - schema.label.mean, field.rows)
    shifts = sums / (counts + damping)
    match schema.task:
        case "ranking":
            scores = counts
            scores[UNKNOWN] = 0  # the rare items' rows are no one item's
        case "rating":
            scores = shifts / schema.label.std
        case "click":
            chances = schema.label.mean + shifts
            scores = np.log(chances / (1 - chances)) - schema.base_logit
    return scores.astype(np.float32)


def for_strangers(lanes: PartitionedDataset) -> NDArray[np.float32]:
    """What another solver falls back on. A count becomes a share of the users, to suit its own scores."""
    users = lanes.schema.fields["user"].rows if lanes.schema.task == "ranking" else 1
    return item_scores(lanes) / np.float32(users)


class Popular(Solver):
    Config = PopularConfig

    def __init__(self, config: PopularConfig, schema: Schema) -> None:
        super().__init__(config, schema)
        self.tables = [Table(schema.fields["item"], "score", 1)]
        self._damping = config.damping

    def fit(self, lanes: PartitionedDataset) -> dict[str, Tensor]:
        return {"item.score": torch.from_numpy(item_scores(lanes, self._damping))[:, None]}

    def query(self, rows: Rows) -> Encoded:
        return {}

    def item(self, rows: Rows) -> Encoded:
        return {"score": rows["item.score"]}

    def score(self, queries: Encoded, items: Encoded) -> Tensor:
        return items["score"][..., 0]
