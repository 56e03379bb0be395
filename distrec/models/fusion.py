"""The fusion model (Shen et al. 2022), and its baselines: the same branches under their published heads."""

from typing import Any, Literal

import torch
from pydantic import Field, PositiveInt
from torch import Tensor, nn

from distrec.config import Task
from distrec.data.schema import HISTORY_LENGTH, MOST_RATERS, Schema
from distrec.data.schema import Field as DataField
from distrec.embeddings.table import Table
from distrec.evaluation.scorer import Encoded
from distrec.models import fused
from distrec.models.branches import Branch, Cross, Deep, Linear, Pairwise, Wide, through
from distrec.models.field_pairs import field_pairs
from distrec.models.linear import linear
from distrec.models.model import (
    DIMS,
    TOWER_SPACE,
    Model,
    QueryOrItem,
    Rows,
    SteppedConfig,
    concatenate_embeddings,
    with_bias,
)


class _FieldsConfig(SteppedConfig):
    dim: PositiveInt = Field(32, description="Width of each field's vector.")
    history: bool = Field(
        True, description="Add fields of the user's items and, for ratings, the item's users."
    )
    length: PositiveInt = Field(HISTORY_LENGTH, description="The user's latest items that count.")
    raters: int = Field(MOST_RATERS, ge=0, le=MOST_RATERS, description="The item's users that count.")
    rated: bool = Field(True, description="For ratings, add those two fields again, weighed by the ratings.")

    def train_defaults(self, task: Task) -> dict[str, Any]:
        rates = {"l2": 0.03, "table_lr": 0.02} if task == "rating" else {"l2": 0.01, "table_lr": 0.05}
        return rates | {"table_warmup": 50}

    def search_space(self, task: Task) -> dict[str, Any]:
        return super().search_space(task) | {"model.dim": DIMS}


class _DeepConfig(_FieldsConfig):
    layers: list[PositiveInt] = Field([128, 64], min_length=1, description="The widths of the deep branch.")
    dropout: float = Field(0.0, ge=0, lt=1, description="After each layer of the deep branch.")

    def search_space(self, task: Task) -> dict[str, Any]:
        return super().search_space(task) | TOWER_SPACE


class _CrossConfig(_DeepConfig):
    cross_layers: PositiveInt = Field(2, description="The depth of the cross network.")


class _PriorsConfig(_FieldsConfig):
    """On ratings, the penalties that are paid once an epoch rule small data, and fade as it grows."""

    def train_defaults(self, task: Task) -> dict[str, Any]:
        penalties = {"l2": 0.02, "id_l2": 5, "time_l2": 150, "dense_l2": 10_000}
        of_ratings = penalties | {"table_lr": 0.015, "bias_pace": 15, "batch_size": "auto"}
        return super().train_defaults(task) | (of_ratings if task == "rating" else {})

    def search_space(self, task: Task) -> dict[str, Any]:
        of_ratings = {"train.id_l2": {"log": [0.5, 20]}, "train.batch_size": [512, 1024, "auto", 4096]}
        return super().search_space(task) | (of_ratings if task == "rating" else {})


class FMConfig(_PriorsConfig):
    name: Literal["fm"]


class DNNConfig(_DeepConfig):
    name: Literal["dnn"]


class WideDeepConfig(_DeepConfig):
    name: Literal["wide_deep"]


class DeepFMConfig(_DeepConfig):
    name: Literal["deepfm"]


class DCNConfig(_CrossConfig):
    name: Literal["dcn"]


class FusionConfig(_PriorsConfig, _CrossConfig):
    name: Literal["fusion"]
    width: PositiveInt = Field(128, description="Width of the layer that joins the branches.")
    without: Literal["fm", "wide", "cross", "deep"] | None = Field(None, description="A branch to leave out.")

    def search_space(self, task: Task) -> dict[str, Any]:
        of_ratings = {"train.dense_l2": {"log": [10, 100_000]}} if task == "rating" else {}
        return super().search_space(task) | of_ratings


def _histories(config: _FieldsConfig, schema: Schema) -> list[DataField]:
    fields: list[DataField] = [schema.history_field(config.length)]
    if schema.task != "rating":
        return fields
    fields += [schema.raters_field(config.raters)] if config.raters else []
    return fields + [field.rated() for field in fields if config.rated]


