"""TCUP (Xiong et al. 2019): tensor completion, joined with each user's preferences among the categories.

The formulas of the two preferences and of the joint score are a reconstruction, and the biases are ours.
"""

from typing import Annotated, Any, Literal

import numpy as np
import torch
from pydantic import Field, PositiveFloat, PositiveInt
from scipy.sparse import csr_array

from distrec.config import Task
from distrec.data.dataset import PartitionedDataset
from distrec.data.schema import Part, Schema
from distrec.errors import InputError
from distrec.evaluation.metrics import ranking_values
from distrec.models.als import ALSConfig, fit_ratings
from distrec.models.frank_wolfe import Completion
from distrec.models.matrices import category_field, ratings, row_sizes, standardised_ratings
from distrec.models.tensor import CategoryTensor, Matrix, TensorConfig, TensorModel
from distrec.search.evolution import minimise

Share = Annotated[float, Field(ge=0, le=1)]

_PRIOR_RATINGS = 5
_GAP_SHARE = 1e-3
_TOP, _EVALUATIONS, _MOST_SCORES = 10, 100, 1 << 23


class TCUPConfig(TensorConfig):
    name: Literal["tcup"]
    centre: Literal["biases", "mean"] = Field(
        "biases",
        description="What is taken off the ratings first: also user and item biases, or the mean alone.",
    )
    bound: PositiveFloat = Field(
        1.5, description="On the norm, in fourth roots of the observed cells. With `mean`, about 4 suits."
    )
    iterations: PositiveInt = Field(120, description="The most steps of Frank-Wolfe.")
    weights: tuple[Share, Share] | None = Field(
        None,
        description="In ranking, of the category and the rating preference. Found on validation when unset.",
    )

    def search_space(self, task: Task) -> dict[str, Any]:
        return {"model.bound": {"log": [0.5, 8]}}


class TCUP(TensorModel):
    """score(u, i) = rating(u, i) + the mean, over i's categories c, of w_p P[u, c] + w_q Q[u, c].

    For the task `rating`, it is the first term alone.
    """

    Config = TCUPConfig
    remedy = "Its vectors grow with the categories times model.iterations. Use fewer of either, or use als."

    def __init__(self, config: TCUPConfig, schema: Schema) -> None:
        super().__init__(
            config, schema, (config.iterations + 1) * category_field(schema, config.categories).rows
        )
        self._config = config

    def factorise(self, lanes: PartitionedDataset) -> tuple[np.ndarray, np.ndarray]:
        config, ranks = self._config, lanes.schema.task == "ranking"
        if ranks and not (config.weights or lanes.manifest.rows(Part.VALIDATION)):
            raise InputError(
                "model.weights: they are found on validation rows, and there are none. Set them."
            )
        tensor = self.tensor_of(known := standardised_ratings(lanes), lanes)
        users, items = self._complete(tensor, known)
        if not ranks:
            return users, items
        # From here on, in the units of the ratings.
        users *= lanes.schema.label.std
        counts, deviations = preferences(tensor)
        deviations *= lanes.schema.label.std
        shares = tensor.category_means.toarray()
        terms = [(users, items), (counts, shares), (deviations, shares)]
        w_p, w_q = config.weights or self._best_weights(terms, known, ratings(lanes, Part.VALIDATION))
        self.keep(preference_weights=np.array([w_p, w_q]))
        return np.hstack([users, w_p * counts + w_q * deviations]), np.hstack([items, shares])

    def _complete(self, tensor: CategoryTensor, known: csr_array) -> tuple[Matrix, Matrix]:
        """The category mode is left out: its terms are zero on every pair that was not observed."""
        of_users, of_items = fit_ratings(known, ALSConfig(name="als", dim=0), self.random)
        of_users *= self._config.centre == "biases"
        values = tensor.values - (of_users[tensor.by_user.rows] * of_items[tensor.by_item.rows]).sum(axis=1)
        bound = self._config.bound * len(values) ** 0.25
        completion = Completion(values, [tensor.by_user, tensor.by_item], bound, self.random)
        completion.run(self._config.iterations, _GAP_SHARE)
        (by_user, by_item), (users, items, _) = completion.modes, tensor.shape
        spread = tensor.category_means.toarray()[:, :, None] * by_item.scaled_left[:, None]
        return (
            np.hstack([by_user.scaled_left, by_item.right.reshape(users, -1), of_users]),
            np.hstack([tensor.slot_means @ by_user.right, spread.reshape(items, -1), of_items]),
        )

    def _best_weights(
        self, terms: list[tuple[Matrix, Matrix]], known: csr_array, held_out: csr_array
    ) -> list[float]:
        """By F1@10, over as many users as can have all their scores held."""
        most = max(1, _MOST_SCORES // known.shape[1])
        users = self.random.permutation(np.flatnonzero(row_sizes(held_out)))[:most]
        if not len(users):
            return [0.5, 0.5]
        rating, first, second = (torch.from_numpy(left[users] @ right.T).float() for left, right in terms)
        rating[:, 0] = rating[known[users].tocoo().coords] = -torch.inf
        wanted = np.zeros(rating.shape, bool)
        wanted[held_out[users].tocoo().coords] = True
        relevant = wanted.sum(axis=1)

        def loss(weights: Matrix) -> float:
            scores = rating.add(first, alpha=weights[0]).add_(second, alpha=weights[1])
            lists = scores.topk(min(_TOP, known.shape[1])).indices.numpy()
            return -ranking_values(np.take_along_axis(wanted, lists, axis=1), relevant, _TOP)["f1"].mean()

        return minimise(loss, 2, _EVALUATIONS, int(self.random.integers(2**32)))[0].tolist()


def preferences(tensor: CategoryTensor) -> tuple[Matrix, Matrix]:
    """[users, categories]. P: the user's count of ratings there, over their largest such count.

    Q: how far their mean there is above their own, with a few more ratings at their own added to it.
    """
    users, _, width = tensor.shape
    counts, sums = (
        np.bincount(tensor.by_item.columns, each, users * width).reshape(users, width)
        for each in (None, tensor.values)
    )
    # A rating stands in one cell for each of its item's categories.
    shares = tensor.slot_means.data[tensor.by_user.columns]
    ratings, totals = (
        np.bincount(tensor.by_user.rows, each, users) for each in (shares, shares * tensor.values)
    )
    means = (totals / np.maximum(ratings, 1))[:, None]
    deviations = (sums + _PRIOR_RATINGS * means) / (counts + _PRIOR_RATINGS) - means
    return counts / np.maximum(counts.max(axis=1, keepdims=True), 1), deviations
