"""The kernels that each device implements, and the tensors that they take.

Indexing kernels process a chunk of steps at once, so their tensors have a leading step dimension S. The
kernels of a training step take one step's slice of those tensors.
"""

import importlib
from enum import IntEnum
from typing import NamedTuple, Protocol, cast

import torch
from torch import Tensor

PADDING = -1
"""An ID that refers to no row. Every kernel skips it."""

type OptimizerState = dict[str, Tensor]
"""Arrays with one entry per row: `weights`, and the optimizer's own arrays."""


class JaggedTensor(NamedTuple):
    """Bag b is the sum of `weights[j] * table[ids[j]]` over j in `offsets[b]:offsets[b + 1]`."""

    ids: Tensor
    offsets: Tensor | None = None
    """None if bag b consists of entry b alone."""
    weights: Tensor | None = None
    """In fp32. None if every weight is 1."""


class Segments(NamedTuple):
    """The entries of a JaggedTensor, stably sorted by ID, with PADDING last.

    A segment is a run of equal IDs. Summing it in this order makes the backward pass deterministic.
    """

    ids: Tensor
    bag_indices: Tensor
    weights: Tensor | None = None


class Deduplicated(NamedTuple):
    """The unique IDs of each step."""

    unique_ids: Tensor
    """[S, U] in ascending order, followed by PADDING. U is the largest count of any step, and at least 1."""
    inverse_indices: Tensor
    """[S, entries]: the index of each entry's ID in `unique_ids`, or PADDING."""
    segments: Segments
    """The sorted entries, whose IDs are indices into `unique_ids`."""


class BagGradients(NamedTuple):
    """The gradient of bag `n * F + f` is `values[n, f * D : (f + 1) * D]` plus its L2 term."""

    values: Tensor
    """[N, F * D]. The row stride is arbitrary, and the column stride is 1."""
    pooled: Tensor | None = None
    """[N, F * D], contiguous: the output of the forward pass. It is read only if `l2` is given."""
    l2: Tensor | None = None
    """[N * F]: the multiple of each pooled embedding that is added to its gradient."""


class Ranges(NamedTuple):
    """Bags that are ranges of a shared array: bag i is `ids[starts[i] : starts[i] + lengths[i]]`."""

    ids: Tensor
    weights: Tensor | None
    starts: Tensor
    lengths: Tensor
    scales: Tensor | None = None
    """A factor for the weights of each bag."""
    raw_ids: Tensor | None = None
    """Parallel to `ids`. Bag i omits the entries whose raw ID is `excluded_ids[i]`."""
    excluded_ids: Tensor | None = None


class Hyperparameter(IntEnum):
    """Indices into the fp64 vector that configures one update.

    They are passed in a tensor, because a CUDA graph would freeze scalar arguments.
    """

    PREVIOUS_STEP = 0
    LEARNING_RATE = 1
    DECAY_FACTOR = 2
    ADAM_STEP_SIZE = 3
    ADAM_CORRECTION = 4
    BETA1 = 5
    BETA2 = 6
    EPSILON = 7
    LOG_AVERAGE_DECAY = 8
    MAX_NORM = 9


class Kernels(Protocol):
    """The update kernels apply Adam if the state has `momentum`, row-wise Adagrad if it has only `squares`,
    and SGD otherwise. `distrec.embeddings.optimizer` gives the formulas.
    """

    def embedding_bag_forward(self, table: Tensor, bags: JaggedTensor, output: Tensor) -> None:
        """Pool the first N * F bags into the contiguous `output` [N, F * D]."""

    def segment_sum(self, gradients: BagGradients, segments: Segments, output: Tensor) -> None:
        """Write each segment's weighted sum of gradients to `output[id]`. Other rows are not written."""

    def segment_sum_and_update(
        self, gradients: BagGradients, segments: Segments, state: OptimizerState, hyperparameters: Tensor
    ) -> None:
        """Update row `id` of `state` once for each segment, with the segment's weighted sum of gradients."""

    def update_dense(self, gradient: Tensor, state: OptimizerState, hyperparameters: Tensor) -> None:
        """Update a state of one long row with Adam or SGD."""

    def softmax_gradient(
        self,
        logits: Tensor,
        target_logits: Tensor,
        target_columns: Tensor,
        column_count: int,
        weights: Tensor | None,
    ) -> tuple[Tensor, Tensor]:
        """Return the probability of each row's target, and the cross-entropy's gradient for `logits`.

        In row i, `target_logits[i]` competes with columns 1 to `column_count - 1`, except for column
        `target_columns[i]`. The gradient is scaled by `weights[i]`. The other columns may be overwritten.
        """

    def sort_by_id(self, bags: JaggedTensor, id_count: int) -> Segments:
        """Sort each step's entries. All IDs are below `id_count`."""

    def deduplicate(self, bags: JaggedTensor, id_count: int) -> Deduplicated:
        """Find each step's unique IDs. All IDs are below `id_count`."""

    def remap_ids(self, mapping: Tensor, ids: Tensor) -> Tensor:
        """Return `mapping[s, ids[s, i]]` for each step s. PADDING stays, and `ids` may be overwritten."""

    def copy_ranges(self, ranges: Ranges, output_starts: Tensor, ids: Tensor, weights: Tensor | None) -> None:
        """Copy bag i to the flat `ids` and `weights` at `output_starts[i]`. An omitted entry is PADDING."""

    def match_ranges(self, ranges: Ranges, ids: Tensor) -> tuple[Tensor, Tensor]:
        """Return how often `ids[i]` occurs in bag i, and the sum of its weights there in fp64."""

    def draw_negatives(
        self, key: int, row_numbers: Tensor, positives: Ranges, item_count: int, negative_count: int
    ) -> Tensor:
        """Draw `negative_count` items for each row, uniformly from 1 to `item_count` less its `positives`.

        Each bag of `positives` is sorted and unique. A row whose bag has every item gets item 0.
        """

    def apply_id_dropout(self, key: int, counters: Tensor, ids: Tensor, probability: float) -> Tensor:
        """Return `ids`, with 0 wherever the random number of `key` and the counter is below `probability`."""


def get_kernels(device: torch.device) -> Kernels:
    """Return the Numba kernels for a CPU, and the Triton kernels for any other device."""
    package = "cpu" if device.type == "cpu" else "triton"
    return cast(Kernels, importlib.import_module(f"distrec.kernels.{package}.backend"))
