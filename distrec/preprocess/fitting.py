"""Fitting the fields to the split rows: vocabularies, and the user and item tables by code.

The engine finds the distinct values. The driver holds them, a column at a time, and those two tables.
"""

import narwhals as nw
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from distrec.data.schema import Field, Part, Side
from distrec.data.vocabulary import Tier, Vocabulary
from distrec.preprocess.attributes import (
    encode_attributes,
    refuse_respelt_ids,
    save_vocabulary,
    vocabulary_of,
)
from distrec.preprocess.engine import Engine, Frame
from distrec.preprocess.intake import Intake
from distrec.preprocess.recipe import Recipe
from distrec.preprocess.staging import open_staged
from distrec.storage import Place, write_arrow

_TIER_OF_PART = np.array([Tier.TRAINING, Tier.VALIDATION, Tier.TEST])


class Fitting:
    """Vocabularies go to `features`, and the fitted fields to `fields`."""

    def __init__(
        self,
        rows: Frame,
        set_aside: Frame | None,
        recipe: Recipe,
        intake: Intake,
        engine: Engine,
        features: Place,
        scratch: Place,
    ) -> None:
        self._rows, self._set_aside, self._recipe, self._intake = rows, set_aside, recipe, intake
        self._engine, self._features, self._scratch = engine, features, scratch
        self.fields: dict[str, Field] = {}
        self.unknown: dict[str, int] = {}
        """For each side that has ids, how many of the held-out ones have no table row."""

    def side(self, side: Side, attributes_file: Place) -> Vocabulary:
        """Number the users or the items, and store their attributes by code."""
        columns: dict[str, pa.Array] = {}
        if side in self._rows.columns:
            ids, columns = self._fit_ids(side)
        else:
            ids = Vocabulary.of_training(pa.array([], pa.int64()))
            self.fields[side] = Field(name=side, side=side, kind="id", column=None, rows=1)
        write_arrow(attributes_file, pa.table({side: np.arange(len(ids) + 1, dtype=np.int32), **columns}))
        return ids

    def context(self) -> None:
        """Categories are never handed back, so the rare and the held-out ones stay in the engine."""
        for field in self._recipe.fields("context"):
            if field.kind != "numeric" and not field.hashed:
                values = self._rows.filter(nw.col("part") == int(Part.TRAIN)).select(field.name)
                values = values.explode(field.name) if field.kind == "multi" else values
                counted = values.group_by(field.name).agg(count=nw.len())
                common = counted.filter(nw.col("count") >= self._recipe.min_count).select(field.name)
                vocabulary = vocabulary_of(field, self._fetch(common, field.name)[field.name], self._recipe)
                field = save_vocabulary(field, vocabulary, self._features)
            self.fields[field.name] = field

    def _fit_ids(self, side: Side) -> tuple[Vocabulary, dict[str, pa.Array]]:
        rows = self._rows.select(side, "part", count=(nw.col("part") == int(Part.TRAIN)).cast(nw.Int64))
        counted = rows.group_by(side).agg(
            nw.col("part").min(), nw.col("count").sum().cast(nw.Int64), last_part=nw.col("part").max()
        )
        seen, table = self._fetch(counted, side), self._recipe.tables.get(side)
        listed = self._intake.attributes(side) if table else None
        ids = self._number(side, seen, listed)
        column = next(column for column in self._recipe.tables["interactions"].columns if column.name == side)
        field = Field(name=side, side=side, kind="id", column=column.source)
        self.fields[side] = save_vocabulary(field, ids, self._features)
        held_out = seen[side].filter(pc.not_equal(seen["last_part"], int(Part.TRAIN)))
        self.unknown[side] = int(np.count_nonzero(ids.encode(held_out) >= self.fields[side].rows))
        if not table:
            return ids, {}

        trained = pc.index_in(ids.values[: ids.count(Tier.RARE)], seen[side].cast(ids.values.type))
        counts = seen["count"].take(trained).fill_null(0).to_numpy()
        columns, fields = encode_attributes(listed, table, ids, counts, self._recipe, self._features)
        self.fields |= {field.name: field for field in fields}
        return ids, columns

    def _number(self, side: Side, seen: pa.Table, listed: pa.Table | None) -> Vocabulary:
        counts, tiers = seen["count"].to_numpy(), _TIER_OF_PART[seen["part"].to_numpy()]
        tiers[(counts > 0) & (counts < self._recipe.min_count)] = Tier.RARE
        origins: list[tuple[pa.Array, Tier | np.ndarray]] = [(seen[side], tiers)]
        if listed is not None:
            origins.append((listed[side], Tier.ATTRIBUTES))
        if self._set_aside is not None:
            origins.append(
                (self._fetch(self._set_aside.select(side).unique(), f"{side}-aside")[side], Tier.ELSEWHERE)
            )
        if self._recipe.earlier:
            origins.append(self._recipe.earlier.ids(side))
        entries = pa.concat_tables(
            pa.table({"value": values.cast(seen[side].type), "tier": np.full(len(values), tier, np.int8)})
            for values, tier in origins
        )
        ids = Vocabulary.build(entries["value"], entries["tier"])
        for role, tier in ((side, Tier.ATTRIBUTES), ("test", Tier.TEST)):
            if role in self._recipe.tables:
                refuse_respelt_ids(ids, tier, self._recipe.tables[role])
        return ids

    def _fetch(self, frame: Frame, name: str) -> pa.Table:
        """Through files, since Spark limits the size of what it collects."""
        self._engine.write(frame, folder := self._scratch / f"values-{name}")
        return open_staged(folder, frame.collect_schema().to_arrow()).to_table()
