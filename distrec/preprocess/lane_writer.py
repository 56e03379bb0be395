"""One lane's rows to its Arrow files. This runs in the executors, a lane at a time."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, cached_property

import numpy as np
import pyarrow as pa

from distrec.config import Task
from distrec.data import layout
from distrec.data.bags import Indices, as_lists, unpack_pairs
from distrec.data.schema import Field, Part
from distrec.data.vocabulary import Tier, Vocabulary
from distrec.errors import InputError
from distrec.preprocess.encoding import encode
from distrec.preprocess.histories import (
    item_lists,
    pairs_of,
    were_trained_on,
    with_earlier_validation,
    with_replay,
)
from distrec.preprocess.scales import Piece
from distrec.preprocess.staging import open_staged
from distrec.randomness import uniforms
from distrec.storage import Place, map_arrow, write_arrow


@dataclass(frozen=True)
class StagedLanes:
    """Parquet files in a subfolder `lane=N` for each lane that has rows."""

    folder: Place
    schema: pa.Schema

    def read(self, lane: int) -> pa.Table:
        return open_staged(self.folder / f"lane={lane}", self.schema).to_table(use_threads=False)


@dataclass(frozen=True)
class LaneSummary:
    rows: tuple[int, int, int]
    own_rows: tuple[int, int, int]
    """Without those of an earlier run."""
    repeated_in_test: int
    """Rows of a given test file that are in an earlier part too."""
    numbers: dict[str, Piece]
    """Of the label and the numeric context, over the training rows."""


@dataclass(frozen=True)
class LaneWriter:
    prepared: Place
    lanes: int
    rows: StagedLanes
    candidates: StagedLanes | None
    also_had: StagedLanes | None
    """Items that users have, though they are in no row; see `histories.Standing`."""
    user_attributes: Place
    context: list[Field]
    task: Task
    has_one_row_a_pair: bool
    replay: float
    test_is_given: bool

    def __call__(self, lane: int) -> LaneSummary:
        also_had = self._with_item_codes(self.also_had.read(lane)) if self.also_had else None
        rows, parts = self._encoded(self._with_item_codes(self.rows.read(lane)), also_had)
        own_train, own_validation, own_test = np.bincount(parts, minlength=len(Part)).tolist()
        if also_had and self.replay:
            rows, parts = with_earlier_validation(rows, parts, also_had)
        by_part = [rows.filter(parts == part) for part in Part]
        train, validation, test = by_part
        if self.candidates:
            by_part[Part.TEST] = test.append_column(
                "candidates", self._candidates(test, self.candidates.read(lane))
            )
        if self.task == "click" and {"user", "item"} <= set(rows.column_names):
            by_part[Part.TRAIN] = train.append_column(layout.HISTORY_END, _earlier_clicks(train))
        if also_had and self.replay:
            by_part[Part.TRAIN] = with_replay(train, rows, also_had, self.replay)
        for part, part_rows in zip(Part, by_part, strict=True):
            write_arrow(layout.rows_path(self.prepared, lane, part), part_rows)
        if "user" in rows.column_names:
            self._write_users(lane, rows, parts, also_had)

        numeric = [column.name for column in rows.schema if column.type == pa.float64()]
        return LaneSummary(
            rows=(len(by_part[Part.TRAIN]), len(validation), len(test)),
            own_rows=(own_train, own_validation, own_test),
            repeated_in_test=self._repeats(test, pa.concat_tables([train, validation])),
            numbers={name: Piece.of(train[name].to_numpy()) for name in numeric},
        )

    @cached_property
    def _vocabulary(self) -> Callable[[str], Vocabulary]:
        features = self.prepared / layout.FEATURES
        return cache(lambda field: Vocabulary.load(layout.vocabulary_path(features, field)))

    @cached_property
    def _users(self) -> pa.RecordBatch:
        return map_arrow(self.user_attributes)

    def _with_item_codes(self, staged: pa.Table) -> pa.Table:
        if "item" not in staged.column_names:
            return staged
        codes = pa.array(self._vocabulary("item").encode(staged["item"]))
        return staged.set_column(staged.column_names.index("item"), "item", codes)

    def _encoded(self, staged: pa.Table, also_had: pa.Table | None) -> tuple[pa.Table, Indices]:
        """The stored columns in the stored order, and each row's part."""
        names = staged.column_names
        columns = {name: staged[name] for name in ("user", "item", "label", "time") if name in names}
        keys = {
            name: staged[name].to_numpy() for name in ("position", "time", "part", "user") if name in names
        }
        if self.task == "click" and "user" in names and "time" not in names:
            # The file may have its clicks first, and histories would show it.
            keys["position"] = uniforms(0, keys["position"])
        if also_had and self.has_one_row_a_pair:
            keys["part"] = np.where(were_trained_on(staged, also_had), Part.TRAIN, keys["part"])
        order = np.lexsort([*keys.values()])
        rows = pa.table(columns | encode(staged, self.context, self._vocabulary))
        return rows.take(order), keys["part"][order]

    def _repeats(self, test: pa.Table, earlier: pa.Table) -> int:
        """Where a pair may come many times, a repeat is the same row. Clicks need times to tell that."""
        if not self.test_is_given or (
            self.task == "click" and not {"user", "time"} <= set(test.column_names)
        ):
            return 0
        keys = ["user", "item"]
        if not self.has_one_row_a_pair:
            keys = [column.name for column in test.schema if not pa.types.is_large_list(column.type)]
        return len(
            test.select(keys).join(earlier.select(keys), keys, join_type="left semi", use_threads=False)
        )

    def _write_users(self, lane: int, rows: pa.Table, parts: Indices, also_had: pa.Table | None) -> None:
        attributes = self._users.take(np.arange(lane, len(self._users), self.lanes))
        columns = dict(zip(attributes.schema.names, attributes.columns, strict=True))
        if "item" in rows.column_names:
            trained_items = self._vocabulary("item").count(Tier.RARE)
            columns |= item_lists(
                rows, parts, also_had, self.task, self.lanes, len(attributes), trained_items
            )
        write_arrow(layout.users_path(self.prepared / layout.FEATURES, lane), pa.table(columns))

    def _candidates(self, test: pa.Table, staged: pa.Table) -> pa.Array:
        """Each user's rivals, listed on their first test row. An item does not compete with itself."""
        staged = staged.group_by(["user", "item"], use_threads=False).aggregate([])
        users, first_rows = np.unique(test["user"].to_numpy(), return_index=True)
        if len(absent := np.setdiff1d(users, staged["user"].to_numpy())):
            [user] = self._vocabulary("user").decode(absent[:1]).to_pylist()
            raise InputError(f'eval.candidates has no row for the test user "{user}". Give each one some.')
        pairs = np.sort(pairs_of(self._with_item_codes(staged)))
        owners, items = unpack_pairs(pairs[~np.isin(pairs, pairs_of(test))])
        is_tested = np.isin(owners, users)
        rows = first_rows[np.searchsorted(users, owners[is_tested])]
        return as_lists(items[is_tested], np.bincount(rows, minlength=len(test)))


def _earlier_clicks(rows: pa.Table) -> pa.Array:
    """For each row, how many clicks its user had before its time.

    A training row's history ends there. Were it all clicks but the row's own, the gap would tell the label.
    """
    clicks, places = rows["label"].to_numpy().astype(np.int32), np.arange(len(rows))
    before = np.cumsum(clicks, dtype=np.int32) - clicks
    new_user = np.diff(rows["user"].to_numpy(), prepend=-1) != 0
    times = rows["time"].to_numpy() if "time" in rows.column_names else places
    new_time = new_user | (np.diff(times, prepend=0) != 0)
    user_start, time_start = (np.maximum.accumulate(places * is_new) for is_new in (new_user, new_time))
    return pa.array(before[time_start] - before[user_start])
