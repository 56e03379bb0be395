"""The backward pass of the embeddings: a deterministic sum of each segment, fused with the update.

A program takes a block of sorted entries, so the work is balanced however skewed the IDs are. One product
with the block's equality mask sums its segments. The program finishes those that lie inside the block, and
stores partial sums for those that cross its edges. A second kernel adds the partial sums in order.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from distrec.kernels.interface import BagGradients, Hyperparameter, OptimizerState, Segments
from distrec.kernels.triton.optimizer import STATE_ARRAYS, update_rows

_TILE_SIZE = 2048
_MIN_DOT_SIZE = 16
_MAX_DOT_COLUMNS = 256  # A wider block would not fit in registers, so each entry is then a block of its own.


def segment_sum(gradients: BagGradients, segments: Segments, output: Tensor) -> None:
    _launch_segment_kernels(gradients, segments, {"weights": output}, None)


def segment_sum_and_update(
    gradients: BagGradients, segments: Segments, state: OptimizerState, hyperparameters: Tensor
) -> None:
    _launch_segment_kernels(gradients, segments, state, hyperparameters)


def update_dense(gradient: Tensor, state: OptimizerState, hyperparameters: Tensor) -> None:
    dim = gradient.numel()
    arrays = map(state.get, STATE_ARRAYS)
    _update_dense[(triton.cdiv(dim, _TILE_SIZE),)](gradient, *arrays, hyperparameters, dim, _TILE_SIZE)
    if "averaged_at" in state:
        state["averaged_at"].copy_(hyperparameters[Hyperparameter.PREVIOUS_STEP])


def _launch_segment_kernels(
    gradients: BagGradients, segments: Segments, state: OptimizerState, hyperparameters: Tensor | None
) -> None:
    """Without `hyperparameters`, the sums are stored in `state["weights"]`."""
    dim = state["weights"].shape[1]
    column_count = max(_MIN_DOT_SIZE, triton.next_power_of_2(dim))
    block_size = 32 if column_count <= 64 else _MIN_DOT_SIZE if column_count <= _MAX_DOT_COLUMNS else 1
    entry_count = len(segments.ids)
    block_count = triton.cdiv(entry_count, block_size)
    sum_dtype = torch.promote_types(state["weights"].dtype, torch.float32)
    partial_sums = state["weights"].new_empty((block_count, 2, dim), dtype=sum_dtype)
    shared_arguments = partial_sums, entry_count, *map(state.get, STATE_ARRAYS), hyperparameters
    sizes = {"DIM": dim, "BLOCK": block_size, "COLUMNS": column_count}
    field_count = gradients.values.shape[1] // dim
    _sum_blocks[(block_count,)](
        *segments, *gradients, gradients.values.stride(0), *shared_arguments, FIELDS=field_count, **sizes
    )
    part_count = max(1, _TILE_SIZE // 4 // column_count)
    _merge_partial_sums[(block_count,)](
        segments.ids, *shared_arguments, PARTS=part_count, **sizes, num_warps=1
    )


@triton.jit
def _finish_segments(
    sums, rows, is_row, columns, table, squares, momentum, average, averaged_at, hyperparameters,
    DIM: tl.constexpr,
):  # fmt: skip
    if hyperparameters is None:
        mask = is_row[:, None] & (columns < DIM)[None, :]
        tl.store(table + rows[:, None] * DIM + columns[None, :], sums.to(table.dtype.element_ty), mask=mask)
    else:
        update_rows(
            sums,
            rows,
            is_row,
            columns,
            table,
            squares,
            momentum,
            average,
            averaged_at,
            hyperparameters,
            DIM,
            True,
        )


@triton.jit(do_not_specialize=["entry_count"])
def _sum_blocks(
    ids, bag_indices, weights, gradients, pooled, l2, gradient_stride,
    partial_sums, entry_count, table, squares, momentum, average, averaged_at, hyperparameters,
    FIELDS: tl.constexpr, DIM: tl.constexpr, BLOCK: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    """`partial_sums[block]` gets the sum of a segment that enters the block, and of one that starts in it
    and continues.
    """
    real = partial_sums.dtype.element_ty
    block = tl.program_id(0).to(tl.int64)
    if tl.load(ids + block * BLOCK) >= 0:
        lanes = tl.arange(0, BLOCK)
        entries = block * BLOCK + lanes
        columns = tl.arange(0, COLUMNS)
        rows = tl.load(ids + entries, mask=entries < entry_count, other=-1)
        is_entry = rows >= 0
        mask = is_entry[:, None] & (columns < DIM)[None, :]
        bags = tl.load(bag_indices + entries, mask=is_entry, other=0)
        starts = (bags // FIELDS).to(tl.int64) * gradient_stride + bags % FIELDS * DIM
        sums = tl.load(gradients + starts[:, None] + columns[None, :], mask=mask, other=0).to(real)
        if l2 is not None:
            embeddings = tl.load(
                pooled + bags.to(tl.int64)[:, None] * DIM + columns[None, :], mask=mask, other=0
            )
            sums += tl.load(l2 + bags, mask=is_entry, other=0)[:, None] * embeddings.to(real)
        if weights is not None:
            sums *= tl.load(weights + entries, mask=is_entry, other=0).to(real)[:, None]
        if BLOCK > 1:
            is_equal = (rows[:, None] == rows[None, :]).to(tl.float32).to(real)
            if real == tl.float64:
                sums = tl.dot(is_equal, sums, input_precision="ieee", out_dtype=tl.float64)
            else:
                sums = tl.dot(is_equal, sums, input_precision="tf32x3")

        next_rows = tl.load(ids + entries + 1, mask=entries + 1 < entry_count, other=-1)
        is_end = is_entry & (rows != next_rows)
        has_entered = rows == tl.load(ids + block * BLOCK - 1, mask=block > 0, other=-1)
        is_partial = is_entry & ((is_end & has_entered) | (~is_end & (lanes == BLOCK - 1)))
        slots = 2 * block + tl.where(has_entered, 0, 1)
        tl.store(
            partial_sums + slots[:, None] * DIM + columns[None, :], sums, mask=mask & is_partial[:, None]
        )
        _finish_segments(
            sums, rows.to(tl.int64), is_end & ~has_entered, columns,
            table, squares, momentum, average, averaged_at, hyperparameters, DIM,
        )  # fmt: skip


@triton.jit(do_not_specialize=["entry_count"])
def _merge_partial_sums(
    ids, partial_sums, entry_count, table, squares, momentum, average, averaged_at, hyperparameters,
    PARTS: tl.constexpr, DIM: tl.constexpr, BLOCK: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    """Finish the segment that starts in this program's block and continues past it, if there is one."""
    block = tl.program_id(0).to(tl.int64)
    end = (block + 1) * BLOCK
    row = tl.load(ids + end, mask=end < entry_count, other=-1)
    last_row = tl.load(ids + end - 1, mask=end < entry_count, other=-1)
    previous_row = tl.load(ids + block * BLOCK - 1, mask=block > 0, other=-1)
    if (row >= 0) & (row == last_row) & (row != previous_row):
        columns = tl.arange(0, COLUMNS)
        sums = tl.zeros((PARTS, COLUMNS), partial_sums.dtype.element_ty)
        blocks = block + 1 + tl.arange(0, PARTS)
        matched_count = tl.full((), PARTS, tl.int32)
        while matched_count == PARTS:
            is_part = tl.load(ids + blocks * BLOCK, mask=blocks * BLOCK < entry_count, other=-1) == row
            mask = is_part[:, None] & (columns < DIM)[None, :]
            sums += tl.load(partial_sums + 2 * blocks[:, None] * DIM + columns[None, :], mask=mask, other=0)
            matched_count = tl.sum(is_part.to(tl.int32))
            blocks += PARTS
        first_sum = tl.load(partial_sums + (2 * block + 1) * DIM + columns, mask=columns < DIM, other=0)
        rows = tl.zeros((1,), tl.int64) + row
        _finish_segments(
            (first_sum + tl.sum(sums, axis=0))[None, :], rows, rows >= 0, columns,
            table, squares, momentum, average, averaged_at, hyperparameters, DIM,
        )  # fmt: skip


@triton.jit
def _update_dense(
    gradient, table, squares, momentum, average, averaged_at, hyperparameters,
    DIM: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    columns = tl.program_id(0) * COLUMNS + tl.arange(0, COLUMNS)
    gradients = tl.load(gradient + columns, mask=columns < DIM, other=0)[None, :]
    rows = tl.zeros((1,), tl.int64)
    update_rows(
        gradients,
        rows,
        rows == 0,
        columns,
        table,
        squares,
        momentum,
        average,
        averaged_at,
        hyperparameters,
        DIM,
        False,
    )
