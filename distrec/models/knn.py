"""Collaborative filtering by the nearest users (Resnick et al. 1994) or items (Sarwar et al. 2001)."""

from typing import Any, ClassVar, Literal

import numpy as np
import torch
from numba import njit
from pydantic import Field, NonNegativeFloat, PositiveInt
from scipy.sparse import csr_array
from torch import Tensor

from distrec.config import Task
from distrec.data.bags import Indices
from distrec.data.dataset import PartitionedDataset
from distrec.data.schema import UNKNOWN, Schema
from distrec.evaluation.best_so_far import replace_worst
from distrec.evaluation.scorer import Encoded
from distrec.models.matrices import in_parallel, ratings, row_sizes, with_values
from distrec.models.model import ModelConfig, Rows
from distrec.models.popular import for_strangers
from distrec.models.similarity import BYTES_IN_BLOCKS, Measure, nearest, rating_similarities
from distrec.models.solver import Solver, picked, unless_empty


class _KNNConfig(ModelConfig):
    TASKS = ("rating", "ranking")

    neighbours: PositiveInt = Field(50, description="How many have a say.")
    similarity: Measure = Field("pearson", description="For ratings. In ranking it is always the cosine.")
    shrinkage: NonNegativeFloat = Field(
        100, description="For ratings. A similarity that rests on n entries is scaled by n / (n + shrinkage)."
    )

    def search_space(self, task: Task) -> dict[str, Any]:
        of_ratings = {"model.similarity": ["pearson", "msd", "cosine"], "model.shrinkage": {"log": [1, 3000]}}
        return {"model.neighbours": {"log": [5, 500]}} | (of_ratings if task == "rating" else {})


class UserKNNConfig(_KNNConfig):
    name: Literal["user_knn"]


class ItemKNNConfig(_KNNConfig):
    name: Literal["item_knn"]


class _KNN(Solver):
    """Rating: the own mean, plus the weighted mean deviation of the nearest that have an entry to offer.

    Ranking: the summed similarity of the user's neighbours who have the item; or that of the user's items
    of which it is a neighbour.
    """

    side: ClassVar[Literal["user", "item"]]
    remedy = "For ratings, its memory grows with the square of the users or items that it compares. Use als."
    similarities: Tensor
    means: Tensor
    fallback: Tensor

    def __init__(self, config: _KNNConfig, schema: Schema) -> None:
        super().__init__(config, schema)
        self._config, self._schema, self._ranks = config, schema, schema.task == "ranking"
        self._rows, self._items = schema.fields[self.side].rows, schema.fields["item"].rows
        by_history = self._ranks and self.side == "item"
        self.plain = [
            schema.history_field(None) if by_history else schema.fields["user"],
            schema.fields["item"],
        ]
        self.query_width = self._items if self._ranks else 1

    def bytes_needed(self, lanes: PartitionedDataset) -> int:
        columns = 4 * min(self._config.neighbours, self._rows) if self._ranks else self._rows
        blocks = BYTES_IN_BLOCKS * (self._schema.fields["user"].rows + self._items)
        return super().bytes_needed(lanes) + 4 * self._rows * columns + blocks

    def fit(self, lanes: PartitionedDataset) -> dict[str, Tensor]:
        config, scale = self._config, self._schema.label
        fallback, by_user = for_strangers(lanes), ratings(lanes)
        matrix = by_user if self.side == "user" else by_user.T.tocsr()
        if self._ranks:
            near = nearest(entries := with_values(matrix, 1), config.neighbours)
            of_users = _parts("entries", entries) if self.side == "user" else {}
            self.keep(fallback=fallback, **_parts("near", near), **of_users)
            return {}
        sizes, standard = row_sizes(matrix), with_values(matrix, (matrix.data - scale.mean) / scale.std)
        means = standard.sum(axis=1) / np.maximum(sizes, 1)
        deviations = with_values(matrix, standard.data - means.repeat(sizes)).T.tocsr()
        similarities = rating_similarities(matrix, config.similarity, config.shrinkage)
        self.keep(
            fallback=fallback, similarities=similarities, means=means, **_parts("deviations", deviations)
        )
        return {}

    def query(self, rows: Rows) -> Encoded:
        if not self._ranks:
            return {"row": rows["user"]}
        near = self._near()
        if self.side == "user":
            scores = near[rows["user"].numpy()] @ csr_array(
                self._arrays("entries"), (self._rows, self._items)
            )
        else:
            ids, offsets = rows["history"].numpy(), rows["history.offsets"].numpy()
            scores = (
                csr_array((np.ones(len(ids), np.float32), ids, offsets), (len(offsets) - 1, self._items))
                @ near
            )
        return {"scores": unless_empty(torch.from_numpy(scores.toarray()), self.fallback)}

    def item(self, rows: Rows) -> Encoded:
        return {"row": rows["item"]}

    def score(self, queries: Encoded, items: Encoded) -> Tensor:
        if self._ranks:
            return picked(queries["scores"], items["row"])
        pairs = torch.broadcast_tensors(queries["row"][:, None], items["row"])
        owns, others = pairs if self.side == "user" else pairs[::-1]
        shifts, flat = torch.empty(owns.shape), (side.contiguous().numpy().ravel() for side in (owns, others))
        fitted = (
            self.similarities.numpy(),
            *self._arrays("deviations"),
            min(self._config.neighbours, self._rows),
        )
        in_parallel(_mean_deviations, shifts.numel(), (*flat, *fitted, shifts.numpy().ravel()))
        return torch.where(pairs[0] == UNKNOWN, self.fallback[pairs[1]], self.means[owns] + shifts)

    def _near(self) -> csr_array:
        return csr_array(self._arrays("near"), (self._rows, self._rows))

    def _arrays(self, matrix: str) -> tuple[np.ndarray, ...]:
        return tuple(self.get_buffer(f"{matrix}_{part}").numpy() for part in _PARTS)


class UserKNN(_KNN):
    Config, side = UserKNNConfig, "user"


class ItemKNN(_KNN):
    Config, side = ItemKNNConfig, "item"

    def likeness(self, items: Tensor) -> Tensor:
        return (
            torch.from_numpy(self._near()[items.numpy()].toarray())
            if self._ranks
            else self.similarities[items]
        )


_PARTS = ("data", "indices", "indptr")


def _parts(name: str, matrix: csr_array) -> dict[str, np.ndarray]:
    return {f"{name}_{part}": getattr(matrix, part) for part in _PARTS}


@njit(cache=True, nogil=True)
def _mean_deviations(
    start: int,
    stop: int,
    owns: Indices,
    others: Indices,
    similarities: np.ndarray,
    deviations: np.ndarray,
    peers: np.ndarray,
    offsets: np.ndarray,
    neighbours: int,
    shifts: np.ndarray,
) -> None:
    """For users: of those who rated the item `others[p]`, the ones most like the user `owns[p]`."""
    places, weights = np.zeros(neighbours, np.int64), np.empty(neighbours)
    for pair in range(start, stop):
        alike, first, last = similarities[owns[pair]], offsets[others[pair]], offsets[others[pair] + 1]
        total = weight = 0.0
        if last - first <= neighbours:
            for place in range(first, last):
                total += max(alike[peers[place]], 0) * deviations[place]
                weight += max(alike[peers[place]], 0)
        else:
            weights[:] = 0
            for place in range(first, last):
                if alike[peers[place]] > weights[0]:
                    replace_worst(places, weights, place, np.float64(alike[peers[place]]))
            for slot in range(neighbours):
                total += weights[slot] * deviations[places[slot]]
                weight += weights[slot]
        shifts[pair] = total / weight if weight else 0.0
