"""DLRM (Naumov et al. 2019), with its dot interaction or the low-rank cross network of Wang et al. 2021."""

from collections.abc import Sequence
from itertools import pairwise
from typing import Any, Literal

import torch
from pydantic import Field, PositiveInt
from torch import Tensor, nn

from distrec.config import Task
from distrec.data import schema as data
from distrec.embeddings.table import Table
from distrec.errors import InputError
from distrec.evaluation.scorer import Encoded
from distrec.models.linear import Linear, linear
from distrec.models.model import Model, Rows, SteppedConfig, list_embedding_blocks
from distrec.models.own_terms import weighed_terms


class DLRMConfig(SteppedConfig):
    name: Literal["dlrm"]
    dim: PositiveInt = Field(32, description="Width of each field's vector, and of the bottom MLP's output.")
    bottom: list[PositiveInt] = Field([128, 64], description="The hidden widths of the MLP on the numbers.")
    layers: list[PositiveInt] = Field(
        [256, 128], min_length=1, description="The hidden widths of the top MLP."
    )
    interaction: Literal["dot", "dcn"] = Field(
        "dot", description="Pairwise dot products, or a cross network."
    )
    cross_layers: PositiveInt = Field(2, description="With `dcn`, the depth of the cross network.")
    rank: PositiveInt = Field(64, description="With `dcn`, the rank of each of its layers.")

    def train_defaults(self, task: Task) -> dict[str, Any]:
        return {"l2": 0.01, "table_lr": 0.05}

    def search_space(self, task: Task) -> dict[str, Any]:
        return super().search_space(task) | {
            "model.dim": [8, 16, 32, 64],
            "model.layers": [[128, 64], [256, 128], [512, 256]],
            "model.interaction": ["dot", "dcn"],
        }


def _mlp(widths: Sequence[int]) -> nn.Sequential:
    """A ReLU follows every layer."""
    return nn.Sequential(*(part for pair in pairwise(widths) for part in (Linear(*pair), nn.ReLU(True))))


class _Side(nn.Module):
    """One side's `count` vectors, in blocks [N, n * D]: one for all its numbers, then its categories'."""

    def __init__(self, fields: Sequence[data.Field], config: DLRMConfig) -> None:
        super().__init__()
        self.tables = [Table(field, "vector", config.dim, 0.05) for field in fields if not field.scale]
        # A number that was missing in some training rows comes with a flag for that.
        self._inputs = {field.name: 1 + field.scale.has_gaps for field in fields if field.scale}
        self.bottom = _mlp([sum(self._inputs.values()), *config.bottom, config.dim] if self._inputs else [])
        self.count = len(self.tables) + bool(self._inputs)
        self.dense_width = config.dim * bool(self._inputs)

    def forward(self, rows: Rows) -> list[Tensor]:
        vectors = list_embedding_blocks(rows, [table.name for table in self.tables])
        if self._inputs:
            numbers = torch.cat([rows[name][:, :width] for name, width in self._inputs.items()], dim=1)
            vectors.insert(0, self.bottom(numbers.to(next(self.bottom.parameters()).dtype)))
        return vectors


class _Dot(nn.Module):
    """W [the bottom outputs; the dot product of every two vectors] + b.

    W's columns are for the query's own terms, the item's own, and the pairs across. Only those need both.
    """

    def __init__(self, sides: Sequence[_Side], dim: int, width: int) -> None:
        super().__init__()
        self._dim = dim
        self._first_side = 0 if sides[0].count else 1
        self._dense_widths = [side.dense_width for side in sides]
        self._columns = [side.dense_width + side.count * (side.count - 1) // 2 for side in sides]
        self._columns.append(sides[0].count * sides[1].count)
        if not any(self._columns):
            raise InputError("model.interaction: dot needs two fields, and the data has one. Use dcn.")
        self.layer = Linear(sum(self._columns), width)
        self.pair_width = self._columns[2]

    def encode(self, side: int, vectors: list[Tensor]) -> Encoded:
        bias = self.layer.bias if side == self._first_side else None
        stack, own = weighed_terms(vectors, self._dim, self._dense_widths[side], self._weights(side), bias)
        return {"vectors": stack, "own": own}

    def forward(self, queries: Encoded, items: Encoded) -> Tensor:
        if not (queries and items):
            return items["own"] if items else queries["own"][:, None]
        across = torch.einsum("bfd,bkgd->bkfg", queries["vectors"], items["vectors"]).flatten(start_dim=2)
        return linear(across, self._weights(2)) + queries["own"][:, None] + items["own"]

    def _weights(self, group: int) -> Tensor:
        return self.layer.weight.narrow(1, sum(self._columns[:group]), self._columns[group])


class _Cross(nn.Module):
    """W x_L + b, where x_0 joins all vectors and x_{l+1} = x_0 * (U_l V_l x_l + b_l) + x_l."""

    def __init__(self, sides: Sequence[_Side], config: DLRMConfig) -> None:
        super().__init__()
        size = config.dim * sum(side.count for side in sides)
        self.crosses = nn.ModuleList(
            nn.Sequential(Linear(size, config.rank, bias=False), Linear(config.rank, size))
            for _ in range(config.cross_layers)
        )
        self.layer = Linear(size, config.layers[0])
        self.pair_width = 3 * size

    def encode(self, side: int, vectors: list[Tensor]) -> Encoded:
        return {"vectors": torch.cat(vectors, dim=1)}

    def forward(self, queries: Encoded, items: Encoded) -> Tensor:
        halves = [*(vectors[:, None] for vectors in queries.values()), *items.values()]
        shape = torch.broadcast_shapes(*(half.shape[:2] for half in halves))
        expanded = [half.expand(*shape, -1) for half in halves]
        crossed = start = expanded[0] if len(expanded) == 1 else torch.cat(expanded, dim=2)
        for cross in self.crosses:
            crossed = crossed.addcmul(start, cross(crossed))
        return self.layer(crossed)


class DLRM(Model):
    """top(interaction(bottom(numbers), a vector for each category)), with a bottom MLP for each side."""

    Config = DLRMConfig

    def __init__(self, config: DLRMConfig, schema: data.Schema) -> None:
        super().__init__(config, schema)
        fields = [field for field in schema.fields.values() if field.column]
        self.query_side = _Side([field for field in fields if field.side != "item"], config)
        self.item_side = _Side([field for field in fields if field.side == "item"], config)
        sides = self.query_side, self.item_side
        self.tables = [table for side in sides for table in side.tables]
        self.plain = [field for field in fields if field.scale]
        self.interaction = (
            _Dot(sides, config.dim, config.layers[0])
            if config.interaction == "dot"
            else _Cross(sides, config)
        )
        self.top, self.out = _mlp(config.layers), Linear(config.layers[-1], 1)
        self.pair_width = self.interaction.pair_width + sum(config.layers)

    def query(self, rows: Rows) -> Encoded:
        return self.interaction.encode(0, self.query_side(rows)) if self.query_side.count else {}

    def item(self, rows: Rows) -> Encoded:
        return self.interaction.encode(1, self.item_side(rows)) if self.item_side.count else {}

    def score(self, queries: Encoded, items: Encoded) -> Tensor:
        hidden = self.interaction(queries, items)
        return self.out(self.top(hidden.flatten(end_dim=1).relu())).view(hidden.shape[:2])
