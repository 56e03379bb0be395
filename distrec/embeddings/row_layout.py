"""Where the rows of several fields lie in one buffer, on each worker."""

from collections.abc import Sequence

import torch
from torch import Tensor

from distrec.data.schema import Field
from distrec.embeddings.sharding_plan import Plan
from distrec.errors import InputError
from distrec.kernels.tensors import select

_MAX_INT32 = torch.iinfo(torch.int32).max


class RowLayout:
    """The tables of `fields`, which are either all replicated or all sharded.

    Every worker can compute a row's index in its owner's buffer. An exchange key is that index plus
    `block * block_size`, where blocks 0 to `peer_count - 1` are the other workers in rank order, and the last
    block is this worker. So one sort groups the IDs by owner, table and row.
    """

    def __init__(self, fields: Sequence[Field], plan: Plan, rank: int, peer_count: int) -> None:
        self.fields = fields
        self.rank = rank
        self.peer_count = peer_count
        self.is_item_side = fields[0].side == "item"
        self._placements = {field.name: plan[field.name] for field in fields}
        self._world_size = plan[fields[0].name].world_size
        self.is_replicated = plan[fields[0].name].strategy == "replicated"

        # A table that every worker has rows of starts at the same index on all of them.
        self._starts: dict[str, int] = {}
        row_counts = [0] * self._world_size
        for name, placement in sorted(
            self._placements.items(), key=lambda pair: pair[1].strategy == "table_wise"
        ):
            self._starts[name] = row_counts[placement.owner]
            if placement.strategy == "table_wise":
                row_counts[placement.owner] += placement.rows
            else:
                row_counts = [count + len(placement.rows_on(0)) for count in row_counts]
        self.local_row_count = max(1, row_counts[rank])  # A kernel needs a valid pointer.
        self.block_size = max(row_counts)
        if self.block_size >= _MAX_INT32:
            raise InputError(
                f"The tables of {', '.join(self._placements)} have {self.block_size:,} rows on one worker, "
                f"and the limit is {_MAX_INT32 - 1:,}. Raise cluster.workers."
            )
        self.key_count = self.block_size * (1 if self.is_replicated else peer_count + 1)

    def get_local_slice(self, field: Field) -> slice:
        """Return the part of this worker's buffer that holds its rows of `field`."""
        row_count = len(self._placements[field.name].rows_on(self.rank))
        start = self._starts[field.name] if row_count else 0
        return slice(start, start + row_count)

    def compute_keys(self, field: Field, rows: Tensor) -> Tensor:
        """Return the exchange keys of these `rows` of the field's tables."""
        start, placement = self._starts[field.name], self._placements[field.name]
        if self.is_replicated:
            return rows + start if start else rows
        rows = rows if self.key_count < _MAX_INT32 else rows.long()
        block_starts = [self._get_block(owner) * self.block_size + start for owner in range(self._world_size)]
        if placement.strategy == "table_wise":
            return rows + block_starts[placement.owner]
        indices = rows // self._world_size
        return indices + select(rows.new_tensor(block_starts), rows - indices * self._world_size)

    def _get_block(self, owner: int) -> int:
        # With a forced exchange, a worker counts itself among its peers.
        if self.peer_count == self._world_size:
            return owner
        return self.peer_count if owner == self.rank else owner - (owner > self.rank)
