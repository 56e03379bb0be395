"""The host's part of a chunk of steps: reading its rows, and the stored lists of its users and items.

Nothing here grows with the dataset, so the data may be larger than the memory of the host or the device.
"""

import dataclasses
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from distrec.data import layout
from distrec.data.bags import Bags, Indices, Inputs, offsets_of
from distrec.data.column_reader import ColumnReader, Columns
from distrec.data.negatives import draw_shared
from distrec.data.sampler import Sample, Sampler
from distrec.data.schema import UNKNOWN, History, Part, Raters
from distrec.data.unique import find_unique
from distrec.randomness import uniforms


@dataclass
class RawChunk:
    """Arrays by target have one more entry than there are targets, for padding to refer to."""

    epoch: int
    steps: range
    sample: Sample
    columns: Columns
    user_indices: Indices | None = None
    """By target, the index of its user among the chunk's unique users, to which the lists below belong."""
    item_indices: Indices | None = None
    """The same for the items, if the model has raters."""
    user_attributes: Inputs = dataclasses.field(default_factory=dict)
    positives: tuple[NDArray[np.int32], Indices] | None = None
    pooled_bags: Inputs = dataclasses.field(default_factory=dict)
    """The history of each unique user, and the raters of each unique item."""
    history_ends: Indices | None = None
    """For each unique user of click data, the `history_end` at which their bag in `pooled_bags` ends."""
    sequences: Bags | None = None
    """The item codes of each example's sequence."""
    shared_items: Indices | None = None
    """[2, steps, shared items]: the sorted negatives of a sampled softmax, before and after ID dropout."""


class ChunkReader:
    """`read` is thread-safe."""

    def __init__(self, sampler: Sampler, pins_memory: bool) -> None:
        self._sampler = sampler
        self._features = sampler.dataset.features
        fields = sampler.fields
        partitions = sampler.dataset.rows(Part.TRAIN)
        names = [
            "user",
            "item",
            layout.HISTORY_END,
            *(field.name for field in fields if field.side == "context"),
        ]
        names += [] if self._features.schema.task == "ranking" else ["label"]
        stored_names = [name for name in names if name in partitions[0].schema.names]
        self._columns = ColumnReader(partitions, stored_names, pins_memory)
        self._attributes = [
            field for field in fields if field.side == "user" and field.kind not in ("id", "history")
        ]
        self._histories = [field for field in fields if isinstance(field, History) and not field.is_sequence]
        self._raters = [field for field in fields if isinstance(field, Raters)]

    def read(self, epoch: int, steps: range) -> RawChunk:
        sampler = self._sampler
        sample = sampler.sample(epoch, steps)
        chunk = RawChunk(
            epoch, steps, sample, self._columns.read(sample.partition_rows, sample.partition_targets)
        )
        if self._attributes or self._histories or sampler.negative_count:
            self._read_users(chunk)
        if self._raters:
            items, chunk.item_indices = self._find_unique_codes(chunk, "item")
            for field in self._raters:
                chunk.pooled_bags[field.name] = self._features.get_training_bags(field, items)
        if sampler.sequence:
            assert sample.example_lengths is not None
            users = chunk.columns.scalars["user"].numpy()[offsets_of(sample.example_lengths)[:-1]]
            windows = pa.record_batch({"user": users, layout.HISTORY_END: sample.history_ends})
            chunk.sequences = self._features.get_sequences(sampler.sequence, windows, Part.TRAIN)
        if sampler.shared_item_count:
            chunk.shared_items = np.stack([self._draw_shared_items(epoch, step) for step in steps], axis=1)
        return chunk

    def _read_users(self, chunk: RawChunk) -> None:
        users, chunk.user_indices = self._find_unique_codes(chunk, "user")
        if self._attributes:
            rows = pa.record_batch({"user": users})
            chunk.user_attributes = self._features.query_inputs(self._attributes, rows, Part.TRAIN)
        if self._sampler.negative_count:
            chunk.positives = self._features.get_positives(users)
        growth = None
        if self._histories and layout.HISTORY_END in chunk.columns.scalars:
            # A click's history ends before the click, so a user's bag must span those of all their rows.
            ends = chunk.columns.scalars[layout.HISTORY_END].numpy()[:-1].astype(np.int64)
            chunk.history_ends = np.zeros_like(users)
            np.maximum.at(chunk.history_ends, chunk.user_indices[:-1], ends)
            first_ends = chunk.history_ends.copy()
            np.minimum.at(first_ends, chunk.user_indices[:-1], ends)
            growth = chunk.history_ends - first_ends
        for field in self._histories:
            max_lengths = growth + field.length if growth is not None and field.length else None
            chunk.pooled_bags[field.name] = self._features.get_training_bags(
                field, users, max_lengths, chunk.history_ends
            )

    def _find_unique_codes(self, chunk: RawChunk, name: str) -> tuple[Indices, Indices]:
        codes = chunk.columns.scalars[name].numpy().astype(np.int64)
        codes[-1] = codes[0]  # Code 0 is in partition 0, which another worker may own.
        return find_unique(codes)

    def _draw_shared_items(self, epoch: int, step: int) -> Indices:
        """They get ID dropout as the targets do, or the score of the unknown item could only rise."""
        sampler = self._sampler
        key = sampler.make_key("shared", epoch, step)
        items = draw_shared(key, self._features.schema.trained_items, sampler.shared_item_count - 1)
        is_dropped = uniforms(sampler.make_key("unknown and shared", key, "item"), items) < sampler.id_dropout
        return np.stack([items, np.where(is_dropped, UNKNOWN, items)])
