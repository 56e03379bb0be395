"""Gathering rows from the memory-mapped partitions, with a fixed number of calls for all columns.

A step takes rows from every partition. With one call for each column of each partition, Python would take
longer than the copies, and the reader threads would wait for the GIL.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import torch
from numba import njit
from numpy.typing import NDArray
from torch import Tensor

from distrec.data.bags import Indices


class Columns(NamedTuple):
    """Gathered rows, by column name."""

    scalars: dict[str, Tensor]
    list_offsets: dict[str, Tensor]
    """The bounds of each row's list in `list_values`."""
    list_values: Tensor


class _MappedPartition:
    """A partition's file as one array, and the index at which each column starts in it."""

    def __init__(
        self, rows: pa.RecordBatch, narrow: Sequence[str], wide: Sequence[str], lists: Sequence[str]
    ) -> None:
        narrow_arrays = [rows[name].to_numpy() for name in narrow]
        wide_arrays = [rows[name].to_numpy() for name in wide]
        list_offsets = [rows[name].offsets.to_numpy() for name in lists]
        bound_arrays = [offsets[:-1] for offsets in list_offsets] + [offsets[1:] for offsets in list_offsets]
        value_arrays = [rows[name].values.to_numpy() for name in lists]
        arrays = [array for array in narrow_arrays + wide_arrays + bound_arrays + value_arrays if len(array)]
        start = min((array.ctypes.data for array in arrays), default=0)
        end = max((array.ctypes.data + array.nbytes for array in arrays), default=0)
        # All of these buffers lie in the file's one mapping, and Arrow pads each to 8 bytes.
        mapping = pa.foreign_buffer(start, end - start + -end % 8, base=rows) if arrays else b""
        self.narrow_words = np.frombuffer(mapping, np.int32)
        self.wide_words = np.frombuffer(mapping, np.int64)
        self.narrow_starts, self.wide_starts, self.bound_starts, self.value_starts = (
            np.array([(array.ctypes.data - start) // array.itemsize for array in group], np.int64)
            for group in (narrow_arrays, wide_arrays, bound_arrays, value_arrays)
        )


class ColumnReader:
    """Reads the columns `names`, which hold int32 codes, lists of them, or 64-bit numbers."""

    def __init__(self, partitions: Sequence[pa.RecordBatch], names: Sequence[str], pins_memory: bool) -> None:
        schema = partitions[0].schema
        self._lists = [name for name in names if pa.types.is_large_list(schema.field(name).type)]
        self._narrow = [name for name in names if schema.field(name).type == pa.int32()]
        wide_types = {pa.int64(): torch.int64, pa.float64(): torch.float64}
        self._wide = {
            name: wide_types[schema.field(name).type]
            for name in names
            if name not in self._lists + self._narrow
        }
        self._partitions = [
            _MappedPartition(rows, self._narrow, [*self._wide], self._lists) for rows in partitions
        ]
        self._pins_memory = pins_memory

    def read(self, partition_rows: Sequence[Indices], partition_targets: Sequence[Indices]) -> Columns:
        """Return row `partition_rows[p][i]` of partition p at index `partition_targets[p][i]`.

        The result has one more row, of zeros and empty lists, for padding to refer to.
        """
        row_count = 1 + sum(map(len, partition_rows))
        narrow = self._allocate((len(self._narrow), row_count), torch.int32)
        wide = self._allocate((len(self._wide), row_count), torch.int64)
        bounds = np.empty((2 * len(self._lists), row_count), np.int64)
        outputs = narrow.numpy(), wide.numpy(), bounds
        for output in outputs:
            output[:, -1] = 0
        requests = list(zip(self._partitions, partition_rows, partition_targets, strict=True))
        for partition, rows, targets in requests:
            starts = partition.narrow_starts, partition.wide_starts, partition.bound_starts
            _gather_scalars(partition.narrow_words, partition.wide_words, *starts, rows, targets, *outputs)

        list_starts, list_ends = np.split(bounds, 2)
        offsets = self._allocate((list_starts.size + 1,), torch.int64)
        offsets_array = offsets.numpy()
        offsets_array[0] = 0
        np.cumsum(list_ends - list_starts, out=offsets_array[1:])
        values = self._allocate((offsets_array[-1] + 1,), torch.int32)
        values_array = values.numpy()
        values_array[-1] = 0
        for partition, _, targets in requests if self._lists else ():
            _gather_lists(
                partition.narrow_words,
                partition.value_starts,
                list_starts,
                targets,
                offsets_array,
                values_array,
            )

        scalars = dict(zip(self._narrow, narrow, strict=True))
        scalars |= {
            name: words.view(dtype) for (name, dtype), words in zip(self._wide.items(), wide, strict=True)
        }
        list_offsets = {
            name: offsets[index * row_count : (index + 1) * row_count + 1]
            for index, name in enumerate(self._lists)
        }
        return Columns(scalars, list_offsets, values)

    def _allocate(self, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        return torch.empty(shape, dtype=dtype, pin_memory=self._pins_memory)


@njit(cache=True, nogil=True)
def _gather_scalars(
    narrow_words: NDArray[np.int32],
    wide_words: Indices,
    narrow_starts: Indices,
    wide_starts: Indices,
    bound_starts: Indices,
    rows: Indices,
    targets: Indices,
    narrow: NDArray[np.int32],
    wide: Indices,
    bounds: Indices,
) -> None:
    _gather_columns(narrow_words, narrow_starts, rows, targets, narrow)
    _gather_columns(wide_words, wide_starts, rows, targets, wide)
    _gather_columns(wide_words, bound_starts, rows, targets, bounds)


@njit(cache=True, nogil=True)
def _gather_columns(
    words: NDArray[np.integer], starts: Indices, rows: Indices, targets: Indices, output: NDArray[np.integer]
) -> None:
    for column, start in enumerate(starts):
        for index in range(len(rows)):
            output[column, np.uint64(targets[index])] = words[np.uint64(start + rows[index])]


@njit(cache=True, nogil=True)
def _gather_lists(
    words: NDArray[np.int32],
    value_starts: Indices,
    list_starts: Indices,
    targets: Indices,
    offsets: Indices,
    output: NDArray[np.int32],
) -> None:
    for column, value_start in enumerate(value_starts):
        for target in targets:
            list_index = column * list_starts.shape[1] + target
            source, destination = (
                np.uint64(value_start + list_starts[column, target]),
                np.uint64(offsets[list_index]),
            )
            for offset in range(np.uint64(offsets[list_index + 1] - offsets[list_index])):
                output[destination + offset] = words[source + offset]
