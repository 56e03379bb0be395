"""The rows and the items' categories as sparse matrices, by table row; and work on such matrices."""

from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pyarrow as pa
import torch
from scipy.sparse import csr_array
from torch import Tensor
from torch.nn import functional

from distrec.data.dataset import PartitionedDataset
from distrec.data.features import FeatureStore, codes
from distrec.data.schema import Field, Part, Schema
from distrec.errors import InputError, suggest

_PIECES_FOR_A_THREAD = 8


def ratings(lanes: PartitionedDataset, part: Part = Part.TRAIN) -> csr_array:
    """[users, items], of this worker's lanes. A repeated pair has its mean, and a 0 is an entry too.

    Rows of an unknown or rare id are left out: pooled, they would tie together what has nothing in common.
    """
    rows = pa.concat_batches(lanes.rows(part))
    shape = lanes.schema.fields["user"].rows, lanes.schema.fields["item"].rows
    users, items = codes(rows, "user"), codes(rows, "item")
    known = (users < shape[0]) & (items < shape[1])
    labels = rows["label"].to_numpy()[known] if "label" in rows.schema.names else np.ones(known.sum())
    # The imaginary part counts the repeats.
    sums = csr_array((labels + 1j, (users[known].astype(np.int32), items[known].astype(np.int32))), shape)
    return with_values(sums, sums.data.real / sums.data.imag)


def standardised_ratings(lanes: PartitionedDataset) -> csr_array:
    matrix, scale = ratings(lanes), lanes.schema.label
    return with_values(matrix, (matrix.data - scale.mean) / scale.std)


def with_values(matrix: csr_array, values: np.ndarray | float) -> csr_array:
    """The same entries, in fp32."""
    return csr_array((np.full(matrix.nnz, values, np.float32), matrix.indices, matrix.indptr), matrix.shape)


def row_sizes(matrix: csr_array) -> np.ndarray:
    return np.diff(matrix.indptr)


def category_field(schema: Schema, column: str | None) -> Field:
    """The items' column of that name. By default, their first of several categories, or else of one."""
    fields = [f for kind in ("multi", "categorical") for f in schema.fields.values() if f.kind == kind]
    by_column = {field.column or "": field for field in fields if field.side == "item"}
    if not by_column:
        raise InputError("model.name: this model needs the items' categories. Set data.items, with multi.")
    if column and column not in by_column:
        raise InputError(
            f'model.categories: "{column}" is no category of items. {suggest(column, by_column)}'
        )
    return by_column[column or next(iter(by_column))]


def categories(features: FeatureStore, field: Field) -> csr_array:
    """[items, categories], with ones. Items without any share the unknown one."""
    items = np.arange(features.schema.fields["item"].rows)
    bags = features.item_inputs([field], items)[field.name].or_unknown()
    return with_values(csr_array((bags.weights, (bags.owners, bags.ids)), (len(items), field.rows)), 1)


def times_dense(matrix: csr_array, dense: Tensor) -> Tensor:
    """matrix @ dense, on all of torch's threads."""
    ids, offsets, weights = map(torch.from_numpy, (matrix.indices, matrix.indptr, matrix.data))
    return functional.embedding_bag(ids, dense, offsets[:-1], mode="sum", per_sample_weights=weights)


def dense_columns(matrix: csr_array, rows: slice) -> Tensor:
    """Those rows, transposed."""
    return torch.from_numpy(matrix[rows].T.toarray(order="C"))


def in_parallel(kernel: Callable[..., None], count: int, arguments: Sequence[object]) -> None:
    """Call `kernel(start, stop, *arguments)` over `range(count)`, on as many threads as torch has."""
    threads = torch.get_num_threads()
    bounds = np.linspace(0, count, threads * _PIECES_FOR_A_THREAD + 1, dtype=np.int64).tolist()
    with ThreadPoolExecutor(threads) as pool:
        list(pool.map(lambda start, stop: kernel(start, stop, *arguments), bounds, bounds[1:]))
