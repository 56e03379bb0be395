"""What a model is: the tables that it declares, and `query`, `item` and `score`."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any, ClassVar, Literal

import pydantic
import torch
from torch import Tensor, nn

from distrec.config import Section, Task
from distrec.data.bags import Indices
from distrec.data.dataset import PartitionedDataset
from distrec.data.schema import Field, Schema
from distrec.embeddings.table import Table, get_block_name
from distrec.errors import InputError
from distrec.evaluation.scorer import Encoded
from distrec.models.layers import dot

type Rows = Mapping[str, Tensor]
"""Looked-up vectors [N, dim], by table name; and the model's `plain` fields, by their names.

On a GPU, N includes padding. Its embeddings are zero, and its loss has weight 0, but it must stay finite.
"""

type QueryOrItem = Literal["query", "item"]

DIMS = [16, 32, 64, 128]
TOWER_SPACE = {"model.layers": [[64], [128, 64], [256, 128]], "model.dropout": {"range": [0, 0.4]}}


class ModelConfig(Section):
    TASKS: ClassVar[tuple[Task, ...]] = ("rating", "ranking", "click")
    IS_SEQUENTIAL: ClassVar[bool] = False

    name: str

    def train_defaults(self, task: Task) -> dict[str, Any]:
        """The values for `train` that suit this model, where the user gives none."""
        return {}

    def search_space(self, task: Task) -> dict[str, Any]:
        """The default for `tune.space`."""
        return {
            "train.table_lr": {"log": [0.005, 0.5]},
            "train.l2": {"log": [0.001, 0.3]},
            "train.lr": {"log": [0.0002, 0.01]},
            "train.batch_size": [512, 1024, 2048, 4096],
        } | ({"train.negatives": [2, 4, 8, 16]} if task == "ranking" else {})

    def parents(self) -> Sequence[ModelConfig]:
        """Models to train first. Tables of the same name carry over, and `Model.inherit` does the rest."""
        return ()


class SteppedConfig(ModelConfig):
    """Of a model that is trained in steps."""

    members: int = pydantic.Field(
        1, ge=1, le=64, description="Copies to train side by side, from different seeds, and to average."
    )
    output: Literal["linear", "ordinal"] = pydantic.Field(
        "linear", description="For ratings: fit them as numbers, or as ordered levels."
    )


class Model(nn.Module, ABC):
    """Higher scores are better. A rating's is in standard deviations from the mean; a click's is a logit,
    less that of the share of clicks.

    A query is encoded once for all its items, and an item once for all its queries, so `score` should
    hold only the work that needs both. A model is handed its rows: it never sees where they live.
    """

    Config: ClassVar[type[ModelConfig]]

    tables: Sequence[Table]
    plain: Sequence[Field] = ()
    """Fields that it takes with no table. A number is [N, 2] in fp32: the value, and whether it is missing.
    Any other is its row numbers, with the bounds of its bags under "NAME.offsets". Training provides only
    the numbers, and the offsets of a sequence.
    """
    query_width: int = 1
    """About how many numbers `query` holds for each one, if they are many. It sizes a block of queries."""
    pair_width: int = 1
    """About how many numbers `score` holds for each pair. It sizes the tiles of a catalogue scan."""

    def __init__(self, config: Any, schema: Schema) -> None:
        super().__init__()

    @cached_property
    def fields(self) -> Sequence[Field]:
        return [*{table.field.name: table.field for table in self.tables}.values(), *self.plain]

    @abstractmethod
    def query(self, rows: Rows) -> Encoded:
        """From the user and context tables: tensors [B, ...]. In training, B counts the targets."""

    @abstractmethod
    def item(self, rows: Rows) -> Encoded:
        """From the item tables: tensors [N, ...]."""

    @abstractmethod
    def score(self, queries: Encoded, items: Encoded) -> Tensor:
        """queries [B, ...], items [B, K, ...] -> [B, K]. Items [1, K, ...] are shared by every query.

        A side that the model takes nothing from may be empty. With no items, K is 1.
        """

    def embedding(self, side: QueryOrItem, rows: Rows) -> Tensor | None:
        """[N, D], near for those that are alike: for each role of its tables, the sum over the fields."""
        by_role: dict[str, Tensor] = {}
        for table in self.tables:
            if table.dim > 1 and (table.field.side == "item") == (side == "item"):
                by_role[table.role] = by_role.get(table.role, 0) + rows[table.name]
        return torch.cat([*by_role.values()], dim=1) if by_role else None

    def factors(self, side: QueryOrItem, rows: Rows) -> Tensor | None:
        """[N, D], if the score is the dot product of the query's and the item's."""
        return None

    def likeness(self, items: Tensor) -> Tensor | None:
        """From table rows [B], how much each item is like them [B, items], if it has a matrix of that."""
        return None

    def first_rows(self, lanes: PartitionedDataset) -> dict[str, tuple[Indices, Tensor]]:
        """By table, rows that start from the data, and their values. Workers must give different rows."""
        return {}

    def restore(self, weights: Mapping[str, Tensor]) -> None:
        """From a saved `state_dict`."""
        self.load_state_dict(weights, assign=True)

    def inherit(self, parents: Sequence[Model]) -> None:
        """Take dense weights from the trained `ModelConfig.parents`."""


class DotProduct(Model):
    """Its queries and its items are each one "vector"."""

    def score(self, queries: Encoded, items: Encoded) -> Tensor:
        return dot(queries["vector"], items["vector"])

    def factors(self, side: QueryOrItem, rows: Rows) -> Tensor:
        return (self.query if side == "query" else self.item)(rows)["vector"]


def concatenate_embeddings(rows: Rows, names: Sequence[str]) -> Tensor:
    """Return [N, the sum of the dims] for these tables, which all have the same role."""
    blocks = list_embedding_blocks(rows, names)
    return blocks[0] if len(blocks) == 1 else torch.cat(blocks, dim=1)


def list_embedding_blocks(rows: Rows, names: Sequence[str]) -> list[Tensor]:
    """Return the fewest tensors of `rows` whose concatenation is that of the tables `names`.

    A lookup often provides several tables as one block. Using it saves a copy in each direction.
    """
    blocks, start = [], 0
    while start < len(names):
        ends = range(len(names), start, -1)
        end = next((end for end in ends if get_block_name(names[start:end]) in rows), start + 1)
        blocks.append(rows[get_block_name(names[start:end])])
        start = end
    return blocks


def with_bias(side: QueryOrItem, vectors: Tensor, bias: Tensor) -> Tensor:
    """Two more columns, with which the dot product of the two sides gains both their biases [N, 1]."""
    ones = torch.ones_like(bias)
    return torch.cat([vectors, bias, ones] if side == "query" else [vectors, ones, bias], dim=1)


def require_ids(schema: Schema, *sides: str) -> None:
    for side in sides:
        if not schema.has(side):
            raise InputError(
                f"model.name: this model needs {side} ids, and the data has none. "
                f"Set data.interactions.{side}, or use dlrm or fusion."
            )


def id_tables(
    schema: Schema, role: str, dim: int, init_std: float = 0.01, max_norm: float | None = None
) -> list[Table]:
    require_ids(schema, "user", "item")
    return [Table(schema.fields[side], role, dim, init_std, max_norm) for side in ("user", "item")]