class _BranchModel(Model):
    """Embeds every field of the data, and feeds its branches. By default, their outputs are added."""

    has_linear = True

    def __init__(self, config: _FieldsConfig, schema: Schema) -> None:
        super().__init__(config, schema)
        # Each side needs a field, so an id that the data lacks may stay, as a constant.
        own = [
            field
            for field in schema.fields.values()
            if field.column or field.side == "item" or not schema.context
        ]
        fields = [
            *own,
            *(_histories(config, schema) if config.history and schema.has("user", "item") else []),
        ]
        self._query_fields = [field.name for field in fields if field.side != "item"]
        self._item_fields = [field.name for field in fields if field.side == "item"]
        self._widths = config.dim * len(self._query_fields), config.dim * len(self._item_fields)
        self.tables = [Table(field, "vector", config.dim) for field in fields]
        if self.has_linear:
            # A history's linear term would only repeat the user's own, at the cost of a second long bag.
            self.tables += [Table(field, "linear", 1, init_std=0.0) for field in own]
        self._branches = self.build(config)
        self.branches = nn.ModuleDict(self._branches)
        self.bias = nn.Parameter(torch.zeros(1))
        self._layers = {
            name: layer for own in self._branches.values() for name, layer in own.layers().items()
        }

    def build(self, config: Any) -> dict[str, Branch]:
        raise NotImplementedError

    def query(self, rows: Rows) -> Encoded:
        return self._encode("query", self._query_fields, rows)

    def item(self, rows: Rows) -> Encoded:
        return self._encode("item", self._item_fields, rows)

    def score(self, queries: Encoded, items: Encoded) -> Tensor:
        return sum((branch(queries, items) for branch in self._branches.values()), start=self.bias).squeeze(
            -1
        )

    def _deep(self, config: _DeepConfig, weighed: bool = True) -> Deep:
        self.pair_width = sum(config.layers)
        return Deep(*self._widths, config.layers, config.dropout, weighed)

    def _encode(self, side: QueryOrItem, fields: list[str], rows: Rows) -> Encoded:
        half, encoded = concatenate_embeddings(rows, [f"{field}.vector" for field in fields]), {}
        if weights := [name for field in fields if (name := f"{field}.linear") in rows]:
            encoded["linear"] = concatenate_embeddings(rows, weights).sum(dim=1, keepdim=True)
        if isinstance(pairwise := self._branches.get("pairwise"), Pairwise):
            half, encoded["total"], encoded["within"] = field_pairs(half, pairwise.dim, pairwise.summed)
        return encoded | through(self._layers, side, half)


class FM(_BranchModel):
    """sum_f w_f + sum_{f<g} e_f . e_g (Rendle 2010)"""

    Config = FMConfig

    def build(self, config: FMConfig) -> dict[str, Branch]:
        return {"linear": Linear(), "pairwise": Pairwise(config.dim, summed=True)}

    def factors(self, side: QueryOrItem, rows: Rows) -> Tensor:
        half = (self.query if side == "query" else self.item)(rows)
        return with_bias(side, half["total"], half["linear"] + half["within"] + self.bias / 2)


class DNN(_BranchModel):
    """v . h_L"""

    Config, has_linear = DNNConfig, False

    def build(self, config: DNNConfig) -> dict[str, Branch]:
        return {"deep": self._deep(config)}


class WideDeep(_BranchModel):
    """sum_f w_f + v . h_L (Cheng et al. 2016)"""

    Config = WideDeepConfig

    def build(self, config: WideDeepConfig) -> dict[str, Branch]:
        return {"linear": Linear(), "deep": self._deep(config)}


class DeepFM(_BranchModel):
    """FM + v . h_L, on shared vectors (Guo et al. 2017)"""

    Config = DeepFMConfig

    def build(self, config: DeepFMConfig) -> dict[str, Branch]:
        return {"linear": Linear(), "pairwise": Pairwise(config.dim, summed=True), "deep": self._deep(config)}


class DCN(_BranchModel):
    """v . [x_L; h_L] (Wang et al. 2017)"""

    Config, has_linear = DCNConfig, False

    def build(self, config: DCNConfig) -> dict[str, Branch]:
        return {"cross": Cross(*self._widths, config.cross_layers, width=1), "deep": self._deep(config)}


class Fusion(_BranchModel):
    """sum(fm) + v . relu(W [fm; wide; x_L; h_L] + c), with fm the linear term and the pairwise vector."""

    Config = FusionConfig

    def __init__(self, config: FusionConfig, schema: Schema) -> None:
        self.has_linear = config.without != "fm"
        super().__init__(config, schema)

    def build(self, config: FusionConfig) -> dict[str, Branch]:
        joined: dict[str, Branch] = {
            "linear": Linear(),
            "pairwise": Pairwise(config.dim, summed=False),
            "wide": Wide(*self._widths),
            "deep": self._deep(config, weighed=False),
        }
        for name in ("linear", "pairwise") if config.without == "fm" else (config.without,):
            joined.pop(name or "", None)
        self.join = nn.Linear(sum(branch.width for branch in joined.values()), config.width)
        self.out = nn.Linear(config.width, 1, bias=False)
        self.pair_width = sum(config.layers) + self.join.in_features + 2 * config.width
        # The cross branch applies its own columns of W.
        if config.without != "cross":
            joined["cross"] = Cross(*self._widths, config.cross_layers, config.width)
        return joined

    def score(self, queries: Encoded, items: Encoded) -> Tensor:
        outputs = {name: own(queries, items) for name, own in self._branches.items() if name != "cross"}
        hidden = linear(torch.cat([*outputs.values()], dim=-1), self.join.weight)
        bias: Tensor = self.join.bias
        if isinstance(cross := self._branches.get("cross"), Cross):
            hidden, constant = cross.added_to(hidden, queries, items)
            bias = bias + constant
        # The bias is added as if it were the one query of all the pairs.
        scores = fused.weighed_relu_of_sum(bias[None], hidden.flatten(end_dim=1)[None], self.out.weight)
        scores = scores.view(hidden.shape[:2]) + self.bias
        if "linear" not in outputs:
            return scores
        return scores + outputs["linear"].squeeze(-1) + outputs["pairwise"].sum(dim=-1)
