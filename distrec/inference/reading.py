"""What a caller hands to a run, read as its own data was."""

import warnings
from collections.abc import Iterable, Sequence
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from distrec.config import Config, Filter, TextFormat, load_config, validate, with_values
from distrec.data.features import FeatureStore
from distrec.data.schema import Field
from distrec.errors import InputError
from distrec.inference import frames
from distrec.inference.frames import TableLike
from distrec.preprocess.datasets import spelt_out
from distrec.preprocess.encoding import encode
from distrec.preprocess.later_rows import ReadRows, read_rows
from distrec.preprocess.recipe import Recipe
from distrec.preprocess.sources import Column, Table
from distrec.progress import Note, Observer, ignore
from distrec.run_folder import RunFolder
from distrec.storage import fetched

_COLUMN_KEYS = ("user", "item", "label", "time", "time_unit", "id", *TextFormat.model_fields)
_FREE_KEYS = (
    *("cluster", "eval", "data.bad_rows", "data.filter"),
    *(f"data.{table}.{key}" for table in ("interactions", "users", "items") for key in _COLUMN_KEYS),
)
_PLAIN_ID_TYPES = (pa.int64(), pa.string(), pa.large_string())


class Reading:
    """`overrides` say how later files differ from the config's. Text is in `encoding`, whatever the training
    files were in, so that a run can read what it has written.
    """

    def __init__(
        self, run: RunFolder, features: FeatureStore, overrides: Sequence[str], encoding: str
    ) -> None:
        self._run, self._features, self._overrides = run, features, overrides
        self._encoding = validate(TextFormat, {"encoding": encoding}).encoding
        for key in (override.partition("=")[0] for override in overrides):
            if not any(f"{key}.".startswith(f"{free}.") for free in _FREE_KEYS):
                raise InputError(
                    f"{key} cannot change in a finished run. The keys of cluster, eval, data.filter and "
                    "data.bad_rows can, and those that say how files are written and columns named."
                )

    @cached_property
    def config(self) -> Config:
        with fetched(self._run.path / "config.yaml") as file:
            stored = load_config(file)
        data = spelt_out(stored.data, Path()).model_dump()
        # Nothing that the run was made from is needed any more.
        standalone = {"data": data, "train.warm_start": None, "train.epochs": 1}
        return load_config(with_values(stored, standalone), self._overrides)

    @cached_property
    def recipe(self) -> Recipe:
        return Recipe.of(self.config)

    def column(self, name: str) -> Column | None:
        """Of the interactions."""
        return next(
            (column for column in self.recipe.tables["interactions"].columns if column.name == name), None
        )

    def id_column(self, side: str) -> Column:
        """By its name in the interactions, or in that side's own table."""
        column, table = self.column(side), self.recipe.tables.get(side)
        assert column
        return replace(column, optional=False, alias=table.columns[0].source if table else None)

    def interactions(
        self, rows: TableLike, columns: Iterable[Column], observe: Observer, **changes: Any
    ) -> ReadRows:
        """With no filter, unless the `changes` to their `Table` have one."""
        table = replace(self.recipe.tables["interactions"], columns=tuple(columns), filter=Filter())
        return self._read(replace(table, **changes), rows, observe)

    def ids(
        self, side: str, given: TableLike, observe: Observer, attributes: Sequence[Field] = ()
    ) -> pa.Table:
        """From a list, a file or a table: the distinct ids, in order; and those `attributes` that it has."""
        known = self._features.vocabulary(side).values
        if not (frames.is_path(given) or frames.is_table(given)):
            ids = frames.to_arrow({side: [given] if isinstance(given, int | np.integer) else _listed(given)})[
                side
            ]
            if not len(ids) or (ids.type in _PLAIN_ID_TYPES and not ids.null_count):
                return pa.table({side: frames.as_ids(ids.unique(), known.type) if len(ids) else known[:0]})
            given = {self.id_column(side).source: ids}
        optional = (replace(Column.of(field), optional=True) for field in attributes)
        return self._distinct(
            side, self.interactions(given, [self.id_column(side), *optional], observe).typed
        )

    def new_items(self, given: TableLike, observe: Observer) -> pa.Table:
        """In the form of the run's item table."""
        if not (table := self.recipe.tables.get("item")):
            raise InputError("New items are judged by their attributes, and this run has no data.items.")
        columns = (self.id_column("item"), *map(Column.of, self.recipe.fields("item")))
        return self._distinct("item", self._read(replace(table, columns=columns), given, observe).typed)

    def encode(self, typed: pa.Table) -> pa.RecordBatch:
        """Its columns that are fields."""
        fields = self._features.schema.fields
        return pa.record_batch(
            encode(
                typed,
                [fields[name] for name in typed.column_names if name in fields],
                self._features.vocabulary,
            )
        )

    def _distinct(self, side: str, typed: pa.Table) -> pa.Table:
        """Of an id's rows, the first."""
        _, firsts = np.unique(
            typed[side].combine_chunks().dictionary_encode().indices.to_numpy(), return_index=True
        )
        ids = frames.as_ids(typed[side].take(firsts), self._features.vocabulary(side).values.type)
        return typed.take(firsts).set_column(0, side, ids)

    def _read(self, table: Table, rows: TableLike, observe: Observer) -> ReadRows:
        is_stated = any(override.startswith(f"{table.key}.encoding=") for override in self._overrides)
        text_format = table.text_format.model_copy(update={} if is_stated else {"encoding": self._encoding})
        path = str(rows) if frames.is_path(rows) else ""
        table = replace(table, path=path, text_format=text_format, encoding_option="--encoding")
        read = read_rows(
            table, None if path else frames.to_arrow(rows), keep_given=table.bad_rows == "never skip"
        )
        if read.bad:
            skipped = (
                f"Bad rows of {path or 'the table'} were skipped: {read.bad:,}. They are in {read.bad_rows}"
            )
            warnings.warn(skipped, stacklevel=2) if observe is ignore else observe(Note(skipped))
        return read


def _listed(ids: Any) -> Any:
    return sorted(ids) if isinstance(ids, set | frozenset) else ids
