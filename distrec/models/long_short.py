"""Long and short-term attention (Bian and Li, after AttRec: Zhang et al. 2018).

The text does not describe its residual convolutions, so those are ours, as is the time signal's scale.
"""

from typing import Any, Literal

import torch
from pydantic import Field, PositiveFloat, PositiveInt
from torch import Tensor, nn
from torch.nn import functional

from distrec.config import Task
from distrec.data.schema import Schema
from distrec.embeddings.table import Table
from distrec.evaluation.scorer import Encoded
from distrec.models.model import DIMS, DotProduct, Rows, SteppedConfig, id_tables, with_bias
from distrec.models.sequences import Packing


class LongShortConfig(SteppedConfig):
    TASKS, IS_SEQUENTIAL = ("ranking",), True

    name: Literal["long_short"]
    dim: PositiveInt = Field(64, description="Width of the vectors.")
    length: int = Field(5, ge=1, le=4096, description="The latest items, which are the short term.")
    omega: float = Field(0.3, ge=0, lt=1, description="The share of the long-term distance.")
    blocks: int = Field(1, ge=0, le=3, description="Residual blocks of two convolutions.")
    max_norm: PositiveFloat = Field(1.0, description="Of every vector. A softmax needs about 4.")

    def train_defaults(self, task: Task) -> dict[str, Any]:
        return {"loss": "hinge", "table_lr": 0.1, "l2": 0.001}

    def search_space(self, task: Task) -> dict[str, Any]:
        own = {"model.dim": DIMS, "model.length": [2, 3, 5, 8], "model.omega": {"range": [0, 0.6]}}
        return super().search_space(task) | own | {"train.margin": {"log": [0.1, 2]}}


def time_signal(length: int, dim: int) -> Tensor:
    """[length, dim]: the transformer's sinusoids, of each item's distance from the latest."""
    columns = torch.arange(dim, dtype=torch.float64)
    angles = torch.arange(length - 1, -1, -1)[:, None] / 10_000 ** (columns // 2 * 2 / dim)
    return torch.where(columns % 2 == 0, angles.sin(), angles.cos())


class _Residual(nn.Module):
    """H + conv(relu(conv(H))), with kernels of 3. It starts as the identity."""

    def __init__(self, dim: int) -> None:
        super().__init__()
        self.first, self.second = nn.Linear(3 * dim, dim), nn.Linear(3 * dim, dim)
        for parameter in self.second.parameters():
            nn.init.zeros_(parameter)

    def forward(self, hidden: Tensor, is_item: Tensor) -> Tensor:
        # hidden [B, L, D], which is zero at the padding; is_item [B, L, 1]
        inner = self.first(_with_neighbours(hidden)).relu() * is_item
        return hidden + self.second(_with_neighbours(inner)) * is_item


def _with_neighbours(hidden: Tensor) -> Tensor:
    """[B, L, D] -> [B, L, 3 D]. Over so few items, one product is faster than torch's convolution."""
    padded = functional.pad(hidden, (0, 0, 1, 1))
    return torch.cat([padded[:, :-2], hidden, padded[:, 2:]], dim=-1)


class LongShort(DotProduct):
    """score(u, i) = -omega |U_u - V_i|^2 - (1 - omega) |m - X_i|^2, written as a dot product.

    With E the vectors X of the latest items and T the time signal, Q = relu((E + T) W_Q), K likewise, and
    S = softmax(Q K^T / sqrt(D)) with no item attending to itself. m is the mean of blocks(S E).
    """

    Config = LongShortConfig

    def __init__(self, config: LongShortConfig, schema: Schema) -> None:
        super().__init__(config, schema)
        self._config, dim = config, config.dim
        self.tables = [Table(schema.fields["item"], "short", dim, max_norm=config.max_norm)]
        if config.omega:
            self.tables += id_tables(schema, "long", dim, max_norm=config.max_norm)
        self.plain = [schema.history_field(config.length, targets=1)]
        self.mix = nn.Linear(dim, 2 * dim, bias=False)
        self.time_scale = nn.Parameter(torch.tensor([(dim / 2) ** -0.5]))  # so that T starts 1 long
        self.blocks = nn.ModuleList(_Residual(dim) for _ in range(config.blocks))
        self.query_width = config.length * (config.length + 8 * dim)
        self._time = nn.Buffer(time_signal(config.length, dim), persistent=False)

    def query(self, rows: Rows) -> Encoded:
        config = self._config
        packing = Packing(rows["history.offsets"], len(rows["item.short"]), config.length, pads_left=True)
        recent, is_item = packing.pad(rows["item.short"]), packing.is_item[..., None]
        queries, keys = self.mix(recent + self.time_scale * self._time.to(recent)).relu().chunk(2, dim=-1)
        # An item that is alone has only itself to attend to.
        is_other = ~torch.eye(config.length, dtype=torch.bool, device=recent.device)
        sees = is_item.mT & (is_other | (packing.lengths == 1)[:, None, None])
        weights = (queries @ keys.mT * config.dim**-0.5).masked_fill(~sees, -torch.inf).softmax(dim=-1)
        hidden = weights @ recent * is_item
        for block in self.blocks:
            hidden = block(hidden, is_item)
        intent = hidden.sum(dim=1) / packing.lengths[:, None]
        vector = self._joined(intent, rows.get("user.long"))
        return {"vector": with_bias("query", 2 * vector, -vector.square().sum(dim=1, keepdim=True))}

    def item(self, rows: Rows) -> Encoded:
        vector = self._joined(rows["item.short"], rows.get("item.long"))
        return {"vector": with_bias("item", vector, -vector.square().sum(dim=1, keepdim=True))}

    def _joined(self, short: Tensor, long: Tensor | None) -> Tensor:
        """One vector, whose squared distances are the weighted sum of the two."""
        omega = self._config.omega
        return short if long is None else torch.cat([(1 - omega) ** 0.5 * short, omega**0.5 * long], dim=1)
