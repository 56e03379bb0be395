"""The element-wise work on pairs, each in one pass forward and one backward.

On a CPU, torch's separate passes over bf16 take as long as the matrix products between them. Throughout,
queries are [B, D] and items [B or 1, K, D]. Kernels get the items, and all that is by pair, as rows.
"""

from typing import Any

import torch
from torch import Tensor

from distrec.kernels.cpu.elements import Array, kernel, narrow, widen
from distrec.kernels.cpu.replay import launch
from distrec.kernels.cpu.simd import RUN, load, store, total, where_positive, zeros

_MOST_THREADS = 4  # the kernels have one, so with more torch's own passes win


def own_dot(queries: Tensor, items: Tensor) -> Tensor:
    """[B, K], for items [B, K, D]."""
    return _Dot.apply(queries, items) if pays(items) else (queries[:, None] * items).sum(dim=-1)


def relu_of_sum(queries: Tensor, items: Tensor) -> Tensor:
    """[B, K, D]"""
    return _Relu.apply(queries, items) if pays(items) else (queries[:, None] + items).relu_()


def weighed_relu_of_sum(queries: Tensor, items: Tensor, weights: Tensor) -> Tensor:
    """relu_of_sum @ weights[0]: [B, K]"""
    return (
        _Weighed.apply(queries, items, weights) if pays(items) else relu_of_sum(queries, items) @ weights[0]
    )


def add_scaled_sum(base: Tensor, scales: Tensor, queries: Tensor, items: Tensor) -> Tensor:
    """base [B, K, D] + scales [B, K, 1] (queries + items)"""
    if pays(items):
        return _ScaledSum.apply(base, scales, queries, items)
    return base.addcmul(scales, queries[:, None] + items)


def pays(values: Tensor) -> bool:
    return values.is_cpu and torch.get_num_threads() <= _MOST_THREADS


def _by_pair(queries: Tensor, items: Tensor) -> Tensor:
    """As the gradient of shared items, autograd sums it over the queries."""
    return items.new_empty((queries.shape[0], *items.shape[1:]))


class _Dot(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, queries: Tensor, items: Tensor) -> Tensor:
        context.save_for_backward(queries, items)
        launch(_dot, queries, items, scores := items.new_empty(items.shape[:2]))
        return scores

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, Tensor]:
        queries, items = context.saved_tensors
        results = queries.new_empty(queries.shape), _by_pair(queries, items)
        launch(_dot_backward, queries, items, gradient, *results)
        return results


class _Relu(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, queries: Tensor, items: Tensor) -> Tensor:
        launch(_relu, queries, items, hidden := _by_pair(queries, items), items.shape[1])
        context.save_for_backward(hidden)
        return hidden

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, Tensor]:
        [hidden] = context.saved_tensors
        results = hidden.new_empty(hidden.shape[::2]), torch.empty_like(hidden)
        launch(_relu_backward, hidden, gradient, *results, hidden.shape[1])
        return results


class _Weighed(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, queries: Tensor, items: Tensor, weights: Tensor) -> Tensor:
        context.save_for_backward(queries, items, weights)
        launch(_weighed, queries, items, weights, scores := items.new_empty((len(queries), items.shape[1])))
        return scores

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        queries, items, weights = context.saved_tensors
        results = queries.new_empty(queries.shape), _by_pair(queries, items), torch.empty_like(weights)
        launch(_weighed_backward, queries, items, weights, gradient, *results)
        return results


class _ScaledSum(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, base: Tensor, scales: Tensor, queries: Tensor, items: Tensor) -> Tensor:
        context.save_for_backward(scales, queries, items)
        launch(_scaled_sum, base, scales[..., 0], queries, items, result := _by_pair(queries, items))
        return result

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, ...]:
        scales, queries, items = context.saved_tensors
        results = (
            scales.new_empty(scales.shape[:2]),
            queries.new_empty(queries.shape),
            _by_pair(queries, items),
        )
        launch(_scaled_sum_backward, scales[..., 0], queries, items, gradient, *results)
        return gradient, results[0][..., None], *results[1:]


@kernel
def _first_item(query: int, count: int, items: Array) -> int:
    """The row of the first of a query's `count` items, which may be shared."""
    return query * count if len(items) > count else 0


