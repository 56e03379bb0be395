"""Tables on disk, keyed by global row, so that any number of workers can read what any number wrote.

A table is a directory of Arrow files `START-of-STRIDE.arrow`, each with the rows START, START + STRIDE, and
so on. A file has one record batch for each slice of its rows, so no table passes through memory whole.
"""

import math
from collections.abc import Iterable, Mapping, Sequence
from functools import cache

import numpy as np
import pyarrow as pa
import torch
from torch import Tensor

from distrec.data.bags import Indices, offsets_of
from distrec.data.jagged import ScoringInputs, download_bags
from distrec.data.unique import find_unique
from distrec.embeddings.table import Table, list_row_slices
from distrec.errors import InputError
from distrec.kernels.interface import JaggedTensor, get_kernels
from distrec.kernels.tensors import to_device
from distrec.storage import Place, children, map_arrow_batches, write_arrow_batches

_CPU = torch.device("cpu")


def save_rows(directory: Place, arrays: Mapping[str, Tensor], start: int = 0, stride: int = 1) -> None:
    """Write `arrays`, which hold the rows `start`, `start + stride`, and so on."""
    row_bytes = sum(array.shape[1:].numel() * array.itemsize for array in arrays.values())
    slices = list_row_slices(len(arrays["weights"]), row_bytes)
    save_row_slices(
        directory, ({name: array[rows] for name, array in arrays.items()} for rows in slices), start, stride
    )


def save_row_slices(
    directory: Place, slices: Iterable[Mapping[str, Tensor]], start: int, stride: int
) -> None:
    """Write consecutive slices of the arrays that `save_rows` takes."""
    batches = (
        pa.record_batch({name: _to_arrow(array) for name, array in arrays.items()}) for arrays in slices
    )
    write_arrow_batches(directory / _get_file_name(start, stride), batches)


class _MappedFile:
    """The batches of one file, addressed as one array."""

    def __init__(self, batches: list[pa.RecordBatch]) -> None:
        self.schema = batches[0].schema
        self._batches = batches
        self._offsets = offsets_of(np.array([len(batch) for batch in batches]))
        self.row_count = int(self._offsets[-1])

    def take(self, name: str, indices: Indices) -> np.ndarray:
        if len(self._batches) == 1:
            return _to_numpy(self._batches[0][name])[indices]
        order = np.argsort(indices)
        sorted_indices = indices[order]
        if len(indices) and sorted_indices[-1] >= self.row_count:
            raise IndexError(f"Row {sorted_indices[-1]} is out of range for a file of {self.row_count} rows.")
        bounds = sorted_indices.searchsorted(self._offsets)
        first_array = _to_numpy(self._batches[0][name])
        values = np.empty((len(indices), *first_array.shape[1:]), first_array.dtype)
        for batch in np.flatnonzero(np.diff(bounds)).tolist():
            members = slice(bounds[batch], bounds[batch + 1])
            values[order[members]] = _to_numpy(self._batches[batch][name])[
                sorted_indices[members] - self._offsets[batch]
            ]
        return values


class StoredRows:
    """One table's files. Each is mapped when it is needed, so from S3 only those are fetched."""

    def __init__(self, directory: Place) -> None:
        self._directory = directory
        self._get_file = cache(self._map_file)
        names = {file.name for file in children(directory)}
        first_name = next((name for name in names if name.startswith("0-of-")), "0-of-1.arrow")
        self._stride = int(first_name.removeprefix("0-of-").removesuffix(".arrow"))
        if missing := {_get_file_name(start, self._stride) for start in range(self._stride)} - names:
            raise self._make_damage_error(f"it lacks {min(missing)}")

    @property
    def array_names(self) -> list[str]:
        return self._get_file(0).schema.names

    @property
    def row_count(self) -> int:
        return sum(self._get_file(start).row_count for start in range(self._stride))

    def take(self, name: str, rows: Indices) -> Tensor:
        """Return those global `rows` of the array `name`."""
        if self._stride == 1 or not len(rows):
            return torch.from_numpy(self._get_file(0).take(name, rows))
        indices, starts = np.divmod(rows, self._stride)
        parts = [
            self._get_file(start).take(name, indices[starts == start]) for start in np.unique(starts).tolist()
        ]
        values = np.empty((len(rows), *parts[0].shape[1:]), parts[0].dtype)
        values[np.argsort(starts, kind="stable")] = np.concatenate(parts)
        return torch.from_numpy(values)

    def copy_into(self, arrays: Mapping[str, Tensor], rows: range) -> None:
        """Fill each of `arrays` with its `rows`, one file and one slice at a time."""
        period = self._stride // math.gcd(rows.step, self._stride)  # Rows this far apart share a file.
        for offset, first_row in enumerate(rows[:period]):
            file = self._map_file(first_row % self._stride)
            file_rows = rows[offset::period]
            for name, array in arrays.items():
                for bounds in list_row_slices(len(file_rows), array.shape[1:].numel() * array.itemsize):
                    slice_rows = file_rows[bounds]
                    indices = np.arange(slice_rows.start, slice_rows.stop, slice_rows.step) // self._stride
                    array[offset::period][bounds] = torch.from_numpy(file.take(name, indices))

    def _map_file(self, start: int) -> _MappedFile:
        try:
            return _MappedFile(map_arrow_batches(self._directory / _get_file_name(start, self._stride)))
        except (FileNotFoundError, pa.ArrowInvalid) as error:
            raise self._make_damage_error(error) from None

    def _make_damage_error(self, cause: object) -> InputError:
        return InputError(f"{self._directory} is not whole: {cause}. If it is a copy, copy it again.")


class StoredTables:
    """A finished model's tables. A lookup reads only the unique rows that it needs, and pools on `device`."""

    def __init__(self, directory: Place, tables: Sequence[Table], device: torch.device = _CPU) -> None:
        self._tables = [(table, StoredRows(directory / table.name)) for table in tables]
        self._device = device
        self._kernels = get_kernels(device)

    def read(self, inputs: ScoringInputs) -> dict[str, Tensor]:
        pooled = {}
        for table, stored in self._tables:
            if table.field.name not in inputs:
                continue
            bags = download_bags(inputs[table.field.name])
            rows, inverse_indices = find_unique(bags.ids)
            embeddings = stored.take("weights", rows).to(self._device)
            pooled[table.name] = embeddings.new_zeros((len(bags), embeddings.shape[1]))
            if len(rows):
                ids, offsets = (
                    to_device(array, self._device, np.int32) for array in (inverse_indices, bags.offsets)
                )
                jagged = JaggedTensor(ids, offsets, to_device(bags.weights, self._device, np.float32))
                self._kernels.embedding_bag_forward(embeddings, jagged, pooled[table.name])
        return pooled


def _get_file_name(start: int, stride: int) -> str:
    return f"{start}-of-{stride}.arrow"


def _to_arrow(array: Tensor) -> pa.Array:
    values = pa.array(array.cpu().numpy().reshape(-1))
    return values if array.ndim == 1 else pa.FixedSizeListArray.from_arrays(values, array.shape[1])


def _to_numpy(column: pa.Array) -> np.ndarray:
    if pa.types.is_fixed_size_list(column.type):
        return column.values.to_numpy().reshape(-1, column.type.list_size)
    return column.to_numpy()
