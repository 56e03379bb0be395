"""Click datasets for gpu.py, written directly in the prepared format to save the preparation."""

import math
from dataclasses import dataclass

import numpy as np
import pyarrow as pa

from distrec.data import layout
from distrec.data.bags import as_lists
from distrec.data.schema import Field, Part, Scale, Schema
from distrec.storage import write_arrow
from distrec.synthetic import Clicks

# The rows, and the IDs per sample, of each table of MLPerf's DLRM-DCNv2.
MLPERF_TABLES = [
    *[
        (40_000_000, 3),
        (39_060, 2),
        (17_295, 1),
        (7424, 2),
        (20_265, 6),
        (3, 1),
        (7122, 1),
        (1543, 1),
        (63, 1),
    ],
    *[
        (40_000_000, 7),
        (3_067_956, 3),
        (405_282, 8),
        (10, 1),
        (2209, 6),
        (11_938, 9),
        (155, 5),
        (4, 1),
        (976, 1),
    ],
    *[
        (14, 1),
        (40_000_000, 12),
        (40_000_000, 100),
        (40_000_000, 27),
        (590_152, 10),
        (12_973, 3),
        (108, 1),
        (36, 1),
    ],
]
NUMERIC_COUNT = 13
VALIDATION_FRACTION = 0.02
# Multiplying by a prime that is larger than any table scatters the frequent IDs over it.
_SCATTERING_PRIME = 2_654_435_761


@dataclass(frozen=True)
class ClickDataset:
    """The rows of `distrec.synthetic.Clicks`. `tables` has each categorical column's rows and IDs per sample.

    Partitions from `distinct_partition_count` on are hard links to the earlier ones.
    """

    tables: list[tuple[int, int]]
    partition_count: int
    partition_row_count: int
    distinct_partition_count: int | None = None

    def write(self, directory, executor):
        distinct_count = self.distinct_partition_count or self.partition_count
        list(executor.map(self._write_partition, [directory] * distinct_count, range(distinct_count)))
        for partition in range(distinct_count, self.partition_count):
            for part in Part:
                source = layout.rows_path(directory, partition % distinct_count, part)
                layout.rows_path(directory, partition, part).hardlink_to(source)
        self._make_schema().save(directory / layout.FEATURES)
        write_arrow(directory / layout.FEATURES / layout.ITEMS, pa.table({"item": pa.array([0], pa.int32())}))
        row_counts = [self._get_row_counts()] * self.partition_count
        layout.Manifest(fingerprint="", inputs={}, lane_rows=row_counts).save(directory)

    def _get_row_counts(self):
        return self.partition_row_count, math.ceil(VALIDATION_FRACTION * self.partition_row_count), 0

    def _write_partition(self, directory, partition):
        max_row_count = max(row_count for row_count, _ in self.tables)
        log = Clicks(len(self.tables), NUMERIC_COUNT, max_row_count)
        for part, row_count in zip(Part, self._get_row_counts(), strict=True):
            columns = log.rows(row_count, 0, np.random.default_rng([partition, part]))
            for name in ("label", *(f"n{index}" for index in range(NUMERIC_COUNT))):
                columns[name] = columns[name].astype(np.float64)
            for index, (table_row_count, id_count) in enumerate(self.tables):
                # As in MLPerf, a sample's further IDs are a fixed function of its first.
                ranks = columns[f"c{index}"][:, None] * table_row_count // max_row_count
                ranks = ranks + np.arange(id_count) * (table_row_count // id_count)
                codes = (1 + ranks * _SCATTERING_PRIME % table_row_count).astype(np.int32).ravel()
                columns[f"c{index}"] = (
                    as_lists(codes, np.full(row_count, id_count)) if id_count > 1 else codes
                )
            write_arrow(layout.rows_path(directory, partition, part), pa.table(columns))

    def _make_schema(self):
        fields = [Field(name=side, side=side, kind="id", column=None, rows=1) for side in ("user", "item")]
        scale = Scale(mean=2.2, std=1.3, logarithmic=True)
        for index in range(NUMERIC_COUNT):
            fields.append(
                Field(name=f"n{index}", side="context", kind="numeric", column=f"n{index}", scale=scale)
            )
        for index, (row_count, id_count) in enumerate(self.tables):
            kind = "multi" if id_count > 1 else "categorical"
            fields.append(
                Field(name=f"c{index}", side="context", kind=kind, column=f"c{index}", rows=1 + row_count)
            )
        return Schema(
            task="click",
            fields={field.name: field for field in fields},
            lanes=self.partition_count,
            catalogue=0,
            trained_items=0,
            label=Scale(mean=0.27, high=1),
        )
