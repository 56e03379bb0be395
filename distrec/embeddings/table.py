"""A table as a model declares it, and its initial rows."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from numba import njit
from numpy.typing import NDArray
from torch import Tensor

from distrec.data.schema import UNKNOWN, Field
from distrec.kernels.cpu.threads import side_by_side
from distrec.randomness import draw, make_key, uniform

SLICE_BYTES = 1 << 25
"""The most of a table that one thread copies through the host's memory at a time."""


@dataclass(frozen=True)
class Table:
    """A vector for each row of a field. A field may have several tables, told apart by their roles."""

    field: Field
    role: str
    dim: int
    init_std: float = 0.01
    max_norm: float | None = None

    @property
    def name(self) -> str:
        return f"{self.field.name}.{self.role}"

    def initialize_rows(self, weights: Tensor, rows: range, seed: int) -> None:
        """Fill `weights` with the initial values of `rows`, a slice at a time.

        The values are keyed by seed, table and row, so a row starts the same on whichever worker holds it.
        """
        key = make_key(seed, "table", self.name)

        def initialize_slice(bounds: slice) -> None:
            target = weights[bounds]
            values = target if target.is_cpu else torch.empty_like(target, device="cpu")
            _fill(values.numpy(), key, rows[bounds].start, rows.step, self.init_std)
            target.copy_(values)

        side_by_side(initialize_slice, list_row_slices(len(rows), self.dim * weights.itemsize))


def get_block_name(table_names: Sequence[str]) -> str:
    """Return the name under which a model finds the embeddings of tables of one role, concatenated."""
    field_names = [name.partition(".")[0] for name in table_names]
    return "+".join(field_names) + "." + table_names[0].partition(".")[2]


def list_row_slices(row_count: int, row_bytes: int) -> list[slice]:
    """Cut a table into slices of at most SLICE_BYTES, or of one row. An empty table has one empty slice."""
    length = max(1, SLICE_BYTES // row_bytes)
    return [slice(start, start + length) for start in range(0, max(row_count, 1), length)]


@njit(cache=True, nogil=True)
def _fill(weights: NDArray[np.floating], key: int, start: int, step: int, std: float) -> None:
    for index in range(len(weights)):
        row = start + index * step
        # The unknown row starts at zero: it says nothing until training gives it a meaning.
        row_key, width = draw(key, row), 0.0 if row == UNKNOWN else std * np.sqrt(12.0)
        for column in range(weights.shape[1]):
            weights[index, column] = (uniform(row_key, column) - 0.5) * width
