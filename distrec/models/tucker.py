"""Two Tucker models of the tensor: X[u, i, c] = sum_pqr G[p, q, r] U[u, p] V[i, q] W[c, r]."""

from typing import Any, Literal, NamedTuple

import numpy as np
from pydantic import Field, PositiveInt

from distrec.config import Task
from distrec.data.dataset import PartitionedDataset
from distrec.data.schema import Schema
from distrec.models.matrices import categories as categories_of
from distrec.models.matrices import ratings, standardised_ratings
from distrec.models.tensor import CategoryTensor, Matrix, TensorConfig, TensorModel

_TOLERANCE = 1e-6
_HALVINGS = 20


class HOSVDConfig(TensorConfig):
    name: Literal["hosvd"]
    dim: PositiveInt = Field(32, description="The rank of the user mode, and of the item mode.")
    category_dim: PositiveInt = Field(16, description="The rank of the category mode.")

    def search_space(self, task: Task) -> dict[str, Any]:
        return {"model.dim": {"log": [1, 64]}, "model.category_dim": {"log": [1, 20]}}


class PreconConfig(TensorConfig):
    name: Literal["precon"]
    dim: PositiveInt = Field(4, description="The rank of the user mode, and of the item mode.")
    category_dim: PositiveInt = Field(2, description="The rank of the category mode.")
    iterations: PositiveInt = Field(60, description="Steps of descent. It has no penalty, so many overfit.")

    def search_space(self, task: Task) -> dict[str, Any]:
        ranks = {"model.dim": {"log": [1, 16]}, "model.category_dim": {"log": [1, 8]}}
        return ranks | {"model.iterations": {"log": [10, 150]}}


class Tucker(NamedTuple):
    """A point, or a direction from one."""

    users: Matrix
    items: Matrix
    categories: Matrix
    core: Matrix

    def by_slot(self, tensor: CategoryTensor) -> Matrix:
        """[slots, p], which a user's row multiplies."""
        factors = self.items[tensor.slot_items], self.categories[tensor.slot_categories]
        return np.einsum("pqr,sq,sr->sp", self.core, *factors, optimize=_PAIRS_FIRST)

    def at_cells(self, tensor: CategoryTensor) -> Matrix:
        return tensor.by_user.sample(self.users, self.by_slot(tensor))

    def gradient(self, tensor: CategoryTensor, values: Matrix) -> Tucker:
        """Of the inner product of `at_cells` and `values`."""
        matrix = tensor.by_user.matrix(values)
        slots, items, categories = (
            matrix.T @ self.users,
            self.items[tensor.slot_items],
            self.categories[tensor.slot_categories],
        )
        pairs = np.tensordot(slots, self.core, 1)  # [slots, q, r]
        of_items, of_categories = np.zeros_like(self.items), np.zeros_like(self.categories)
        np.add.at(of_items, tensor.slot_items, np.einsum("sqr,sr->sq", pairs, categories))
        np.add.at(of_categories, tensor.slot_categories, np.einsum("sqr,sq->sr", pairs, items))
        of_core = np.einsum("sp,sq,sr->pqr", slots, items, categories, optimize=_PAIRS_FIRST)
        return Tucker(matrix @ self.by_slot(tensor), of_items, of_categories, of_core)


_PAIRS_FIRST = ["einsum_path", (1, 2), (0, 1)]


def hosvd(tensor: CategoryTensor, dim: int, category_dim: int, random: np.random.Generator) -> Tucker:
    """The leading left singular vectors of each unfolding, with zeros in the gaps; and then the core."""
    unfoldings, ranks = (tensor.by_user, tensor.by_item, tensor.by_category), (dim, dim, category_dim)
    users, items, categories = (
        unfolding.leading_vectors(tensor.values, min(rank, unfolding.shape[0]), random, _TOLERANCE)
        for unfolding, rank in zip(unfoldings, ranks, strict=True)
    )
    bases = Tucker(users, items, categories, np.zeros((users.shape[1], items.shape[1], categories.shape[1])))
    return bases._replace(core=bases.gradient(tensor, tensor.values).core)


