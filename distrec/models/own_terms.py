"""DLRM's dot interaction within one side, and the linear layer after it.

The terms are the first vector, if `dense_width` is not 0, and then the F (F - 1) / 2 dot products of two
vectors. A CPU picks them out of the square of all products. A GPU multiplies far faster than it picks, so
it lays the weights out as that square instead.
"""

from collections.abc import Sequence
from functools import cache
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from distrec.models.linear import TENSOR_CORE_MULTIPLE, linear, product


def weighed_terms(
    blocks: Sequence[Tensor], dim: int, dense_width: int, weights: Tensor, bias: Tensor | None
) -> tuple[Tensor, Tensor]:
    """Return the stack [N, F, dim] of the vectors in `blocks` [N, n * dim], and the layer's output."""
    return (by_triangle if blocks[0].is_cpu else by_square)(blocks, dim, dense_width, weights, bias)


def by_triangle(
    blocks: Sequence[Tensor], dim: int, dense_width: int, weights: Tensor, bias: Tensor | None
) -> tuple[Tensor, Tensor]:
    stack = torch.cat([*blocks], dim=1).unflatten(1, (-1, dim))
    return stack, linear(_Triangle.apply(stack, dense_width), weights, bias)


def by_square(
    blocks: Sequence[Tensor], dim: int, dense_width: int, weights: Tensor, bias: Tensor | None
) -> tuple[Tensor, Tensor]:
    count = sum(block.shape[1] for block in blocks) // dim
    zeros = blocks[0].new_zeros(len(blocks[0]), -count % TENSOR_CORE_MULTIPLE * dim)
    stack = torch.cat([*blocks, zeros], dim=1).unflatten(1, (-1, dim))
    of_dense, of_pairs = weights.split([dense_width, weights.shape[1] - dense_width], dim=1)
    square = functional.pad(of_pairs, (1, 0)).index_select(1, _places(count, stack.shape[1], stack.device))
    total = functional.linear(_HalfSquare.apply(stack).flatten(start_dim=1), square, bias)
    return stack[:, :count], total.addmm_(blocks[0], of_dense.contiguous().T) if dense_width else total


@cache
@torch.inference_mode(False)
def _places(count: int, size: int, device: torch.device) -> Tensor:
    """For each cell of a square, its pair's place in the triangle, from 1; or 0 if it is no pair's."""
    index = torch.arange(size, device=device)
    high, low = index[:, None].maximum(index), index[:, None].minimum(index)
    return torch.where((low < high) & (high < count), 1 + high * (high - 1) // 2 + low, 0).flatten()


class _Triangle(torch.autograd.Function):
    """Autograd would make two batched products and three tensors of the input's size; one of each does."""

    @staticmethod
    def forward(context: Any, vectors: Tensor, dense_width: int) -> Tensor:
        context.save_for_backward(vectors)
        context.dense_width, products = dense_width, product(vectors, vectors.mT)
        triangle = [products[:, row, :row] for row in range(vectors.shape[1])]
        return torch.cat([vectors[:, 0, :dense_width], *triangle], dim=1)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, None]:
        [vectors], width = context.saved_tensors, context.dense_width
        places = _places(count := vectors.shape[1], count, vectors.device)
        # A CPU selects columns far faster in fp32 than in bf16.
        padded = functional.pad(gradient[:, width:], (1, 0)).to(
            torch.promote_types(gradient.dtype, torch.float32)
        )
        by_pair = padded.index_select(1, places).to(vectors.dtype).view(-1, count, count)
        total = product(by_pair, vectors)
        total[:, 0, :width] += gradient[:, :width]
        return total, None


class _HalfSquare(torch.autograd.Function):
    """V V^T / 2, as each pair is there twice. Its gradient must be symmetric."""

    @staticmethod
    def forward(context: Any, vectors: Tensor) -> Tensor:
        context.save_for_backward(vectors)
        square = vectors.new_empty((len(vectors), vectors.shape[1], vectors.shape[1]))
        return square.baddbmm_(vectors, vectors.mT, beta=0, alpha=0.5)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> Tensor:
        return gradient @ context.saved_tensors[0]
