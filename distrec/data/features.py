"""The attributes and histories of users and items, and the model inputs that they make."""

import copy
from collections.abc import Iterator, Sequence
from functools import cache, cached_property
from types import ModuleType
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from distrec.data import layout
from distrec.data.bags import Bags, Indices, Inputs, offsets_of, spans_hold
from distrec.data.schema import UNKNOWN, Field, History, Part, Raters, Scale, Schema, signed_log
from distrec.data.spans import copy_spans, gathered
from distrec.data.vocabulary import Vocabulary
from distrec.storage import Place, map_arrow

_NUMERIC_CLIP = 5.0  # in standard deviations, so that one outlier cannot swamp the other fields
_UNLIMITED = np.iinfo(np.int64).max


class FeatureStore:
    """A `features` folder. Files are mapped on first use, so a worker opens only its own lanes."""

    def __init__(self, folder: Place) -> None:
        self.folder = folder
        self.schema = Schema.load(folder)
        self.vocabulary = cache(self._vocabulary)
        self.lane_users = cache(self._lane_users)

    def _vocabulary(self, field: str) -> Vocabulary:
        return Vocabulary.load(layout.vocabulary_path(self.folder, field))

    def _lane_users(self, lane: int) -> pa.RecordBatch:
        return map_arrow(layout.users_path(self.folder, lane))

    @cached_property
    def items(self) -> pa.RecordBatch:
        """Their attributes, by code."""
        return map_arrow(self.folder / layout.ITEMS)

    @cached_property
    def _raters(self) -> pa.RecordBatch:
        return map_arrow(self.folder / layout.RATERS)

    def with_items(self, items: pa.RecordBatch) -> FeatureStore:
        other = copy.copy(self)
        other.items = items
        return other

    def item_inputs(self, fields: Sequence[Field], items: Indices) -> Inputs:
        """The item-side `fields` of these item codes."""
        return {
            field.name: self._weighed(field, self.raters(items, field.length, field.is_rated))
            if isinstance(field, Raters)
            else _as_bags(field, self.items[field.name].take(items))
            for field in fields
            if field.side == "item"
        }

    def raters(self, items: Indices, limit: int = _UNLIMITED, with_labels: bool = False) -> Bags:
        """As rows of the users' tables. Any labels are the weights."""
        users, rows = self._raters["users"], table_rows(self.schema.fields["item"], items)
        starts, stops = users.offsets.to_numpy()[rows], users.offsets.to_numpy()[rows + 1]
        source = users, self._raters["labels"] if with_labels else None, np.arange(len(rows))
        return gathered([source], stops, offsets_of(np.minimum(stops - starts, limit)), None)

    def query_inputs(self, fields: Sequence[Field], rows: pa.RecordBatch, known: Part) -> Inputs:
        """The user and context `fields` of `rows`, with histories up to the end of the part `known`.

        Where the rows have a column for a user's attribute or history, it replaces what is stored. Context
        that they lack is unknown.
        """
        users = codes(rows, "user")
        of_users = (f.name for f in fields if f.side == "user" and f.kind not in ("id", "history"))
        stored = [name for name in of_users if name not in rows.schema.names]
        attributes = self.attributes("user", users, stored)
        inputs: Inputs = {}
        for field in fields:
            if isinstance(field, History):
                if field.is_sequence:
                    history = self.get_sequences(field, rows, known)
                    inputs |= self.item_inputs(fields, history.ids)
                else:
                    history = self._history_input(field, rows, known)
                inputs[field.name] = self._weighed(field, history.with_ids(table_rows(field, history.ids)))
            elif field.name == "user":
                inputs["user"] = Bags.of(table_rows(field, users))
            elif field.side != "item":
                inputs[field.name] = (
                    _as_bags(field, attributes[field.name])
                    if field.name in attributes
                    else _given(field, rows)
                )
        return inputs

    def get_training_bags(
        self,
        field: History | Raters,
        owners: Indices,
        max_lengths: Indices | None = None,
        history_ends: Indices | None = None,
    ) -> Bags:
        """Return the training history of each user, or the raters of each item, in `owners`.

        The IDs are codes, not table rows, and the weights are not yet divided by the root of the length.
        """
        limit = (field.length or _UNLIMITED) if max_lengths is None else max_lengths
        if isinstance(field, Raters):
            bags = self.raters(owners, field.length, field.is_rated)
        else:
            bags = self.histories(owners, Part.TRAIN, limit, ends=history_ends, with_labels=field.is_rated)
        return self._standardised(field, bags)

    def get_sequences(self, field: History, rows: pa.RecordBatch, known: Part) -> Bags:
        """Return the item codes of each row's sequence. An empty sequence becomes one unknown item."""
        return self._history_input(field, rows, known).or_unknown()

    def get_positives(self, users: Indices) -> tuple[NDArray[np.int32], Indices]:
        """Return the sorted training items of all `users`, concatenated, and the offsets of each user's."""
        partitions = list(self._by_lane(users))
        ends, lengths = np.zeros_like(users), np.zeros_like(users)
        for partition, members, slots in partitions:
            bounds = partition["positives"].offsets.to_numpy()
            ends[members] = bounds[slots + 1]
            lengths[members] = ends[members] - bounds[slots]
        offsets = offsets_of(lengths)
        items = np.empty(offsets[-1], np.int32)
        for partition, members, _ in partitions:
            copy_spans(partition["positives"].values.to_numpy(), members, ends, offsets, items)
        return items, offsets

    def _weighed(self, field: Field, bags: Bags) -> Bags:
        return self._standardised(field, bags).normalised(0.5)

    def _standardised(self, field: Field, bags: Bags) -> Bags:
        scale = self.schema.label
        return (
            Bags(bags.ids, bags.offsets, (bags.weights - scale.mean) / scale.std) if field.is_rated else bags
        )

    def _history_input(self, field: History, rows: pa.RecordBatch, known: Part) -> Bags:
        """If the rows have items, each history leaves out its own row's: it would give the label away."""
        limit, names = field.length or _UNLIMITED, rows.schema.names
        if field.name in names:
            return Bags.of_lists(rows[field.name]).latest(limit)
        own, ends = (codes(rows, name) if name in names else None for name in ("item", layout.HISTORY_END))
        # Each item of a long window is followed by a target, so it cannot reach back into an earlier run's.
        limits = np.minimum(ends, limit) if ends is not None and field.targets > 1 else limit
        return self.histories(codes(rows, "user"), known, limits, own, ends, field.is_rated, as_input=True)

    def histories(
        self,
        users: Indices,
        known: Part | None,
        limit: int | Indices = _UNLIMITED,
        without: Indices | None = None,
        ends: Indices | None = None,
        with_labels: bool = False,
        as_input: bool = False,
    ) -> Bags:
        """Each user's last `limit` items, oldest first: to the end of the part `known`, or of their first
        `ends` rows. With no part, they have the items that were set aside too. Any labels are the weights.

        `as_input` to a model of ratings, a user who has training rows has only those. It has fitted their
        sum as it would a vector of the user's own, and held-out items would push them out of the `limit`.
        """
        lanes = list(self._by_lane(users))
        stops, lengths = np.zeros_like(users), np.zeros_like(users)
        for lane, members, slots in lanes:
            bounds = lane["history"].offsets.to_numpy()
            if ends is not None:
                lengths[members] = lane["earlier"].to_numpy()[slots] + ends[members]
            elif known is None:
                lengths[members] = bounds[slots + 1] - bounds[slots]
            else:
                lengths[members] = lane[f"through_{known.key}"].to_numpy()[slots]
            if as_input and self.schema.task == "rating":
                trained = lane["through_train"].to_numpy()[slots]
                lengths[members] = np.where(trained, trained, lengths[members])
            stops[members] = bounds[slots]
        stops += lengths
        offsets = offsets_of(np.minimum(lengths, limit))
        sources = [
            (lane["history"], lane["labels"] if with_labels else None, members) for lane, members, _ in lanes
        ]
        return gathered(sources, stops, offsets, without)

    def has(self, users: Indices, items: Indices) -> NDArray[np.bool_]:
        """Whether each item is in its user's history, in any part."""
        found = np.zeros(len(users), bool)
        for lane, members, slots in self._by_lane(users) if self.schema.has("user", "item") else ():
            starts, ends = lane["history"].offsets.to_numpy()[slots], lane["through_test"].to_numpy()[slots]
            found[members] = spans_hold(
                lane["history"].values.to_numpy(), starts, starts + ends, items[members]
            )
        return found

    def held_out_in(self, users: Indices, items: Indices) -> Indices:
        """For each pair, the held-out part that has it, or TRAIN if none does."""
        parts = np.full(len(users), Part.TRAIN)
        if not self.schema.has("user", "item"):
            return parts
        for lane, members, slots in self._by_lane(users):
            for part in (Part.VALIDATION, Part.TEST):
                offsets, held_out = lane[part.key].offsets.to_numpy(), lane[part.key].values.to_numpy()
                found = spans_hold(held_out, offsets[slots], offsets[slots + 1], items[members])
                parts[members[found]] = part
        return parts

    def attributes(self, side: str, ids: Indices, names: list[str]) -> dict[str, pa.Array]:
        """Those stored columns, for these codes of users or of items."""
        if side == "item" or not names:
            return {name: self.items[name].take(ids) for name in names}
        taken, order = [self.lane_users(0).select(names)[:0]], [ids[:0]]
        for lane, members, slots in self._by_lane(ids):
            taken.append(lane.select(names).take(slots))
            order.append(members)
        places = np.empty_like(ids)
        places[np.concatenate(order)] = np.arange(len(ids))
        return dict(zip(names, pa.concat_batches(taken).take(places).columns, strict=True))

    def _by_lane(self, users: Indices) -> Iterator[tuple[pa.RecordBatch, Indices, Indices]]:
        """For each lane with some of `users`: its table, their places in `users`, and their slots."""
        slots, lanes = np.divmod(users, self.schema.lanes)
        order = np.argsort(lanes.astype(np.uint16), kind="stable")  # 16-bit keys get a radix sort
        bounds = offsets_of(np.bincount(lanes))
        for lane in np.flatnonzero(np.diff(bounds)).tolist():
            members = order[bounds[lane] : bounds[lane + 1]]
            yield self.lane_users(lane), members, slots[members]


