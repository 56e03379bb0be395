"""Which worker holds which rows. A field's tables are placed together, so its ids travel once."""

from dataclasses import dataclass
from typing import Literal

type Strategy = Literal["replicated", "table_wise", "row_wise"]


@dataclass(frozen=True)
class Placement:
    strategy: Strategy
    rows: int
    world_size: int
    owner: int = 0
    """The worker that holds a table-wise table, and that saves a replicated one."""

    @property
    def stride(self) -> int:
        """Row r is at index `r // stride` on its worker."""
        return self.world_size if self.strategy == "row_wise" else 1

    def rows_on(self, rank: int) -> range:
        """Rows are dealt in turn, as lanes are: load is even, and a user's row is where their lane is."""
        if self.strategy == "row_wise":
            return range(rank, self.rows, self.world_size)
        return range(self.rows if self.strategy == "replicated" or rank == self.owner else 0)

    def is_saved_by(self, rank: int) -> bool:
        return self.strategy == "row_wise" or rank == self.owner


type Plan = dict[str, Placement]
"""By field name."""
