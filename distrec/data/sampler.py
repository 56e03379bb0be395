"""Which training rows each step of an epoch takes.

A step has the same examples however the partitions are spread over workers. An example is a row or, for a
sequence model, a window of rows. Each of an example's rows is a target of the loss.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch

from distrec.config import TrainConfig
from distrec.config.run import MAX_AUTO_BATCH_SIZE
from distrec.data import layout
from distrec.data.bags import Indices, offsets_of, ranges
from distrec.data.dataset import PartitionedDataset
from distrec.data.order import share_bounds, shuffled_rows, window_rows
from distrec.data.schema import Field, History, Part, Raters
from distrec.data.sequences import Windows
from distrec.distributed import Communicator
from distrec.errors import InputError
from distrec.randomness import make_key


class Sample(NamedTuple):
    """One worker's examples for a range of steps. Examples and targets are indexed in step order."""

    example_counts: Indices
    """For each step."""
    example_lengths: Indices | None
    """The target count of each window. None if each example is one row."""
    history_ends: Indices | None
    """For each window, the index of its last target among its user's rows."""
    row_numbers: Indices
    """Each target's index among the training rows of all partitions. It keys the target's random numbers."""
    partition_rows: list[Indices]
    """For each partition of this worker, the rows to read."""
    partition_targets: list[Indices]
    """The target index of each of `partition_rows`."""


class Sampler:
    """For a sequence model, the constructor is a collective operation."""

    def __init__(
        self,
        dataset: PartitionedDataset,
        fields: Sequence[Field],
        train: TrainConfig,
        seed: int,
        communicator: Communicator,
        max_auto_batch_size: int = MAX_AUTO_BATCH_SIZE,
    ) -> None:
        self.dataset = dataset
        self.fields = fields
        self.id_dropout = train.unknown_share
        self.max_auto_batch_size = max_auto_batch_size
        self._seed = seed
        schema = dataset.schema
        uses_softmax = train.loss == "softmax"
        self.negative_count = train.negatives if schema.task == "ranking" and not uses_softmax else 0
        self.shared_item_count = 1 + min(train.softmax_items, schema.trained_items) if uses_softmax else 0
        """The negatives that all targets of a sampled softmax share, counting the unknown item."""
        self.sequence = next(
            (field for field in fields if isinstance(field, History) and field.is_sequence), None
        )
        columns = dataset.rows(Part.TRAIN)[0].schema.names
        histories_grow = self.sequence is not None or layout.HISTORY_END in columns
        self.leave_one_out_fields = [
            field for field in fields if isinstance(field, History | Raters) and not histories_grow
        ]
        self._shuffle_window = window_rows(schema.lanes, len(columns))

        example_counts = target_counts = np.array(dataset.manifest.lane_rows)[:, Part.TRAIN]
        self._row_starts = offsets_of(target_counts)
        self._windows: dict[int, Windows] = {}
        if self.sequence:
            example_counts, target_counts = self._cut_windows(self.sequence, communicator)
        self._example_starts = offsets_of(example_counts)
        self.example_count = int(example_counts.sum())
        self.target_count = int(target_counts.sum())
        self.batch_size = train.get_batch_size(self.example_count, max_auto_batch_size)
        self.step_count = -(-self.example_count // self.batch_size)
        self.loss_term_count = self.target_count * (1 + self.negative_count)
        """Of an epoch, over all workers."""
        self.sample_count = self.target_count if self.sequence else self.loss_term_count
        """What the throughput counts in an epoch."""
        partition_maxima = -(-example_counts[dataset.owned] // self.step_count)
        self.max_local_batch_size = min(
            int(partition_maxima.sum()), -(-self.example_count // self.step_count)
        )
        """An upper bound on this worker's examples in a step."""

    def make_key(self, *purpose: str | int) -> int:
        return make_key(self._seed, *purpose)

    def get_loss_term_count(self, step: int) -> float:
        """Return the step's loss terms over all workers. With windows of uneven lengths it is the mean."""
        min_examples, larger_step_count = divmod(self.example_count, self.step_count)
        return (min_examples + (step < larger_step_count)) * self.loss_term_count / self.example_count

    def sample(self, epoch: int, steps: range) -> Sample:
        partitions = self.dataset.owned
        shuffles = [self._shuffle_partition(epoch, steps, partition) for partition in partitions]
        rows = [examples for examples, _ in shuffles]
        counts = np.array([step_counts for _, step_counts in shuffles])  # [partitions, steps]
        # A step has its examples in partition order.
        starts = offsets_of(counts.T.ravel())[:-1].reshape(counts.T.shape).T
        targets = ranges(starts.ravel(), counts.ravel())
        example_lengths = history_ends = None
        if self.sequence:
            windows = [
                self._windows[partition].rows_of(indices)
                for partition, indices in zip(partitions, rows, strict=True)
            ]
            rows = [target_rows for target_rows, _, _ in windows]
            example_lengths, history_ends = np.empty_like(targets), np.empty_like(targets)
            example_lengths[targets] = np.concatenate([lengths for _, lengths, _ in windows])
            history_ends[targets] = np.concatenate([ends for _, _, ends in windows])
            targets = ranges(offsets_of(example_lengths)[targets], example_lengths[targets])
        row_counts = np.array([len(indices) for indices in rows])
        row_numbers = np.empty_like(targets)
        row_numbers[targets] = np.concatenate(rows) + self._row_starts[partitions].repeat(row_counts)
        partition_targets = np.split(targets, offsets_of(row_counts)[1:-1])
        return Sample(counts.sum(axis=0), example_lengths, history_ends, row_numbers, rows, partition_targets)

    def _shuffle_partition(self, epoch: int, steps: range, partition: int) -> tuple[Indices, Indices]:
        """Return the partition's examples for `steps`, and their count in each step."""
        start, end = self._example_starts[partition : partition + 2]
        bounds = share_bounds(start, end - start, self.step_count, steps.start, steps.stop)
        key = self.make_key("order", epoch, partition)
        return shuffled_rows(key, end - start, self._shuffle_window, bounds[0], bounds[-1]), bounds[
            1:
        ] - bounds[:-1]

    def _cut_windows(self, sequence: History, communicator: Communicator) -> Indices:
        """Return [2, partitions]: the window count and the target count of every partition."""
        counts = np.zeros((2, self.dataset.schema.lanes), np.int64)
        for partition in self.dataset.owned:
            users = self.dataset.features.lane_users(partition)
            windows = Windows(
                users["through_train"].to_numpy() - users["earlier"].to_numpy(), sequence.targets
            )
            self._windows[partition] = windows
            counts[:, partition] = windows.count, windows.targets
        counts = communicator.all_reduce(torch.from_numpy(counts)).numpy()
        if not counts.any():
            raise InputError(
                "model.name: this model learns from sequences, and no user has two training rows."
            )
        return counts
