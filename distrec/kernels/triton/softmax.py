"""The gradient of the sampled softmax, in one kernel."""

import torch
import triton
import triton.language as tl
from torch import Tensor

_MAX_BLOCK_SIZE = 4096


def softmax_gradient(
    logits: Tensor, target_logits: Tensor, target_columns: Tensor, column_count: int, weights: Tensor | None
) -> tuple[Tensor, Tensor]:
    logits = logits.contiguous()
    gradients = torch.empty_like(logits)
    target_probabilities = torch.empty(len(logits), dtype=target_logits.dtype, device=logits.device)
    block_size = min(_MAX_BLOCK_SIZE, triton.next_power_of_2(logits.shape[1]))
    _softmax_gradient[(len(logits),)](
        logits, target_logits.contiguous(), target_columns, weights, target_probabilities, gradients,
        column_count, logits.shape[1], block_size,
    )  # fmt: skip
    return target_probabilities, gradients


@triton.jit
def _load_competing_logits(row_logits, columns, target_column, column_count, WIDTH: tl.constexpr):
    values = tl.load(row_logits + columns, mask=columns < WIDTH, other=0)
    competes = (columns > 0) & (columns < column_count) & (columns != target_column)
    return tl.where(competes, values, -float("inf"))


@triton.jit(do_not_specialize=["column_count"])
def _softmax_gradient(
    logits, target_logits, target_columns, weights, target_probabilities, gradients, column_count,
    WIDTH: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    """A program reads its row twice. The second read hits the cache."""
    real = target_logits.dtype.element_ty
    row = tl.program_id(0).to(tl.int64)
    row_logits = logits + row * WIDTH
    target_logit = tl.load(target_logits + row)
    target_column = tl.load(target_columns + row)
    maximum = target_logit
    denominator = tl.full((), 1, real)
    for start in range(0, WIDTH, BLOCK):
        columns = start + tl.arange(0, BLOCK)
        values = _load_competing_logits(row_logits, columns, target_column, column_count, WIDTH).to(real)
        new_maximum = tl.maximum(maximum, tl.max(values))
        denominator = denominator * tl.exp(maximum - new_maximum) + tl.sum(tl.exp(values - new_maximum))
        maximum = new_maximum
    tl.store(target_probabilities + row, tl.exp(target_logit - maximum) / denominator)
    scale = 1 / denominator
    if weights is not None:
        scale *= tl.load(weights + row)
    for start in range(0, WIDTH, BLOCK):
        columns = start + tl.arange(0, BLOCK)
        values = _load_competing_logits(row_logits, columns, target_column, column_count, WIDTH).to(real)
        probabilities = (tl.exp(values - maximum) * scale).to(logits.dtype.element_ty)
        tl.store(gradients + row * WIDTH + columns, probabilities, mask=columns < WIDTH)
