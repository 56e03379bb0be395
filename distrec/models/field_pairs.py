"""A factorisation machine's terms over the fields of one side, in one pass forward and one backward."""

from typing import Any

import torch
from torch import Tensor

from distrec.kernels.cpu.elements import Array, kernel, narrow, widen
from distrec.kernels.cpu.replay import launch
from distrec.kernels.cpu.simd import RUN, load, store, total, zeros
from distrec.models.fused import pays


def field_pairs(joined: Tensor, dim: int, summed: bool) -> tuple[Tensor, Tensor, Tensor]:
    """From the fields' vectors side by side [N, F * dim]: those again; their sum; and sum_{f<g} e_f * e_g,
    which is [N, dim], or [N, 1] if `summed`.

    Whatever else needs the vectors should take them from here, which saves a pass to add up gradients.
    """
    if pays(joined):
        return _FieldPairs.apply(joined, dim, summed)
    vectors = joined.unflatten(1, (-1, dim))
    sums = vectors.sum(dim=1)
    within = 0.5 * (sums.square() - vectors.square().sum(dim=1))
    return joined, sums, within.sum(dim=1, keepdim=True) if summed else within


class _FieldPairs(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, joined: Tensor, dim: int, summed: bool) -> tuple[Tensor, Tensor, Tensor]:
        sums, within = (joined.new_empty((len(joined), width)) for width in (dim, 1 if summed else dim))
        launch(_pairs, joined.reshape(-1, dim), sums, within)
        context.save_for_backward(joined, sums)
        return joined, sums, within

    @staticmethod
    def backward(
        context: Any, of_joined: Tensor, of_sums: Tensor, of_within: Tensor
    ) -> tuple[Tensor, None, None]:
        joined, sums = context.saved_tensors
        result = torch.empty_like(joined)
        by_field = (each.reshape(-1, sums.shape[1]) for each in (joined, of_joined, result))
        launch(_pairs_backward, *by_field, sums, of_sums, of_within)
        return result, None, None


@kernel
def _pairs(vectors: Array, sums: Array, within: Array) -> None:
    fields = len(vectors) // max(len(sums), 1)
    for row in range(len(sums)):
        all_products = zeros(vectors)
        for column in range(0, vectors.shape[1], RUN):
            so_far, products = zeros(vectors), zeros(vectors)
            for field in range(row * fields, (row + 1) * fields):
                vector = load(vectors, field, column)
                products += so_far * vector
                so_far += vector
            store(sums, row, column, so_far)
            if within.shape[1] > 1:
                store(within, row, column, products)
            all_products += products
        if within.shape[1] == 1:
            within[row, 0] = narrow(total(all_products), within)


@kernel
def _pairs_backward(
    vectors: Array, of_vectors: Array, result: Array, sums: Array, of_sums: Array, of_within: Array
) -> None:
    fields = len(vectors) // max(len(sums), 1)
    for row in range(len(sums)):
        for column in range(0, vectors.shape[1], RUN):
            is_summed = of_within.shape[1] == 1
            slope = zeros(sums) + widen(of_within[row, 0]) if is_summed else load(of_within, row, column)
            common = load(of_sums, row, column) + slope * load(sums, row, column)
            for field in range(row * fields, (row + 1) * fields):
                own = load(of_vectors, field, column) - slope * load(vectors, field, column)
                store(result, field, column, common + own)
