"""All of a recipe's files, parsed and checked against each other."""

from functools import cached_property

import narwhals as nw
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from distrec.errors import InputError
from distrec.preprocess.bad_rows import join_pieces, set_down
from distrec.preprocess.engine import Engine, Frame
from distrec.preprocess.parser import ROW_BITS, Parsed, ParseTask, parse
from distrec.preprocess.reader import opened
from distrec.preprocess.recipe import ID_SIDES, Recipe
from distrec.preprocess.staging import open_staged
from distrec.storage import Place, children


class Intake:
    """Making one parses the files into `scratch`."""

    def __init__(self, recipe: Recipe, engine: Engine, scratch: Place) -> None:
        self._recipe, self._engine, self._scratch = recipe, engine, scratch
        self._bad_rows, self._repeated_ids = scratch / "bad-rows", 0
        self.parsed: dict[str, list[Parsed]] = {role: [] for role in recipe.tables}
        self._parse()
        self._refuse_missing_ids()

    @property
    def of_interactions(self) -> list[Parsed]:
        return self.parsed["interactions"] + self.parsed.get("test", [])

    @property
    def bad_rows(self) -> int:
        return self._repeated_ids + sum(parsed.bad for files in self.parsed.values() for parsed in files)

    def scan(self, role: str) -> Frame:
        rows = self._engine.scan(self._scratch / role, indexed=True)
        rows = rows.with_columns(position=nw.col("file_start") + nw.col("index")).drop("file_start", "index")
        return self.with_id_types(rows)

    def with_id_types(self, rows: Frame) -> Frame:
        """From text, to int64 for a side whose every id is a plain integer."""
        integer_ids = [side for side in ID_SIDES if side in rows.columns and side not in self._text_ids]
        return rows.with_columns(nw.col(*integer_ids).cast(nw.Int64)) if integer_ids else rows

    def attributes(self, side: str) -> pa.Table:
        """The user or item table. A row with the id of one before it is a bad row."""
        listed, table = open_staged(self._scratch / side).to_table(), self._recipe.tables[side]
        if len(pc.unique(listed[side])) == len(listed):
            return listed
        listed = listed.sort_by("file_start")
        is_repeat = pc.index_in(listed[side], listed[side]).to_numpy() < np.arange(len(listed))
        files, column = listed["file_start"].to_numpy() >> ROW_BITS, table.columns[0]
        complaint = f'"{{value}}" is in column "{column.source}" already, and an id may have only one row'
        for number in np.unique(files[is_repeat]).tolist():
            with opened(self._recipe.files[side][number], table) as reader:
                repeats = reader.rows_with(
                    column, pa.array(np.flatnonzero(is_repeat[files == number])), complaint
                )
                self._repeated_ids += set_down(repeats, table, self._bad_rows / f"{side}-{number:09}-repeats")
        return listed.filter(~is_repeat)

    def list_bad_rows(self, file: Place) -> None:
        if self.bad_rows:
            join_pieces(children(self._bad_rows), file)

    @cached_property
    def _text_ids(self) -> set[str]:
        earlier = self._recipe.earlier
        sides = {side for files in self.parsed.values() for parsed in files for side in parsed.text_ids}
        return sides | {side for side in ID_SIDES if earlier and earlier.has_text_ids(side)}

    def _parse(self) -> None:
        split, roles, tasks = self._recipe.split, [], []
        for role, table in self._recipe.tables.items():
            seed = split.seed if role == "interactions" and split.method in ("random", "given") else None
            for number, file in enumerate(self._recipe.files[role]):
                places = self._scratch / role / f"{number}.parquet", self._bad_rows / f"{role}-{number:09}"
                roles.append(role)
                tasks.append(ParseTask(table, file, number, *places, seed))
        for role, parsed in zip(roles, self._engine.map(parse, tasks), strict=True):
            self.parsed[role].append(parsed)
        for role, table in self._recipe.tables.items():
            files = self.parsed[role]
            if any(parsed.rows for parsed in files):
                continue
            if any(parsed.bad for parsed in files):
                raise InputError(f"{table.path} has no good rows. Set data.bad_rows=stop to see why.")
            if any(parsed.filtered for parsed in files):
                raise InputError(
                    f"data.filter rejects every row of {table.path}. Check its values' spelling."
                )
            raise InputError(f"{table.path} has no rows.")

    def _refuse_missing_ids(self) -> None:
        """Click data may lack an id, but then in every file, and nothing may depend on it."""
        (first, *others), recipe = self.of_interactions, self._recipe
        if other := next((parsed for parsed in others if parsed.ids != first.ids), None):
            raise InputError(
                f"Only one of {first.file.name} and {other.file.name} has a column "
                f'"{min(first.ids ^ other.ids)}". Give every file the same columns.'
            )
        needs = [
            ("user", "data.split.method=last", recipe.split.method == "last"),
            ("user", "data.filter.min_user_rows", recipe.filter.min_user_rows > 1),
            ("item", "data.filter.min_item_rows", recipe.filter.min_item_rows > 1),
            *((side, f"data.{side}s", side in recipe.tables) for side in ID_SIDES),
        ]
        for side, key, applies in needs:
            if applies and side not in first.ids:
                raise InputError(f"{key} needs the column of {side} ids. Set data.interactions.{side}.")
        if not (first.ids or recipe.features):
            raise InputError(
                "data.interactions: there is nothing to predict from. Set user, item, categorical or numeric."
            )
        if recipe.earlier and (
            odd := first.ids ^ {side for side in ID_SIDES if recipe.earlier.schema.has(side)}
        ):
            raise InputError(
                f"train.warm_start: only one of the two runs has {min(odd)} ids. Keep the columns."
            )
