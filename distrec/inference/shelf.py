"""The items that may be recommended in one call: the catalogue, with new ones added and others taken away."""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from distrec.data.bags import Indices
from distrec.data.features import FeatureStore
from distrec.data.schema import UNKNOWN
from distrec.inference.frames import TableLike
from distrec.inference.reading import Reading
from distrec.progress import Note, Observer


@dataclass(frozen=True)
class Shelf:
    among: Indices | None = None
    """Their sorted codes, if they are not just the catalogue."""
    new_ids: pa.Array | None = None
    """Of those that the vocabulary lacks. Their codes go on from its last."""
    given: pa.RecordBatch | None = None
    """Attributes that replace or follow the stored ones, with their codes under "item"."""

    @classmethod
    def of(
        cls,
        features: FeatureStore,
        reading: Reading,
        observe: Observer,
        allow: TableLike | None,
        deny: TableLike | None,
        new_items: TableLike | None,
    ) -> Self:
        if allow is None and deny is None and new_items is None:
            return cls()
        shelf, among = cls(), np.arange(1, features.schema.catalogue + 1)
        if new_items is not None:
            typed = reading.new_items(new_items, observe)
            shelf = cls(
                new_ids=typed["item"]
                .filter(shelf.encode(features, typed["item"]) == UNKNOWN)
                .combine_chunks()
            )
            codes = shelf.encode(features, typed["item"])
            shelf = replace(
                shelf, given=reading.encode(typed).set_column(0, "item", pa.array(codes, pa.int32()))
            )
            among = np.union1d(among, codes)
        for name, given in (("allow", allow), ("deny", deny)):
            if given is not None:
                listed = shelf.encode(features, reading.ids("item", given, observe)["item"])
                if absent := len(listed) - np.count_nonzero(np.isin(listed, among)):
                    observe(Note(f"{absent:,} of {len(listed):,} items to {name} are not on offer anyway"))
                among = among[np.isin(among, listed, invert=name == "deny")]
        return replace(shelf, among=among)

    def features(self, stored: FeatureStore) -> FeatureStore | None:
        """With the given attributes, if there are any."""
        if self.given is None:
            return None
        rows = np.arange(len(stored.items) + len(self.new_ids or ()))
        rows[self.given["item"].to_numpy()] = len(stored.items) + np.arange(len(self.given))
        own = stored.items.select(self.given.schema.names)
        return stored.with_items(pa.concat_batches([own, self.given.cast(own.schema)]).take(rows))

    def encode(self, features: FeatureStore, ids: pa.Array | pa.ChunkedArray) -> Indices:
        codes = (known := features.vocabulary("item")).encode(ids).astype(np.int64)
        if self.new_ids:
            places = (
                pc.index_in(ids.cast(pa.string()), self.new_ids.cast(pa.string())).fill_null(-1).to_numpy()
            )
            codes = np.where(places < 0, codes, len(known) + 1 + places)
        return codes

    def ids(self, features: FeatureStore) -> pa.Array:
        """The one at index i has the code i + 1. They are text, if any is."""
        known = features.vocabulary("item").values
        if not self.new_ids:
            return known
        common = known.type if self.new_ids.type == known.type else pa.large_string()
        return pa.concat_arrays([known.cast(common), self.new_ids.cast(common)])