@kernel
def _dot(queries: Array, items: Array, scores: Array) -> None:
    count = scores.shape[1]
    for b in range(len(queries)):
        for k in range(count):
            products = zeros(items)
            for d in range(0, items.shape[1], RUN):
                products += load(queries, b, d) * load(items, b * count + k, d)
            scores[b, k] = narrow(total(products), scores)


@kernel
def _dot_backward(queries: Array, items: Array, gradient: Array, of_queries: Array, of_items: Array) -> None:
    count = gradient.shape[1]
    for b in range(len(queries)):
        for d in range(0, items.shape[1], RUN):
            query, of_query = load(queries, b, d), zeros(items)
            for k in range(count):
                of_query += widen(gradient[b, k]) * load(items, b * count + k, d)
                store(of_items, b * count + k, d, widen(gradient[b, k]) * query)
            store(of_queries, b, d, of_query)


@kernel
def _relu(queries: Array, items: Array, hidden: Array, count: int) -> None:
    for b in range(len(queries)):
        first = _first_item(b, count, items)
        for k in range(count):
            for d in range(0, items.shape[1], RUN):
                summed = load(queries, b, d) + load(items, first + k, d)
                store(hidden, b * count + k, d, where_positive(summed, summed))


@kernel
def _relu_backward(hidden: Array, gradient: Array, of_queries: Array, of_items: Array, count: int) -> None:
    for b in range(len(of_queries)):
        for d in range(0, hidden.shape[1], RUN):
            of_query = zeros(hidden)
            for pair in range(b * count, (b + 1) * count):
                slope = where_positive(load(hidden, pair, d), load(gradient, pair, d))
                of_query += slope
                store(of_items, pair, d, slope)
            store(of_queries, b, d, of_query)


@kernel
def _weighed(queries: Array, items: Array, weights: Array, scores: Array) -> None:
    for b in range(len(queries)):
        first = _first_item(b, scores.shape[1], items)
        for k in range(scores.shape[1]):
            products = zeros(items)
            for d in range(0, items.shape[1], RUN):
                summed = load(queries, b, d) + load(items, first + k, d)
                products += load(weights, 0, d) * where_positive(summed, summed)
            scores[b, k] = narrow(total(products), scores)


@kernel
def _weighed_backward(
    queries: Array,
    items: Array,
    weights: Array,
    gradient: Array,
    of_queries: Array,
    of_items: Array,
    of_weights: Array,
) -> None:
    count = gradient.shape[1]
    for d in range(0, items.shape[1], RUN):
        weight, of_weight = load(weights, 0, d), zeros(items)
        for b in range(len(queries)):
            first, query, of_query = _first_item(b, count, items), load(queries, b, d), zeros(items)
            for k in range(count):
                summed, of_score = query + load(items, first + k, d), widen(gradient[b, k])
                slope = where_positive(summed, of_score * weight)
                of_weight += of_score * where_positive(summed, summed)
                of_query += slope
                store(of_items, b * count + k, d, slope)
            store(of_queries, b, d, of_query)
        store(of_weights, 0, d, of_weight)


@kernel
def _scaled_sum(base: Array, scales: Array, queries: Array, items: Array, result: Array) -> None:
    count = scales.shape[1]
    for b in range(len(queries)):
        first = _first_item(b, count, items)
        for k in range(count):
            for d in range(0, items.shape[1], RUN):
                scaled = widen(scales[b, k]) * (load(queries, b, d) + load(items, first + k, d))
                store(result, b * count + k, d, load(base, b * count + k, d) + scaled)


@kernel
def _scaled_sum_backward(
    scales: Array,
    queries: Array,
    items: Array,
    gradient: Array,
    of_scales: Array,
    of_queries: Array,
    of_items: Array,
) -> None:
    count = scales.shape[1]
    for b in range(len(queries)):
        first = _first_item(b, count, items)
        for k in range(count):
            products = zeros(items)
            for d in range(0, items.shape[1], RUN):
                products += load(gradient, b * count + k, d) * (
                    load(queries, b, d) + load(items, first + k, d)
                )
            of_scales[b, k] = narrow(total(products), of_scales)
        for d in range(0, items.shape[1], RUN):
            of_query = zeros(items)
            for k in range(count):
                slope = widen(scales[b, k]) * load(gradient, b * count + k, d)
                of_query += slope
                store(of_items, b * count + k, d, slope)
            store(of_queries, b, d, of_query)
