"""The ratings as a sparse tensor of user x item x category: a rating stands in each of its item's categories.

The rows were split before this, so no held-out rating is in any cell.
"""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray
from pydantic import Field
from scipy.sparse import coo_array, csr_array, get_index_dtype
from scipy.sparse.linalg import svds

from distrec.data.bags import ranges
from distrec.data.dataset import PartitionedDataset
from distrec.data.schema import Part, Scale, Schema
from distrec.errors import InputError
from distrec.kernels.cpu.elements import kernel
from distrec.models.matrices import categories, category_field, in_parallel, row_sizes
from distrec.models.model import ModelConfig
from distrec.models.solver import Factors

type Matrix = NDArray[np.float64]

_BYTES_FOR_A_CELL = 100
_MOST_DENSE_ROWS = 64


@dataclass(frozen=True)
class Unfolding:
    """Where each observed cell lies in a matrix whose rows are one mode."""

    rows: NDArray[np.int32]
    columns: NDArray[np.integer]
    shape: tuple[int, int]

    def matrix(self, values: Matrix) -> coo_array:
        return coo_array((values, (self.rows, self.columns)), self.shape)

    def sample(self, left: Matrix, right: Matrix) -> Matrix:
        """left @ right.T, at the observed cells alone."""
        values = np.empty(len(self.rows))
        factors = np.ascontiguousarray(left), np.ascontiguousarray(right)
        in_parallel(_sample, len(values), (self.rows, self.columns, *factors, values))
        return values

    def leading_vectors(
        self, values: Matrix, count: int, random: np.random.Generator, tolerance: float
    ) -> Matrix:
        """The first left singular vectors, [rows, count], in no order."""
        matrix = self.matrix(values)
        if not values.any():
            return np.eye(self.shape[0], count)
        if min(self.shape) <= max(_MOST_DENSE_ROWS, 2 * count):
            if self.shape[0] > self.shape[1]:
                return np.linalg.svd(matrix.toarray(), full_matrices=count > self.shape[1]).U[:, :count]
            return np.linalg.eigh((matrix @ matrix.T).toarray()).eigenvectors[:, -count:]
        return svds(matrix, count, tol=tolerance, rng=random, return_singular_vectors="u")[0]


class CategoryTensor:
    """A slot is an (item, category) that exists. Unfolded by user, the tensor has a column for each."""

    def __init__(self, ratings: csr_array, item_categories: csr_array) -> None:
        (users, items), width = ratings.shape, item_categories.shape[1]
        self.shape, sizes = (users, items, width), row_sizes(item_categories)
        self.slot_items, self.slot_categories = np.arange(items).repeat(sizes), item_categories.indices
        self.slot_means = csr_array(
            (1 / sizes[self.slot_items], np.arange(item_categories.nnz), item_categories.indptr)
        )
        """[items, slots]: it takes the mean over an item's categories."""
        self.category_means = csr_array(
            (self.slot_means.data, self.slot_categories, item_categories.indptr), (items, width)
        )
        """The same, [items, categories]."""

        repeats = sizes[ratings.indices]
        pairs, slots = (
            np.arange(ratings.nnz).repeat(repeats),
            ranges(item_categories.indptr[ratings.indices], repeats),
        )
        user, category = np.arange(users).repeat(row_sizes(ratings))[pairs], self.slot_categories[slots]
        self.values = ratings.data[pairs].astype(np.float64)
        self.by_user, self.by_item, self.by_category = (
            Unfolding(rows.astype(np.int32), columns.astype(get_index_dtype(maxval=shape[1])), shape)
            for rows, columns, shape in (
                (user, slots, (users, item_categories.nnz)),
                (ratings.indices[pairs], user * width + category, (items, users * width)),
                (category, pairs, (width, ratings.nnz)),
            )
        )


class TensorConfig(ModelConfig):
    TASKS = ("rating", "ranking")

    categories: str | None = Field(None, description="The items' column. Their first `multi` when unset.")


class TensorModel(Factors):
    """A pair's rating is the mean of its cells over the item's categories. It uses ratings to rank, too."""

    def __init__(self, config: Any, schema: Schema, width: int) -> None:
        super().__init__(config, schema, width)
        if schema.task == "ranking" and schema.label == Scale():
            raise InputError("model.name: this model ranks by ratings. Set data.interactions.label.")
        self._field = category_field(schema, config.categories)

    def bytes_needed(self, lanes: PartitionedDataset) -> int:
        cells = lanes.manifest.rows(Part.TRAIN) * row_sizes(categories(lanes.features, self._field)).mean()
        return 2 * super().bytes_needed(lanes) + int(_BYTES_FOR_A_CELL * cells)

    def tensor_of(self, ratings: csr_array, lanes: PartitionedDataset) -> CategoryTensor:
        return CategoryTensor(ratings, categories(lanes.features, self._field))


@kernel
def _sample(
    start: int, stop: int, rows: np.ndarray, columns: np.ndarray, left: Matrix, right: Matrix, values: Matrix
) -> None:
    for cell in range(start, stop):
        first, second, total = left[rows[cell]], right[columns[cell]], 0.0
        for index in range(len(first)):
            total += first[index] * second[index]
        values[cell] = total
