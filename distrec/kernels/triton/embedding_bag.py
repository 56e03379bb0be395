"""The pooled lookup of embeddings."""

import triton
import triton.language as tl
from torch import Tensor

from distrec.kernels.interface import JaggedTensor

_TILE_SIZE = 2048
_MAX_BAGS_PER_PROGRAM = 128
_ENTRIES_PER_ITERATION = 4


def embedding_bag_forward(table: Tensor, bags: JaggedTensor, output: Tensor) -> None:
    dim = table.shape[1]
    column_count = triton.next_power_of_2(dim)
    entry_count = 1 if bags.offsets is None else _ENTRIES_PER_ITERATION
    bag_count = max(1, min(_MAX_BAGS_PER_PROGRAM, _TILE_SIZE // column_count) // entry_count)
    field_count = output.shape[1] // dim
    _embedding_bag_forward[(triton.cdiv(len(output), bag_count) * field_count,)](
        table, *bags, output, len(output), field_count, dim, bag_count, entry_count, column_count
    )


@triton.jit(do_not_specialize=["example_count"])
def _embedding_bag_forward(
    table, ids, offsets, weights, output, example_count,
    FIELDS: tl.constexpr, DIM: tl.constexpr, BAGS: tl.constexpr, ENTRIES: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    """A program pools bags of one field, because those have similar lengths."""
    real = tl.float64 if table.dtype.element_ty == tl.float64 else tl.float32
    examples = (tl.program_id(0) // FIELDS).to(tl.int64) * BAGS + tl.arange(0, BAGS)
    bags = examples * FIELDS + tl.program_id(0) % FIELDS
    is_bag = examples < example_count
    columns = tl.arange(0, COLUMNS)
    if offsets is None:
        rows = tl.load(ids + bags, mask=is_bag, other=-1).to(tl.int64)
        mask = (rows >= 0)[:, None] & (columns < DIM)[None, :]
        pooled = tl.load(table + rows[:, None] * DIM + columns[None, :], mask=mask, other=0).to(real)
        if weights is not None:
            pooled *= tl.load(weights + bags, mask=rows >= 0, other=0).to(real)[:, None]
    else:
        starts = tl.load(offsets + bags, mask=is_bag, other=0)
        ends = tl.load(offsets + bags + 1, mask=is_bag, other=0)
        entries = starts[:, None] + tl.arange(0, ENTRIES)[None, :]
        sums = tl.zeros((BAGS, ENTRIES, COLUMNS), real)
        remaining = tl.max(ends - starts)
        while remaining > 0:
            entry_rows = tl.load(ids + entries, mask=entries < ends[:, None], other=-1).to(tl.int64)
            entry_mask = (entry_rows >= 0)[:, :, None] & (columns < DIM)[None, None, :]
            pointers = table + entry_rows[:, :, None] * DIM + columns[None, None, :]
            values = tl.load(pointers, mask=entry_mask, other=0).to(real)
            if weights is not None:
                values *= tl.load(weights + entries, mask=entry_rows >= 0, other=0).to(real)[:, :, None]
            sums += values
            entries += ENTRIES
            remaining -= ENTRIES
        pooled = tl.sum(sums, axis=1)
    output_mask = is_bag[:, None] & (columns < DIM)[None, :]
    tl.store(output + bags[:, None] * DIM + columns[None, :], pooled.to(output.dtype.element_ty), output_mask)
