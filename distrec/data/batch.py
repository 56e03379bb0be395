"""The features and targets of a chunk of steps, on the device.

Every tensor has a leading step dimension S, and is padded to the same size in all steps of the chunk.
"""

from dataclasses import dataclass
from typing import NamedTuple

from torch import Tensor

from distrec.data.jagged import (
    FieldInput,
    LeaveOneOutBags,
    get_numeric_features,
)
from distrec.data.schema import Field


class BatchShape(NamedTuple):
    """How many rows of each padded tensor the model gets. With static shapes, that is all of them.

    The item side has the shared items of a sampled softmax, then K items for each target, and from
    `token_start` the items of all sequences.
    """

    example_count: int
    target_count: int
    item_count: int
    token_start: int
    token_count: int

    @property
    def item_side_count(self) -> int:
        return self.token_start + self.token_count if self.token_count else self.item_count


class Targets(NamedTuple):
    """What a loss needs besides the scores. In ranking, item 0 of each target is the positive."""

    labels: Tensor
    """[targets, K]. Ratings are standardized."""
    weights: Tensor | None = None
    """[targets]: the sample weights. Padding has weight 0, and None stands for all ones."""
    shared_indices: Tensor | None = None
    """[targets]: each target's index among the shared items of a sampled softmax, or 0 if it is not there."""


@dataclass(frozen=True)
class FeatureChunk:
    shapes: list[BatchShape]
    inputs: dict[str, FieldInput | LeaveOneOutBags]
    """By field name."""
    query_mask: Tensor
    item_mask: Tensor
    users: Tensor
    """The code of each example's user, before ID dropout."""
    items: Tensor
    """The code of each row of the item side, before ID dropout."""
    target_items: slice
    """The rows of the item side that belong to targets."""
    sequence_offsets: Tensor | None
    targets: Targets
    loss_scales: Tensor
    """[S]: the reciprocal of the step's loss term count over all workers, in fp64."""

    def get_numeric_features(self, field: Field) -> Tensor:
        numbers = self.inputs[field.name]
        assert not isinstance(numbers, LeaveOneOutBags)
        return get_numeric_features(numbers)