def descend(point: Tucker, tensor: CategoryTensor) -> Tucker:
    """One step of Kasai and Mishra's (2016) Riemannian descent, from a point with orthonormal factors."""
    residual = tensor.values - point.at_cells(tensor)
    *of_factors, of_core = point.gradient(tensor, residual)
    direction = [*(_preconditioned(point, mode, slope) for mode, slope in enumerate(of_factors)), of_core]
    # The model is linear in each of its four parts, so this is its exact derivative along the direction.
    change = sum(
        point._replace(**{name: part}).at_cells(tensor)
        for name, part in zip(Tucker._fields, direction, strict=True)
    )
    length = residual @ change / max(np.square(change).sum(), np.finfo(float).tiny)
    for _ in range(_HALVINGS):
        *factors, core = (part + length * move for part, move in zip(point, direction, strict=True))
        moved = Tucker._make([*map(_nearest_orthonormal, factors), core])
        if np.square(tensor.values - moved.at_cells(tensor)).sum() < np.square(residual).sum():
            return moved
        length /= 2
    return point


def _preconditioned(point: Tucker, mode: int, slope: Matrix) -> Matrix:
    """The slope times the inverse of S, the Gram matrix of the core's unfolding; and then made tangent, by
    taking off U B S^-1, where B S^-1 + S^-1 B = U^T Y + Y^T U. In S's eigenvectors, that is a division.
    """
    unfolded = np.moveaxis(point.core, mode, 0).reshape(point.core.shape[mode], -1)
    scales, basis = np.linalg.eigh(unfolded @ unfolded.T)
    inverses = 1 / np.maximum(scales, 1e-10 * scales.max() + 1e-100)
    factor, scaled = point[mode] @ basis, slope @ basis * inverses
    overlap = factor.T @ scaled
    return (scaled - factor @ ((overlap + overlap.T) / np.add.outer(inverses, inverses) * inverses)) @ basis.T


def _nearest_orthonormal(matrix: Matrix) -> Matrix:
    left, _, right = np.linalg.svd(matrix, full_matrices=False)
    return left @ right


class _TuckerModel(TensorModel):
    remedy = "Its memory grows with users times categories times model.dim. Use fewer, or use als."

    def __init__(self, config: HOSVDConfig | PreconConfig, schema: Schema) -> None:
        super().__init__(config, schema, config.dim)
        self._ranks = config.dim, config.category_dim

    def bytes_needed(self, lanes: PartitionedDataset) -> int:
        """The right singular vectors of the item mode have a row for each user and category."""
        (dim, category_dim), users = self._ranks, lanes.schema.fields["user"].rows
        slots = categories_of(lanes.features, self._field).nnz
        return super().bytes_needed(lanes) + 24 * dim * (users * self._field.rows + slots * category_dim)

    def vectors(self, point: Tucker, tensor: CategoryTensor) -> tuple[Matrix, Matrix]:
        return point.users, tensor.slot_means @ point.by_slot(tensor)


class HOSVD(_TuckerModel):
    """A gap counts as the mean rating; in ranking, as a rating of 0."""

    Config = HOSVDConfig

    def factorise(self, lanes: PartitionedDataset) -> tuple[np.ndarray, np.ndarray]:
        known = ratings(lanes) if lanes.schema.task == "ranking" else standardised_ratings(lanes)
        tensor = self.tensor_of(known, lanes)
        return self.vectors(hosvd(tensor, *self._ranks, self.random), tensor)


class Precon(_TuckerModel):
    """Fitted to the observed cells alone, starting from the HOSVD."""

    Config = PreconConfig

    def __init__(self, config: PreconConfig, schema: Schema) -> None:
        super().__init__(config, schema)
        self._iterations = config.iterations

    def factorise(self, lanes: PartitionedDataset) -> tuple[np.ndarray, np.ndarray]:
        tensor = self.tensor_of(standardised_ratings(lanes), lanes)
        point = hosvd(tensor, *self._ranks, self.random)
        for _ in range(self._iterations):
            point = descend(point, tensor)
        return self.vectors(point, tensor)
