"""The optimizers, as a device function that updates a tile of rows."""

import triton
import triton.language as tl

from distrec.kernels.interface import Hyperparameter

STATE_ARRAYS = ("weights", "squares", "momentum", "average", "averaged_at")
"""The order in which the kernels take an OptimizerState."""

_PREVIOUS_STEP = tl.constexpr(int(Hyperparameter.PREVIOUS_STEP))
_LEARNING_RATE = tl.constexpr(int(Hyperparameter.LEARNING_RATE))
_DECAY_FACTOR = tl.constexpr(int(Hyperparameter.DECAY_FACTOR))
_ADAM_STEP_SIZE = tl.constexpr(int(Hyperparameter.ADAM_STEP_SIZE))
_ADAM_CORRECTION = tl.constexpr(int(Hyperparameter.ADAM_CORRECTION))
_BETA1 = tl.constexpr(int(Hyperparameter.BETA1))
_BETA2 = tl.constexpr(int(Hyperparameter.BETA2))
_EPSILON = tl.constexpr(int(Hyperparameter.EPSILON))
_LOG_AVERAGE_DECAY = tl.constexpr(int(Hyperparameter.LOG_AVERAGE_DECAY))
_MAX_NORM = tl.constexpr(int(Hyperparameter.MAX_NORM))


@triton.jit
def _compute_expm1(x):
    """Return exp(x) - 1 for x <= 0. Near 0 it uses the series, because the subtraction would cancel."""
    series = x * (1 + x / 2 * (1 + x / 3 * (1 + x / 4 * (1 + x / 5))))
    return tl.where(x > -0.02, series, tl.exp(x) - 1)


@triton.jit
def update_rows(
    gradients, rows, is_row, columns, table, squares, momentum, average, averaged_at, hyperparameters,
    DIM: tl.constexpr, HAS_WHOLE_ROWS: tl.constexpr,
):  # fmt: skip
    """Apply `gradients` [rows, columns] to those `rows` where `is_row` is set.

    Without HAS_WHOLE_ROWS, several programs share a row. Adagrad and the norm limit are then unavailable, and
    the caller must advance `averaged_at`.
    """
    real = table.dtype.element_ty
    offsets = rows[:, None] * DIM + columns[None, :]
    mask = is_row[:, None] & (columns < DIM)[None, :]
    weights = tl.load(table + offsets, mask=mask, other=0)
    learning_rate = tl.load(hyperparameters + _LEARNING_RATE).to(real)
    epsilon = tl.load(hyperparameters + _EPSILON).to(real)
    previous_step = tl.load(hyperparameters + _PREVIOUS_STEP).to(tl.int64)

    if average is not None:
        idle_steps = previous_step - tl.load(averaged_at + rows, mask=is_row, other=0)
        log_decay = tl.load(hyperparameters + _LOG_AVERAGE_DECAY).to(real)
        fractions = -_compute_expm1(idle_steps.to(real) * log_decay)
        previous = tl.load(average + offsets, mask=mask, other=0)
        tl.store(average + offsets, previous + fractions[:, None] * (weights - previous), mask=mask)
    if momentum is not None:
        first_moment = tl.load(momentum + offsets, mask=mask, other=0)
        second_moment = tl.load(squares + offsets, mask=mask, other=0)
        first_moment += (1 - tl.load(hyperparameters + _BETA1)).to(real) * (gradients - first_moment)
        second_moment += (1 - tl.load(hyperparameters + _BETA2)).to(real) * (
            gradients * gradients - second_moment
        )
        denominator = tl.sqrt(second_moment) * tl.load(hyperparameters + _ADAM_CORRECTION).to(real) + epsilon
        weights *= tl.load(hyperparameters + _DECAY_FACTOR).to(real)
        weights -= tl.load(hyperparameters + _ADAM_STEP_SIZE).to(real) * first_moment / denominator
    elif squares is not None:
        accumulated = tl.load(squares + rows, mask=is_row, other=0) + tl.sum(gradients * gradients, 1) / DIM
        weights -= (learning_rate / (tl.sqrt(accumulated) + epsilon))[:, None] * gradients
    else:
        weights -= learning_rate * gradients
    if HAS_WHOLE_ROWS:
        max_norm = tl.load(hyperparameters + _MAX_NORM).to(real)
        if max_norm > 0:
            weights /= tl.maximum(tl.sqrt(tl.sum(weights * weights, 1)) / max_norm, 1)[:, None]

    tl.debug_barrier()  # Several threads may read a value that only one of them writes.
    tl.store(table + offsets, weights, mask=mask)
    if momentum is not None:
        tl.store(momentum + offsets, first_moment, mask=mask)
        tl.store(squares + offsets, second_moment, mask=mask)
    elif squares is not None:
        tl.store(squares + rows, accumulated, mask=is_row)
    if HAS_WHOLE_ROWS:  # noqa: SIM102
        if averaged_at is not None:
            tl.store(averaged_at + rows, tl.zeros_like(rows) + previous_step, mask=is_row)