def codes(rows: pa.RecordBatch, name: str) -> Indices:
    """A column of integers. An id that the rows lack is unknown."""
    if name not in rows.schema.names:
        return np.full(len(rows), UNKNOWN)
    return rows[name].to_numpy().astype(np.int64)


def table_rows(field: Field, codes: NDArray[np.integer]) -> Indices:
    return np.where(codes < field.rows, codes, UNKNOWN).astype(np.int64, copy=False)


def has_unknown_id(
    schema: Schema, rows: pa.RecordBatch, sides: Sequence[str] = ("user", "item")
) -> NDArray[np.bool_]:
    """Whether each row has a user or an item with no table row of its own."""
    is_unknown = np.zeros(len(rows), bool)
    for side in filter(schema.has, sides):
        is_unknown |= table_rows(schema.fields[side], codes(rows, side)) == UNKNOWN
    return is_unknown


def _given(field: Field, rows: pa.RecordBatch) -> Bags:
    if field.name in rows.schema.names:
        return _as_bags(field, rows[field.name])
    return Bags.empty(len(rows)) if field.kind == "multi" else Bags.of(np.full(len(rows), UNKNOWN))


def _as_bags(field: Field, column: pa.Array) -> Bags:
    if field.kind == "multi":
        bags = Bags.of_lists(column)
        return bags.with_ids(table_rows(field, bags.ids)).normalised(1.0)
    if field.scale is None:
        return Bags.of(table_rows(field, column.to_numpy()))
    is_present, weights = standardize_numeric(field.scale, column.to_numpy(), np)
    return Bags.of(is_present, weights=weights)


def standardize_numeric(scale: Scale, values: Any, array_module: ModuleType) -> tuple[Any, Any]:
    """Return the table row and the weight of each value, using `array_module`, which is numpy or torch.

    A value scales row 1. A missing value, which is stored as NaN, is the unknown row with weight 1.
    """
    values = signed_log(values, array_module) if scale.logarithmic else values
    standardized = (values - scale.mean) / scale.std
    is_present = ~array_module.isnan(standardized)
    return is_present, array_module.where(is_present, standardized.clip(-_NUMERIC_CLIP, _NUMERIC_CLIP), 1.0)
