"""An average over seeds: copies of one model, which see the same steps and share nothing else."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace

import torch
from torch import Tensor, nn

from distrec.data.bags import Indices
from distrec.data.dataset import PartitionedDataset
from distrec.data.schema import Schema
from distrec.evaluation.scorer import Encoded
from distrec.models.model import Model, QueryOrItem, Rows, SteppedConfig
from distrec.models.ordinal import Ordinal


class Ensemble(Model):
    """The mean of its members' scores, each through its own output. Each is trained on its own loss.

    What belongs to member m has "~m" after its name: its tables, and what it encodes.
    """

    def __init__(self, config: SteppedConfig, schema: Schema, build: Callable[[], Model]) -> None:
        super().__init__(config, schema)
        self.members = [build() for _ in range(config.members)]
        self.outputs = [Ordinal(schema) if config.output == "ordinal" else None for _ in self.members]
        self.models, self.ordinals = nn.ModuleList(self.members), nn.ModuleList(filter(None, self.outputs))
        self.tables = [
            replace(table, role=f"{table.role}~{number}")
            for number, member in enumerate(self.members)
            for table in member.tables
        ]
        first, levels = self.members[0], len(schema.levels) * len(self.ordinals)
        self.plain, self.pair_width = first.plain, first.pair_width + 2 * levels
        self.query_width = first.query_width * config.members

    def query(self, rows: Rows) -> Encoded:
        return _joined([member.query(share_of(rows, n)) for n, member in enumerate(self.members)])

    def item(self, rows: Rows) -> Encoded:
        return _joined([member.item(share_of(rows, n)) for n, member in enumerate(self.members)])

    def score(self, queries: Encoded, items: Encoded) -> Tensor:
        scores = []
        for number, (member, output) in enumerate(zip(self.members, self.outputs, strict=True)):
            own = member.score(share_of(queries, number), share_of(items, number))
            scores.append(output(own) if output else own)
        return sum(scores[1:], start=scores[0]) / len(scores)

    def embedding(self, side: QueryOrItem, rows: Rows) -> Tensor | None:
        return _side_by_side([m.embedding(side, share_of(rows, n)) for n, m in enumerate(self.members)])

    def factors(self, side: QueryOrItem, rows: Rows) -> Tensor | None:
        factors = _side_by_side([m.factors(side, share_of(rows, n)) for n, m in enumerate(self.members)])
        return None if factors is None or self.ordinals else factors / len(self.members) ** 0.5

    def first_rows(self, lanes: PartitionedDataset) -> dict[str, tuple[Indices, Tensor]]:
        return _joined([member.first_rows(lanes) for member in self.members])

    def inherit(self, parents: Sequence[Model]) -> None:
        ensembles = [parent for parent in parents if isinstance(parent, Ensemble)]
        for number, member in enumerate(self.members):
            member.inherit([parent.members[number] for parent in ensembles])


def share_of(values: Mapping[str, Tensor], number: int) -> Encoded:
    """One member's, under the names that it knows; and those that are everyone's."""
    parts = ((*name.partition("~"), value) for name, value in values.items())
    return {name: value for name, _, owner, value in parts if owner in ("", str(number))}


def _joined[T](by_member: Sequence[Mapping[str, T]]) -> dict[str, T]:
    return {f"{name}~{n}": value for n, values in enumerate(by_member) for name, value in values.items()}


def _side_by_side(by_member: Sequence[Tensor | None]) -> Tensor | None:
    present = [vectors for vectors in by_member if vectors is not None]
    return torch.cat(present, dim=1) if present else None
