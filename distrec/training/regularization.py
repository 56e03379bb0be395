"""The L2 penalty on looked-up embeddings."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from distrec.config import TrainConfig
from distrec.data.bags import Indices
from distrec.data.batch import FeatureChunk
from distrec.data.dataset import PartitionedDataset
from distrec.data.features import codes, table_rows
from distrec.data.jagged import SingleIds, to_table_rows
from distrec.data.schema import UNKNOWN, Field, Part
from distrec.distributed import Communicator
from distrec.evaluation.popularity import Popularity
from distrec.kernels.tensors import select

_OWNER_FIELDS = {"history": "user", "rated_history": "user", "raters": "item", "rated_raters": "item"}


class L2Regularizer:
    """A lookup's coefficient is `l2`, plus `id_l2` or `time_l2` divided by its ID's training row count.

    So rare IDs are regularized more per example. A history has the coefficient of its user, and raters have
    that of their item. In a warm start the counts include the base run's rows, or old IDs would decay to 0.

    The constructor is a collective operation.
    """

    def __init__(
        self, train: TrainConfig, dataset: PartitionedDataset, communicator: Communicator, dtype: torch.dtype
    ) -> None:
        self._l2 = train.l2
        self._fields = dataset.schema.fields
        self._dtype = dtype
        self.row_coefficients: dict[str, Tensor] = {}
        """By field name, the additional coefficient of each table row."""
        history_counts = _count_history_items(dataset, communicator) if train.warm_start else {}
        row_count = dataset.manifest.rows(Part.TRAIN)
        history_row_count = int(history_counts["item"].sum()) if history_counts else 0
        self.dense_l2 = train.dense_l2 * row_count / max(row_count, history_row_count)
        """The coefficient of the dense matrices, for a whole epoch."""
        for field in self._fields.values():
            prior = train.time_l2 if field.of_time else train.id_l2
            if not (field.has_id_dropout and prior):
                continue
            training_counts = _count_training_rows(dataset, field, communicator)
            counts = np.maximum(training_counts, history_counts.get(field.name, 0), dtype=np.float32)
            if field.name == "item" and dataset.schema.task == "ranking" and train.loss != "softmax":
                counts += train.negatives * row_count / dataset.schema.trained_items
            counts[UNKNOWN] = np.inf  # It stands for many IDs.
            coefficients = torch.from_numpy(prior / np.maximum(counts, 1))
            self.row_coefficients[field.name] = coefficients.to(communicator.device)

    def compute_gradient_factors(self, fields: Sequence[Field], chunk: FeatureChunk) -> Tensor | None:
        """Return `BagGradients.l2` for the interleaved bags of `fields`, or None if it is all zeros."""
        owners = [_OWNER_FIELDS.get(field.name, field.name) for field in fields]
        if not self._l2 and not any(owner in self.row_coefficients for owner in owners):
            return None
        is_item_side = fields[0].side == "item"
        mask = chunk.item_mask if is_item_side else chunk.query_mask
        coefficients = mask.new_full((*mask.shape, len(fields)), self._l2, dtype=self._dtype)
        rows = chunk.target_items if is_item_side else slice(0, None)
        # Every worker looks up the shared items, so their penalty would grow with the worker count.
        coefficients[:, : rows.start] = 0
        for index, owner in enumerate(owners):
            if owner in self.row_coefficients:
                ids = to_table_rows(self._fields[owner], _get_ids(chunk, owner)[:, rows])
                coefficients[:, rows, index] += select(self.row_coefficients[owner], ids)
        return coefficients.flatten(1).mul_(2 * chunk.loss_scales[:, None].to(self._dtype))


def _get_ids(chunk: FeatureChunk, field_name: str) -> Tensor:
    """A user or an item keeps its coefficient when ID dropout replaces it."""
    if field_name in ("user", "item"):
        return chunk.users if field_name == "user" else chunk.items
    bags = chunk.inputs[field_name]
    assert isinstance(bags, SingleIds)
    return bags.ids


def _count_training_rows(dataset: PartitionedDataset, field: Field, communicator: Communicator) -> Indices:
    """Return the count for each table row."""
    counts = np.zeros(field.rows, np.int64)
    for rows in dataset.rows(Part.TRAIN):
        np.add.at(counts, table_rows(field, codes(rows, field.name)), 1)
    return communicator.all_reduce(torch.from_numpy(counts)).numpy()


def _count_history_items(dataset: PartitionedDataset, communicator: Communicator) -> dict[str, Indices]:
    """Return the training history length of each user row, and the user count of each item row."""
    schema = dataset.schema
    if not schema.has("user", "item"):
        return {}
    user_counts = np.zeros(schema.fields["user"].rows, np.int64)
    for partition in dataset.owned:
        partition_counts = user_counts[partition :: schema.lanes]
        lengths = dataset.features.lane_users(partition)["through_train"].to_numpy()
        partition_counts[:] = lengths[: len(partition_counts)]
    return {
        "user": communicator.all_reduce(torch.from_numpy(user_counts)).numpy(),
        "item": Popularity.of(dataset, communicator).counts[: schema.fields["item"].rows],
    }
