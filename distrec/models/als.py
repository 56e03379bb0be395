"""Alternating least squares: on ratings (Zhou et al. 2008), and on implicit rows (Hu et al. 2008)."""

import math
from typing import Any, Literal

import numpy as np
import torch
from pydantic import Field, NonNegativeInt, PositiveFloat, PositiveInt
from scipy.sparse import csr_array
from torch import Tensor

from distrec.config import Task
from distrec.data.dataset import PartitionedDataset
from distrec.data.schema import UNKNOWN, Schema
from distrec.kernels.cpu.elements import Array, kernel
from distrec.kernels.cpu.simd import RUN, load, store, total, zeros
from distrec.models.matrices import in_parallel, ratings, row_sizes, standardised_ratings, with_values
from distrec.models.model import DIMS, ModelConfig, QueryOrItem, Rows
from distrec.models.solver import Factors

_CONJUGATE_STEPS = 3  # for each row in each sweep, from where it stood


class _AlternatingConfig(ModelConfig):
    iterations: PositiveInt = Field(15, description="Sweeps over the items and the users.")


class ALSConfig(_AlternatingConfig):
    TASKS = ("rating",)

    name: Literal["als"]
    dim: NonNegativeInt = Field(32, description="Width of the vectors. With 0, it has the biases alone.")
    l2: PositiveFloat = Field(1.2, description="A vector's penalty, times its count of rows to `l2_power`.")
    l2_power: float = Field(0.5, ge=0, le=1, description="With 1, it is Zhou et al.'s weighting.")
    bias_l2: PositiveFloat = Field(5, description="A bias's penalty.")

    def search_space(self, task: Task) -> dict[str, Any]:
        of_vectors = {"model.dim": [8, *DIMS], "model.l2": {"log": [0.5, 3]}}
        return {"model.bias_l2": {"log": [0.5, 50]}} | (of_vectors if self.dim else {})


class IALSConfig(_AlternatingConfig):
    TASKS = ("ranking",)

    name: Literal["ials"]
    dim: PositiveInt = Field(64, description="Width of the user and item vectors.")
    unobserved: PositiveFloat | None = Field(
        None, description="The weight of every pair's pull to 0. When unset, `balance` gives it."
    )
    balance: PositiveFloat = Field(7, description="Times the share of pairs that have a row, up to 1.")
    l2: PositiveFloat = Field(0.3, description="A vector's penalty, times its rows' weight to `l2_power`.")
    l2_power: float = Field(0.5, ge=0, le=1, description="Hu et al. have 0, and Rendle et al. 1.")

    def search_space(self, task: Task) -> dict[str, Any]:
        space = {"model.dim": DIMS, "model.l2": {"log": [0.03, 2]}}
        return space | ({} if self.unobserved else {"model.balance": {"log": [0.5, 50]}})


class ALS(Factors):
    """score(u, i) = p_u . q_i + b_u + b_i, by squared error on the observed ratings."""

    Config = ALSConfig

    def __init__(self, config: ALSConfig, schema: Schema) -> None:
        super().__init__(config, schema, config.dim + 2)
        self._config = config

    def factorise(self, lanes: PartitionedDataset) -> tuple[np.ndarray, np.ndarray]:
        return fit_ratings(standardised_ratings(lanes), self._config, self.random)

    def embedding(self, side: QueryOrItem, rows: Rows) -> Tensor | None:
        return self.factors(side, rows)[:, : self._config.dim] if self._config.dim else None


class IALS(Factors):
    """score(u, i) = p_u . q_i, minimising, as Rendle et al. 2021 put it,

    sum_observed (score - 1)^2 + unobserved sum_all score^2 + l2 sum_v (n_v + unobserved N)^l2_power |v|^2,
    where the vector v has n_v rows, of N possible ones.
    """

    Config = IALSConfig

    def __init__(self, config: IALSConfig, schema: Schema) -> None:
        super().__init__(config, schema, config.dim)
        self._config = config

    def factorise(self, lanes: PartitionedDataset) -> tuple[np.ndarray, np.ndarray]:
        config, by_user = self._config, with_values(ratings(lanes), 1)
        by_item, density = by_user.T.tocsr(), by_user.nnz / math.prod(by_user.shape)
        unobserved = config.unobserved or min(config.balance * density, 1)
        users, items = (_start(self.random, rows, config.dim) for rows in by_user.shape)
        for _ in range(config.iterations):
            for matrix, own, other in ((by_item, items, users), (by_user, users, items)):
                gram = torch.from_numpy(other).T @ torch.from_numpy(other)
                weights = row_sizes(matrix) + unobserved * (len(other) - 1)
                penalties = config.l2 * weights**config.l2_power
                solve_rows(matrix, own, other, (unobserved * gram).numpy(), penalties, config.dim)
        return users, items


def fit_ratings(
    by_user: csr_array, config: ALSConfig, random: np.random.Generator
) -> tuple[np.ndarray, np.ndarray]:
    """The vectors [p_u, b_u, 1] and [q_i, 1, b_i]."""
    by_item = by_user.T.tocsr()
    users, items = (_start(random, rows, config.dim + 1) for rows in by_user.shape)  # the bias last
    users[:, -1] = items[:, -1] = 0
    common = np.diag(np.array([0] * config.dim + [config.bias_l2], np.float32))
    for _ in range(config.iterations):
        for matrix, own, other in ((by_item, items, users), (by_user, users, items)):
            targets = with_values(matrix, matrix.data - other[:, -1][matrix.indices])
            penalties = config.l2 * np.maximum(row_sizes(matrix), 1) ** config.l2_power
            solve_rows(targets, own, _with_ones(other[:, :-1]), common, penalties, config.dim)
    return _with_ones(users), np.insert(items, config.dim, 1, axis=1)


