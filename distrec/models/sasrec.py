"""SASRec (Kang and McAuley 2018): a causal transformer over a user's latest items."""

from typing import Any, Literal, Self

import torch
from pydantic import Field, PositiveInt, model_validator
from torch import Tensor, nn

from distrec.config import Task
from distrec.data.schema import Schema
from distrec.embeddings.table import Table
from distrec.evaluation.scorer import Encoded
from distrec.models.layers import dropout
from distrec.models.model import DotProduct, Rows, SteppedConfig
from distrec.models.sequences import Packing, attend_causally


class SASRecConfig(SteppedConfig):
    TASKS, IS_SEQUENTIAL = ("ranking",), True

    name: Literal["sasrec"]
    dim: PositiveInt = Field(64, description="Width of the item vectors and of the blocks.")
    blocks: PositiveInt = Field(2, description="Each is self-attention and a feed-forward layer.")
    heads: PositiveInt = Field(2, description="Of the attention. They must divide `dim`.")
    length: int = Field(50, ge=1, le=4096, description="The latest items that it sees.")
    dropout: float = Field(0.2, ge=0, lt=1, description="On the inputs, the attention and each layer.")

    @model_validator(mode="after")
    def _divide_among_heads(self) -> Self:
        if self.dim % self.heads:
            raise ValueError(f"heads must divide dim, which is {self.dim}")
        return self

    def train_defaults(self, task: Task) -> dict[str, Any]:
        return {"loss": "softmax", "table_lr": 0.1, "lr": 0.003, "batch_size": 64, "patience": 5}

    def search_space(self, task: Task) -> dict[str, Any]:
        return {
            "train.table_lr": {"log": [0.01, 0.5]},
            "train.lr": {"log": [0.0003, 0.01]},
            "train.batch_size": [32, 64, 128, 256],
            "model.dropout": {"range": [0, 0.7]},
            "model.blocks": [1, 2, 3],
        }


class _Block(nn.Module):
    """x += attention(norm(x)), and then x += W_2 relu(W_1 norm(x)). Only the attention sees padding."""

    def __init__(self, config: SASRecConfig) -> None:
        super().__init__()
        self.heads, self.dropout, dim = config.heads, config.dropout, config.dim
        self.attention_norm, self.mix, self.out = (
            nn.LayerNorm(dim),
            nn.Linear(dim, 3 * dim),
            nn.Linear(dim, dim),
        )
        self.forward_norm, self.first, self.second = (
            nn.LayerNorm(dim),
            nn.Linear(dim, dim),
            nn.Linear(dim, dim),
        )

    def forward(self, x: Tensor, packing: Packing) -> Tensor:
        # x [T, D]
        share = self.dropout * self.training
        parts = packing.pad(self.mix(self.attention_norm(x))).unflatten(2, (3, self.heads, -1))
        attended = attend_causally(parts, share)
        x = x + self.out(packing.pack(attended.flatten(2)))
        return x + dropout(self.second(dropout(self.first(self.forward_norm(x)).relu_(), share)), share)


class SASRec(DotProduct):
    """score(u, i) = h . e_i, where h is the last output for the inputs sqrt(D) e_j + position_j."""

    Config = SASRecConfig

    def __init__(self, config: SASRecConfig, schema: Schema) -> None:
        super().__init__(config, schema)
        self._config = config
        self.tables = [Table(schema.fields["item"], "vector", config.dim, init_std=0.02)]
        self.plain = [schema.history_field(config.length, targets=config.length)]
        self.positions = nn.Parameter(0.02 * torch.randn(config.length, config.dim))
        self.blocks = nn.ModuleList(_Block(config) for _ in range(config.blocks))
        self.norm = nn.LayerNorm(config.dim)
        self.query_width = 3 * config.length * (config.heads * config.length + 2 * config.dim)

    def query(self, rows: Rows) -> Encoded:
        config, embeddings = self._config, rows["item.vector"]
        # With the padding after each sequence, the causal mask alone keeps the items from seeing it.
        packing = Packing(rows["history.offsets"], len(embeddings), config.length, pads_left=False)
        positions = packing.get_position_embeddings(self.positions)
        x = dropout(positions.add(embeddings, alpha=config.dim**0.5), config.dropout * self.training)
        for block in self.blocks:
            x = block(x, packing)
        return {"vector": self.norm(x if self.training else x[packing.ends - 1])}

    def item(self, rows: Rows) -> Encoded:
        return {"vector": rows["item.vector"]}
