"""How much is scored at once on each type of device.

A CPU's blocks fit its caches. A GPU's are large enough to amortize kernel launches and synchronization.
"""

from dataclasses import dataclass

import torch


@dataclass(frozen=True)
class BlockSizes:
    max_rows: int
    """Rows whose features are looked up and encoded together."""
    max_query_elements: int
    """Elements in a block of encoded queries."""
    max_search_queries: int
    """Queries that scan the catalog together."""
    max_search_pairs: int
    """Their (query, item) pairs that are rescored in full precision."""
    max_tile_elements: int
    """Elements in the hidden layers of one tile of the scan."""
    max_tile_scores: int
    preferred_tile_width: int
    """Items in a tile, when there are enough queries to fill it."""
    min_shortlist_elements: int
    """Items times `pair_width`, below which a bf16 scan saves less than rescoring its shortlist costs."""


CPU_BLOCK_SIZES = BlockSizes(
    max_rows=1 << 13,
    max_query_elements=1 << 24,
    max_search_queries=1 << 11,
    max_search_pairs=1 << 17,
    max_tile_elements=1 << 22,
    max_tile_scores=1 << 20,
    preferred_tile_width=1 << 12,
    min_shortlist_elements=0,
)
GPU_BLOCK_SIZES = BlockSizes(
    max_rows=1 << 15,
    max_query_elements=1 << 27,
    max_search_queries=1 << 14,
    max_search_pairs=1 << 20,
    max_tile_elements=1 << 28,
    max_tile_scores=1 << 26,
    preferred_tile_width=1 << 16,
    min_shortlist_elements=1 << 21,
)


def get_block_sizes(device: torch.device) -> BlockSizes:
    return CPU_BLOCK_SIZES if device.type == "cpu" else GPU_BLOCK_SIZES
