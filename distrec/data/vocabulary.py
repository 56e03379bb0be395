"""The mapping between the user's values and dense integer codes."""

from enum import IntEnum
from itertools import pairwise
from typing import Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from distrec.data.schema import UNKNOWN
from distrec.storage import Place, map_arrow, write_arrow

_PLAIN_INTEGER = r"^(0|-?[1-9][0-9]*)$"
_INT64 = np.iinfo(np.int64)


class Tier(IntEnum):
    """The first place where a value occurs. Held-out values come last, so they shift no other code."""

    TRAINING = 0
    RARE = 1
    """In too few training rows for a table row of its own."""
    ATTRIBUTES = 2
    VALIDATION = 3
    TEST = 4
    ELSEWHERE = 5
    """In rows that were set aside, or that the run behind a warm start held out."""


class Vocabulary:
    """Values, int64 or text, sorted by tier and then by value. The value at index i has code i + 1."""

    def __init__(self, entries: pa.RecordBatch) -> None:
        self._entries = entries
        self.values: pa.Array = entries["value"]
        self._tier_ends = np.searchsorted(entries["tier"].to_numpy(), np.array(list(Tier), np.int8), "right")

    @classmethod
    def build(cls, values: pa.Array | pa.ChunkedArray, tiers: pa.Array | NDArray[np.integer]) -> Self:
        """Number the distinct values, each in the lowest tier that it has."""
        value_type = pa.int64() if pa.types.is_integer(values.type) else pa.large_string()
        entries = pa.table({"value": values.cast(value_type), "tier": tiers}).drop_null()
        entries = entries.group_by("value").aggregate([("tier", "min")])
        entries = entries.sort_by([("tier_min", "ascending"), ("value", "ascending")])
        value, tier = entries["value"], entries["tier_min"].cast(pa.int8())
        return cls(pa.record_batch({"value": value.combine_chunks(), "tier": tier.combine_chunks()}))

    @classmethod
    def of_training(cls, values: pa.Array | pa.ChunkedArray) -> Self:
        return cls.build(values, np.full(len(values), Tier.TRAINING))

    @classmethod
    def load(cls, path: Place) -> Self:
        return cls(map_arrow(path))

    def save(self, path: Place) -> None:
        write_arrow(path, pa.table(self._entries))

    @property
    def tiers(self) -> NDArray[np.int8]:
        return self._entries["tier"].to_numpy()

    def __len__(self) -> int:
        return len(self.values)

    def count(self, through: Tier) -> int:
        """How many values there are in the tiers up to this one."""
        return int(self._tier_ends[through])

    def decode(self, codes: NDArray[np.integer]) -> pa.Array:
        return self.values.take(codes - 1)

    def encode(self, values: pa.Array | pa.ChunkedArray) -> NDArray[np.int32]:
        """The code of each value, or UNKNOWN. A binary search, so it reads little of a mapped file."""
        if isinstance(values, pa.ChunkedArray):
            values = values.combine_chunks()
        encoded = pc.dictionary_encode(values, null_encoding="encode")
        distinct = self._as_own_type(encoded.dictionary)
        codes = np.full(len(distinct), UNKNOWN, np.int32)
        for start, stop in pairwise([0, *self._tier_ends.tolist()]):
            if start < stop:
                tier = self.values[start:stop]
                places = np.minimum(pc.search_sorted(tier, distinct).fill_null(0).to_numpy(), len(tier) - 1)
                found = pc.equal(tier.take(places), distinct).fill_null(False).to_numpy(zero_copy_only=False)
                codes[found] = start + 1 + places[found]
        return codes[encoded.indices.to_numpy()]

    def _as_own_type(self, values: pa.Array) -> pa.Array:
        if self.values.type == pa.int64() and values.type != pa.int64():
            return plain_integers(values.cast(pa.string()))
        return values.cast(self.values.type)


def plain_integers(text: pa.Array) -> pa.Array:
    """Text as int64 where that loses nothing, and null elsewhere: "7" is 7, but "007" is not."""
    short = pc.and_(pc.match_substring_regex(text, _PLAIN_INTEGER), pc.less_equal(pc.binary_length(text), 20))
    wide = pa.decimal128(20)
    numbers = pc.if_else(short, text, None).cast(wide)
    low, high = (pa.scalar(str(bound)).cast(wide) for bound in (_INT64.min, _INT64.max))
    fits = pc.and_(pc.greater_equal(numbers, low), pc.less_equal(numbers, high))
    return pc.if_else(fits, numbers, None).cast(pa.int64())
