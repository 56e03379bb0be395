"""One worker's share of a prepared folder."""

from functools import cache

import pyarrow as pa

from distrec.data import layout
from distrec.data.features import FeatureStore
from distrec.data.schema import Part
from distrec.errors import InputError
from distrec.storage import Place, map_arrow


class PartitionedDataset:
    """Worker r of W owns the lanes r, r + W, ...: their users, and all of those users' rows."""

    def __init__(self, folder: Place, rank: int = 0, world_size: int = 1) -> None:
        self.folder = folder
        self.manifest = layout.Manifest.load(folder)
        self.features = FeatureStore(folder / layout.FEATURES)
        self.schema = self.features.schema
        if world_size > self.schema.lanes:
            raise InputError(
                f"cluster.workers: this data has {self.schema.lanes} lanes, and a worker needs at least one. "
                f"Use at most {self.schema.lanes} workers."
            )
        self.owned = range(rank, self.schema.lanes, world_size)
        self.rows = cache(self._rows)

    def _rows(self, part: Part) -> list[pa.RecordBatch]:
        """The mapped rows of each owned lane."""
        return [map_arrow(layout.rows_path(self.folder, lane, part)) for lane in self.owned]
