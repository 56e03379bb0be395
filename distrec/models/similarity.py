"""How alike the rows of a sparse matrix are, a block of them at a time."""

from collections.abc import Iterator
from typing import Literal

import numpy as np
import torch
from scipy.sparse import csr_array
from torch import Tensor

from distrec.models.matrices import dense_columns, row_sizes, times_dense, with_values

Measure = Literal["pearson", "cosine", "msd"]

_BLOCK = 128
BYTES_IN_BLOCKS = 8 * 4 * _BLOCK
"""About, for each row and each column of the matrix."""


def _blocks(matrix: csr_array) -> Iterator[slice]:
    return (slice(start, start + _BLOCK) for start in range(0, matrix.shape[0], _BLOCK))


def rating_similarities(ratings: csr_array, measure: Measure, shrinkage: float) -> Tensor:
    """[rows, rows]: over the n columns that both have, times n / (n + shrinkage). A row's own is 0.

    msd is 1 / (1 + the mean squared difference).
    """
    powers = [with_values(ratings, ratings.data**power) for power in range(3)]
    similarities = torch.empty(ratings.shape[0], ratings.shape[0])
    for block in _blocks(ratings):
        # It is symmetric, so each block needs only the rows from its own on.
        a, b = [matrix[block.start :] for matrix in powers], [dense_columns(m, block) for m in powers]
        n, ab, aa, bb = (times_dense(a[i], b[j]) for i, j in ((0, 0), (1, 1), (2, 0), (0, 2)))
        if measure == "msd":
            values = n / (n + aa + bb - 2 * ab)
        elif measure == "cosine":
            values = ab / (aa * bb).sqrt()
        else:
            sum_a, sum_b = times_dense(a[1], b[0]), times_dense(a[0], b[1])
            spread_a, spread_b = n * aa - sum_a.square(), n * bb - sum_b.square()
            varies = (spread_a > 1e-6 * n * aa) & (spread_b > 1e-6 * n * bb)  # by more than rounding
            values = varies * (n * ab - sum_a * sum_b) / (spread_a * spread_b).sqrt()
        values = (values * n / (n + shrinkage)).nan_to_num_(0, 0, 0)
        similarities[block.start :, block], similarities[block, block.start :] = values, values.T
    return similarities.fill_diagonal_(0)


def nearest(entries: csr_array, count: int) -> csr_array:
    """Each row's `count` nearest others, by the cosine of their whole rows of ones."""
    rows, transposed = entries.shape[0], entries.T.tocsr()
    scales = torch.from_numpy(np.maximum(row_sizes(entries), 1)).float().rsqrt()
    count = min(count, rows)
    values, columns = torch.empty(rows, count), torch.empty(rows, count, dtype=torch.int32)
    for block in _blocks(entries):
        n = torch.from_numpy((entries[block] @ transposed).toarray())
        n.diagonal(block.start).zero_()
        best = n.mul_(scales).topk(count, sorted=False)
        values[block], columns[block] = best.values * scales[block, None], best.indices
    starts = np.arange(rows + 1) * count
    return csr_array((values.numpy().ravel(), columns.numpy().ravel(), starts), (rows, rows))