def _start(random: np.random.Generator, rows: int, dim: int) -> np.ndarray:
    vectors = random.standard_normal((rows, dim), np.float32) * (0.1 / dim**0.5)
    vectors[UNKNOWN] = 0
    return torch.tensor(vectors).numpy()  # torch's memory starts at a cache line, and NumPy's does not


def _with_ones(vectors: np.ndarray) -> np.ndarray:
    return np.insert(vectors, vectors.shape[1], 1, axis=1)


def solve_rows(
    targets: csr_array,
    own: np.ndarray,
    other: np.ndarray,
    common: np.ndarray,
    penalties: np.ndarray,
    dim: int,
) -> None:
    """Move each row x of `own` towards the minimum, with t its row of `targets` and p its penalty, of

    sum_j (t_j - x . other_j)^2 + x^T common x + p |x[:dim]|^2. `common` is symmetric.
    """
    sparse = targets.data, targets.indices, targets.indptr
    in_parallel(_solve, len(own), (*sparse, own, other, common, penalties.astype(np.float32), dim))


@kernel
def _solve(
    start: int,
    stop: int,
    targets: Array,
    columns: Array,
    offsets: Array,
    own: Array,
    other: Array,
    common: Array,
    penalties: Array,
    dim: int,
) -> None:
    """By conjugate gradients (Takacs et al. 2011), which never form a row's normal equations."""
    width = own.shape[1]
    # In whole runs, as a part of one that was just stored is slow to load.
    residual, direction, image = np.zeros((3, 1, -(-width // RUN) * RUN), own.dtype)
    all_rows = np.arange(width).astype(columns.dtype)
    for row in range(start, stop):
        entries = slice(offsets[row], offsets[row + 1])
        direction[0, :width], norm = own[row], np.float32(0)
        for step in range(1 + _CONJUGATE_STEPS):
            # The normal matrix times the direction; or at first, half the loss's gradient.
            for d in range(width):
                image[0, d] = penalties[row] * direction[0, d] if d < dim else 0
            _add_rows(common, all_rows, direction[0], image)
            _add_errors(other, columns[entries], direction, targets[entries], np.float32(step == 0), image)
            if step == 0:
                residual[:], direction[:], norm = image, image, _dot(image, 0, image)
            else:
                length = norm / _dot(direction, 0, image)
                for d in range(width):
                    own[row, d] -= length * direction[0, d]
                    residual[0, d] -= length * image[0, d]
                earlier, norm = norm, _dot(residual, 0, residual)
                for d in range(width):
                    direction[0, d] = residual[0, d] + norm / earlier * direction[0, d]
            if norm < 1e-20:
                break


@kernel
def _add_errors(matrix: Array, rows: Array, vector: Array, targets: Array, share: float, out: Array) -> None:
    """out[0] += (matrix[rows] @ vector[0] - share * targets) @ matrix[rows]

    A few rows at a time, which are then still in the nearest cache for the second product.
    """
    for first in range(0, len(rows) - 3, 4):
        a, b, c, d = rows[first], rows[first + 1], rows[first + 2], rows[first + 3]
        of_a = of_b = of_c = of_d = zeros(matrix)
        for column in range(0, matrix.shape[1], RUN):
            own = load(vector, 0, column)
            of_a, of_b = of_a + load(matrix, a, column) * own, of_b + load(matrix, b, column) * own
            of_c, of_d = of_c + load(matrix, c, column) * own, of_d + load(matrix, d, column) * own
        error_a, error_b = total(of_a) - share * targets[first], total(of_b) - share * targets[first + 1]
        error_c, error_d = total(of_c) - share * targets[first + 2], total(of_d) - share * targets[first + 3]
        for column in range(0, matrix.shape[1], RUN):
            added = error_a * load(matrix, a, column) + error_b * load(matrix, b, column)
            added += error_c * load(matrix, c, column) + error_d * load(matrix, d, column)
            store(out, 0, column, load(out, 0, column) + added)
    for index in range(len(rows) // 4 * 4, len(rows)):
        error = _dot(matrix, rows[index], vector) - share * targets[index]
        for column in range(0, matrix.shape[1], RUN):
            store(out, 0, column, load(out, 0, column) + error * load(matrix, rows[index], column))


@kernel
def _add_rows(matrix: Array, rows: Array, weights: Array, out: Array) -> None:
    """out[0] += weights @ matrix[rows], in two sums, so that no addition waits for the one before."""
    for column in range(0, matrix.shape[1], RUN):
        even, odd = load(out, 0, column), zeros(matrix)
        for index in range(1, len(rows), 2):
            even += weights[index - 1] * load(matrix, rows[index - 1], column)
            odd += weights[index] * load(matrix, rows[index], column)
        if len(rows) % 2:
            even += weights[len(rows) - 1] * load(matrix, rows[len(rows) - 1], column)
        store(out, 0, column, even + odd)


@kernel
def _dot(first: Array, row: int, second: Array) -> np.float32:
    products = zeros(first)
    for column in range(0, first.shape[1], RUN):
        products += load(first, row, column) * load(second, 0, column)
    return total(products)
