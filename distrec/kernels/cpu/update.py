"""The backward pass of the embeddings, and the optimizers."""

from functools import lru_cache
from typing import Any

import numpy as np
from torch import Tensor

from distrec.kernels.cpu.elements import Array, as_array, as_optional_array, kernel
from distrec.kernels.cpu.simd import (
    PREFETCH_DISTANCE,
    RUN,
    load,
    prefetch,
    prefetch_columns,
    store,
    total,
    zeros,
)
from distrec.kernels.interface import PADDING, BagGradients, Hyperparameter, OptimizerState, Segments

# Segments are summed and applied a tile at a time, so that the sums stay in the cache.
_TILE_ROW_COUNT = 256
_TABULATED_STEP_COUNT = 1024
_FIRST_ROW = np.zeros(1, np.int64)

type _Entries = tuple[Array, Array, Array, Array, Array, Array]
"""The IDs, bag indices and weights of Segments, then the values, pooled embeddings and L2 of BagGradients."""

type _State = tuple[Array, Array, Array, Array, Array, Array]
"""The weights, Adagrad's squares, Adam's momentum and squares, the average, and the step of the average."""


def segment_sum(gradients: BagGradients, segments: Segments, output: Tensor) -> None:
    sum_dtype = np.float64 if output.itemsize == 8 else np.float32
    tile = np.empty((_TILE_ROW_COUNT, output.shape[1]), sum_dtype)
    _segment_sum(_get_entries(gradients, segments, tile), tile, as_array(output))


def segment_sum_and_update(
    gradients: BagGradients, segments: Segments, state: OptimizerState, hyperparameters: Tensor
) -> None:
    arrays = _get_state_arrays(state)
    tile = np.empty((_TILE_ROW_COUNT, arrays[0].shape[1]), arrays[0].dtype)
    entries = _get_entries(gradients, segments, tile)
    _segment_sum_and_update(entries, tile, arrays, *_get_hyperparameter_arrays(hyperparameters))


def update_dense(gradient: Tensor, state: OptimizerState, hyperparameters: Tensor) -> None:
    arrays = _get_state_arrays(state)
    _update_rows(_FIRST_ROW, as_array(gradient), arrays, *_get_hyperparameter_arrays(hyperparameters))


def _get_entries(gradients: BagGradients, segments: Segments, tile: Array) -> _Entries:
    values = as_array(gradients.values)
    return (
        as_array(segments.ids),
        as_array(segments.bag_indices),
        as_optional_array(segments.weights, np.float32),
        values,
        as_optional_array(gradients.pooled, values.dtype.type, ndim=2).reshape(-1, tile.shape[1]),
        as_optional_array(gradients.l2, tile.dtype.type),
    )


def _get_state_arrays(state: OptimizerState) -> _State:
    weights = as_array(state["weights"])
    dtype = weights.dtype.type
    is_adam = "momentum" in state
    return (
        weights,
        as_optional_array(None if is_adam else state.get("squares"), dtype),
        as_optional_array(state.get("momentum"), dtype, ndim=2),
        as_optional_array(state["squares"] if is_adam else None, dtype, ndim=2),
        as_optional_array(state.get("average"), dtype, ndim=2),
        as_optional_array(state.get("averaged_at"), np.int64),
    )


def _get_hyperparameter_arrays(hyperparameters: Tensor) -> tuple[Array, Array]:
    values = as_array(hyperparameters)
    return values, _tabulate_average_fractions(values[Hyperparameter.LOG_AVERAGE_DECAY])


@lru_cache(maxsize=8)
def _tabulate_average_fractions(log_decay: float) -> Array:
    """Return 1 - decay^n for small n. Computing the power takes longer than updating a row."""
    return -np.expm1(np.arange(_TABULATED_STEP_COUNT) * log_decay)


@kernel
def _sum_tile(entries: _Entries, start: Any, tile: Array, tile_ids: Array) -> tuple[int, Any]:
    """Sum the segments from entry `start` on into `tile`. Return their count, and the next entry."""
    ids, bag_indices, weights, values, pooled, l2 = entries
    dim = tile.shape[1]
    field_count = np.uint32(values.shape[1] // dim)
    row_count = 0
    while row_count < len(tile) and start < len(ids) and ids[start] != PADDING:
        end = start + 1
        while end < len(ids) and ids[end] == ids[start]:
            end += 1
        if start + PREFETCH_DISTANCE < len(ids):
            next_bag = np.uint32(bag_indices[start + PREFETCH_DISTANCE])
            next_example = next_bag // field_count
            prefetch_columns(values, next_example, np.int64(next_bag - next_example * field_count) * dim, dim)
            if len(l2):
                prefetch(pooled, next_bag)
        for column in range(0, dim, RUN):
            summed = zeros(values)
            segment = range(np.uint64(start), np.uint64(end))
            if field_count == 1 and len(weights) and not len(l2):  # Long bags spend their time in this case.
                for entry in segment:
                    summed += weights[entry] * load(values, bag_indices[entry], column)
            else:
                for entry in segment:
                    bag = np.uint32(bag_indices[entry])
                    example = bag if field_count == 1 else np.uint32(bag // field_count)
                    # Lanes past `dim` hold the next field's values, and the store below drops them.
                    gradient = load(values, example, np.int64(bag - example * field_count) * dim + column)
                    if len(l2):
                        gradient += l2[bag] * load(pooled, bag, column)
                    summed += (weights[entry] if len(weights) else np.float32(1)) * gradient
            store(tile, row_count, column, summed)
        tile_ids[row_count] = ids[start]
        row_count += 1
        start = end
    return row_count, start


@kernel
def _segment_sum(entries: _Entries, tile: Array, output: Array) -> None:
    tile_ids = np.empty(len(tile), np.int64)
    row_count, start = len(tile), np.int64(0)  # With a literal, Numba would compile twice.
    while row_count == len(tile):
        row_count, start = _sum_tile(entries, start, tile, tile_ids)
        for index in range(row_count):
            for column in range(0, tile.shape[1], RUN):
                store(output, tile_ids[index], column, load(tile, index, column))


@kernel
def _segment_sum_and_update(
    entries: _Entries, tile: Array, state: _State, hyperparameters: Array, average_fractions: Array
) -> None:
    tile_ids = np.empty(len(tile), np.int64)
    row_count, start = len(tile), np.int64(0)
    while row_count == len(tile):
        row_count, start = _sum_tile(entries, start, tile, tile_ids)
        _update_rows(tile_ids[:row_count], tile, state, hyperparameters, average_fractions)


@kernel
def _update_rows(
    rows: Array, gradients: Array, state: _State, hyperparameters: Array, average_fractions: Array
) -> None:
    weights, row_squares, momentum, squares, average, averaged_at = state
    if len(average):
        _update_average(weights, average, averaged_at, rows, hyperparameters, average_fractions)
    if len(momentum):
        _apply_adam(weights, momentum, squares, rows, gradients, hyperparameters)
    else:
        rates = np.full(len(rows), hyperparameters[Hyperparameter.LEARNING_RATE.value], weights.dtype)
        if len(row_squares):
            _scale_by_adagrad(rates, row_squares, rows, gradients, hyperparameters)
        _subtract_gradients(weights, rows, gradients, rates)
    max_norm = hyperparameters[Hyperparameter.MAX_NORM.value]
    if max_norm:
        _clip_norms(weights, rows, max_norm)


@kernel
def _update_average(
    weights: Array, average: Array, averaged_at: Array, rows: Array, hyperparameters: Array, fractions: Array
) -> None:
    step = np.int64(hyperparameters[Hyperparameter.PREVIOUS_STEP.value])
    log_decay = hyperparameters[Hyperparameter.LOG_AVERAGE_DECAY.value]
    for index, row in enumerate(rows):
        if index + PREFETCH_DISTANCE < len(rows):
            prefetch(weights, rows[index + PREFETCH_DISTANCE])
            prefetch(average, rows[index + PREFETCH_DISTANCE])
        idle_steps = step - averaged_at[row]
        averaged_at[row] = step
        fraction = fractions[idle_steps] if idle_steps < len(fractions) else -np.expm1(idle_steps * log_decay)
        for column in range(0, weights.shape[1], RUN):
            previous = load(average, row, column)
            store(average, row, column, previous + fraction * (load(weights, row, column) - previous))


@kernel
def _scale_by_adagrad(
    rates: Array, squares: Array, rows: Array, gradients: Array, hyperparameters: Array
) -> None:
    """The square roots have a loop of their own, so that they vectorize and no row waits for one."""
    real = rates.dtype.type
    dim = gradients.shape[1]
    squares_by_row = squares.reshape(-1, 1)
    accumulated = np.empty_like(rates)
    for index, row in enumerate(rows):
        if index + PREFETCH_DISTANCE < len(rows):
            prefetch(squares_by_row, rows[index + PREFETCH_DISTANCE])
        squared = zeros(gradients)
        for column in range(0, dim, RUN):
            gradient = load(gradients, index, column)
            squared += gradient * gradient
        accumulated[index] = squares[row] + total(squared) * real(1 / dim)
        squares[row] = accumulated[index]
    epsilon = real(hyperparameters[Hyperparameter.EPSILON.value])
    for index in range(len(rates)):
        rates[index] /= np.sqrt(accumulated[index]) + epsilon


@kernel
def _subtract_gradients(weights: Array, rows: Array, gradients: Array, rates: Array) -> None:
    for index, row in enumerate(rows):
        if index + PREFETCH_DISTANCE < len(rows):
            prefetch(weights, rows[index + PREFETCH_DISTANCE])
        for column in range(0, weights.shape[1], RUN):
            change = rates[index] * load(gradients, index, column)
            store(weights, row, column, load(weights, row, column) - change)


@kernel
def _apply_adam(
    weights: Array, momentum: Array, squares: Array, rows: Array, gradients: Array, hyperparameters: Array
) -> None:
    real = weights.dtype.type
    beta1 = hyperparameters[Hyperparameter.BETA1.value]
    beta2 = hyperparameters[Hyperparameter.BETA2.value]
    epsilon = real(hyperparameters[Hyperparameter.EPSILON.value])
    decay_factor = real(hyperparameters[Hyperparameter.DECAY_FACTOR.value])
    step_size = real(hyperparameters[Hyperparameter.ADAM_STEP_SIZE.value])
    correction = real(hyperparameters[Hyperparameter.ADAM_CORRECTION.value])
    for index, row in enumerate(rows):
        for column in range(weights.shape[1]):
            gradient = gradients[index, column]
            first_moment = real(beta1) * momentum[row, column] + real(1 - beta1) * gradient
            second_moment = real(beta2) * squares[row, column] + real(1 - beta2) * gradient * gradient
            momentum[row, column] = first_moment
            squares[row, column] = second_moment
            change = step_size * first_moment / (np.sqrt(second_moment) * correction + epsilon)
            weights[row, column] = decay_factor * weights[row, column] - change


@kernel
def _clip_norms(weights: Array, rows: Array, max_norm: float) -> None:
    for row in rows:
        squared_norm = weights.dtype.type(0)
        for value in weights[row]:
            squared_norm += value * value
        if squared_norm > max_norm**2:
            weights[row] *= max_norm / np.sqrt(squared_norm)
